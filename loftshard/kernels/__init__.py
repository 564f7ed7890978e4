"""GEMMs on low-bit weights, and the other kernels of a layer: in Triton, with PyTorch fallbacks."""
