"""Products with packed weights: Triton kernels, the PyTorch path and the autograd function."""
