"""A chat to text and its labelled spans, under any chat template; start at labels.py."""
