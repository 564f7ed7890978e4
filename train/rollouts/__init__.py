"""GRPO's data, which the model writes as it trains. Start at batches.py."""
