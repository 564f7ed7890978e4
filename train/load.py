"""Build a model and load its weights, for `train`, `train eval`, `train generate` and the Python API.

1. Open the run's adapter, if there is one.
2. Build the model on the meta device, and check the data and the DeepSpeed config against it.
3. Wait for the shards' weights, which have been loading meanwhile, and lay the adapter over them.

`load_partitioned` makes the weights ZeRO-3 partitions. `load_whole` keeps them whole in one process, and does not
import DeepSpeed.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from loftshard.base.console import note, warn
from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.base.options import options_of, plain_values
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.store import TokenizedData
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.export.settings import ORIGINAL
from loftshard.format.manifest import Manifest
from loftshard.format.reader import ModelFolder
from loftshard.hf.text_config import TextConfig
from loftshard.model.build import assemble, assemble_whole
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.model.compute import ModelOptions, model_options
from loftshard.run.adapter import TrainedWeights, open_adapter, rows_name, token_rows
from loftshard.run.folder import Run
from loftshard.run.settings import StepChoice
from train.job import Job
from train.optim import Trainable, trains_full_weights
from train.settings import JobSettings, ModelSettings, TrainableSettings, WeightsSettings
from train.zero.config import ZeroOptions, for_shared_accelerator, merged, zero_config
from train.zero.loading import ShardLoader

if TYPE_CHECKING:
    from train.original import OriginalWeights
    from train.zero.partitions import Partitions


@dataclass(frozen=True)
class LoadRequest:
    """Which model to load, and for what. Only rank 0 needs to see `run`."""

    folder: ModelFolder
    model: ModelSettings
    zero: ZeroOptions = field(default_factory=ZeroOptions)
    trainable: TrainableSettings | None = None  # None only runs forward.
    run: Run | None = None  # whose weights at `step` are laid over the shards
    step: StepChoice = None
    original: WeightsSettings | None = None  # those of --base original, to load W + ΔW and only run forward
    as_started: bool = False  # gives the model as `run` started, until `load_adapter` is called
    data: Sequence[TokenizedData] = ()  # to check against the model, without waiting for the weights
    image_records: RecordSettings | None = (
        None  # how data with images is read. With them, the vision tower is loaded.
    )
    shared: Mapping[str, Any] = field(default_factory=dict)  # by flag, more that all ranks must agree on

    @classmethod
    def of(cls, job: Job[JobSettings], data: Sequence[TokenizedData]) -> "LoadRequest":
        """To run forward on a job's data."""
        zero = ZeroOptions(job.settings.ranks.offload, user=job.deepspeed_config)
        shared = job.shared_values()
        request = cls(
            job.folder, job.settings.model, zero, run=job.run, step=job.step, data=data, shared=shared
        )
        return replace(
            request, image_records=job.dataset if any(each.counts.images for each in data) else None
        )


@dataclass(frozen=True)
class PartitionedModel:
    partitions: "Partitions"  # the model, and this rank's share of its parameters
    trainable: Trainable
    zero_config: dict[str, Any]
    load_adapter: Callable[[], None]  # after `as_started`, lays the run's `step` over the model

    def with_token_rows(self, rows: Mapping[str, Sequence[int]]) -> "PartitionedModel":
        """Train these rows too, by table. Every rank calls this, with no engine running."""
        partitions, config = self.partitions, self.zero_config
        for table, ids in rows.items():
            partitions.add_token_rows(table, ids)
        names = tuple(sorted(map(rows_name, partitions.token_rows)))
        if names and partitions.world.shares_accelerator:
            config = for_shared_accelerator(config, max(map(partitions.elements, names)))
        return replace(self, trainable=replace(self.trainable, rows=names), zero_config=config)


def load_partitioned(
    request: LoadRequest, world: World, loader: ShardLoader | None = None
) -> PartitionedModel:
    """Load this rank's partitions. Every rank calls this. `loader` is one that the caller has started early."""
    with closing(loader or ShardLoader(request.folder, world, request.zero.offload)) as reading:
        _check_ranks_agree(request, world)
        if not request.original:
            return _load_partitioned(request, world, reading)
    return _load_original(request, request.original, world)


