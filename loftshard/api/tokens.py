"""What a program trains on must be what its export loads: the same ids, and rows that can learn the tokens it needs."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch

from loftshard.data.tokenize.tokenizer import PROBE, load_tokenizer
from train.zero.partitions import Partitions

_SCANNED_EXAMPLES = 1024


def shards_tokenizer(partitions: Partitions) -> Any:
    return load_tokenizer(partitions.folder.path, partitions.model.options.trust_remote_code)


def spells_alike(given: Any, own: Any, texts: Sequence[str] = (PROBE, f" {PROBE}")) -> bool:
    """`AutoTokenizer` may rebuild a tokenizer, and drop rules of its tokenizer.json."""
    first, second = (
        each(list(texts), add_special_tokens=False, verbose=False)["input_ids"] for each in (given, own)
    )
    return first == second


def first_examples(trainer: Any) -> tuple[list[list[int]], set[int]]:
    """The ids of the first examples of a Trainer's data, and those that may be labels."""
    examples, labels = list[list[int]](), set[int]()
    for batch in _batches(trainer):
        own = {name: each for name, each in batch.items() if isinstance(each, torch.Tensor)}
        rows = [
            row[seen.bool()].tolist()
            for name, ids in own.items()
            if name.endswith("input_ids")
            for row, seen in zip(
                ids, own.get(name.replace("input_ids", "attention_mask"), ids >= 0), strict=True
            )
        ]
        examples += rows
        labels.update(own["labels"].flatten().tolist() if "labels" in own else chain(*rows))
    return examples, labels - {-100}


def _batches(trainer: Any) -> Iterator[Any]:
    """Through the Trainer's own loader, which drops the columns that its collator cannot take."""
    loader = trainer.get_train_dataloader()
    if hasattr(loader.dataset, "__len__"):  # A stream may not start again.
        rows = (loader.dataset[index] for index in range(min(len(loader.dataset), _SCANNED_EXAMPLES)))
        while some := list(islice(rows, trainer.args.per_device_train_batch_size)):
            yield loader.collate_fn(some)
