"""Limits of the kernels that the memory estimate needs too, with no import of torch."""

# A stack of experts is dequantized whole only up to this size.
LARGEST_DEQUANTIZED_BYTES = 2**31
