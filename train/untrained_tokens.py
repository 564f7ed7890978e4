"""Find the rows of the embedding and head that the data needs and the base model never learned.

Such a row, as of a chat template's reserved tokens, is near zero, near the mean, or all but the same as another's.
LoRA cannot reach it, so the model could never tell the token from its twins, and so never end its turn. No rank holds
a whole table: distances are taken between the rows' random projections, which each rank makes from its own partition.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing

import torch
from torch import Tensor

from loftshard.base.float64 import in_float64
from loftshard.data.batch import MicroBatch
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.format.layout import partition_range
from loftshard.model.head import Head
from loftshard.model.token_rows import embedding_scale
from loftshard.run.adapter import rows_name
from train.load import PartitionedModel
from train.zero.engine import Engine
from train.zero.partitions import Partitions

# Shares of the median row's distance from the mean. In SmolLM2 and GPT-2, unused tokens lie within 0.09 of a twin,
# and ordinary ones over 0.3 from any other. SmolLM2-Instruct's chat tokens have moved by only 0.17 and 0.2.
_NEAR, _SAME = 0.12, 0.01
_LEARNED_PROBABILITY = 0.7  # A token that had a twin could not pass a half.
_ENTRY_SIZE_AT_LR = 0.01  # the root mean square of a table whose rows learn at --lr itself
_SKETCH_WIDTH = 64  # which gives distances to about a tenth
_CHUNK_ELEMENTS = 2**22
_MOST_NAMED = 8


def untrained_token_rows(
    loaded: PartitionedModel,
    labels: Sequence[int],
    among_inputs: Callable[[Collection[int]], Iterable[int]],
    sample: Sequence[MicroBatch] = (),
) -> dict[str, list[int]]:
    """By table, the ids whose rows must be trained. Every rank calls this, and only rank 0's ids are read.

    `labels` are the data's distinct supervised ids. `among_inputs` gives those of some ids that occur at all.
    A token that the model already predicts in `sample` is left alone: some servers load no adapter with rows.
    A table that is trained whole gets rows too, where it can have them, since they need a far higher rate.
    """
    partitions = loaded.partitions
    model, world, whole = partitions.model, partitions.world, loaded.trainable.names
    name_of = {id(parameter): name for name, parameter in partitions.parameters.items()}
    embedding = name_of[id(model.causal_lm.get_input_embeddings().weight)]
    head = name_of[id(model.causal_lm.get_output_embeddings().weight)]
    added = set(partitions.folder.manifest.added_tokens.values())

    sketch = sketch_rows(partitions, head)
    alike = world.broadcast_json(untrained_rows(sketch, labels) if world.is_main else None)
    written = set(alike) - _predicted(loaded, alike, sample) | added.intersection(labels)
    sketch = sketch if head == embedding else sketch_rows(partitions, embedding)
    rows: dict[str, set[int]] = {head: written}
    if world.is_main:
        tokenizer = load_tokenizer(partitions.folder.path, model.options.trust_remote_code)
        used = {*labels, *among_inputs({*added, *tokenizer.added_tokens_decoder})}
        if model.images:  # Features take the place of this token's row.
            used.discard(model.images.vision.processor.token_id)
        # An instruction-tuned model tells its roles apart by rows that differ only a little.
        read = untrained_rows(sketch, sorted(used), _NEAR if written else _SAME)
        rows.setdefault(embedding, set()).update(read, added & used)
    causal_lm, options = model.causal_lm, model.options
    if embedding in whole and not embedding_scale(
        causal_lm.get_input_embeddings(), options.dtype, options.device
    ):
        rows.pop(embedding, None)
    if head in whole and not isinstance(causal_lm.get_output_embeddings(), Head):
        rows.pop(head, None)
    return world.broadcast_json({name: sorted(ids) for name, ids in rows.items() if ids})


def _predicted(loaded: PartitionedModel, ids: list[int], sample: Sequence[MicroBatch]) -> set[int]:
    """Those of `ids` that the model is sure of, at least once, where they are the label."""
    if not (ids and sample):
        return set()
    sure: set[int] = set()
    with closing(Engine(loaded.partitions, loaded.zero_config)) as engine, engine.evaluating() as forward:
        for batch in sample:
            sure.update(batch.targets[forward(batch).cpu() > math.log(_LEARNED_PROBABILITY)].tolist())
    counts = loaded.partitions.world.sum(*(each in sure for each in ids))
    return {each for each, count in zip(ids, counts, strict=True) if count}


def row_lr_scales(partitions: Partitions) -> dict[str, float]:
    """By parameter, how much faster than the adapter token rows learn. Every rank calls this, as the run starts.

    A new row must move by a good part of an ordinary row's size, and Adam's steps do not grow with that. SmolLM2-135M,
    whose entries are about 0.13, gave its stop token 5% after 32 steps at the adapter's rate, and 98% at ten times it.
    """
    scales = {}
    for table in sorted(partitions.token_rows):
        chunks = partitions.value(table).split(_CHUNK_ELEMENTS)
        (squares,) = partitions.world.sum(sum(in_float64(chunk).square().sum() for chunk in chunks))
        scales[rows_name(table)] = max(
            math.sqrt(squares / partitions.elements(table)) / _ENTRY_SIZE_AT_LR, 1.0
        )
    return scales


def sketch_rows(partitions: Partitions, name: str) -> Tensor:
    """A table's random projection [rows, _SKETCH_WIDTH], on every rank. A row may be cut between ranks."""
    world = partitions.world
    rows, width = partitions.folder.manifest.parameter_by_name[name].shape
    directions = torch.randn(width, _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0)).to(
        world.device
    )
    sketch = directions.new_zeros(rows, _SKETCH_WIDTH)
    spans = [partition_range(rows * width, r, world.world_size) for r in range(world.world_size)]
    held = spans[world.process_rank]
    own = _project(partitions.value(name)[: len(held)], held.start % width, directions)
    for source, span in enumerate(spans):
        if span:
            touched = sketch[span.start // width : -(-span.stop // width)]
            piece = own if source == world.process_rank else torch.empty_like(touched)
            world.broadcast(piece, source)
            touched += piece
    return sketch


def _project(flat: Tensor, skipped: int, directions: Tensor) -> Tensor:
    """`flat` starts `skipped` elements into a row. What its first and last rows lack counts as zero."""
    width = len(directions)
    step = max(_CHUNK_ELEMENTS // width, 1) * width
    pieces = [directions[:0]]
    for start in range(-skipped, len(flat), step):
        chunk, before = flat[max(start, 0) : start + step].to(directions), max(-start, 0)
        chunk = torch.nn.functional.pad(chunk, (before, -(before + len(chunk)) % width))
        pieces.append(chunk.view(-1, width) @ directions)
    return torch.cat(pieces)


def untrained_rows(table: Tensor, ids: Sequence[int], near: float = _NEAR) -> list[int]:
    """Those of `ids` whose rows lie near zero, near the mean or near another row."""
    mean = table.mean(0, keepdim=True)
    points = torch.cat([table, mean, torch.zeros_like(mean)]).sub_(mean)
    squares = points.square().sum(1)
    limit = near**2 * squares[:-2].median()
    found = []
    for chunk in torch.tensor(ids, dtype=torch.long, device=table.device).split(
        max(_CHUNK_ELEMENTS // len(points), 1)
    ):
        distances = torch.addmm(
            squares, points[chunk], points.T, alpha=-2
        )  # squared, less the row's own square
        distances.scatter_(1, chunk[:, None], torch.inf)
        found.append(chunk[distances.amin(1) + squares[chunk] <= limit])
    return torch.cat(found).tolist()


def token_names(partitions: Partitions) -> str:
    """Of the tokens whose rows are trained, special ones first."""
    tokenizer = load_tokenizer(partitions.folder.path, partitions.model.options.trust_remote_code)
    special, ids = (
        tokenizer.added_tokens_decoder,
        {each for ids in partitions.token_rows.values() for each in ids},
    )
    first = sorted(ids, key=lambda token: (token not in special, token))[:_MOST_NAMED]
    others = f" and {len(ids) - len(first):,} more" if len(ids) > len(first) else ""
    return ", ".join(map(repr, tokenizer.convert_ids_to_tokens(first))) + others
