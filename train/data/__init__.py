"""From tokenized examples to the micro-batches of each step."""
