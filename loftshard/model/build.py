"""Build the stock model on the meta device and swap its matrices for quantized ones. No weight is read here."""

import inspect
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from loftshard.base.errors import FormatError
from loftshard.format.layout import BLOCK_SIZE, LayerSpec
from loftshard.format.reader import ModelFolder
from loftshard.hf.dry_run import TOKENS, dry_run
from loftshard.hf.layer.attention import attention_implementation, has_plain_attention
from loftshard.hf.layer.mixers import find_mixers
from loftshard.hf.meta_model import build_meta_model, load_config
from loftshard.hf.text_config import TextConfig
from loftshard.kernels import hopper
from loftshard.kernels.dispatch import kernels_set_aside, triton_reads, why_not_triton, why_set_aside
from loftshard.model.attention import SEGMENTED, RecordingSegments, segmented
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.model.compute import FUSED_GEMM, ComputePath, ComputePaths, ModelOptions
from loftshard.model.fused.recipe import Call, as_call
from loftshard.model.fused.select import fuse
from loftshard.model.head import Head, swap_head
from loftshard.model.isolation import probe_mixers
from loftshard.model.layer import LowBitLinear, QuantizedLayer
from loftshard.model.mixers import pass_segments, segment_mixers
from loftshard.model.moe import swap_experts
from loftshard.model.proof import verdicts
from loftshard.model.proof.head import prove_head
from loftshard.model.proof.layers import prove_layers

LayerCall = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments and keywords that a layer was called with


def assemble(folder: ModelFolder, options: ModelOptions) -> QuantizedCausalLM:
    """The model with real buffers and meta parameters, which `assign` then replaces."""
    before = kernels_set_aside()
    model = _assemble(folder, options)
    # Where a kernel has failed its check, every path is chosen again without it.
    return model if kernels_set_aside() == before else assemble(folder, options)


def _assemble(folder: ModelFolder, options: ModelOptions) -> QuantizedCausalLM:
    folder.check_file(folder.manifest.file_by_name["config.json"])
    config = load_config(folder.path, options.trust_remote_code)
    causal_lm, attention, calls = _build_stock(config, folder, options)
    mixers = segment_mixers(causal_lm, options)
    leak = probe_mixers(causal_lm)
    head = swap_head(causal_lm)
    layers = [_swap_layer(causal_lm, spec, options) for spec in folder.manifest.layers]
    given = [_training_call(layer, calls.get(layer.spec.name)) for layer in layers]
    layer_paths = fuse(layers, given)
    # The embedding may be held in bf16 while the model computes in float32.
    causal_lm.get_input_embeddings().register_forward_hook(lambda _, __, output: output.to(options.dtype))
    _place_buffers(causal_lm, folder, options)
    _check_parameters(causal_lm, folder)
    if verdicts.proves_on(options.device):
        layer_paths = prove_layers(layers, given, layer_paths, TextConfig.of(causal_lm.config))
    if verdicts.proves_on(options.device) and isinstance(last := causal_lm.get_output_embeddings(), Head):
        prove_head(last, options)
    paths = ComputePaths(layer_paths, _gemm_path(folder, options), attention, head, mixers)
    return QuantizedCausalLM(causal_lm, layers, options, paths, leak, given).eval()


def assign(model: QuantizedCausalLM, folder: ModelFolder, name: str, parameter: nn.Parameter) -> None:
    """Put a parameter in the model, under its own name and every name tied to it."""
    for tied in (name, *folder.manifest.parameter_by_name[name].aliases):
        path, _, attribute = tied.rpartition(".")
        setattr(model.causal_lm.get_submodule(path), attribute, parameter)


def keep_lora_init(model: QuantizedCausalLM, copy_of: Callable[[str], nn.Parameter]) -> None:
    """Give each layer the frozen copy of its stored `lora` that dropout needs, if there is any dropout.

    Its name, `lora_start`, is stored in the DeepSpeed checkpoints of programs that use the Python API.
    """
    for layer in model.layers:
        if model.options.lora_dropout and layer.spec.lora_elements:
            layer.module.lora_start = copy_of(layer.spec.lora_name)


def assemble_whole(
    folder: ModelFolder, options: ModelOptions, read: Callable[[str], Any]
) -> QuantizedCausalLM:
    """The model with every parameter whole in this process, still packed. ZeRO-3 plays no part."""
    model = assemble(folder, options)
    for spec in folder.manifest.parameters:
        tensor = read(spec.name)
        tensor = tensor.to(options.device, model.working_dtype(spec.name, tensor.dtype))
        assign(model, folder, spec.name, nn.Parameter(tensor, requires_grad=spec.name in options.trained))
    keep_lora_init(
        model, lambda name: nn.Parameter(folder.read(name).to(options.device, options.dtype), False)
    )
    return model


