"""A low-bit linear layer with LoRA: its GEMM kernels, and a PyTorch fallback."""
