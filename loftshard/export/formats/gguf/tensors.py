"""Plan a GGUF file's tensors: the name, shape and type of each, and the parameter that it comes from."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from loftshard.export.formats.gguf.architectures import NotForGguf, Rule
from loftshard.export.formats.gguf.hyperparameters import Hyperparameters
from loftshard.export.formats.gguf.writer import BF16, BLOCK_SIZE, F32, Q8_0, GgufTensor
from loftshard.export.weights import TrainedModel
from loftshard.quantize.grid import GridMatrix


class TensorPlan:
    """`main_type` is the ggml type of the layers' matrices. `read_codes` gives those named in `on_grid`."""

    def __init__(
        self,
        model: TrainedModel,
        hyperparameters: Hyperparameters,
        main_type: str,
        read_codes: Callable[[str], GridMatrix],
    ) -> None:
        self._model, self._config, self._read_codes = model, hyperparameters.text_config, read_codes
        self._architecture, self._main_type = hyperparameters.architecture, main_type
        self.on_grid: set[str] = set()
        self.reasons: dict[str, str | None] = {}  # why each matrix stays in BF16, if it does
        self.tensors: list[GgufTensor] = []
        if (divisors := hyperparameters.rope_divisors(model.skeleton)) is not None:
            self.tensors.append(GgufTensor("rope_freqs.weight", (len(divisors),), F32, lambda: divisors))
        for name, shape, prefix, rule in self._parameters():
            shape = tuple(self._converted(rule, torch.empty(shape, device="meta")).shape)
            ggml_type = self._choose_type(name, shape, rule)
            read = partial(self._read, name, rule, torch.float32 if ggml_type == F32 else torch.bfloat16)
            self.tensors.append(GgufTensor(prefix + rule.name, shape, ggml_type, read))

    def _parameters(self) -> Iterator[tuple[str, tuple[int, ...], str, Rule]]:
        """The language model's, without any tower. A tied head is absent, as llama.cpp expects."""
        skeleton, layers = self._model.skeleton, self._model.manifest.layers
        outer, *inner = self._model.parts()
        paths = {module: name for name, module in skeleton.named_modules()}
        decoder = layers[0].name.rsplit(".", 2)[0]
        rules = {
            f"{paths[skeleton.get_input_embeddings()]}.weight": Rule("token_embd.weight"),
            f"{decoder}.norm.weight": self._architecture.final_norm,
            f"{paths[skeleton.get_output_embeddings()]}.weight": Rule("output.weight"),
        }
        yield from ((name, outer[name], "", rule) for name, rule in rules.items() if name in outer)
        for number, (layer, shapes) in enumerate(zip(layers, inner, strict=True)):
            for name, shape in shapes.items():
                found = self._architecture.layer.get(name.removeprefix(f"{layer.name}."))
                if found is None:
                    raise NotForGguf(f"llama.cpp's {self._architecture.name} has no place for {name}")
                yield from ((name, shape, f"blk.{number}.", rule) for rule in found)

    def _choose_type(self, name: str, shape: tuple[int, ...], rule: Rule) -> str:
        if len(shape) == 1 or rule.values:
            return F32
        if self._main_type == BF16:
            return BF16
        self.reasons[name] = self._why_no_blocks(shape[-1], rule)
        if self.reasons[name]:
            return BF16
        if name not in self._model.matrices:  # the embeddings and the head
            return Q8_0
        self.on_grid.add(name)
        return self._main_type

    def _why_no_blocks(self, columns: int, rule: Rule) -> str | None:
        if columns % BLOCK_SIZE:
            return f"their in_features is not a multiple of {BLOCK_SIZE}"
        if rule.columns:
            origins = rule.columns(self._config, columns).view(-1, BLOCK_SIZE) // BLOCK_SIZE
            if (origins != origins[:, :1]).any():
                return (
                    f"llama.cpp reorders their input's heads, whose width is not a multiple of {BLOCK_SIZE}"
                )
        return None

    def _read(self, name: str, rule: Rule, dtype: torch.dtype) -> Tensor | GridMatrix:
        if name not in self.on_grid:
            return self._converted(rule, self._model.read(name, merged=True, dtype=dtype))
        matrix = self._read_codes(name)
        return GridMatrix(self._reordered(rule, matrix.codes), self._reordered(rule, matrix.scales))

    def _converted(self, rule: Rule, tensor: Tensor) -> Tensor:
        return self._reordered(rule, rule.values(self._config, tensor.float()) if rule.values else tensor)

    def _reordered(self, rule: Rule, tensor: Tensor) -> Tensor:
        for axis, order in ((max(tensor.ndim - 2, 0), rule.rows), (-1, rule.columns)):
            if order:
                tensor = tensor.index_select(axis, order(self._config, tensor.shape[axis]).to(tensor.device))
        return tensor
