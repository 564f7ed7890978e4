"""The learning-rate schedule and BAdam's blocks."""
