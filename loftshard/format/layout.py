"""Where each matrix lies in its layer's two flat parameters, and how a parameter is partitioned over ranks.

Partitions follow ZeRO-3's rule: of n elements, rank r of W holds flat[r*k : (r+1)*k], where k = ceil(n / W),
padded with zeros. docs/format.md draws the layout.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from loftshard.format.codebook import Codebook

BIT_WIDTHS = (2, 3, 4, 8, 16)
BLOCK_SIZE = 64
SCALE_FORMATS = ("int8", "float32")
PACKED_ALIGNMENT_BYTES = 128
LORA_ALIGNMENT_ELEMENTS = 64


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class MatrixSpec:
    """One weight, always stored as [rows, columns] = [outputs, inputs]. Experts are stacked along the rows."""

    name: str  # the parameter's name in the transformers model
    rows: int
    columns: int
    bits: int
    codebook: Codebook | None  # None at 16 bits
    lora_rank: int
    lora_scale: float  # alpha / rank
    experts: int | None = None  # None for an ordinary matrix
    transposed: bool = False  # transformers keeps it as [inputs, outputs]
    block_size: int = BLOCK_SIZE
    scale_format: str = "int8"
    codes_offset: int = 0  # these three count bytes of the layer's `packed`
    block_scales_offset: int = 0
    row_scales_offset: int = 0
    lora_a_offset: int = 0  # these two count elements of the layer's `lora`
    lora_b_offset: int = 0

    @property
    def label(self) -> str:
        """The name that users see and match: a linear layer's module path."""
        return self.name.removesuffix(".weight")

    @property
    def quantized(self) -> bool:
        return self.bits < 16

    @property
    def stacked_rows(self) -> int:
        return self.rows * (self.experts or 1)

    @property
    def weight_count(self) -> int:
        return self.stacked_rows * self.columns

    @property
    def padded_columns(self) -> int:
        return round_up(self.columns, self.block_size) if self.quantized else self.columns

    @property
    def blocks_per_row(self) -> int:
        return self.padded_columns // self.block_size if self.quantized else 0

    @property
    def row_bytes(self) -> int:
        return self.padded_columns * self.bits // 8

    @property
    def codes_bytes(self) -> int:
        return self.stacked_rows * self.row_bytes

    @property
    def block_scales_bytes(self) -> int:
        return self.stacked_rows * self.blocks_per_row * (1 if self.scale_format == "int8" else 4)

    @property
    def row_scales_bytes(self) -> int:
        return self.stacked_rows * 4 if self.quantized and self.scale_format == "int8" else 0

    @property
    def stored_bytes(self) -> int:
        return self.codes_bytes + self.block_scales_bytes + self.row_scales_bytes

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stacked(self.rows, self.columns)

    @property
    def lora_a_shape(self) -> tuple[int, ...]:
        return self._stacked(self.lora_rank, self.columns)

    @property
    def lora_b_shape(self) -> tuple[int, ...]:
        return self._stacked(self.rows, self.lora_rank)

    @property
    def lora_a_elements(self) -> int:
        return (self.experts or 1) * self.lora_rank * self.columns

    @property
    def lora_b_elements(self) -> int:
        return self.stacked_rows * self.lora_rank

    def _stacked(self, *shape: int) -> tuple[int, ...]:
        return shape if self.experts is None else (self.experts, *shape)


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: a flat frozen parameter `packed` and, if any matrix has an adapter, a flat `lora`."""

    name: str  # the layer's module path
    matrices: tuple[MatrixSpec, ...]
    packed_bytes: int
    lora_elements: int

    @property
    def packed_name(self) -> str:
        return f"{self.name}.packed"

    @property
    def lora_name(self) -> str:
        return f"{self.name}.lora"


def lay_out(name: str, matrices: Sequence[MatrixSpec]) -> LayerSpec:
    """Give each matrix its offsets.

    Segments of one kind lie side by side: all codes, all block scales, all row scales; all A, then all B.
    So neighbours such as q, k and v can be read as one taller matrix, with no copy.
    """
    placed = list(matrices)

    def place(segments: Sequence[str], unit: str, alignment: int) -> int:
        end = 0
        for segment in segments:
            for index, matrix in enumerate(placed):
                placed[index] = replace(matrix, **{f"{segment}_offset": end})  # type: ignore[arg-type]
                end = round_up(end + getattr(matrix, f"{segment}_{unit}"), alignment)
        return end

    packed_bytes = place(("codes", "block_scales", "row_scales"), "bytes", PACKED_ALIGNMENT_BYTES)
    lora_elements = place(("lora_a", "lora_b"), "elements", LORA_ALIGNMENT_ELEMENTS)
    return LayerSpec(name, tuple(placed), packed_bytes, lora_elements)


def partition_size(elements: int, world_size: int) -> int:
    return -(-elements // world_size)


def partition_range(elements: int, process_rank: int, world_size: int) -> range:
    """The elements that a rank holds, without its padding."""
    size = partition_size(elements, world_size)
    return range(min(process_rank * size, elements), min((process_rank + 1) * size, elements))


def overlapping_ranks(
    parameter_sizes: Iterable[int], process_rank: int, world_size: int, stored_world_size: int
) -> list[int]:
    """The ranks of shards for `stored_world_size` whose files hold part of a rank's partitions; at least one."""
    found: set[int] = set()
    for elements in parameter_sizes:
        if own := partition_range(elements, process_rank, world_size):
            size = partition_size(elements, stored_world_size)
            found.update(range(own[0] // size, own[-1] // size + 1))
    return sorted(found) or [process_rank % stored_world_size]


def rank_file_name(process_rank: int, world_size: int) -> str:
    return f"rank-{process_rank:05d}-of-{world_size:05d}.safetensors"
