"""Benchmarks. The one part of the package that runs transformers' models, as a baseline."""
