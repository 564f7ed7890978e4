"""The frozen GEMMs in INT8, with both operands rotated so that neither has outliers."""
