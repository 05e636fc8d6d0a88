"""Users' files, on any filesystem that pyarrow knows, read one record at a time."""
