"""Batch jobs on Ray Data.

The driver ingests the input into a row store, and sends the rows' requests to the engines in
chunks. It saves each finished chunk in a checkpoint, and at last writes the output in input order.
"""
