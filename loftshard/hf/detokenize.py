"""Token ids to the text that they stand for."""

from typing import Any


def detokenize(tokenizer: Any, ids: Any) -> str:
    """Keeps every space. A tokenizer's config may ask transformers to drop those before punctuation."""
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
