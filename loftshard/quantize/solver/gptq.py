"""GPTQ (arXiv 2210.17323), with activation ordering and a search for each block's scale.

With the Hessian H = LLᵀ the proxy loss is ‖EL‖², and column j of EL involves only the errors of columns j and
later. So the columns are rounded from last to first, each aiming at the value that cancels the errors so far.
That equals the paper's update, and needs no inverse of H.

A block's best scale cannot be known beforehand, because error feedback moves the weights that it must cover.
So each block is rounded under several scales at once, and every row keeps the one with the least loss.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from loftshard.format.codebook import NF4
from loftshard.format.codes import row_scales_for
from loftshard.format.layout import BLOCK_SIZE, MatrixSpec
from loftshard.quantize.solver.hessian import Hessian, cholesky, times_hessian
from loftshard.quantize.solver.rtn import CELLS, LookupTable, Quantized, as_stored, from_codes, lookup_table

BlockSolver = Callable[[Tensor, Tensor, Tensor, LookupTable], tuple[Tensor, Tensor]]

# The scales to try, as multiples of the block's largest weight, sign included. Fewer levels want more
# clipping. Twice as many candidates gained under 2% on held-out activations.
_CANDIDATES = {
    2: (0.5, 0.58, 0.66, 0.75, 0.86, -0.52, -0.64, -0.78),
    3: (0.7, 0.77, 0.84, 0.92, 1.01, -0.72, -0.83, -0.95),
    4: (0.88, 0.94, 1.0, 1.06, 1.12, -0.88, -0.96, -1.04),
    8: (0.99, 1.01, 1.03, 1.05, -0.98, -1.0, -1.02, -1.04),
}
_HEADROOM = 1.5  # error feedback can carry a block's scale above the row's largest weight
_OUTLIER_RATIO = 1000  # an outlier channel's entry on H's diagonal, over the median
_FREE_DIRECTION_DAMPING = (
    0.1  # of H's damping; with none, feedback would push weights out of the codebook's range
)
_STRIDE = 8  # columns between GEMMs, which are far quicker than feeding back one column at a time


@dataclass(frozen=True)
class ScaleSearch:
    """What differs between formats: which scales to try for a block, and which can be stored."""

    trials: Callable[[Tensor, Tensor], Tensor]  # its extremes [batch, rows, 1] -> [batch, rows, trials]
    as_stored: Callable[[Tensor], Tensor]  # the nearest scales that the format holds, in float32


def gptq(
    weight: Tensor, spec: MatrixSpec, hessian: Hessian, free: Tensor | None = None, outliers: int = 0
) -> Quantized:
    """Quantize `weight` [batch, rows, columns]. Error along the rows of `free` costs nothing: B will absorb it.

    Up to `outliers` outlier channels count for less than they do in the Hessian.
    """
    assert spec.codebook is not None
    row_scales = None
    if spec.scale_format == "int8":
        row_scales = row_scales_for(_HEADROOM * torch.linalg.vector_norm(weight, float("inf"), dim=-1))
    candidates = torch.tensor(_CANDIDATES[spec.bits], device=weight.device)
    search = ScaleSearch(
        lambda low, high: torch.where(high > -low, high, low) * candidates,
        partial(as_stored, row_scales=row_scales),
    )
    codes, scales = gptq_codes(weight, spec, hessian, search, free, outliers)
    return from_codes(codes, scales, row_scales, lookup_table(spec.codebook, weight.device), spec)


def gptq_codes(
    weight: Tensor,
    spec: MatrixSpec,
    hessian: Hessian,
    search: ScaleSearch,
    free: Tensor | None = None,
    outliers: int = 0,
) -> tuple[Tensor, Tensor]:
    """uint8 codes [batch, rows, padded columns] and float32 scales [batch, rows, blocks], not yet packed."""
    assert spec.codebook is not None
    size, table = spec.block_size, lookup_table(spec.codebook, weight.device)
    solve_block, _ = _block_solver(weight.device)
    order, factor = _factorize(hessian, free, spec, outliers)

    # [batch, columns, rows] in the order of rounding. A finished block's weights give way to its errors.
    work = _padded(weight, spec).mT.gather(1, order.unsqueeze(-1).expand(-1, -1, weight.shape[1]))
    codes = torch.empty_like(work, dtype=torch.uint8)
    scales = work.new_empty(len(work), work.shape[2], spec.blocks_per_row)
    for number in reversed(range(spec.blocks_per_row)):
        block, done = slice(number * size, (number + 1) * size), slice((number + 1) * size, None)
        own = factor[:, block, block].mT
        carried = factor[:, done, block].mT @ work[:, done]
        target = work[:, block] + torch.linalg.solve_triangular(own, carried, upper=True)
        low, high = target.aminmax(dim=1)
        trials = search.as_stored(search.trials(low.unsqueeze(-1), high.unsqueeze(-1)))
        levels = _best_trial(*solve_block(target, own, trials.mT.contiguous(), table))
        # With the codes fixed, the best scale follows by least squares.
        reached = own @ levels
        best = (reached * (own @ target)).sum(1) / reached.square().sum(1).clamp(min=1e-30)
        scale = search.as_stored(best.unsqueeze(-1))
        work[:, block].addcmul_(levels, scale.mT, value=-1)
        codes[:, block], scales[..., number : number + 1] = table.codes(levels), scale
    del work, factor

    places = order.argsort(-1)
    codes = codes.gather(1, places.unsqueeze(-1).expand_as(codes)).mT.contiguous()
    return codes, scales.gather(2, (places[:, None, ::size] // size).expand_as(scales))


def gptq_block_torch(
    target: Tensor, upper: Tensor, scales: Tensor, table: LookupTable
) -> tuple[Tensor, Tensor]:
    """GPTQ's inner loop: round one block's columns in turn, under several candidate scales at once.

    It lowers ‖upper @ (target − values × scale)‖² for `target` [batch, size, rows], triangular `upper`
    [batch, size, size] and each of `scales` [batch, trials, rows]. Returns the codebook values
    [batch, size, trials, rows] and their losses [batch, trials, rows].
    """
    batch, size, rows = target.shape
    pivots = upper.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
    feedback = upper / pivots
    scales = torch.where(scales == 0, 1e-30, scales)
    # In units of each trial's scale: [batch, size, trials × rows].
    wanted = (target.unsqueeze(2) / scales.unsqueeze(1)).clamp_(-1e6, 1e6).flatten(2)
    aims, errors = wanted.clone(), torch.empty_like(wanted)
    values = torch.empty_like(wanted)
    middle = torch.tensor(float(CELLS), device=target.device)
    for stop in range(size, 0, -_STRIDE):
        start = stop - _STRIDE
        aims[:, start:stop].baddbmm_(feedback[:, start:stop, stop:], errors[:, stop:])
        for column in reversed(range(start, stop)):
            cells = torch.add(middle, aims[:, column], alpha=CELLS).clamp_(0, 2 * CELLS - 1).int()
            values[:, column] = table.cell_values.index_select(0, cells.view(-1)).view(batch, -1)
            error = torch.sub(wanted[:, column], values[:, column], out=errors[:, column])
            aims[:, start:column].addcmul_(feedback[:, start:column, column, None], error.unsqueeze(1))
    losses = (pivots.mT.square() @ aims.sub_(values).square_()).view_as(scales) * scales.square()
    return values.view(batch, size, -1, rows), losses


def triton_failure(device: torch.device) -> str | None:
    """Why this GPU cannot run the inner loop in Triton. None if it can, or if `device` is no GPU."""
    return _block_solver(device)[1]


@cache
def _block_solver(device: torch.device) -> tuple[BlockSolver, str | None]:
    """The Triton kernel where it works: in PyTorch, launching the loop's small steps takes most of the time."""
    if device.type not in ("cuda", "xpu"):
        return gptq_block_torch, None
    try:
        from loftshard.quantize.solver.gptq_triton import gptq_block_triton

        ones = torch.ones(1, BLOCK_SIZE, BLOCK_SIZE, device=device)
        gptq_block_triton(ones, ones, ones, lookup_table(NF4, device))
    except Exception as error:  # Triton is absent, or it has no C compiler for its launcher.
        return gptq_block_torch, f"{type(error).__name__}: {error}"
    return gptq_block_triton, None


