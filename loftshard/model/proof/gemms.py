"""Check a dense low-bit GEMM, with its adapter and both ways, against the dequantized matrix."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import PackedMatrix, view_lora, view_matrix
from loftshard.kernels import hopper
from loftshard.kernels.dispatch import EightBit, triton_reads
from loftshard.kernels.linear.projection import Projection, projection_for
from loftshard.kernels.linear.torch_path import dequantize_portable
from loftshard.model.proof import verdicts
from loftshard.model.proof.verdicts import beyond, difference, give_up, verdict

# One count for each kernel and tile that a GEMM may choose, and none that fills its last tile.
TOKEN_COUNTS = (3, 29, 61, 93, 125, 157, 189, 221, 253, 2045)
_WEIGHTS_AT_ONCE = 2**24
_FEWEST_VALUES = 32


def limit(dtype: torch.dtype, eight_bit: EightBit | None) -> float:
    """Four or five times the `difference` that rounding leaves in one GEMM."""
    return {"fp8": 0.2, "int8": 0.06, None: 0.025 if dtype.itemsize == 2 else 0.005}[eight_bit]


def proven_projection(
    specs: Sequence[MatrixSpec], packed: Tensor, dtype: torch.dtype, eight_bit: EightBit | None
) -> Projection:
    """`projection_for`, with the fastest kernels that pass. `packed` is the layer's, and must be gathered."""
    device = packed.device

    def check() -> str | None:
        projection = projection_for(specs, device, dtype, eight_bit)
        return beyond(_differences(projection, packed, dtype), limit(dtype, eight_bit))

    subject = repr(([replace(spec, name="") for spec in specs], dtype, eight_bit))
    while verdicts.proves_on(device) and triton_reads(specs[0], device):
        if not (failure := verdict(device, subject, check)):
            break
        joined = replace(specs[0], rows=sum(spec.rows for spec in specs))
        takes = hopper.multiplies_integers if eight_bit == "int8" else hopper.serves
        kernels = "hopper" if eight_bit != "fp8" and takes(joined, device, dtype) else "triton"
        give_up(kernels, f"the {joined.rows}×{joined.columns} low-bit GEMM", failure)  # type: ignore[arg-type]
    return projection_for(specs, device, dtype, eight_bit)


def plain_product(x: Tensor, packed: Tensor, spec: MatrixSpec, backward: bool) -> Tensor:
    """x Qᵀ, or x Q for `backward`, with a few rows of Q dequantized at a time."""
    pieces, step = vars(view_matrix(packed, spec)).values(), max(_WEIGHTS_AT_ONCE // spec.columns, 1)
    total = (
        x.new_zeros((len(x), spec.columns), dtype=torch.float32)
        if backward
        else x.new_empty((len(x), spec.rows))
    )
    for rows in (slice(start, start + step) for start in range(0, spec.rows, step)):
        some = PackedMatrix(*(piece if piece is None else piece[rows] for piece in pieces))  # type: ignore[arg-type]
        weight = dequantize_portable(some, spec, x.dtype)
        if backward:
            total += x[:, rows] @ weight
        else:
            total[:, rows] = x @ weight.T
    return total.to(x.dtype)


@torch.no_grad()
def _differences(projection: Projection, packed: Tensor, dtype: torch.dtype) -> dict[str, float]:
    spec, part_rows = projection.spec, projection.part_rows
    generator = torch.Generator(packed.device).manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=dtype, device=packed.device)

    x, dy = draw(max(TOKEN_COUNTS), spec.columns), draw(max(TOKEN_COUNTS), spec.rows)
    y, dx = plain_product(x, packed, spec, False), plain_product(dy, packed, spec, True)
    factors, lora_rank, scale = None, spec.lora_rank, spec.lora_scale
    if lora_rank:
        size = (
            float(y[:3].float().square().mean().sqrt()) / 2
        )  # so that neither term hides in the other's rounding
        a = draw(len(part_rows) * lora_rank, spec.columns) / spec.columns**0.5
        factors = a, draw(spec.rows, lora_rank) * (size / scale / lora_rank**0.5)
        xas, dys, bs = (
            (scale * x @ a.T).split(lora_rank, 1),
            dy.split(part_rows, 1),
            factors[1].split(part_rows),
        )
        dyb = scale * torch.cat([part @ b for part, b in zip(dys, bs, strict=True)], 1)
        for part, xa, b in zip(y.split(part_rows, 1), xas, bs, strict=True):
            part.addmm_(xa, b.T)
        dx.addmm_(dyb, a)

    found = {}
    for count in TOKEN_COUNTS:
        ours, own_xa = projection.forward(x[:count], packed, factors)
        found[f"its output at {count} tokens"] = difference(ours, y[:count])
        ours, own_dyb = projection.input_gradient(dy[:count], packed, factors)
        found[f"its input's gradient at {count} tokens"] = difference(ours, dx[:count])
        if factors:
            da, db = torch.empty_like(factors[0]), torch.empty_like(factors[1])
            projection.factor_gradients(x[:count], dy[:count], factors, own_xa, own_dyb, (da, db))
            right_db = torch.cat([part[:count].T @ xa[:count] for part, xa in zip(dys, xas, strict=True)])
            found[f"A's gradient at {count} tokens"] = difference(da, dyb[:count].T @ x[:count])
            found[f"B's gradient at {count} tokens"] = difference(db, right_db)
    return found


def lora_differences(
    specs: Iterable[MatrixSpec], found: Tensor, expected: Tensor, tokens: int
) -> dict[str, float]:
    """Between two gradients of a layer's flat `lora`, for each factor of these matrices.

    A gate's B may have only a few values, whose sums can nearly cancel by chance. Its A sees the same `dy`.
    """
    return {
        f"the gradient of {spec.label.rpartition('.')[2]}'s {name} at {tokens} tokens": difference(*pair)
        for spec in specs
        if spec.lora_rank
        for name, *pair in zip("AB", view_lora(found, spec), view_lora(expected, spec), strict=True)
        if pair[0].numel() >= _FEWEST_VALUES
    }
