"""MoE: grouped GEMMs over stacked low-bit experts."""
