"""Finds structure in a reply as it is written."""
