"""What a run folder holds: settings, checkpoints, the adapter and metrics."""
