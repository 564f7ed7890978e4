"""Inputs and stand-ins for running a family's code on the CPU, before any weight is loaded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from loftshard.hf.dry_run import TOKENS, replaced_forward
from loftshard.model.fused.recipe import Columns
from loftshard.model.layer import LowBitLinear

# Small tokens show a norm's epsilon, and large ones a clamp or a soft cap.
_TOKEN_SIZES = (1e-3, 1.0, 10.0, 1e5)
_TOLERANCE = 1e-4


class Mismatch(Exception):
    """The stock code does something that the fused layer does not. The message says what."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Mismatch(otherwise)


def draw(*size: int) -> Tensor:
    return torch.randn(size, dtype=torch.float32, device="cpu")


def draw_tokens(width: int) -> Tensor:
    """[1, TOKENS, width], each token of a different size."""
    return draw(1, TOKENS, width) * torch.tensor(_TOKEN_SIZES, device="cpu")[:, None]


def close(found: Any, expected: Tensor) -> bool:
    """Whether each token agrees."""
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    error, size = ((values[0].flatten(1)).norm(dim=1) for values in (found - expected, expected))
    return bool((error <= _TOLERANCE * size).all())


def first(output: Any) -> Any:
    """A part may return more than its update, such as attention's weights or a router's scores."""
    return output[0] if isinstance(output, tuple) else output


def select(outputs: Sequence[Tensor], columns: Columns) -> Tensor:
    """[1, TOKENS, count, width]"""
    runs = outputs[columns.matrix][..., columns.start :].unfold(-1, columns.width, columns.stride)
    return runs[:, :, : columns.count]


@contextmanager
def replaced_tensor(module: nn.Module, path: str, value: Tensor) -> Iterator[Tensor]:
    """Give a parameter or a buffer a value within the block."""
    owner, _, name = path.rpartition(".")
    module = module.get_submodule(owner)
    before = getattr(module, name)
    setattr(module, name, nn.Parameter(value, False) if isinstance(before, nn.Parameter) else value)
    try:
        yield getattr(module, name)
    finally:
        setattr(module, name, before)


class Matrices:
    """Stubs for a part's matrices: several that read its input, and a last one that gives its output."""

    def __init__(self, layer: nn.Module, path: str) -> None:
        named = layer.get_submodule(path).named_modules(prefix=path)
        self._linears = {name: module for name, module in named if isinstance(module, LowBitLinear)}
        require(len(self._linears) > 1, "it has no input and output matrices")
        self.paths = list(self._linears)

    def split(self, run: Callable[[Tensor], Any], width: int) -> tuple[tuple[str, ...], str]:
        """The input matrices, in the order in which they are stored, and the output matrix."""
        outputs = {path: draw_tokens(linear.out_features) for path, linear in self._linears.items()}
        x = draw_tokens(width)
        result, seen = self.run(run, x, outputs)
        require(len(seen) == len(outputs), "it leaves a matrix unused")
        *inputs, output = seen
        require(all(close(seen[path], x) for path in inputs), "its matrices do not all read its input")
        require(close(result, outputs[output]), "it changes the output of its last matrix")
        return tuple(sorted(inputs, key=lambda path: self._linears[path].spec.codes_offset)), output

    def rows(self, path: str) -> int:
        return self._linears[path].out_features

    def columns(self, path: str) -> int:
        return self._linears[path].in_features

    def run(
        self, run: Callable[[Tensor], Any], x: Tensor, outputs: dict[str, Tensor]
    ) -> tuple[Any, dict[str, Tensor]]:
        """The part's update if its matrices give `outputs`, and their inputs in the order of the calls."""
        seen: dict[str, Tensor] = {}

        def stub(path: str) -> Callable[[Tensor], Tensor]:
            def forward(given: Tensor) -> Tensor:
                require(path not in seen, f"it uses {path} twice")
                seen[path] = given.clone()
                return outputs[path].clone() if path in outputs else draw_tokens(self.rows(path))

            return forward

        with ExitStack() as stack:
            for path, linear in self._linears.items():
                stack.enter_context(replaced_forward(linear, stub(path)))
            return first(run(x.clone())), seen
