"""The quantization algorithms. Tensors in, tensors out: no I/O, no model and no command-line settings."""
