"""Batch jobs on Ray Data.

The driver reads the input into a `row_store` and sends it through the engines' `stage` in chunks.
It saves each finished chunk in a `checkpoint`, and at the end writes the `output` in input order.
"""
