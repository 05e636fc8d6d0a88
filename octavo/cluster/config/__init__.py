"""What users write to describe a cluster."""
