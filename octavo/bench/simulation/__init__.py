"""The real routing policy over simulated replicas."""
