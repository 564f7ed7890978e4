"""Training objectives. The model gives per-token log-probabilities, and an objective turns them into a loss."""
