"""From records to the micro-batches of each step."""