def _build_stock(
    config: Any, folder: ModelFolder, options: ModelOptions
) -> tuple[Any, ComputePath, dict[str, LayerCall]]:
    """The meta model, its attention's path, and how a dry run called each layer.

    It gets our attention, unless the family is seen to need a real mask, as sparse attention does.
    """
    build = partial(build_meta_model, config, options.dtype, options.trust_remote_code)

    def stock(causal_lm: Any, reason: str) -> tuple[Any, ComputePath, dict[str, LayerCall]]:
        name = f"transformers' {attention_implementation(causal_lm.config)}"
        return causal_lm, ComputePath(name, reason), {}

    causal_lm = build(attn_implementation=SEGMENTED if has_plain_attention(config) else None)
    if attention_implementation(causal_lm.config) != SEGMENTED:
        return stock(causal_lm, "the model's attention is not plain causal or sliding-window attention")
    segments = RecordingSegments(torch.tensor([0, TOKENS], dtype=torch.int32, device="cpu"), (TOKENS,))
    calls: dict[str, LayerCall] = {}

    def record(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if find_mixers(layer):  # as `pass_segments` will add
            kwargs = {**kwargs, "segments": segments}
        # Later layers may add to a mapping.
        calls[name] = (
            args,
            {key: copy(v) if isinstance(v, MutableMapping) else v for key, v in kwargs.items()},
        )

    with segmented(segments), ExitStack() as hooks:
        for layer in folder.manifest.layers:
            module = causal_lm.get_submodule(layer.name)
            hooks.enter_context(
                module.register_forward_pre_hook(partial(record, layer.name), with_kwargs=True)
            )
        failure = dry_run(causal_lm, **_as_in_training(causal_lm)).failure
    if failure:
        return stock(build(), f"a dry run without a full mask raised {failure}")
    return causal_lm, segments.path(options.device, options.dtype), calls


def _as_in_training(causal_lm: Any) -> dict[str, Any]:
    """The inputs besides the tokens that `QuantizedCausalLM` gives a model that takes segments."""
    inputs = {"attention_mask": torch.ones(1, TOKENS, dtype=torch.bool, device="cpu")}
    if "position_ids" in inspect.signature(causal_lm.forward).parameters:
        inputs["position_ids"] = torch.arange(TOKENS, device="cpu")[None]
    return inputs


def _training_call(layer: QuantizedLayer, dry: LayerCall | None) -> Call:
    """With the hidden states first, and without the switches that only pass through the layer.

    The dry run calls the whole model, whose head may add those. Training calls its body.
    """
    if dry is None:
        return {}
    (args, kwargs), named = dry, inspect.signature(layer.stock_forward).parameters
    kept = {k: v for k, v in kwargs.items() if k in named or not (v is None or isinstance(v, int))}
    return as_call(args or (kept.pop("hidden_states"),), kept)


def _gemm_path(folder: ModelFolder, options: ModelOptions) -> ComputePath:
    device, quantized = options.device, [matrix for matrix in folder.manifest.matrices if matrix.quantized]
    if reason := why_not_triton(device):
        return ComputePath("PyTorch", reason)
    if not all(triton_reads(matrix, device) for matrix in quantized):
        return ComputePath("PyTorch", f"the Triton kernels need a block size of {BLOCK_SIZE}")
    if options.eight_bit == "int8" and any(
        hopper.multiplies_integers(m, device, options.dtype) for m in quantized
    ):
        return ComputePath("INT8 for Hopper")
    fused = {not options.eight_bit and hopper.serves(matrix, device, options.dtype) for matrix in quantized}
    if True not in fused:
        return ComputePath("Triton", why_set_aside("hopper"))
    return ComputePath(FUSED_GEMM if fused == {True} else f"{FUSED_GEMM} and Triton")


def _swap_layer(causal_lm: Any, spec: LayerSpec, options: ModelOptions) -> QuantizedLayer:
    layer = QuantizedLayer(causal_lm.get_submodule(spec.name), spec, options)
    for matrix in spec.matrices:
        if matrix.experts is None:
            stock = causal_lm.get_submodule(matrix.label)
            causal_lm.set_submodule(matrix.label, LowBitLinear(layer, matrix, stock.bias))
    swap_experts(causal_lm, layer)
    layer.install()
    pass_segments(layer)
    return layer


def _place_buffers(causal_lm: Any, folder: ModelFolder, options: ModelOptions) -> None:
    stored = folder.buffers()
    for name, buffer in list(causal_lm.named_buffers(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        setattr(
            causal_lm.get_submodule(path),
            attribute,
            stored.get(name, buffer).to(options.device, buffer.dtype),
        )


def _check_parameters(causal_lm: Any, folder: ModelFolder) -> None:
    built = {name: tuple(p.shape) for name, p in causal_lm.named_parameters(remove_duplicate=False)}
    stored = {name: spec.shape for name, spec in folder.manifest.parameter_by_name.items()}
    if different := sorted({name for name, _ in built.items() ^ stored.items()}):
        raise FormatError(
            f"This version of transformers builds the model with other parameters than {folder.path} holds "
            f"(the first is {different[0]}). Use the version that prepared it, or run `prep` again."
        )
