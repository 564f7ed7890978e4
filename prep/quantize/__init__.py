"""Fit low-bit codes Q and LoRA's A and B to full-precision weights."""
