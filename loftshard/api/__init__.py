"""The public Python API, over `prep` and `train`."""
