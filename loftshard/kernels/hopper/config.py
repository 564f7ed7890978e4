"""The variants of gemm.cu and round.cu: what is fixed when they are compiled. A matrix's sizes are not."""

from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parent
# As in layout.cuh.
THREADS, OUTPUTS, STAGE_DEPTH = 384, 128, 128


@dataclass(frozen=True)
class TileConfig:
    sizes: tuple[int, ...]  # A tile is computed at the smallest of these that holds its tokens.
    cluster: int  # blocks that share their loads of x
    x_stages: int
    weight_stages: int
    box: int  # tokens in one TMA copy
    source: str = "gemm.cu"
    function: str = "lowbit_gemm"

    @property
    def outputs(self) -> int:
        """Of one worker's tile."""
        return OUTPUTS * self.cluster


# Sharing x gains a tenth on a large matrix, and nothing on experts. Each size adds most of a second of compiling.
# With more stages of weights, every block's first one waits behind the others' later ones.
FEW_TOKENS = TileConfig((16, 32, 64), 1, 8, 6, 16)
MANY_TOKENS = TileConfig((96, 128, 160, 192, 224, 256), 2, 5, 4, 32)
MANY_PAIRS = TileConfig((64, 96, 128, 144, 160, 192, 224, 256), 1, 5, 4, 32)
INTEGERS = TileConfig((128, 192, 256), 2, 4, 3, 32)
ROUNDING = TileConfig((64,), 1, 3, 8, 16, "round.cu", "round_weights")


@dataclass(frozen=True)
class Variant:
    tiles: TileConfig
    bits: int  # 8 is for integers that are already rounded, and not for stored codes
    int8_scales: bool
    backward: bool
    lora_mmas: int  # LoRA's rank is taken 16 times this many at a time
    grouped: bool = False  # over experts

    @property
    def shared_bytes(self) -> int:
        tiles = self.tiles
        panel, table = OUTPUTS * 2 * (8 * self.bits + 2), 4**self.bits * 128
        if self.bits == 8:
            panel, table = OUTPUTS * 2 * STAGE_DEPTH, 0
        return tiles.x_stages * tiles.sizes[-1] * 128 + tiles.weight_stages * panel + table + 768

    def sources(self) -> dict[str, str]:
        """By name. The first is the one to compile."""
        tiles = self.tiles
        macros = {
            "BITS": self.bits,
            "INT8_SCALES": int(self.int8_scales),
            "BACKWARD": int(self.backward),
            "GROUPED": int(self.grouped),
            "ROUNDING": int(tiles.source == ROUNDING.source),
            "LORA_MMAS": self.lora_mmas,
            "TILE_SIZES": ", ".join(map(str, tiles.sizes)),
            "MOST_TOKENS": tiles.sizes[-1],
            "CLUSTER": tiles.cluster,
            "X_STAGES": tiles.x_stages,
            "WEIGHT_STAGES": tiles.weight_stages,
            "BOX": tiles.box,
            "SHARED_BYTES": self.shared_bytes,
        }
        main = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        main += f'#include "{tiles.source}"\n'
        mmas = "".join(
            _mma(size, in_int8) for size in tiles.sizes for in_int8 in sorted({False, self.bits == 8})
        )
        stored = {path.name: path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*.cu*"))}
        return {"variant.cu": main, "mma.cuh": mmas, **stored}


def _mma(size: int, in_int8: bool) -> str:
    numbers = [f"%{index}" for index in range(size // 2 + 5)]
    kind, options = ("k32.s32.s8.s8", "1") if in_int8 else ("k16.f32.bf16.bf16", "1, 1, 1, 0")
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{size}{kind} "
        f"{{{', '.join(numbers[:-5])}}}, {{{', '.join(numbers[-5:-1])}}}, {numbers[-1]}, {options};"
    )
    operand = '"+r"(reinterpret_cast<int*>(sums)[{}])' if in_int8 else '"+f"(sums[{}])'
    sums = ", ".join(map(operand.format, range(size // 2)))
    weights = ", ".join(f'"r"(weights[{index}])' for index in range(4))
    return (
        f"template <> DEVICE void mma<{size}, {int(in_int8)}>(float* sums, const u32* weights, u64 tile) {{\n"
        f'  asm volatile("{instruction}" : {sums} : {weights}, "l"(tile));\n}}\n'
    )
