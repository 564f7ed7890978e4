"""Bytes to rows: one reader for each file format."""
