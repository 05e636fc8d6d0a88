"""Starts and reaches the other ranks of a tensor-parallel group."""
