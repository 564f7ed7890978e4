"""Run a family's attention on random weights and angles, and record what reaches transformers' attention interface."""

from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from loftshard.hf.dry_run import TOKENS
from loftshard.model.attention import SEGMENTED, Segments
from loftshard.model.fused.probe.norm import looks_like_a_norm
from loftshard.model.fused.probe.stubs import Matrices, draw, draw_tokens, replaced_tensor, require
from loftshard.model.fused.recipe import Call, Key, StockRecipe, invoke


@dataclass(frozen=True)
class Attended:
    """One call of the attention interface. Tensors are [1, TOKENS, heads, width]."""

    qkv: list[Tensor]
    details: dict[str, Any]
    output: Tensor
    mappings: dict[Key, Any]  # those among the layer's arguments, as the run left them

    @property
    def scale(self) -> float:
        scale = self.details.get("scaling")
        return self.qkv[0].shape[-1] ** -0.5 if scale is None else float(scale)


class AttentionStubs:
    def __init__(self, layer: nn.Module, stock: StockRecipe, call: Call) -> None:
        self._module, self._stock, self._call = layer.get_submodule(stock.path), stock, call
        self.matrices = Matrices(layer, stock.path)
        self.segments_key = next(key for key in stock.passed.values() if isinstance(call[key], Segments))
        self.angles_key = next((key for key in stock.passed.values() if _are_angles(call[key])), None)
        self.real_angles = () if self.angles_key is None else call[self.angles_key]
        angle_width = self.real_angles[0].shape[-1] if self.real_angles else 0
        self.angles = draw(1, TOKENS, angle_width), draw(1, TOKENS, angle_width)
        children = self._module.named_children()
        self.norms = [f"{stock.path}.{name}" for name, child in children if _may_be_head_norm(child)]
        biases = {f"{matrix}.bias" for matrix in self.matrices.paths}
        state = self._module.state_dict(prefix=f"{stock.path}.")
        self.weights = {name: draw(*tensor.shape) for name, tensor in state.items() if name not in biases}
        self.calls: list[Attended] = []  # one for each run
        self._mappings: dict[Key, Any] = {}

    def run(self, x: Tensor, angles: tuple[Tensor, Tensor] | None = None) -> Any:
        self._mappings = {key: copy(v) for key, v in self._call.items() if isinstance(v, MutableMapping)}
        turned = {} if self.angles_key is None else {self.angles_key: angles or self.angles}
        before = len(self.calls)
        output = invoke(self._module, self._stock.bind(x, {**self._call, **self._mappings, **turned}))
        require(len(self.calls) == before + 1, "it does not attend once")
        return output

    def record(
        self, _: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **details: Any
    ) -> Any:
        require(attention_mask is self._call[self.segments_key], "it does not attend over cu_seqlens")
        output = draw_tokens(q.shape[1] * v.shape[-1]).unflatten(-1, (q.shape[1], -1))
        self.calls.append(
            Attended([part.transpose(1, 2) for part in (q, k, v)], details, output, self._mappings)
        )
        return output.clone(), None


@contextmanager
def stubbed_attention(layer: nn.Module, stock: StockRecipe, call: Call) -> Iterator[AttentionStubs]:
    stubs = AttentionStubs(layer, stock, call)
    with ExitStack() as undo:
        undo.callback(AttentionInterface.register, SEGMENTED, AttentionInterface()[SEGMENTED])
        AttentionInterface.register(SEGMENTED, stubs.record)
        for name, weight in stubs.weights.items():
            stubs.weights[name] = undo.enter_context(replaced_tensor(layer, name, weight))
        yield stubs


def _are_angles(value: Any) -> bool:
    return isinstance(value, tuple) and [getattr(part, "ndim", 0) for part in value] == [3, 3]


def _may_be_head_norm(child: nn.Module) -> bool:
    return looks_like_a_norm(child) and not hasattr(child, "in_features")
