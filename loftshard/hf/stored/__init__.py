"""A checkpoint as it is stored, under its own keys: its files, and the decoding of low-precision weights."""
