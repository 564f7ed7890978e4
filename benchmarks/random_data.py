"""Training data of random letters, for the tokenizer of random shards."""

import json
import random
import string
from pathlib import Path


def write_data(
    path: Path, length: int, example_length: int | None = None, pairs: bool = False, rows: int = 1
) -> str:
    """Texts that fill rows of `length` tokens exactly, or that vary around `example_length`.

    As `pairs`, they have a prompt of one token, and so as many labels. Their number is a multiple of a step's `rows`.
    """
    draw = random.Random(0)
    sizes = [
        draw.randint(example_length // 4, example_length * 7 // 4) if example_length else length
        for _ in range(-(-100 // rows) * rows)
    ]
    # One token a letter, and one to end the text.
    texts = ["".join(draw.choices(string.ascii_letters, k=size - 1)) for size in sizes]
    records = [{"text": text} for text in texts]
    if pairs:
        records = [{"prompt": text[0], "chosen": text[1:], "rejected": text[:0:-1]} for text in texts]
    path.write_text("".join(json.dumps(row) + "\n" for row in records))
    return str(path)
