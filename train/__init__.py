"""Stage three: train on packed shards under ZeRO-3, and evaluate."""
