"""The solver: one weight matrix in, codes and LoRA factors out. It does no I/O."""
