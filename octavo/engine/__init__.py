"""Tokens in, tokens out. Importing this package loads no torch; `engine.engine` does."""
