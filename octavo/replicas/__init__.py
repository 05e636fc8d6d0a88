"""One engine as a service: its process, text, streams, the Python API and the deployment."""