def _load_partitioned(request: LoadRequest, world: World, loader: ShardLoader) -> PartitionedModel:
    from train.run.checkpoint import load_values, shared_entries
    from train.zero.partitions import Partitions

    folder, offload, run = request.folder, request.zero.offload, request.run if world.is_main else None
    with world.sync_errors():
        adapter = open_adapter(run, folder, request.step) if run else None
        first = open_adapter(run, folder, 0) if run and request.as_started else adapter
    entries, rows = shared_entries(world, adapter), world.broadcast_json(token_rows(adapter))
    in_adapter = frozenset(entry.name for entry in entries) - {*map(rows_name, rows)}
    model, trainable, config = _checked_model(request, world, in_adapter)
    with world.sync_errors():
        partitions = Partitions(model, folder, world, loader.partitions(), offload)
    loaded = PartitionedModel(
        partitions, trainable, config, partial(load_values, partitions, adapter, entries)
    )
    loaded = loaded.with_token_rows(rows)
    load_values(partitions, first, shared_entries(world, first))
    return loaded


def _load_original(request: LoadRequest, settings: WeightsSettings, world: World) -> PartitionedModel:
    from train.original import LayersOnDisk, OriginalWeights, in_16_bits
    from train.zero.partitions import Partitions

    folder, weights, first = in_16_bits(request.folder), None, None
    model, trainable, config = _checked_model(replace(request, folder=folder), world, frozenset())
    with world.sync_errors():
        disk = LayersOnDisk(folder, world)
        if world.is_main:
            weights = OriginalWeights(request.folder, request.run, settings, request.model)
            first = weights.at(0) if request.as_started else weights
    partitions = Partitions(model, folder, world, disk.fill(first), request.zero.offload, mapped=disk.starts)
    for layer in model.layers:
        layer.module.register_forward_hook(disk.release)

    def load_adapter() -> None:
        for name, partition in disk.fill(weights):
            partitions.set_value(name, partition)

    return PartitionedModel(partitions, trainable, config, load_adapter)


def _checked_model(
    request: LoadRequest, world: World, in_adapter: frozenset[str]
) -> tuple[QuantizedCausalLM, Trainable, dict[str, Any]]:
    """The model on the meta device, what is to be trained, and the ZeRO-3 config."""
    with world.sync_errors():
        model, trainable = _build(request, world.device, in_adapter)
        for tokenized in request.data:
            _check_data(tokenized, model, world)
        if request.image_records:
            tokenizer = load_tokenizer(request.folder.path, request.model.trust_remote_code)
            model.load_tower(request.folder, Encoder(tokenizer, request.image_records, lambda _: None))
        config = _zero_config(request.folder.manifest, request.zero, world, model.options)
    if world.is_main:
        if request.zero.offload and world.device.type == "cpu":
            note("--offload has no effect on CPU, where the shards are in host memory already.")
        if reason := model.paths.head.reason:
            warn(f"This model's logits are computed all at once, which takes more memory: {reason}.")
    return model, trainable, config


def open_weights(
    folder: ModelFolder, run: Run | None, settings: WeightsSettings, model: ModelSettings
) -> "TrainedWeights | OriginalWeights":
    """For `load_whole`: the run's step on the base that the settings name."""
    if settings.base != ORIGINAL:
        return TrainedWeights(folder, run, settings.step)
    from train.original import OriginalWeights

    return OriginalWeights(folder, run, settings, model)


def load_whole(
    settings: ModelSettings, weights: "TrainedWeights | OriginalWeights", device: torch.device
) -> QuantizedCausalLM:
    """Load every parameter onto one device. Quantized weights stay quantized."""
    options, rows = replace(_options(settings, device, weights.trained), compile=False), weights.rows

    def read(name: str) -> torch.Tensor:
        """A table with trained rows is no larger than it was, or than it is in an export."""
        return weights.read(name).to(options.dtype) if name in rows else weights.read(name)

    return assemble_whole(weights.shards, options, read)


