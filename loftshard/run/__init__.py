"""A run's folder, as training, evaluation and export read it."""
