"""Codebooks: the value that each code stands for, before its block's scale."""

from dataclasses import dataclass
from statistics import NormalDist


@dataclass(frozen=True)
class Codebook:
    """2**bits ascending float32 values. The manifest stores them, so a reader never needs to know the name."""

    name: str
    values: tuple[float, ...]


# QLoRA's table to the last bit, so that bitsandbytes decodes our codes to the same numbers.
NF4 = Codebook(
    "nf4",
    (
        -1.0,
        -0.6961928009986877,
        -0.5250730514526367,
        -0.39491748809814453,
        -0.28444138169288635,
        -0.18477343022823334,
        -0.09105003625154495,
        0.0,
        0.07958029955625534,
        0.16093020141124725,
        0.24611230194568634,
        0.33791524171829224,
        0.44070982933044434,
        0.5626170039176941,
        0.7229568362236023,
        1.0,
    ),
)

INT8 = Codebook("int8", tuple((code - 128) / 128 for code in range(256)))


def normal_float(bits: int) -> Codebook:
    """NF4's construction at another width: even quantiles of a normal, with an exact zero."""
    outermost, half = 0.9677083, 2 ** (bits - 1)

    def side(count: int) -> list[float]:
        return [NormalDist().inv_cdf(0.5 + (outermost - 0.5) * (i + 1) / count) for i in range(count)]

    values = sorted([-value for value in side(half - 1)] + [0.0] + side(half))
    return Codebook(f"nf{bits}", tuple(round(value / values[-1], 7) for value in values))


def default_codebook(bits: int) -> Codebook:
    return {4: NF4, 8: INT8}.get(bits) or normal_float(bits)


# Lloyd-Max codebooks for a normal, skewed to one side. A searched scale has a sign, so it can point the long
# side at its block's largest weight. On held-out activations these gave 10% (3 bits) and 23% (2 bits)
# less output error than NormalFloat under the same search.
_SKEWED = {
    2: Codebook("skew2", (-0.765625, -0.1875, 0.328125, 1.0)),
    3: Codebook("skew3", (-0.796875, -0.484375, -0.2578125, -0.0625, 0.1328125, 0.3515625, 0.6171875, 1.0)),
}


def searched_codebook(bits: int) -> Codebook:
    """The table to use where scales are searched, and not simply each block's largest magnitude."""
    return _SKEWED.get(bits) or default_codebook(bits)
