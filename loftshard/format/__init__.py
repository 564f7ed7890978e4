"""What is stored on disk: codes, scales, manifests and rank files."""
