"""What `scripts/gpu_check.py` runs."""
