"""The fused decoder layer, with a hand-written backward."""
