"""Which of vLLM and SGLang can serve an adapter, and with what flags.

Both drop, with at most a log line, tensors whose names they do not know. So a server is named only for an adapter that
it reads whole. The rules follow the source of vLLM 0.36 and SGLang 1.0.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from loftshard.export.formats.peft import parameter_targets
from loftshard.export.weights import TrainedModel
from loftshard.format.layout import MatrixSpec
from loftshard.hf.layer.moe import is_adopted
from loftshard.hf.weights import saved_groups

_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that its `max_lora_rank` may have
_VLLM_STACKS = {"gate_up_proj", "down_proj"}
# What SGLang takes, each with the projections that it must be adapted together with.
_SGLANG_PROJECTIONS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("q_proj", "v_proj")),
    **dict.fromkeys(("gate_proj", "up_proj"), ("gate_proj", "up_proj")),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), ("q_a_proj", "kv_a_proj_with_mqa")),
    **dict.fromkeys(("o_proj", "down_proj", "qkv_proj", "gate_up_proj", "q_b_proj", "kv_b_proj"), ()),
}


def serving_advice(
    model: TrainedModel, matrices: Sequence[MatrixSpec], has_tables: bool, has_new_stops: bool, tokenizer: str
) -> list[str]:
    """A sentence for each server. `BASE` stands for the source, and `DIR` for the adapter."""
    tables = "has trained embeddings or a head" if has_tables else None
    stops = "has stop tokens that the source lacks" if has_new_stops else None
    obstacles = {
        "vLLM": tables or next(_vllm_obstacles(model, matrices), None),
        "SGLang": tables or next(_sglang_obstacles(model, matrices), stops),
    }
    commands = {
        "vLLM": _vllm_command(matrices, tokenizer),
        "SGLang": f"sglang serve --model-path BASE --lora-paths tuned=DIR --tokenizer-path {tokenizer}",
    }
    return [
        f"Do not give this adapter to {server}, since it {obstacle}: export `--format merged` for that."
        if obstacle
        else f"To serve it with {server}, as the adapter `tuned`: `{commands[server]}`."
        for server, obstacle in obstacles.items()
    ]


def _vllm_command(matrices: Sequence[MatrixSpec], tokenizer: str) -> str:
    highest = max(matrix.lora_rank for matrix in matrices)
    limit = next((size for size in _VLLM_RANKS if size >= highest), highest)
    adapter = "--lora-modules tuned=DIR"
    if any(matrix.experts for matrix in matrices):  # PEFT's layout of stacked experts is what vLLM calls 3D.
        stated = json.dumps({"name": "tuned", "path": "DIR", "is_3d_lora_weight": True})
        adapter = f"--enable-mixed-moe-lora-format --lora-modules '{stated}'"
    own_files = f"--tokenizer {tokenizer} --generation-config DIR"
    return f"vllm serve BASE --enable-lora --max-lora-rank {limit} {adapter} {own_files}"


def _vllm_obstacles(model: TrainedModel, matrices: Sequence[MatrixSpec]) -> Iterator[str]:
    if max(matrix.lora_rank for matrix in matrices) > _VLLM_RANKS[-1]:
        yield f"has a rank above {_VLLM_RANKS[-1]}"
    if any(matrix.transposed and not matrix.experts for matrix in matrices):
        yield "adapts Conv1D layers"
    for parent, leaves in _by_parent([matrix for matrix in matrices if matrix.experts]).items():
        if leaves != _VLLM_STACKS or not parent.endswith(".experts"):
            yield "does not adapt the experts' gate_up_proj and down_proj as a pair"
        if is_adopted(model.skeleton.get_submodule(parent)):
            yield "holds the experts' factors transposed"
    # vLLM names its modules as the checkpoint does, and PEFT as transformers does.
    adapted = {matrix.name: matrix for matrix in matrices}
    for layer, shapes in zip(model.manifest.layers, model.parts()[1:], strict=True):
        for group in saved_groups(model.skeleton, shapes):
            for matrix in (adapted[name] for name in group.names if name in adapted):
                path = matrix.label.removeprefix(layer.name)
                own = path.partition(".experts.")[0] if matrix.experts and ".experts." in path else path
                if not all(f"{own}." in key or key.endswith(own) for key in group.keys):
                    yield f"adapts {path[1:]}, which vLLM knows under another name"


def _sglang_obstacles(model: TrainedModel, matrices: Sequence[MatrixSpec]) -> Iterator[str]:
    if parameter_targets(model.manifest):
        yield "adapts the MLPs of an MoE model"
    for parent, leaves in _by_parent(matrices).items():
        for leaf in sorted(leaves):
            if leaf not in _SGLANG_PROJECTIONS or ".layers." not in parent:
                yield f"adapts {leaf}"
            elif missing := sorted(set(_SGLANG_PROJECTIONS[leaf]) - leaves):
                yield f"adapts {leaf} without {missing[0]} in {parent}"


def _by_parent(matrices: Sequence[MatrixSpec]) -> dict[str, set[str]]:
    leaves = defaultdict(set)
    for matrix in matrices:
        parent, _, leaf = matrix.label.rpartition(".")
        leaves[parent].add(leaf)
    return leaves
