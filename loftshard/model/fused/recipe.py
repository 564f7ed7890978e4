"""What the probes find out about a decoder layer: all that the fused layer needs in order to compute it.

    for each block:  x = x + multiplier * after(part(before(x)))
    x = x * scalar

Modules and parameters are given by their paths within the layer.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from loftshard.format.layout import MatrixSpec

if TYPE_CHECKING:
    from loftshard.kernels.moe.gate import Gate
    from loftshard.kernels.moe.router import RouterRule

# The arguments of a call, by position or by keyword. Position 0 of a layer's call is the hidden states.
Key = int | str
Call = Mapping[Key, Any]


def as_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Key, Any]:
    return dict((*enumerate(args), *kwargs.items()))


def invoke(function: Any, call: Call) -> Any:
    keywords = {key: value for key, value in call.items() if isinstance(key, str)}
    return function(*(call[index] for index in range(len(call) - len(keywords))), **keywords)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, with a gain of weight + `offset`."""

    weight: str | None  # None for a gain of 1
    epsilon: float
    offset: float = 0.0


@dataclass(frozen=True)
class Columns:
    """`count` runs of `width` columns in the output of one of a part's input matrices, such as its heads."""

    matrix: int
    start: int
    count: int
    width: int
    stride: int  # from one run to the next


@dataclass(frozen=True)
class Heads:
    """Queries, keys or values."""

    columns: Columns
    norm: Norm | None
    rotated: int  # how many of a head's first elements RoPE turns
    across: bool = False  # The norm spans all the heads, and not each one.


@dataclass(frozen=True)
class Sharing:
    """Keys and values that pass between layers, as one entry of a mapping that the layers are given."""

    mapping: Key  # which of the layer's arguments it is
    entry: Hashable
    reads: bool  # in place of making its own; else the layer leaves its own there


@dataclass(frozen=True)
class AttentionRecipe:
    """output(attention(q, k, v) * sigmoid(gate))"""

    inputs: tuple[str, ...]  # the matrices that read the part's input
    output: str
    qkv: tuple[Heads, ...]  # only the queries, if it reads another layer's keys and values
    gate: Columns | None
    scale: float
    softcap: float | None
    sinks: str | None
    segments: Key  # which of the layer's arguments holds them
    angles: Key | None  # likewise for RoPE's cos and sin
    angle_width: int
    sharing: Sharing | None


@dataclass(frozen=True)
class Bottleneck:
    """up(norm(the first columns of down(x)))"""

    down: str
    norm: Norm
    up: str


@dataclass(frozen=True)
class LatentAttentionRecipe:
    """Multi-head latent attention. The last columns of `keys.down` are the part of a key that all heads share."""

    queries: Bottleneck | str  # or just one matrix
    keys: Bottleneck  # It gives the values too.
    output: str
    heads: int
    widths: tuple[int, int, int]  # of a key's own part, of its shared part, and of a value
    interleaved: bool  # RoPE turns neighbours; else it turns by halves
    scale: float
    segments: Key
    angles: Key
    angle_width: int


@dataclass(frozen=True)
class MlpRecipe:
    """output(activation(gate) * up)"""

    inputs: tuple[str, ...]
    output: str
    gate: Columns
    up: Columns
    gelu: bool  # in its tanh form; else SiLU


@dataclass(frozen=True)
class LayerInputRecipe:
    """output(activation(gate(x)) * an input that each layer has of its own)"""

    gate: str
    output: str
    input: Key
    gelu: bool


@dataclass(frozen=True)
class ExpertsRecipe:
    """Σ weight * down(gate(gate_up(x))) over a token's chosen experts, + sigmoid(x · shared_gate) * shared(x)"""

    router_weight: str
    rule: "RouterRule"
    correction: str | None  # of the scores by which experts are chosen
    gate_up: MatrixSpec
    gate: "Gate"
    down: MatrixSpec
    biases: tuple[str | None, ...]  # of the router, of gate_up and of down
    shared: MlpRecipe | None
    shared_gate: str | None


@dataclass(frozen=True)
class StockRecipe:
    """A child module, and how the stock layer calls it; or, with an empty path, the whole layer."""

    path: str
    passed: dict[Key, Key]  # for each of its arguments, the layer's; 0 is the part's own input
    constants: dict[Key, Any]
    # If set, the layer passes on whatever other keywords it is given. A set has no fixed order to print.
    known: frozenset[Key] | None = field(repr=False)
    reason: str = ""  # why the part is not fused
    compiled: Any = None  # a `Compiled`, if it has been

    def bind(self, x: Tensor, call: Call) -> dict[Key, Any]:
        more = {} if self.known is None else {key: call[key] for key in call.keys() - self.known}
        passed = {key: x if source == 0 else call[source] for key, source in self.passed.items()}
        return {**self.constants, **more, **passed}


PartRecipe = (
    AttentionRecipe | LatentAttentionRecipe | MlpRecipe | LayerInputRecipe | ExpertsRecipe | StockRecipe
)


@dataclass(frozen=True)
class Block:
    before: Norm | None
    part: PartRecipe
    after: Norm | None
    multiplier: float


@dataclass(frozen=True)
class LayerRecipe:
    width: int
    blocks: tuple[Block, ...]
    scalar: str | None  # a buffer or a parameter of one element

    @property
    def whole(self) -> StockRecipe | None:
        """Its only part, if that is the whole layer, which adds to the residual stream itself."""
        part = self.blocks[0].part
        return part if isinstance(part, StockRecipe) and not part.path else None

    @property
    def sharing(self) -> Sharing | None:
        parts = (block.part for block in self.blocks if isinstance(block.part, AttentionRecipe))
        return next((part.sharing for part in parts if part.sharing), None)
