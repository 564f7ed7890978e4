"""Run a model one decoder layer at a time, with only that layer's weights in memory.

What a layer is given (masks, rotary tables, position biases) differs by family and by layer. So the
model's own `forward` makes those arguments: the layers before the wanted one are replaced by their
known result, and the call is caught on its way in.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from loftshard.hf.dry_run import replaced_forward
from loftshard.hf.layer.moe import activate
from loftshard.hf.meta_model import build_meta_model
from loftshard.hf.source import SourceModel
from loftshard.hf.vision.inputs import ImageInputs, showing

Weights = Mapping[str, Tensor]  # by the parameter's name in the model


@dataclass
class CalibrationBatch:
    """Windows of tokens on their way through the model."""

    ids: Tensor
    output: Any = None  # what the last layer returned
    # What layers leave for later ones, such as shared keys and values.
    shared: dict[str, Any] = field(default_factory=dict)
    images: ImageInputs | None = None


@dataclass(frozen=True)
class LayerCall:
    """A layer's arguments for one batch."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Interrupt(Exception):
    """Raised from a hook, it ends a layer's run early."""


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def with_hidden(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


class LayerwiseModel:
    def __init__(
        self, source: SourceModel, ids: Tensor, device: torch.device, trust_remote_code: bool
    ) -> None:
        """`ids` are all the tokens that will be run: only their embeddings are kept."""
        self.device = device
        self.dtype = compute_dtype(device)
        self._source = source
        self._model = build_meta_model(source.config, self.dtype, trust_remote_code)
        self._layers = [self._model.get_submodule(site.name) for site in source.structure.layers]
        for name, buffer in list(self._model.named_buffers()):
            stored = name in source.structure.buffers and name in source.checkpoint
            self._assign(name, (source.checkpoint.read(name) if stored else buffer).to(device, buffer.dtype))
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        for name in source.structure.outer:
            owner = self.module(name)
            if owner is embedding and isinstance(owner, nn.Embedding):
                self._load_rows(name, owner, ids.unique())
            elif owner is not head:
                self._assign(name, nn.Parameter(self._read(name), requires_grad=False))

    def module(self, parameter_name: str) -> nn.Module:
        return self._model.get_submodule(parameter_name.rpartition(".")[0])

    def placed(self, weights: Weights) -> dict[str, Tensor]:
        """The weights on the model's device, in its dtype."""
        return {name: weight.to(self.device).to(self.dtype) for name, weight in weights.items()}

    def call(self, index: int, batch: CalibrationBatch) -> LayerCall:
        """The arguments of layer `index`, for a batch that has passed the layers before it."""
        caught = []

        def catch(*args: Any, **kwargs: Any) -> None:
            for key, value in kwargs.items():
                if isinstance(value, MutableMapping) and not value:
                    kwargs[key] = batch.shared.setdefault(key, value)
            caught.append(LayerCall(args, kwargs))
            raise Interrupt

        with (
            self._skipping(batch.output),
            replaced_forward(self._layers[index], catch),
            showing(self._model, batch.images) if batch.images else nullcontext(),
            suppress(Interrupt),
        ):
            self._model(
                input_ids=batch.ids, use_cache=False, **batch.images.token_types if batch.images else {}
            )
        return caught[0]

    def run(self, index: int, weights: Weights, call: LayerCall) -> Any:
        """Layer `index`'s output, or None if a hook interrupted it."""
        prefix = self._source.structure.layers[index].name + "."
        own = {name.removeprefix(prefix): weight for name, weight in weights.items()}
        with suppress(Interrupt):
            return torch.func.functional_call(
                self._layers[index], own, call.args, call.kwargs, tie_weights=False
            )
        return None

    def head(self) -> Callable[[CalibrationBatch], Tensor]:
        """A function from a batch that has passed every layer to its logits. It holds the head's weights."""
        first_name = {
            alias: name for name, aliases in self._source.structure.aliases.items() for alias in aliases
        }
        missing = {
            name: self._read(first_name.get(name, name))
            for name, parameter in self._model.named_parameters(remove_duplicate=False)
            if parameter.is_meta and self.module(name) is self._model.get_output_embeddings()
        }

        def logits(batch: CalibrationBatch) -> Tensor:
            with self._skipping(batch.output):
                arguments = {"input_ids": batch.ids, "use_cache": False}
                return torch.func.functional_call(
                    self._model, missing, (), arguments, tie_weights=False
                ).logits

        return logits

    @contextmanager
    def _skipping(self, output: Any) -> Iterator[None]:
        """Inside the block, every decoder layer returns `output` and computes nothing."""
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(replaced_forward(layer, lambda *args, **kwargs: output))
            yield

    def _read(self, name: str) -> Tensor:
        return self._source.checkpoint.read(name).to(self.device).to(self.dtype)

    def _assign(self, name: str, value: Tensor) -> None:
        setattr(self.module(name), name.rpartition(".")[2], value)

    def _load_rows(self, name: str, embedding: nn.Embedding, used: Tensor) -> None:
        rows = self._source.checkpoint.read(name)[used].to(self.device, self.dtype)
        embedding.weight, embedding.padding_idx = nn.Parameter(rows, requires_grad=False), None
        # A multimodal wrapper also looks up tokens that no text has, and discards them. Any row serves for those.
        position = partial(torch.searchsorted, used[:-1].to(self.device))
        embedding.register_forward_pre_hook(lambda _, args: (position(args[0]), *args[1:]))


def expert_activation(experts: Any, name: str, expert: int, projected: Tensor, weights: Weights) -> Tensor:
    """The input of an expert's second matrix, from the product with its first, whose name is `name`."""
    if experts.has_bias:
        projected = projected + weights[f"{name}_bias"][expert]
    return activate(experts, projected)


def is_first_of_experts(name: str) -> bool:
    """Whether a stack is the one that reads the experts' input. The names are those of transformers' interface."""
    return name.rpartition(".")[2] in ("gate_up_proj", "up_proj")
