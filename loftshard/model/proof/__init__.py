"""Kernels prove themselves on the user's GPU: before their first use, they must give plain PyTorch's results.

Each process checks its own GPU, on random values and with no collective call, so ranks stay in step whatever they find.
"""
