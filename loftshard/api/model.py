"""This rank's shard as a ZeRO-3 model, for a user's own loop, `transformers.Trainer` or TRL."""

import copy
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from loftshard.api.hf_trainer import adapt_trainer
from loftshard.api.saved_run import check_destination, own_template, run_template, save_template
from loftshard.api.tokens import shards_tokenizer
from loftshard.api.trl import adapt_trl
from loftshard.api.unsupported import RefusesOtherMethods
from loftshard.base.distributed import World, world_from_environment
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.options import user_path
from loftshard.format.hub import open_folder
from loftshard.model.padded import run_padded
from loftshard.run.adapter import rows_name
from loftshard.run.folder import Run
from loftshard.run.settings import StepChoice
from train.load import LoadRequest, PartitionedModel, load_partitioned
from train.run import checkpoint
from train.settings import ModelSettings, OptimizerSettings, TrainableSettings, WeightsSettings
from train.untrained_tokens import untrained_token_rows
from train.zero.config import ZeroOptions
from train.zero.init import join_world
from train.zero.patches import allow_repeated_forward


class ShardedModel(RefusesOtherMethods):
    """A causal language model whose parameters are already ZeRO-3 partitions. `load_model` makes one."""

    accepts_loss_kwargs = True  # so Trainer passes `num_items_in_batch`
    loss_type = "ForCausalLM"  # so it does not count a row's first label, which nothing predicts

    def __init__(self, loaded: PartitionedModel, template: str | None = None) -> None:
        """`template` is the chat template of the run that it was loaded with, if that has its own."""
        super().__init__()
        self._template = template
        self._packed, self._partitions, self._loaded = loaded.partitions.model, loaded.partitions, loaded

    @property
    def config(self) -> Any:
        """The transformers config."""
        return self._packed.config

    @cached_property
    def tokenizer(self) -> Any:
        """The one that an export loads, with the chat template of the run that the model was loaded with."""
        tokenizer = shards_tokenizer(self._partitions)
        tokenizer.chat_template = self._template or tokenizer.chat_template
        return tokenizer

    @property
    def device(self) -> torch.device:
        return self._packed.options.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision that it computes in."""
        return self._packed.options.dtype

    def deepspeed_config(self, *, for_trainer: bool = False) -> dict[str, Any]:
        """A ZeRO-3 config sized for this model, to use as it is or to change.

        With `for_trainer`, the batch sizes and the clipping are "auto", which Trainer fills in.
        """
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        config = copy.deepcopy(self._loaded.zero_config)
        # A program's own loop relies on the timers' host sync, to all-gather only weights that are already updated.
        del config["timers"]
        return config | dict.fromkeys(automatic if for_trainer else (), "auto")

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> CausalLMOutput:
        """The arguments mean what they do in transformers. In training mode, with labels, `logits` is None."""
        self._check_engine()
        wants_logits = labels is None or not self.training
        total, logits = run_padded(
            self._packed, input_ids, attention_mask, position_ids, labels, wants_logits
        )
        if total is None or labels is None:
            return CausalLMOutput(logits=logits)
        count = (labels[:, 1:] != -100).sum() if num_items_in_batch is None else num_items_in_batch
        return CausalLMOutput(
            loss=total / torch.as_tensor(count).to(total.device).clamp(min=1), logits=logits
        )

    def _train_untrained_rows(self, inputs: set[int], labels: set[int]) -> bool:
        """Of the special and added tokens among these. Every rank calls this, with no engine. True if any are new."""
        partitions, special = self._partitions, self.tokenizer.added_tokens_decoder
        found = untrained_token_rows(self._loaded, sorted(labels.intersection(special)), inputs.intersection)
        # A program that trains a whole table chooses its rate, and may have made its optimizer already.
        found = {table: ids for table, ids in found.items() if table not in self._loaded.trainable.names}
        new = {table: ids for table, ids in found.items() if {*ids} - {*partitions.token_rows.get(table, ())}}
        self._loaded = self._loaded.with_token_rows(new)
        partitions.train_only(self._loaded.trainable.names)
        allow_repeated_forward(partitions.parameters[rows_name(table)] for table in new)
        return bool(new)

    def _check_engine(self) -> None:
        """Before each forward pass, since the program may have made a new engine."""
        self._partitions.check_engine()
        self._partitions.restore_masters()

    def get_input_embeddings(self) -> nn.Module:
        """Trainer hooks NEFTune's noise to this."""
        return self._packed.causal_lm.get_input_embeddings()

    def train(self, mode: bool = True) -> Self:
        self.get_input_embeddings().training = mode
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half`, `cuda` and their like end here. Packed bytes must never be cast, nor partitions moved."""
        options = self._packed.options
        wanted = fn(torch.empty(0, dtype=options.dtype, device=options.device))
        if (wanted.dtype, wanted.device.type) != (options.dtype, options.device.type):
            raise UserError(
                f"This model computes in {options.dtype} on {options.device.type}, and its packed weights cannot be "
                f"converted to {wanted.dtype} on {wanted.device.type}. Choose the precision with "
                "`load_model(compute=...)`, and leave out `to`, `half`, `float` and Trainer's `*_full_eval`."
            )
        return self

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """Turn on activation checkpointing for every layer. Trainer calls this."""
        self._packed.recompute_first(len(self._packed.layers))

    def gradient_checkpointing_disable(self) -> None:
        self._packed.recompute_first(0)

    # transformers' newer names
    activation_checkpointing_enable = gradient_checkpointing_enable
    activation_checkpointing_disable = gradient_checkpointing_disable


def load_model(
    shards: str | os.PathLike[str],
    *,
    run: str | os.PathLike[str] | None = None,
    step: StepChoice = None,
    compute: Literal["auto", "bf16", "fp32", "fp8", "int8"] = "auto",
    recompute: bool = True,
    lora_dropout: float = 0.0,
    train_embeddings: bool = False,
    train_head: bool = False,
    offload: bool = False,
    trust_remote_code: bool = False,
) -> ShardedModel:
    """Load this rank's partitions, from shards of any world size.

    Every rank calls this; it joins the process group if the program has not.
    The arguments mean what `train`'s flags do. `run` lays that run's adapter at `step` over the shards.
    """
    settings = ModelSettings(Path(shards), compute, trust_remote_code)
    trainable = TrainableSettings(lora_dropout, train_embeddings, train_head)
    zero = ZeroOptions(offload, accumulates=True, max_grad_norm=OptimizerSettings.max_grad_norm)
    world = world_from_environment() or World()
    start = None if run is None else Run(user_path(run))
    step = WeightsSettings(start.path if start else None, step).step
    request = LoadRequest(open_folder(settings.shards), settings, zero, trainable, start, step)
    loaded = load_partitioned(request, world := join_world(world))
    with world.sync_errors():
        template = (
            run_template(start, request.folder.path, trust_remote_code) if start and world.is_main else None
        )
    partitions = loaded.partitions
    partitions.model.recompute_first(len(partitions.model.layers) if recompute else 0)
    partitions.train_only(loaded.trainable.names)
    allow_repeated_forward(partitions.parameters.values())
    adapt_trainer(ShardedModel, save_adapter)
    adapt_trl(ShardedModel)
    model = ShardedModel(loaded, world.broadcast_json(template))
    if added := {*request.folder.manifest.added_tokens.values()}:
        model._train_untrained_rows(added, added)
    return model.train()


def save_adapter(
    model: nn.Module, run: str | os.PathLike[str], *, step: int = 0, tokenizer: Any = None
) -> Path:
    """Write what has been trained to the folder `run`, for `train export --run` and `load_model(run=...)`.

    Every rank calls this, with the model or with the engine that wraps it. Rank 0 writes.
    The chat template of `tokenizer` is kept with the adapter, and so reaches the export.
    """
    sharded = getattr(model, "module", model)
    if not isinstance(sharded, ShardedModel):
        raise UserError(
            f"save_adapter takes a model from load_model, or its engine, not a {type(model).__name__}."
        )
    world, path = sharded._partitions.world, user_path(run)
    check_destination(sharded._partitions, path)
    with world.sync_errors(), explain_os_errors():
        if world.is_main:
            path.mkdir(parents=True, exist_ok=True)
            template = own_template(sharded._partitions, tokenizer, sharded._template)
    sharded._partitions.restore_masters()
    with explain_os_errors():
        checkpoint.save_adapter(sharded._partitions, path, step)
    with world.sync_errors(), explain_os_errors():  # On return, every rank may read the run.
        if world.is_main:
            save_template(path, template)
    return path
