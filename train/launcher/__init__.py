"""Start and watch the ranks. Nothing here imports torch at module level."""
