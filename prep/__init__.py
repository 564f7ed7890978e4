"""Stages one and two: quantize a model once, then cut it into one file per rank."""
