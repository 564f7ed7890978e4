"""Stage three: train on packed shards under ZeRO-3, then evaluate and export."""
