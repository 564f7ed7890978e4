"""The variants of gemm.cu: what is fixed when it is compiled. A matrix's sizes are not."""

from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parent
STAGE_DEPTH = 128  # as in layout.cuh


@dataclass(frozen=True)
class TileConfig:
    sizes: tuple[int, ...]  # A tile is computed at the smallest of these that holds its tokens.
    warpgroups: int  # of 64 outputs each
    cluster: int  # blocks that share their loads of x
    x_stages: int
    weight_stages: int
    box: int  # tokens in one TMA copy
    early: bool = True

    @property
    def outputs(self) -> int:
        """Of one worker's tile."""
        return 64 * self.warpgroups * self.cluster


FEW_TOKENS = TileConfig((16, 32, 64), 4, 1, 8, 6, 16)
MANY_TOKENS = TileConfig((64, 96, 128, 160, 192, 224, 256), 2, 2, 5, 4, 32)
MANY_PAIRS = TileConfig((64, 96, 128, 144, 160, 192, 224, 256), 2, 1, 5, 4, 32)

# Of a consumer's thread and of a producer's, by the number of consumer warpgroups. Together they have all there are.
_REGISTERS = {2: (232, 40), 4: (104, 64)}


@dataclass(frozen=True)
class Variant:
    tiles: TileConfig
    bits: int
    int8_scales: bool
    backward: bool
    lora_mmas: int  # LoRA's rank is taken 16 times this many at a time
    grouped: bool = False  # over experts

    @property
    def threads(self) -> int:
        return 128 * (self.tiles.warpgroups + 1)

    @property
    def shared_bytes(self) -> int:
        tiles = self.tiles
        panel = 2 * tiles.warpgroups * 64 * (8 * self.bits + 2)
        return tiles.x_stages * tiles.sizes[-1] * 128 + tiles.weight_stages * panel + 4**self.bits * 128 + 768

    def sources(self) -> dict[str, str]:
        """By name. The first is the one to compile."""
        tiles = self.tiles
        consumer, producer = _REGISTERS[tiles.warpgroups]
        macros = {
            "BITS": self.bits,
            "INT8_SCALES": int(self.int8_scales),
            "BACKWARD": int(self.backward),
            "GROUPED": int(self.grouped),
            "EARLY": int(tiles.early),
            "LORA_MMAS": self.lora_mmas,
            "TILE_SIZES": ", ".join(map(str, tiles.sizes)),
            "MOST_TOKENS": tiles.sizes[-1],
            "GRAIN": 16,
            "WARPGROUPS": tiles.warpgroups,
            "CLUSTER": tiles.cluster,
            "X_STAGES": tiles.x_stages,
            "WEIGHT_STAGES": tiles.weight_stages,
            "BOX": tiles.box,
            "CONSUMER_REGISTERS": consumer,
            "PRODUCER_REGISTERS": producer,
            "SHARED_BYTES": self.shared_bytes,
        }
        main = "".join(f"#define {name} {value}\n" for name, value in macros.items()) + '#include "gemm.cu"\n'
        stored = {path.name: path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*.cu*"))}
        return {"variant.cu": main, "mma.cuh": "".join(map(_mma, tiles.sizes)), **stored}


def _mma(size: int) -> str:
    numbers = [f"%{index}" for index in range(size // 2 + 5)]
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{size}k16.f32.bf16.bf16 "
        f"{{{', '.join(numbers[:-5])}}}, {{{', '.join(numbers[-5:-1])}}}, {numbers[-1]}, 1, 1, 1, 0;"
    )
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(size // 2))
    weights = ", ".join(f'"r"(weights[{index}])' for index in range(4))
    return (
        f"template <> DEVICE void mma<{size}>(float* sums, const u32* weights, u64 tile) {{\n"
        f'  asm volatile("{instruction}" : {sums} : {weights}, "l"(tile));\n}}\n'
    )
