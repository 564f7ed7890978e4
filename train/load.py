"""Build a model and load its weights, for `train`, `train eval`, `train generate` and the Python API.

1. Open the run's adapter, if there is one.
2. Build the model on the meta device, and check the data and the DeepSpeed config against it.
3. Wait for the shards' weights, which have been loading meanwhile, and lay the adapter over them.

`load_partitioned` makes the weights ZeRO-3 partitions. `load_whole` keeps them whole in one process, and does not
import DeepSpeed.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from loftshard.base.cache import mark_trained_on
from loftshard.base.console import note, warn
from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.base.options import plain_values
from loftshard.data.tokenize.store import TokenizedData
from loftshard.format.manifest import Manifest
from loftshard.format.reader import ModelFolder
from loftshard.hf.text_config import TextConfig
from loftshard.model.build import assemble, assemble_whole
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.model.compute import ModelOptions, model_options
from loftshard.run.adapter import TrainedWeights, open_adapter
from loftshard.run.folder import FIXED_SETTINGS
from loftshard.run.settings import ModelSettings, TrainSettings
from train.optim import BlockPlan, make_blocks, trains_full_weights
from train.preflight import Job
from train.zero.config import for_shared_accelerator, merged, zero_config
from train.zero.loading import ShardLoader

if TYPE_CHECKING:
    from train.zero.partitions import Partitions

# Ranks that differ in one of these would compute different things, or hang.
_SHARED_SETTINGS = (
    *FIXED_SETTINGS,
    *("steps", "epochs", "micro_batch_size", "compute", "lr", "schedule", "warmup_steps", "weight_decay"),
    *("max_grad_norm", "lora_dropout", "eval_every", "eval_sequences", "save_every", "resume"),
    "patience",
)


@dataclass(frozen=True)
class PartitionedModel:
    partitions: "Partitions"  # the model, and this rank's share of its parameters
    plan: BlockPlan  # what is to be trained; it has no blocks in an evaluation
    zero_config: dict[str, Any]
    load_adapter: Callable[[], None]  # after `as_started`, lays the run's `step` over the model


def load_partitioned(
    job: Job[ModelSettings],
    world: World,
    *,
    run: Path | None = None,
    step: str | None = None,
    data: Sequence[TokenizedData] = (),
    accumulates: bool = False,
    loader: ShardLoader | None = None,
    as_started: bool = False,
) -> PartitionedModel:
    """Load this rank's partitions. Every rank calls this; only rank 0 needs to see `run` and its `step`.

    `data` is checked against the model without waiting for the weights. `accumulates` says whether a step has
    several micro-batches. `loader` is one that the caller has started early. `as_started` gives the model
    as `run` started, until `load_adapter` is called.
    """
    with closing(loader or ShardLoader(job.folder, world, job.settings.offload)) as reading:
        return _load_partitioned(job, world, run, step, data, accumulates, reading, as_started)


def _load_partitioned(
    job: Job[ModelSettings],
    world: World,
    run: Path | None,
    step: str | None,
    data: Sequence[TokenizedData],
    accumulates: bool,
    loader: ShardLoader,
    as_started: bool,
) -> PartitionedModel:
    from train.run.checkpoint import load_values, shared_entries
    from train.zero.partitions import Partitions

    settings, folder = job.settings, job.folder
    _check_ranks_agree(job, world, data)
    with world.sync_errors():
        adapter = open_adapter(run, folder, step) if run and world.is_main else None
        first = open_adapter(run, folder, "0") if run and world.is_main and as_started else adapter
    entries = shared_entries(world, adapter)
    with world.sync_errors():
        model, plan = _build(settings, folder, world.device, frozenset(entry.name for entry in entries))
        for tokenized in data:
            _check_data(tokenized, model, settings.seq_len, world)
        config = _zero_config(job, world, model.options, accumulates)
    if world.is_main:
        if settings.offload and world.device.type == "cpu":
            note("--offload has no effect on CPU, where the shards are in host memory already.")
        if reason := model.paths.head.reason:
            warn(f"This model's logits are computed all at once, which takes more memory: {reason}.")
    with world.sync_errors():
        partitions = Partitions(model, folder, world, loader.partitions(), settings.offload)
    load_values(partitions, first, shared_entries(world, first))
    if isinstance(settings, TrainSettings):
        mark_trained_on(folder.manifest.model_id)
    return PartitionedModel(partitions, plan, config, partial(load_values, partitions, adapter, entries))


def load_whole(
    settings: ModelSettings,
    folder: ModelFolder,
    device: torch.device,
    run: Path | None,
    step: str | None = None,
) -> QuantizedCausalLM:
    """Load every shard onto one device. The weights stay quantized."""
    weights = TrainedWeights(folder, run, step)
    return assemble_whole(folder, _options(settings, device, weights.trained), weights.read)


def _check_ranks_agree(job: Job[ModelSettings], world: World, data: Sequence[TokenizedData]) -> None:
    """On several machines, each has its own command line and its own copy of the files."""
    values = plain_values(job.settings)
    own = {
        "model_id": job.folder.manifest.model_id,
        "data_fingerprint": [tokenized.fingerprint for tokenized in data[:1]],
        "--eval-data": [tokenized.fingerprint for tokenized in data[1:]],
        "--init-from": bool(values.get("init_from")),
        "--deepspeed-config": job.deepspeed_config and job.deepspeed_config.values,
        **{"--" + name.replace("_", "-"): values.get(name) for name in _SHARED_SETTINGS},
    }
    main = world.broadcast_json(own)
    with world.sync_errors():
        if different := [name for name in own if own[name] != main[name]]:
            raise UserError(
                f"Rank {world.process_rank} has a different {different[0]} from rank 0. "
                "Give every machine the same shards, data and flags."
            )


def _options(settings: ModelSettings, device: torch.device, trained: frozenset[str]) -> ModelOptions:
    return model_options(
        settings.compute,
        device,
        trained=trained,
        lora_dropout=settings.lora_dropout if isinstance(settings, TrainSettings) else 0.0,
        trust_remote_code=settings.trust_remote_code,
    )


def _build(
    settings: ModelSettings, folder: ModelFolder, device: torch.device, in_adapter: frozenset[str]
) -> tuple[QuantizedCausalLM, BlockPlan]:
    """The model on the meta device, and the blocks of parameters that `settings` trains."""
    if not isinstance(settings, TrainSettings):
        return assemble(folder, _options(settings, device, in_adapter)), BlockPlan(())
    manifest = folder.manifest
    model = assemble(folder, _options(settings, device, in_adapter.union(*make_blocks(manifest, 1))))
    # Only the built model can name its embeddings and head. The decoder layers do not depend on them.
    blocks = make_blocks(manifest, settings.layers_per_block, *_outer_names(settings, manifest, model))
    model.options = replace(model.options, trained=in_adapter.union(*blocks))
    if settings.optimizer == "badam":
        return model, BlockPlan(blocks, settings.switch_every, settings.block_order, settings.seed)
    return model, BlockPlan((sum(blocks, ()),))


def _outer_names(
    settings: TrainSettings, manifest: Manifest, model: QuantizedCausalLM
) -> tuple[list[str], list[str]]:
    """The parameters that --train-embeddings adds before the layers, and that --train-head adds after them."""
    if not (settings.train_embeddings or settings.train_head):
        return [], []
    causal_lm = model.causal_lm
    name_of = {id(parameter): name for name, parameter in causal_lm.named_parameters()}
    before = [name_of[id(p)] for p in causal_lm.get_input_embeddings().parameters()]
    after = [name_of[id(p)] for p in causal_lm.get_output_embeddings().parameters()]
    if trains_full_weights(manifest):
        placed = (*(f"{layer.name}." for layer in manifest.layers), *before, *after)
        others = [p for p in manifest.ordinary_parameters if not p.name.startswith(placed)]
        # Position embeddings and projections go with the embeddings, and the final norm with the head.
        before += [p.name for p in others if len(p.shape) > 1]
        after += [p.name for p in others if len(p.shape) <= 1]
    return before if settings.train_embeddings else [], after if settings.train_head else []


def _check_data(data: TokenizedData, model: QuantizedCausalLM, seq_len: int, world: World) -> None:
    """A token id or a position that is out of range would be a device-side assert, long into the run."""
    vocab_size = model.causal_lm.get_input_embeddings().num_embeddings
    if data.max_token_id >= vocab_size:
        raise UserError(
            f"The data has the token id {data.max_token_id}, but the model has only {vocab_size} embeddings. "
            "Resize the source model's embeddings to its tokenizer, and prepare it again."
        )
    config = TextConfig.of(model.config)
    limit, longest = config.max_positions, min(data.counts.longest_record, seq_len)
    if limit and longest > limit:
        problem = f"An example has {longest:,} tokens, but the model was made for {limit:,} positions."
        if not config.has_rope:
            raise UserError(f"{problem} Pass --seq-len {limit}.")
        if world.is_main:
            warn(f"{problem} Pass --seq-len {limit} unless you mean to extend its context.")


def _zero_config(
    job: Job[ModelSettings], world: World, options: ModelOptions, accumulates: bool
) -> dict[str, Any]:
    """Our ZeRO-3 config, with the user's --deepspeed-config merged in."""
    from train.zero.engine import check_config

    settings, manifest = job.settings, job.folder.manifest
    config = zero_config(
        manifest,
        bf16=options.dtype is torch.bfloat16,
        max_grad_norm=settings.max_grad_norm if isinstance(settings, TrainSettings) else 0.0,
        accumulates=accumulates,
    )
    if user := job.deepspeed_config:
        for message in user.notes if world.is_main else ():
            note(message)
        config = merged(config, user.values)
        check_config(config, str(settings.deepspeed_config))
    if world.shares_accelerator:
        sizes = (manifest.parameter_by_name[name].elements for name in options.trained)
        return for_shared_accelerator(config, max(sizes, default=0))
    return config
