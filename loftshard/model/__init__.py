"""A transformers model whose decoder layers compute on quantized weights."""
