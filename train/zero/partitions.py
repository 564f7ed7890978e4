"""Hand what a rank has read from the shards to ZeRO-3 as its partitions, with no full tensor and no collective.

Trained parameters stay partitioned over all ranks. `shard_over` can then move the frozen ones to smaller groups.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.format.layout import partition_range, partition_size
from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble, assign, keep_lora_init
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.run.adapter import rows_name
from train.zero.config import refuse_unsafe
from train.zero.init import accelerator, import_deepspeed
from train.zero.link import Link, Ranks
from train.zero.loading import SMALLEST_OFFLOADED_ELEMENTS

deepspeed = import_deepspeed()


class Partitions:
    """This rank's share of every parameter of `model`, by the manifest's names."""

    def __init__(
        self,
        model: QuantizedCausalLM,
        folder: ModelFolder,
        world: World,
        stored: Iterable[tuple[str, Tensor]],
        offload: bool = False,
        mapped: Collection[str] = (),
    ) -> None:
        """The partitions named in `mapped` are views of a file, and stay there."""
        self.model, self.folder, self.world = model, folder, world
        self.parameters: dict[str, Any] = {}
        self._offload = offload and world.device.type != "cpu"
        self.token_rows: dict[str, list[int]] = {}  # by table, the ids whose rows are trained
        self._mapped = mapped
        self.link = Link(world.device)
        self.shard_size = world.world_size  # the ranks over which the frozen parameters are partitioned
        self.kept: set[nn.Parameter] = set()  # whole for as long as an engine runs
        # Host copies in fp32 of trained bf16 parameters, for as long as no engine has their master weights.
        self._exact: dict[str, Tensor] = {}
        # Entering `Init` would allocate, cast and broadcast each parameter. It is only asked to
        # give ours the methods of a ZeRO-3 parameter.
        self._converter = deepspeed.zero.Init(enabled=True, mem_efficient_linear=False)
        for name, partition in stored:
            self._keep_exact(name, partition, model.working_dtype(name, partition.dtype))
            self.parameters[name] = self._adopt(name, partition)
            assign(model, folder, name, self.parameters[name])
        keep_lora_init(
            model, lambda name: self._adopt(name, self.parameters[name].ds_tensor.detach().cpu().clone())
        )
        # A leaf is gathered and reduced whole, whichever MoE experts this rank's tokens reach.
        for layer in model.layers:
            deepspeed.utils.set_z3_leaf_module(layer.module, True)

    def _adopt(self, name: str, stored: Tensor, shape: torch.Size | None = None) -> nn.Parameter:
        internals = deepspeed.runtime.zero.partition_parameters
        shape = shape or torch.Size(self.folder.manifest.parameter_by_name[name].shape)
        partition: Any = stored.to(self.model.working_dtype(name, stored.dtype))
        partition = partition if name in self._mapped else self._placed(partition, training=False)
        partition.ds_numel, partition.final_location = len(partition), None
        partition.status = internals.PartitionedParamStatus.AVAILABLE
        parameter: Any = nn.Parameter(partition.new_empty(0, device=self.world.device), requires_grad=False)
        self._converter._convert_to_deepspeed_param(parameter)
        parameter.ds_tensor, parameter.ds_status = partition, internals.ZeroParamStatus.NOT_AVAILABLE
        parameter.ds_shape, parameter.ds_numel = shape, shape.numel()
        parameter.ds_numel_aligned = len(partition) * self.world.world_size
        parameter.partitioned_over = Ranks(self.world.world_size, self.world.process_rank)
        return parameter

    def _placed(self, partition: Tensor, training: bool) -> Tensor:
        if self._offload and not training and len(partition) >= SMALLEST_OFFLOADED_ELEMENTS:
            return partition if partition.is_pinned() else accelerator().pin_memory(partition.cpu())
        return partition.to(self.world.device)

    def _keep_exact(self, name: str, value: Tensor, working: torch.dtype) -> None:
        self._exact.pop(name, None)
        if name in self.model.options.trained and value.element_size() > working.itemsize:
            self._exact[name] = value.cpu()

    def frozen_copy(self) -> "Partitions":
        """Another model with the present weights. It shares the partitions that no training changes."""
        options = self.model.options
        own = ((p.name, self.parameters[p.name].ds_tensor.detach()) for p in self.folder.manifest.parameters)
        stored = ((name, each.clone() if name in options.trained else each) for name, each in own)
        model = assemble(self.folder, replace(options, lora_dropout=0.0))
        frozen = Partitions(model, self.folder, self.world, stored, self._offload)
        for table, ids in self.token_rows.items():
            frozen.add_token_rows(table, ids)
            frozen.set_value(rows_name(table), self.value(rows_name(table)))
        return frozen

    def add_token_rows(self, table: str, ids: Iterable[int]) -> None:
        """Make these rows of a frozen table trainable, beside any that are. Every rank calls this, with no engine."""
        world, name, old = self.world, rows_name(table), self.token_rows.get(table, [])
        ids = self.token_rows[table] = sorted({*old, *ids})
        whole = torch.zeros(len(ids), self.parameters[table].ds_shape[1])
        if old:
            pieces = [
                self.value(name).to(world.device, torch.float32, copy=True) for _ in range(world.world_size)
            ]
            for source, piece in enumerate(pieces):
                world.broadcast(piece, source)
            held = torch.cat(pieces)[: self.parameters[name].ds_numel].view(len(old), -1)
            whole[torch.searchsorted(torch.tensor(ids), torch.tensor(old))] = held.cpu()
        padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % world.world_size))
        own = padded.view(world.world_size, -1)[world.process_rank]
        self.model.options = replace(self.model.options, trained=self.model.options.trained | {name})
        self.parameters[name] = self._adopt(name, own.clone(), whole.shape)
        self.set_value(name, own)
        with world.sync_errors():
            self.model.hold_token_rows(table, ids, self.parameters[name])

    def shard_over(self, size: int, timeout: timedelta) -> None:
        """Partition the frozen parameters over each `size` neighbouring ranks. Every rank calls this, with no engine.

        Each crosses between the groups once, here, so that a rank never needs another's shard file.
        """
        if size == self.shard_size:
            return
        group = torch.distributed.new_subgroups(size, timeout=timeout)[0] if size > 1 else None
        self.shard_size, ranks = size, Ranks(size, self.world.process_rank % size, group)
        for name, parameter in self.parameters.items():
            if name not in self.model.options.trained:
                held = partition_range(parameter.ds_numel, ranks.index, size)
                own = parameter.new_zeros(partition_size(parameter.ds_numel, size))
                own[: len(held)] = self._gathered(parameter).flatten()[held.start : held.stop]
                parameter.ds_tensor.data = self._placed(own, training=False)
                parameter.partitioned_over = ranks

    def _gathered(self, parameter: Any) -> Tensor:
        flat, link = parameter.ds_tensor.data, self.link
        if link.needs_transfer(flat, parameter.partitioned_over):
            transfer = link.transfer(flat, parameter.partitioned_over)
            link.wait(*link.start([transfer]))
            flat = transfer.whole
        return flat[: parameter.ds_numel].view(parameter.ds_shape)

    def elements(self, name: str) -> int:
        """Of a whole parameter."""
        return int(self.parameters[name].ds_numel)

    def keep_gathered(self, names: Iterable[str]) -> None:
        """Later engines hold these whole, and gather those that they train once for each update."""
        self.kept = {self.parameters[name] for name in names}
        for layer in self.model.layers:
            if hasattr(layer.module, "lora_start") and layer.module.lora in self.kept:
                self.kept.add(layer.module.get_parameter("lora_start"))

    def train_only(self, names: Iterable[str]) -> None:
        """Freeze all but these. No engine may be running."""
        chosen = set(names)
        for name in self.model.options.trained:
            parameter = self.parameters[name]
            parameter.requires_grad_(name in chosen)
            parameter.ds_tensor.data = self._placed(parameter.ds_tensor.data, training=name in chosen)

    def value(self, name: str) -> Tensor:
        """This rank's partition of a parameter, in the most precise form that exists."""
        parameter = self.parameters[name]
        if name in self._exact:
            return self._exact[name]
        if _has_master(parameter):
            return deepspeed.utils.safe_get_local_fp32_param(parameter).detach()
        return parameter.ds_tensor.detach()

    def set_value(self, name: str, value: Tensor) -> None:
        """Replace this rank's partition of a parameter. No engine may be running."""
        partition = self.parameters[name].ds_tensor
        partition.copy_(value)
        self._keep_exact(name, value, partition.dtype)

    def restart_dropout(self) -> None:
        """Make LoRA dropout spare the adapter as it now is, and not only its init. No engine may be running."""
        for layer in self.model.layers:
            if hasattr(layer.module, "lora_start"):
                spared: Any = layer.module.lora_start
                spared.ds_tensor.copy_(self.parameters[layer.spec.lora_name].ds_tensor)

    def restore_masters(self) -> None:
        """An engine makes its fp32 master weights from the bf16 parameters. Restore their full precision."""
        for name in [name for name in self._exact if _has_master(self.parameters[name])]:
            parameter, exact = self.parameters[name], self._exact.pop(name).to(self.world.device)
            master = self.value(name).to(exact.device)
            # In a user's own engine, a checkpoint of theirs may already have replaced the master.
            if torch.equal(master, exact.to(parameter.dtype).float()):
                deepspeed.utils.safe_set_local_fp32_param(parameter, exact)

    def check_engine(self) -> None:
        """Refuse a user's own engine if it would corrupt the quantized weights or their gradients."""
        if not hasattr(self.model, "ds_id"):
            raise UserError(
                "This model's parameters are ZeRO-3 partitions, so it runs only under ZeRO-3. Pass it to "
                "`deepspeed.initialize`, or to a Trainer, with a stage 3 config such as `model.deepspeed_config()`."
            )
        for optimizer in {
            parameter._z3_optimizer for parameter in self.parameters.values() if _has_master(parameter)
        }:
            fetching = optimizer.parameter_offload
            quantizing = ("zero_quantized_weights", "zero_quantized_nontrainable_weights")
            settings = {
                "fp16": {"enabled": optimizer.dtype is torch.float16},
                "torch_autocast": {"enabled": optimizer.torch_autocast_enabled},
                "zero_optimization": {
                    **{name: getattr(fetching, name) for name in quantizing},
                    "zero_hpz_partition_size": optimizer.zero_hpz_partition_size,
                },
            }
            refuse_unsafe(settings, "The DeepSpeed config")
            largest = max(p.ds_numel for p in self.parameters.values() if p.requires_grad)
            bucketed = optimizer.contiguous_gradients and optimizer.reduce_bucket_size >= largest
            if self.world.shares_accelerator and (optimizer.reduce_scatter or not bucketed):
                raise UserError(
                    "Ranks share a GPU, where reduce-scatter gives wrong gradients. Set `reduce_scatter` to false "
                    f"and `reduce_bucket_size` to at least {largest}, as `model.deepspeed_config()` does."
                )

    def keep_masters(self) -> None:
        """Before an engine is closed: LoRA's A and B are stored in fp32, so their master weights outlive it."""
        for name, parameter in self.parameters.items():
            spec = self.folder.manifest.parameter_by_name.get(name)  # Token rows have none, and are fp32 too.
            if _has_master(parameter) and (spec is None or spec.dtype == "F32"):
                self._keep_exact(name, self.value(name), parameter.dtype)


def _has_master(parameter: Any) -> bool:
    return parameter.requires_grad and getattr(parameter, "_z3_optimizer", None) is not None
