"""The short convolution and the gated delta rule of hybrid layers, over packed examples or a prefix tree."""

WIDEST_KEY = 128  # of the gated delta rule, whose state stays in registers
