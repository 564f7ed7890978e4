"""Write a run's folder while it trains: checkpoints, the adapter and metrics."""
