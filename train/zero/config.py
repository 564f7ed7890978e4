"""The ZeRO-3 config, sized from the manifest, with a user's own JSON merged in."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.format.manifest import Manifest
from loftshard.model.memory_estimate import reduce_bucket_elements

_CORRUPTS = "would corrupt the packed bytes, which must only ever be copied"
_OFFLOAD = "is not supported: pass --offload to keep the frozen shards in host memory"
# Settings that are refused when they are switched on.
_UNSAFE = {
    "fp16.enabled": _CORRUPTS,
    "amp.enabled": _CORRUPTS,
    "torch_autocast.enabled": _CORRUPTS,
    "compression_training": _CORRUPTS,
    "quantize_training": _CORRUPTS,
    "weight_quantization": _CORRUPTS,
    "zero_optimization.stage3_use_all_reduce_for_fetch_params": _CORRUPTS,
    "zero_optimization.use_all_reduce_for_fetch_params": _CORRUPTS,
    "zero_optimization.zero_quantized_weights": _CORRUPTS,
    "zero_optimization.zero_quantized_nontrainable_weights": _CORRUPTS,
    "zero_optimization.offload_param.device": _OFFLOAD,
    "zero_optimization.cpu_offload_param": _OFFLOAD,
}
# Sizes at which ZeRO-3 would no longer give each rank one partition of each parameter.
_ONE_PARTITION = (
    "zero_optimization.zero_hpz_partition_size",
    "zero_optimization.mics_shard_size",
    "tensor_parallel.autotp_size",
    "sequence_parallel_size",
)
# DeepSpeed takes these with or without `stage3_`, but not both. The generated config has the prefix.
_SHORT_NAMES = (
    "prefetch_bucket_size",
    "max_live_parameters",
    "max_reuse_distance",
    "param_persistence_threshold",
)
# A resumed run may have come from anywhere, and other sections can name files to write or servers to call.
INERT_SECTIONS = frozenset(
    (
        "zero_optimization",
        "data_types",
        "communication_data_type",
        "fp16",
        "steps_per_print",
        "wall_clock_breakdown",
    )
)
# What `train` decides itself, and how the user says it.
_FLAGS = {
    "optimizer": "--optimizer, --lr and --weight-decay",
    "scheduler": "--schedule and --warmup-steps",
    "train_batch_size": "--batch-size",
    "train_micro_batch_size_per_gpu": "--micro-batch-size",
    "gradient_accumulation_steps": "--batch-size and --micro-batch-size",
    "gradient_clipping": "--max-grad-norm",
    "bf16": "--compute",
    "bfloat16": "--compute",
}


@dataclass(frozen=True)
class UserConfig:
    """The file given as --deepspeed-config."""

    path: Path
    values: dict[str, Any]  # without its "auto" values and the keys that a flag overrides
    notes: tuple[str, ...]  # one for each such key


@dataclass(frozen=True)
class ZeroOptions:
    """What a job asks of ZeRO-3."""

    offload: bool = False
    accumulates: bool = False  # whether a step has several micro-batches
    max_grad_norm: float = 0.0
    user: UserConfig | None = None


def zero_config(
    manifest: Manifest,
    *,
    bf16: bool,
    max_grad_norm: float = 0.0,
    accumulates: bool = False,
) -> dict[str, Any]:
    layer = max(layer.packed_bytes // 2 + layer.lora_elements for layer in manifest.layers)
    vectors = [parameter.elements for parameter in manifest.ordinary_parameters if len(parameter.shape) == 1]
    return {
        # The loop scales the loss and marks each step's last micro-batch itself.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": max_grad_norm,
        "bf16": {"enabled": bf16},
        "data_types": {"grad_accum_dtype": "fp32" if accumulates or not bf16 else "bf16"},
        "timers": {"throughput": {"enabled": False}},  # It adds two host syncs to a step.
        "zero_optimization": {
            "stage": 3,
            # For a program's own engine: one layer is prefetched, and nothing is kept from forward for backward.
            "stage3_prefetch_bucket_size": layer,
            "stage3_max_live_parameters": 2 * layer + sum(vectors),
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": max(vectors, default=0),
            "reduce_bucket_size": reduce_bucket_elements(manifest.layers),
            # The optimizer casts one sub-group's gradients to float32 at a time, and each costs host time.
            "sub_group_size": 2**26,
        },
    }


def for_shared_accelerator(config: dict[str, Any], largest_gradient: int) -> dict[str, Any]:
    """For ranks that share a GPU, where gloo's reduce-scatter gives wrong gradients and no error.

    DeepSpeed honours `reduce_scatter: false` only for gradients that fit its contiguous bucket.
    Nothing is prefetched either: such ranks have less memory, and all-gather through the host anyway.
    """
    bucket = max(config["zero_optimization"]["reduce_bucket_size"], largest_gradient)
    safe = {"reduce_scatter": False, "contiguous_gradients": True, "reduce_bucket_size": bucket}
    return merged(config, {"zero_optimization": {**safe, "stage3_prefetch_bucket_size": 0}})


def gathered_bytes(manifest: Manifest, kept: Container[str] = (), passes: int = 1) -> tuple[int, int]:
    """The most bytes of the layers that a step all-gathers; and the same for plain ZeRO-3 at 16 bits."""
    layers, times = manifest.layers, 2 * passes
    packed = times * sum(layer.packed_bytes for layer in layers if layer.packed_name not in kept)
    adapter = sum(2 * layer.lora_elements * (1 if layer.lora_name in kept else times) for layer in layers)
    values = sum(m.weight_count for m in manifest.matrices) + sum(layer.lora_elements for layer in layers)
    return packed + adapter, times * 2 * values


def refuse_unsafe(config: dict[str, Any], where: str) -> None:
    """Refuse the first setting that would corrupt the quantized weights, or partition them differently."""
    for key, reason in _UNSAFE.items():
        if _is_on(_lookup(config, key)):
            raise UserError(f"{where}: `{key}` {reason}. Remove it.")
    for key in _ONE_PARTITION:
        if isinstance(size := _lookup(config, key), int) and size > 1:
            raise UserError(f"{where}: `{key}` partitions the model otherwise than the shards do. Remove it.")
    if _lookup(config, "zero_optimization.stage") not in (None, 3):
        raise UserError(
            f"{where}: `zero_optimization.stage` must be 3, since the shards are ZeRO-3's partitions."
        )


def read_user_config(path: Path) -> UserConfig:
    try:
        config = dict(_without_auto(read_json(path, "Fix it and run again.")))
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a DeepSpeed config. Check the file.") from None
    refuse_unsafe(config, str(path))
    if not isinstance(zero := config.get("zero_optimization", {}), dict):
        raise UserError(f"{path}: `zero_optimization` must be a JSON object. Fix or remove it.")
    for name in zero.keys() & _SHORT_NAMES:
        zero.setdefault(f"stage3_{name}", zero.pop(name))
    for key in ("zero_optimization.offload_optimizer.device", "zero_optimization.cpu_offload"):
        if _is_on(_lookup(config, key)):
            raise UserError(
                f"{path}: `{key}` {_OFFLOAD}, or --optimizer badam for less optimizer state. Remove it."
            )
    notes = [
        f"{path}: `{key}` is not used. `train` takes it from {_FLAGS[key]}."
        for key in config
        if key in _FLAGS
    ]
    notes += [
        f"{path}: `stage3_{name}` is not used. `train` gathers layers on its own schedule: see --keep-gathered."
        for name in _SHORT_NAMES
        if f"stage3_{name}" in zero
    ]
    return UserConfig(path, {key: value for key, value in config.items() if key not in _FLAGS}, tuple(notes))


def merged(base: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in extra.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


def _without_auto(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        value = dict(_without_auto(value)) if isinstance(value, dict) else value
        if value not in ("auto", {}):
            yield key, value


def _lookup(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, dict) else None
    return config


def _is_on(value: Any) -> bool:
    return bool(value) and value not in ("none", "auto")
