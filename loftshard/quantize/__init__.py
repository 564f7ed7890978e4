"""Stage one: quantize a model to low-bit codes Q, and initialize LoRA's A and B to correct them.

`driver` runs it from end to end, `layers` one decoder layer at a time, and `solver` one matrix at a time.
"""
