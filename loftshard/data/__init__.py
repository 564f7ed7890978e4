"""Read users' data files into texts, completions and conversations."""
