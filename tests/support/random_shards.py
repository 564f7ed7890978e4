"""Random weights in the shapes of real models, with no quantization run. The benchmarks use them too."""

import hashlib
import math
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loftshard.format.codebook import default_codebook
from loftshard.format.codes import LARGEST_LEVEL
from loftshard.format.layout import LayerSpec, MatrixSpec, lay_out, rank_file_name
from loftshard.format.manifest import (
    MODEL,
    SHARDS,
    WEIGHTS,
    FileSpec,
    Manifest,
    ParameterSpec,
    SourceIdentity,
    write_manifest,
)
from loftshard.format.matrix import view_lora, view_matrix
from loftshard.format.reader import ModelFolder, partition_entries
from loftshard.format.safetensors_io import TensorFileWriter, tensor_bytes
from loftshard.format.writer import describe_file, describe_parameter


def _shape(model_type: str, width: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    usual = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
    return {"model_type": model_type, **sizes, "num_attention_heads": heads, **usual, **more}


_GLM = _shape(
    "glm4_moe_lite", 2048, 10240, 47, 20, num_key_value_heads=20, vocab_size=154880,
    n_routed_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536,
)  # fmt: skip
SHAPES = {
    "llama-8b": _shape("llama", 4096, 14336, 32, 32),
    "llama-70b": _shape("llama", 8192, 28672, 80, 64),
    "llama-405b": _shape("llama", 16384, 53248, 126, 128),
    "olmo2-7b": _shape("olmo2", 4096, 11008, 32, 32, num_key_value_heads=32, vocab_size=100352),
    "mixtral-8x7b": _shape("mixtral", 4096, 14336, 32, 32, vocab_size=32000, num_local_experts=8),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe", 2048, 6144, 48, 32, num_key_value_heads=4, head_dim=128, vocab_size=151936,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    ),
    "qwen3-235b-a22b": _shape(
        "qwen3_moe", 4096, 12288, 94, 64, num_key_value_heads=4, head_dim=128, vocab_size=151936,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536,
    ),
    "qwen3.5-35b-a3b": _shape(
        "qwen3_5_moe_text", 2048, 512, 40, 16, num_key_value_heads=2, vocab_size=248320,
        num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    ),
    "glm4.7-flash": _GLM,
    "glm4.7-flash-12": _GLM | {"num_hidden_layers": 12},
    "deepseek-v3": _shape(
        "deepseek_v3", 7168, 18432, 61, 128, num_key_value_heads=128, vocab_size=129280,
        n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048, first_k_dense_replace=3,
    ),
    "gpt-oss-20b": _shape(
        "gpt_oss", 2880, 2880, 24, 64, head_dim=64, vocab_size=201088, sliding_window=128,
        num_local_experts=32, num_experts_per_tok=4, max_position_embeddings=131072,
    ),
    "gemma3-4b": _shape(
        "gemma3_text", 2560, 10240, 34, 8, num_key_value_heads=4, head_dim=256, vocab_size=262208,
        sliding_window=1024,
    ),
    "gemma4-e4b": _shape(
        "gemma4_text", 2560, 10240, 42, 8, num_key_value_heads=2, head_dim=256, vocab_size=262144,
        sliding_window=512, global_head_dim=512, num_kv_shared_layers=18, hidden_size_per_layer_input=256,
        final_logit_softcapping=30.0,
    ),
    "gemma4-12b": _shape(
        "gemma4_text", 3840, 15360, 48, 16, head_dim=256, vocab_size=262144, sliding_window=1024,
        global_head_dim=512, num_global_key_value_heads=1, attention_k_eq_v=True,
        hidden_size_per_layer_input=0, final_logit_softcapping=30.0,
    ),
    "phi4-14b": _shape("phi3", 5120, 17920, 40, 40, num_key_value_heads=10, vocab_size=100352),
    # Unsloth publishes Phi-4 with its joined projections split, as a Llama.
    "phi4-14b-as-llama": _shape("llama", 5120, 17920, 40, 40, num_key_value_heads=10, vocab_size=100352),
    "qwen3.5-9b": _shape("qwen3_5_text", 4096, 12288, 32, 16, num_key_value_heads=4, vocab_size=248320),
    # These two have layers that no probe recognizes.
    "command-r7b": _shape("cohere2", 4096, 14336, 32, 32, vocab_size=256000, sliding_window=4096),
    "starcoder2-7b": _shape("starcoder2", 4608, 18432, 32, 36, num_key_value_heads=4, vocab_size=49152),
    "tiny": _shape("llama", 256, 512, 2, 4, num_key_value_heads=2, vocab_size=512),
}  # fmt: skip
WEIGHT_SIZE = 0.02
_WRITE_BYTES = 2**27
_POOL_ELEMENTS = 2**22 + 1  # odd, so that the rows cut from its repeats differ


def random_normal(shape: tuple[int, ...], size: float, generator: torch.Generator) -> Tensor:
    """bf16. A large tensor repeats a few million draws, which is many times quicker than drawing it all."""
    count = math.prod(shape)
    pool = torch.randn(min(count, _POOL_ELEMENTS), generator=generator, device=generator.device)
    pool = (pool * size).bfloat16()
    return pool.repeat(-(-count // len(pool)))[:count].view(shape)


def random_packed(layer: LayerSpec, generator: torch.Generator) -> Tensor:
    """A layer's `packed`: any codes, and scales of either sign that give weights of about `WEIGHT_SIZE`."""
    packed = torch.empty(layer.packed_bytes // 8, dtype=torch.int64, device=generator.device).random_(
        -(2**63), None, generator=generator
    )
    for spec in layer.matrices:
        matrix = view_matrix(packed, spec)
        if matrix.block_scales is None:
            matrix.codes.view(torch.bfloat16).copy_(
                random_normal((spec.stacked_rows, spec.columns), WEIGHT_SIZE, generator)
            )
        elif matrix.row_scales is None:
            matrix.block_scales.normal_(std=2 * WEIGHT_SIZE, generator=generator)
        else:
            matrix.block_scales.clamp_(min=-LARGEST_LEVEL)
            matrix.row_scales.uniform_(2, 6, generator=generator).mul_(WEIGHT_SIZE / LARGEST_LEVEL**2)
    return packed.view(torch.bfloat16)


def random_lora(layer: LayerSpec, generator: torch.Generator) -> Tensor:
    """A layer's `lora`, with a product BA about a tenth the size of the weights, as LoftQ's is."""
    lora = torch.zeros(layer.lora_elements, device=generator.device)
    for spec in layer.matrices:
        for factor in view_lora(lora, spec) if spec.lora_rank else ():
            factor.normal_(std=(WEIGHT_SIZE / 10 / spec.lora_rank**0.5) ** 0.5, generator=generator)
    return lora


def random_ordinary(name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if _is_gain(name, size):
        return torch.ones(size, dtype=torch.bfloat16, device=generator.device)
    return random_normal(size, WEIGHT_SIZE, generator)


def _is_gain(name: str, size: tuple[int, ...]) -> bool:
    return len(size) == 1 and name.endswith("weight")


def write_model_files(folder: Path, shape: dict[str, Any]) -> Any:
    """Write the config and the tokenizer, and return the model's meta_model."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, PreTrainedTokenizerFast

    from loftshard.hf.meta_model import build_meta_model

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokens = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    config = AutoConfig.for_model(**shape, pad_token_id=0, bos_token_id=1, eos_token_id=2, dtype="bfloat16")
    meta_model = build_meta_model(config)
    config.architectures = [type(meta_model).__name__]
    config.save_pretrained(folder)
    return meta_model


def write_random_shards(
    folder: Path, shape: dict[str, Any], bits: int = 4, lora_rank: int = 64, world_size: int = 1
) -> Path:
    """`shape` is a transformers config's values, with its `model_type`. `folder` must not exist."""
    manifest, _ = _write_description(folder, shape, bits, lora_rank, world_size)
    tensors = dict(_random_parameters(manifest, torch.Generator().manual_seed(0)))
    described = cache(lambda tensor: describe_parameter("", tensor).sha256)
    parameters = tuple(replace(p, sha256=described(tensors[p.name])) for p in manifest.parameters)
    manifest = replace(manifest, parameters=parameters)
    with ThreadPoolExecutor() as threads:
        files = threads.map(
            lambda r: _write_rank_file(folder, manifest, tensors, r, world_size), range(world_size)
        )
    write_manifest(folder, replace(manifest, files=(*manifest.files, *files)))
    return folder


class DrawnShard(ModelFolder):
    """A shard folder with no weights on disk. It is also its own `ShardLoader`, which draws them on `device`."""

    def __init__(
        self,
        folder: Path,
        shape: dict[str, Any],
        bits: int,
        lora_rank: int,
        device: torch.device,
        expert_rank: int | None = None,
    ) -> None:
        manifest, self.meta_model = _write_description(folder, shape, bits, lora_rank, 1, expert_rank)
        absent = FileSpec(rank_file_name(0, 1), WEIGHTS, 0, "")
        write_manifest(folder, replace(manifest, files=(*manifest.files, absent)))
        super().__init__(folder)
        self._device = device
        self.before_loading: Callable[[], object] = lambda: None

    def partitions(self) -> Iterator[tuple[str, Tensor]]:
        self.before_loading()
        for name, tensor in _random_parameters(self.manifest, torch.Generator(self._device).manual_seed(0)):
            yield name, tensor.flatten().clone()

    def close(self) -> None:
        pass


def _write_description(
    folder: Path,
    shape: dict[str, Any],
    bits: int,
    lora_rank: int,
    world_size: int,
    expert_rank: int | None = None,
) -> tuple[Manifest, Any]:
    """Write the config and the tokenizer. Returns a manifest with no rank files or checksums, and the meta model."""
    from loftshard.hf.structure import read_structure

    folder.mkdir(parents=True)
    meta_model = write_model_files(folder, shape)
    files = [describe_file(folder, path.name, MODEL) for path in sorted(folder.iterdir())]
    structure = read_structure(meta_model)
    codebook = default_codebook(bits) if bits < 16 else None
    layers, parameters = [], []
    for site in structure.layers:
        specs = [
            MatrixSpec(
                m.name,
                m.rows,
                m.columns,
                bits,
                codebook,
                m.lora_rank(expert_rank if expert_rank and m.experts else lora_rank),
                1.0,
                m.experts,
                m.transposed,
            )
            for m in site.matrices
        ]
        layers.append(layer := lay_out(site.name, specs))
        parameters.append(ParameterSpec(layer.packed_name, (layer.packed_bytes // 2,), "BF16", ""))
        if lora_rank:
            parameters.append(ParameterSpec(layer.lora_name, (layer.lora_elements,), "F32", ""))
    for name in (*structure.outer, *(name for site in structure.layers for name in site.ordinary)):
        size = tuple(meta_model.get_parameter(name).shape)
        parameters.append(ParameterSpec(name, size, "BF16", "", structure.aliases.get(name, ())))
    source = SourceIdentity("random", None, shape["model_type"])
    settings = {"bits": bits, "rank": lora_rank}
    return Manifest(
        SHARDS, world_size, source, settings, tuple(layers), tuple(parameters), tuple(files)
    ), meta_model


def _random_parameters(manifest: Manifest, generator: torch.Generator) -> Iterator[tuple[str, Tensor]]:
    """Parameters that are laid out alike share one tensor."""
    drawn: dict[Hashable, Any] = {}
    for layer in manifest.layers:
        unnamed = lay_out("", [replace(spec, name="") for spec in layer.matrices])
        if unnamed not in drawn:
            drawn[unnamed] = random_packed(unnamed, generator), random_lora(unnamed, generator)
        yield layer.packed_name, drawn[unnamed][0]
        if layer.lora_elements:
            yield layer.lora_name, drawn[unnamed][1]
    for parameter in manifest.ordinary_parameters:
        kind = parameter.shape, _is_gain(parameter.name, parameter.shape)
        if kind not in drawn:
            drawn[kind] = random_ordinary(parameter.name, parameter.shape, generator)
        yield parameter.name, drawn[kind]


def _write_rank_file(
    folder: Path, manifest: Manifest, tensors: dict[str, Tensor], process_rank: int, world_size: int
) -> FileSpec:
    name, entries = (
        rank_file_name(process_rank, world_size),
        partition_entries(manifest.parameters, world_size),
    )
    writer = TensorFileWriter(folder / name, entries, {"model_id": manifest.model_id, "file": name})
    writer.release()  # It has written the header. Threads write the rest while this one hashes, and nothing syncs.
    header = (folder / name).read_bytes()
    digest, at, writes = hashlib.sha256(header), len(header), []
    with (folder / name).open("r+b") as file, ThreadPoolExecutor(8) as threads:
        file.truncate(writer.size)
        for entry in entries:
            share = entry.size_bytes
            own = tensor_bytes(tensors[entry.name])[process_rank * share : (process_rank + 1) * share]
            for start in range(0, len(own), _WRITE_BYTES):
                piece = own[start : start + _WRITE_BYTES]
                writes.append((threads.submit(os.pwrite, file.fileno(), piece, at + start), len(piece)))
            digest.update(own)
            digest.update(bytes(share - len(own)))
            at += share
    assert all(write.result() == size for write, size in writes), "the disk is full"
    return FileSpec(name, WEIGHTS, writer.size, digest.hexdigest())
