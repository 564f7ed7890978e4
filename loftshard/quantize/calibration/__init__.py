"""Calibration: run sample tokens through the model and collect each matrix's Hessian."""
