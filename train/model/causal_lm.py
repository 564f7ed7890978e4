"""The model that ZeRO-3 wraps: a micro-batch goes in, and the sum of its losses comes out."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from train.data.batch import MicroBatch
from train.model.attention import SEGMENTED, Segments, segmented
from train.model.head import Head
from train.model.layer import QuantizedLayer
from train.model.options import ModelOptions


class QuantizedCausalLM(nn.Module):
    def __init__(self, causal_lm: Any, layers: list[QuantizedLayer], options: ModelOptions) -> None:
        super().__init__()
        self.causal_lm = causal_lm  # the transformers model; its parameters have the manifest's names
        self.layers, self.options = layers, options
        self._takes_positions = "position_ids" in inspect.signature(causal_lm.forward).parameters

    @property
    def config(self) -> Any:
        return self.causal_lm.config

    def train(self, mode: bool = True) -> Self:
        """Only LoRA's dropout follows the mode. The base model's own dropout and router noise stay off."""
        self.training = mode
        for layer in self.layers:
            layer.dropout = self.options.lora_dropout if mode else 0.0
        return self

    @contextmanager
    def without_fp8(self) -> Iterator[None]:
        """Compute as the exported model does."""
        for layer in self.layers:
            layer.fp8 = False
        try:
            yield
        finally:
            for layer in self.layers:
                layer.fp8 = self.options.fp8

    def recompute_first(self, count: int) -> None:
        """Recompute the activations of the first `count` layers in backward, and keep the others'."""
        for index, layer in enumerate(self.layers):
            layer.recompute = index < count

    def working_dtype(self, name: str, stored: torch.dtype) -> torch.dtype:
        """The dtype in which a stored parameter is held.

        Frozen `packed` bytes are never cast. A frozen plain embedding or head is large, so it too stays
        as stored, and is widened where it is used.
        """
        if name in self.options.trained:
            return self.options.dtype
        module = self.causal_lm.get_submodule(name.rpartition(".")[0])
        head = self.causal_lm.get_output_embeddings()
        table = module is self.causal_lm.get_input_embeddings() and type(module) is nn.Embedding
        large = name.endswith(".weight") and isinstance(head, Head) and (module is head or table)
        return stored if large or name.endswith(".packed") else self.options.dtype

    def forward(self, batch: MicroBatch, states_only: bool = False) -> Tensor:
        """The summed loss; or, with `states_only`, the final states or logits that it is computed from."""
        head = self.causal_lm.get_output_embeddings()
        positions, targets = self._on_device(batch.label_positions), self._on_device(batch.targets)
        known = head.transform is not None
        module = self.causal_lm.get_decoder() if known else self.causal_lm
        states = self._run(module, batch)[0].flatten(0, 1).index_select(0, positions)
        if states_only:
            return states
        return (
            head.loss(states, targets)
            if known
            else nn.functional.cross_entropy(states.float(), targets, reduction="sum")
        )

    def _run(self, module: nn.Module, batch: MicroBatch) -> Any:
        inputs = {"input_ids": self._on_device(batch.input_ids)}
        if self._takes_positions:
            inputs["position_ids"] = self._on_device(batch.position_ids)
        if self.config._attn_implementation != SEGMENTED:
            # With neither a mask nor a cache, transformers tells packed examples apart by their positions.
            return module(**inputs, use_cache=False)
        # Given a mask, it does not search the positions, which would wait for the device.
        mask = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
        with segmented(Segments(self._on_device(batch.cu_seqlens), tuple(batch.cu_seqlens.diff().tolist()))):
            return module(**inputs, attention_mask=mask, use_cache=False)

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.options.device, non_blocking=True)
