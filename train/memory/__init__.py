"""What a rank has of memory, what a job needs of it, and how the rest is spent on speed."""
