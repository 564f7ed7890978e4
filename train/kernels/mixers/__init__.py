"""The short convolution and the gated delta rule of hybrid layers, over packed examples."""
