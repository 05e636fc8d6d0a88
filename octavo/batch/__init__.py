"""Batch jobs on Ray Data.

The driver reads the input into a `spool`, sends it through the engines' `stage` in chunks, saves
each finished chunk in a `checkpoint`, and at the end writes the `output` in input order.
"""