def _best_trial(values: Tensor, losses: Tensor) -> Tensor:
    """[batch, size, rows]: of an inner loop's results, each row's values under its best scale."""
    batch, size, _, rows = values.shape
    return values.gather(2, losses.min(1).indices.view(batch, 1, 1, rows).expand(-1, size, -1, -1)).squeeze(2)


def _factorize(
    hessian: Hessian, free: Tensor | None, spec: MatrixSpec, outliers: int
) -> tuple[Tensor, Tensor]:
    """The order of the columns, and the Cholesky factor in that order of H less its free directions."""
    extra = spec.padded_columns - spec.columns
    absorbed = _absorbed(hessian, free)
    gains = _outlier_gains(hessian, outliers) if outliers else None
    # Activation ordering: the columns with the largest diagonal go last, and so are rounded first, while most
    # others are left to make up for them. A block's columns stay together, since they share a scale.
    diagonal = pad(hessian.diagonal - absorbed.square().sum(1), (0, extra)).unflatten(
        -1, (-1, spec.block_size)
    )
    blocks = diagonal.sum(-1).argsort(dim=-1, stable=True).unsqueeze(-1)
    within = diagonal.gather(1, blocks.expand_as(diagonal)).argsort(dim=-1, stable=True)
    order = (blocks * spec.block_size + within).flatten(1)
    absorbed = pad(absorbed, (0, extra)).gather(2, order.unsqueeze(1).expand(-1, absorbed.shape[1], -1))

    def build() -> Tensor:
        padded = pad(hessian.matrix, (0, extra, 0, extra)) if extra else hessian.matrix
        ordered = torch.empty_like(padded)
        for target, source, columns in zip(ordered, padded, order, strict=True):
            for piece, rows in zip(target.split(2048), columns.split(2048), strict=True):
                torch.index_select(source[rows], 1, columns, out=piece)
        if gains is not None:
            along = pad(gains, (0, extra)).gather(1, order)
            ordered.mul_(along.unsqueeze(1)).mul_(along.unsqueeze(2))
        return ordered.baddbmm_(absorbed.mT, absorbed, alpha=-1)

    # Padding is never multiplied, so it gets next to no weight.
    damping = hessian.damping if gains is None else hessian.damping * gains.square()
    boost = pad(_FREE_DIRECTION_DAMPING * damping, (0, extra), value=1e-12)
    return order, cholesky(build, boost.gather(1, order))


def _outlier_gains(hessian: Hessian, most: int) -> Tensor:
    """[batch, columns]: factors that bring up to `most` outlier channels down, and are 1 for the others."""
    diagonal = hessian.diagonal
    ceiling = torch.maximum(
        _OUTLIER_RATIO * diagonal.quantile(0.5, dim=-1), diagonal.topk(most + 1).values[:, -1]
    )
    return (ceiling.unsqueeze(-1) / diagonal).clamp(max=1).sqrt()


def _absorbed(hessian: Hessian, free: Tensor | None) -> Tensor:
    """Z such that H − ZᵀZ is the Hessian once B is solved for: the Schur complement H − HAᵀ(AHAᵀ)⁻¹AH."""
    if free is None:
        return hessian.matrix[:, :0]
    product = times_hessian(free, hessian).double()
    gram = product @ free.double().mT
    factor = cholesky(gram.clone, 1e-6 * gram.diagonal(dim1=-2, dim2=-1))
    return torch.linalg.solve_triangular(factor, product, upper=False).float()


def _padded(weight: Tensor, spec: MatrixSpec) -> Tensor:
    extra = spec.padded_columns - spec.columns
    return pad(weight, (0, extra)) if extra else weight
