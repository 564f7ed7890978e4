"""The model that ZeRO-3 wraps: a micro-batch goes in, and the log-probability of each label comes out."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from loftshard.base.errors import UserError
from loftshard.data.batch import BatchImage, MicroBatch, take_rows
from loftshard.data.tokenize.encode import Encoder
from loftshard.format.reader import ModelFolder
from loftshard.hf.layer.activations import PartActivations
from loftshard.hf.layer.attention import attention_implementation
from loftshard.hf.layer.mixers import find_mixers
from loftshard.hf.layer.rope import rotate_examples_apart
from loftshard.hf.towers import model_body
from loftshard.hf.vision.inputs import ImageInputs
from loftshard.model.activations.offload import ActivationOffload
from loftshard.model.activations.tiling import tile_stock_modules
from loftshard.model.attention import SEGMENTED, Segments, segmented
from loftshard.model.compute import ComputePaths, ModelOptions
from loftshard.model.fused.recipe import Call
from loftshard.model.head import Head, Observer, show_logits
from loftshard.model.images import ModelImages
from loftshard.model.layer import QuantizedLayer
from loftshard.model.memory_estimate import TILE_TOKENS
from loftshard.model.token_rows import TokenRows, add_to_embedding, embedding_scale

_NO_SINGLE_ROWS = (
    "The data needs tokens that this model has never learned, and its {} is not a plain table whose rows could be "
    "trained alone. Pass {}."
)


class QuantizedCausalLM(nn.Module):
    def __init__(
        self,
        causal_lm: Any,
        layers: list[QuantizedLayer],
        options: ModelOptions,
        paths: ComputePaths,
        leak: str | None = None,
        calls: Sequence[Call] = (),
    ) -> None:
        super().__init__()
        rotate_examples_apart(causal_lm)
        self.causal_lm = causal_lm  # the transformers model; its parameters have the manifest's names
        self.layers, self.options, self.paths = layers, options, paths
        self.takes_segments = attention_implementation(causal_lm.config) == SEGMENTED
        self.has_mixers = bool(find_mixers(causal_lm))
        self.leak = leak  # why sequence packing is unsafe, where building the model has shown that
        self.calls = calls  # each layer's, in a dry run
        self._body = (model_body(causal_lm),)  # in a tuple, or it would be registered a second time
        self.token_rows: dict[str, TokenRows] = {}  # by the name of their table
        self.takes_positions = "position_ids" in inspect.signature(causal_lm.forward).parameters
        self.images: ModelImages | None = None  # the vision tower, if the data has images. It is no module.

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
    def without_eight_bit(self) -> Iterator[None]:
        """Compute as the exported model does."""
        for layer in self.layers:
            layer.eight_bit = None
        try:
            yield
        finally:
            for layer in self.layers:
                layer.eight_bit = self.options.eight_bit

    def recompute_first(self, count: int, offloaded: int = 0) -> None:
        """Use activation checkpointing in the first `count` layers, and keep the others' activations.

        The first `offloaded` of them keep their inputs in host memory.
        """
        offload = ActivationOffload(self.options.device) if offloaded else None
        for index, layer in enumerate(self.layers):
            layer.recompute = index < count
            layer.offload = offload if index < min(offloaded, count) else None

    def set_tiling(self, tiled: bool) -> None:
        """In a pass longer than a tile, run MLPs and norms by tiles of tokens, and attention by groups of heads."""
        tokens = TILE_TOKENS if tiled else None
        for layer in self.layers:
            layer.tile_tokens = tokens
        tile_stock_modules(self._body[0], self.layers, tokens)

    def hold_token_rows(self, table: str, ids: Sequence[int], deltas: nn.Parameter) -> None:
        """Add `deltas` to those rows of the embedding or the head, or of both if they are tied."""
        embedding, head = self.causal_lm.get_input_embeddings(), self.causal_lm.get_output_embeddings()
        weight, options = self.causal_lm.get_parameter(table), self.options
        if table not in self.token_rows:
            rows = self.token_rows[table] = TokenRows()
            self.add_module(f"token_rows_{len(self.token_rows)}", rows)
            if weight is embedding.weight:
                if (scale := embedding_scale(embedding, options.dtype, options.device)) is None:
                    raise UserError(_NO_SINGLE_ROWS.format("embedding", "--train-embeddings"))
                add_to_embedding(embedding, rows, scale)
            if weight is head.weight:
                if not isinstance(head, Head):
                    raise UserError(_NO_SINGLE_ROWS.format("head", "--train-head"))
                head.rows = (rows,)
        self.token_rows[table].hold(ids, deltas, embedding.num_embeddings, options.device)

    def load_tower(self, folder: ModelFolder, encoder: Encoder) -> None:
        """From here on, batches may have images. `encoder` is the one that they are tokenized with."""
        self.images = self.images or ModelImages(self.causal_lm, self.calls, folder, self.options, encoder)

    def fuses(self, index: int, part: PartActivations) -> bool:
        """`Workload.fuses`, for the paths that this model takes."""
        if not part.experts:
            return part.name in self.paths.layers[index].fused_parts
        # Experts are fused even within stock code.
        grouped = self.paths.gemm.name != "PyTorch" and self.options.dtype.itemsize == 2
        return grouped and not (self.options.lora_dropout or self.layers[index].full_weights)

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

    def forward(
        self, batch: MicroBatch, states_only: bool = False, observe: Observer | None = None
    ) -> Tensor:
        """The float32 log-probability of each of `batch.targets`, differentiable under any weighting of them.

        Where all labels weigh the same, call `.sum()` first and scale after: a trained head then makes its
        logits once, not twice. `states_only` gives the labels' rows of `outputs` instead. Those, and
        what `observe` is shown, are of the batch's distinct labels.
        """
        inputs, segments = {"input_ids": batch.input_ids}, None
        if self.takes_positions:
            inputs["position_ids"] = batch.position_ids
        # With neither a mask nor a cache, transformers' own attention tells examples apart by their positions.
        if self.takes_segments or self.has_mixers:
            segments = Segments.of(batch.cu_seqlens, self.options.device, batch.tree)
        if self.takes_segments:
            # Given a mask, it does not search the positions, which would be a host sync.
            inputs["attention_mask"] = torch.ones_like(
                batch.input_ids, dtype=torch.bool, device=self.options.device
            )
        positions, targets = (
            self._on_device(batch.distinct(each)) for each in (batch.label_positions, batch.targets)
        )
        rows = self.outputs(inputs, segments, seen=self.see(batch.input_ids, batch.images)).flatten(0, 1)
        rows = take_rows(rows, positions) if batch.tree else rows.index_select(0, positions)
        if states_only:
            return rows
        temperature = batch.sampled.temperature if batch.sampled else 1.0
        return batch.for_each_label(self.logprobs(rows, targets, observe=observe, temperature=temperature))

    def see(self, ids: Tensor, images: Sequence[BatchImage]) -> ImageInputs | None:
        """Run the tower on a batch's images, if it has any. `ids` are on the host."""
        assert self.images or not images, "the model was loaded for data with no images"
        return self.images.vision.inputs(ids, images) if self.images and images else None

    def outputs(
        self,
        inputs: dict[str, Tensor],
        segments: Segments | None,
        as_logits: bool = False,
        seen: ImageInputs | None = None,
    ) -> Tensor:
        """The final states [rows, length, width]; or the logits, if asked for or if the head cannot be chunked."""
        module = self._body[0] if self._chunks_head(as_logits) else self.causal_lm
        inputs = {name: self._on_device(tensor) for name, tensor in inputs.items()}
        if segments and (tile_tokens := self.layers[0].tile_tokens) and sum(segments.lengths) > tile_tokens:
            segments = replace(segments, by_head_groups=True)
        shown = self.images.shown(seen, segments) if self.images and seen else nullcontext(segments)
        with shown as segments, segmented(segments):
            return module(**inputs, use_cache=False)[0]

    def logprobs(
        self,
        rows: Tensor,
        targets: Tensor,
        as_logits: bool = False,
        observe: Observer | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        """The log-probability of each target, from its row of `outputs` with the same `as_logits`."""
        if self._chunks_head(as_logits):
            return self.causal_lm.get_output_embeddings().logprobs(rows, targets, observe, temperature)
        rows = rows if temperature == 1 else rows.float() / temperature
        if observe:
            show_logits(observe, rows, targets)
        return -nn.functional.cross_entropy(rows.float(), targets, reduction="none")

    def _chunks_head(self, as_logits: bool) -> bool:
        return not as_logits and self.causal_lm.get_output_embeddings().transform is not None

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.options.device, non_blocking=True)
