"""Quantized weights: what a config declares, how each format is stored, and rounding at load."""
