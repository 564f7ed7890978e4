"""Reads a run's folder: its record, its logs and its weights. `train/run/` writes it."""
