"""Records to token ids and labels."""
