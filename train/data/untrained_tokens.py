"""Warn of supervised tokens that the base model never learned, as with the reserved tokens of a chat template.

Such a token's row is near zero, near the mean, or all but the same as another's. LoRA cannot reach those rows,
so the model could never tell the token from its twins. No rank holds a whole table: distances are taken between
the rows' random projections, which each rank makes from its own partition.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from loftshard.base.console import warn
from loftshard.data.tokenize.store import TokenizedData
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.format.layout import partition_range
from train.zero.partitions import Partitions

# As a share of the median row's distance from the mean. In SmolLM2 and GPT-2, unused tokens lie within 0.09
# of a twin, and ordinary ones over 0.3 from any other.
_NEAR = 0.12
_SKETCH_WIDTH = 64  # which gives distances to about a tenth
_CHUNK_ELEMENTS = 2**22
_MOST_NAMED = 8


def warn_of_untrained_tokens(partitions: Partitions, data: TokenizedData) -> None:
    """Every rank calls this. A table that the run trains is not looked at."""
    model, world = partitions.model, partitions.world
    name_of = {id(parameter): name for name, parameter in partitions.parameters.items()}
    embedding = name_of[id(model.causal_lm.get_input_embeddings().weight)]
    head = name_of[id(model.causal_lm.get_output_embeddings().weight)]
    tables = {head: ("head row", "--train-head"), embedding: ("embedding", "--train-embeddings")}
    supervised = data.supervised_token_ids() if world.is_main else []
    added = set(partitions.folder.manifest.added_tokens.values())
    for name, (kind, flag) in tables.items():
        if name in model.options.trained:
            continue
        # An embedding matters wherever its token occurs, and a head row where the token must be predicted.
        used = data.ids_among(added) if name == embedding and world.is_main else sorted(added & {*supervised})
        if used:
            warn(
                f"The data uses {len(used):,} token(s) from --add-tokens, whose {kind} has never been trained: "
                f"{_names(partitions, used)}. LoRA cannot change such rows. Pass {flag}."
            )
        sketch = sketch_rows(partitions, name)
        if (own := [token for token in supervised if token not in added]) and (
            found := untrained_rows(sketch, own)
        ):
            warn(
                f"The {kind} looks untrained for {len(found):,} supervised token(s): {_names(partitions, found)}. "
                f"LoRA alone cannot teach the model such tokens. Pass {flag}, or start from a model that knows them."
            )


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


def untrained_rows(table: Tensor, ids: Sequence[int]) -> list[int]:
    """Those of `ids` whose rows lie near zero, near the mean or near another row."""
    mean = table.mean(0, keepdim=True)
    points = torch.cat([table, mean, torch.zeros_like(mean)]).sub_(mean)
    squares = points.square().sum(1)
    limit = _NEAR**2 * squares[:-2].median()
    found = []
    for chunk in torch.tensor(ids, device=table.device).split(max(_CHUNK_ELEMENTS // len(points), 1)):
        distances = torch.addmm(
            squares, points[chunk], points.T, alpha=-2
        )  # squared, less the row's own square
        distances.scatter_(1, chunk[:, None], torch.inf)
        found.append(chunk[distances.amin(1) + squares[chunk] <= limit])
    return torch.cat(found).tolist()


def _names(partitions: Partitions, ids: list[int]) -> str:
    tokenizer = load_tokenizer(partitions.folder.path, partitions.model.options.trust_remote_code)
    ids = sorted(ids, key=lambda token: token not in tokenizer.added_tokens_decoder)
    named = [f"{tokenizer.convert_ids_to_tokens(token)!r} (id {token})" for token in ids[:_MOST_NAMED]]
    return ", ".join(named) + (" and others" if ids[_MOST_NAMED:] else "")