def _check_ranks_agree(request: LoadRequest, world: World) -> None:
    """On several machines, each has its own command line and its own copy of the files."""
    trainable = plain_values(request.trainable) if request.trainable else {}
    own = {
        "model_id": request.folder.manifest.model_id,
        "data_fingerprint": [tokenized.fingerprint for tokenized in request.data[:1]],
        "--eval-data": [tokenized.fingerprint for tokenized in request.data[1:]],
        "--deepspeed-config": request.zero.user and request.zero.user.values,
        "--compute": request.model.compute,
        "--base": bool(request.original),
        **{spec.flag: trainable.get(spec.name) for spec in options_of(TrainableSettings)},
        **request.shared,
    }
    main = world.broadcast_json(own)
    with world.sync_errors():
        if different := [name for name in own if own[name] != main.get(name)]:
            raise UserError(
                f"Rank {world.process_rank} has a different {different[0]} from rank 0. "
                "Give every machine the same shards, data and flags."
            )


def _options(settings: ModelSettings, device: torch.device, trained: frozenset[str]) -> ModelOptions:
    return model_options(
        settings.compute, device, trained=trained, trust_remote_code=settings.trust_remote_code
    )


def _build(
    request: LoadRequest, device: torch.device, in_adapter: frozenset[str]
) -> tuple[QuantizedCausalLM, Trainable]:
    """The model on the meta device, and the parameters that are to be trained."""
    folder, wanted = request.folder, request.trainable
    if wanted is None:
        return assemble(folder, _options(request.model, device, in_adapter)), Trainable()
    options = _options(request.model, device, in_adapter.union(Trainable.of(folder.manifest).names))
    model = assemble(folder, replace(options, lora_dropout=wanted.lora_dropout))
    # Only the built model can name its embeddings and head. The decoder layers do not depend on them.
    trainable = Trainable.of(folder.manifest, *_outer_names(wanted, folder.manifest, model))
    model.options = replace(model.options, trained=in_adapter.union(trainable.names))
    return model, trainable


def _outer_names(
    settings: TrainableSettings, manifest: Manifest, model: QuantizedCausalLM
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


def _check_data(data: TokenizedData, model: QuantizedCausalLM, world: World) -> None:
    """A token id or a position that is out of range would be a device-side assert, long into the run."""
    vocab_size = model.causal_lm.get_input_embeddings().num_embeddings
    if data.max_token_id >= vocab_size:
        raise UserError(
            f"The data has the token id {data.max_token_id}, but the model has only {vocab_size} embeddings. "
            "Resize the source model's embeddings to its tokenizer, and prepare it again."
        )
    config = TextConfig.of(model.config)
    limit, longest = config.max_positions, min(data.counts.longest_record, data.counts.seq_len)
    if limit and longest > limit:
        problem = f"An example has {longest:,} tokens, but the model was made for {limit:,} positions."
        if not config.has_rope:
            raise UserError(f"{problem} Pass --seq-len {limit}.")
        if world.is_main:
            warn(f"{problem} Pass --seq-len {limit} unless you mean to extend its context.")


def _zero_config(
    manifest: Manifest, zero: ZeroOptions, world: World, options: ModelOptions
) -> dict[str, Any]:
    """Our ZeRO-3 config, with the user's --deepspeed-config merged in."""
    from train.zero.engine import check_config

    bf16 = options.dtype is torch.bfloat16
    config = zero_config(manifest, bf16=bf16, max_grad_norm=zero.max_grad_norm, accumulates=zero.accumulates)
    if user := zero.user:
        for message in user.notes if world.is_main else ():
            note(message)
        config = merged(config, user.values)
        check_config(config, str(user.path))
    if world.shares_accelerator:
        sizes = (manifest.parameter_by_name[name].elements for name in options.trained)
        return for_shared_accelerator(config, max(sizes, default=0))
    return config
