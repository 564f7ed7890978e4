"""A multimodal model's processor and frozen vision tower, and how their output reaches its decoder."""
