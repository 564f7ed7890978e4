"""Answers from the quantized model, in one process: `train generate` and `train eval --generate`."""
