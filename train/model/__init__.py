"""A transformers model whose decoder layers compute on packed weights."""
