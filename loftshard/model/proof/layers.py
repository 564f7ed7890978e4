"""Check each kind of layer, forward and backward, against the stock layer in plain PyTorch."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftshard.data.prefix_tree import PrefixTree
from loftshard.hf.dry_run import TOKENS
from loftshard.hf.text_config import TextConfig
from loftshard.kernels.dispatch import kernels_set_aside
from loftshard.model.attention import Segments, segmented
from loftshard.model.compute import LayerPath
from loftshard.model.fused.probe.layer import evaluating
from loftshard.model.fused.probe.stubs import first
from loftshard.model.fused.recipe import Call, invoke
from loftshard.model.layer import QuantizedLayer
from loftshard.model.moe import QuantizedExperts
from loftshard.model.proof import gemms
from loftshard.model.proof.experts import prove_experts
from loftshard.model.proof.plain import plain_matrices
from loftshard.model.proof.verdicts import NoReference, beyond, difference, give_up, report, verdict
from loftshard.model.proof.weights import random_weights


@dataclass(frozen=True)
class Batch:
    rows: int
    lengths: tuple[int, ...]  # of its packed examples
    window: int | None
    recompute: bool
    parents: tuple[int, ...] = ()  # With these, the examples are the nodes of a prefix tree.


BATCHES = Batch(1, (33, 8), None, recompute=True), Batch(2, (171, 129, 300), 70, recompute=False)
_NUDGE = {None: 1.0, "int8": 4.0, "fp8": 16.0}  # in units of the activations' own rounding


def prove_layers(
    layers: Sequence[QuantizedLayer], calls: Sequence[Call], paths: Sequence[LayerPath], text: TextConfig
) -> tuple[LayerPath, ...]:
    """The paths that remain. If this sets any kernels aside, it stops, and the model must be built again."""
    before, found = kernels_set_aside(), list(paths)
    reasons: dict[str, str | None] = {}
    for index, (layer, call) in enumerate(zip(layers, calls, strict=True)):
        if layer.full_weights and layer.options.dtype is not torch.bfloat16:
            continue  # Its matrices are PyTorch's own, and so is its attention.
        subject, check = subject_of(layer, call), partial(_check, layer, call, text)
        if layer.fused and subject not in reasons:
            failure = verdict(layer.options.device, subject, partial(check, subject))
            told = failure and kernels_set_aside() == before
            reasons[subject] = (
                report("the fast layer", str(failure), "transformers' own is used") if told else None
            )
        if layer.fused and reasons[subject]:
            layer.fused, found[index] = None, LayerPath("stock", reasons[subject])
            subject = subject_of(layer, call)
        if not layer.fused and kernels_set_aside() == before:
            failure = verdict(layer.options.device, subject, partial(check, subject))
            if failure and kernels_set_aside() == before:
                give_up("triton", "the stock layer with our kernels", failure)
        if kernels_set_aside() != before:
            break
    return tuple(found)


def subject_of(layer: QuantizedLayer, call: Call) -> str:
    options, shapes = layer.options, {key: getattr(value, "shape", None) for key, value in call.items()}
    described = repr((layer.spec, layer.fused, shapes, options.dtype, options.eight_bit, layer.full_weights))
    return f"{layer.module} {described.replace(layer.spec.name, '')}"


@contextmanager
def _with_random_weights(layer: QuantizedLayer, text: TextConfig) -> Iterator[None]:
    device = layer.options.device
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            # Autograd's own thread has no CUDA context yet, of which cuBLAS would warn.
            torch.autograd.set_multithreading_enabled(False),
            evaluating(layer.module),
            random_weights(layer, text.hidden_size, torch.Generator(device).manual_seed(0)),
        ):
            yield
    finally:
        layer.recompute, layer.routes = False, None
        if device.type != "cpu":
            torch.get_device_module(device).empty_cache()


def _check(layer: QuantizedLayer, call: Call, text: TextConfig, subject: str) -> str | None:
    before = kernels_set_aside()
    with _with_random_weights(layer, text):
        for module in layer.module.modules():
            if isinstance(module.forward, QuantizedExperts):
                prove_experts(layer, module.forward, text.experts_per_token, subject)
        if not call:  # How the model calls it is not known, so only its GEMMs can be checked.
            for spec in (spec for spec in layer.spec.matrices if not spec.experts):
                layer.projection([spec])
        for batch in BATCHES if call else ():
            if kernels_set_aside() == before and (failure := _compare(layer, call, batch)):
                return failure
    return None


def check_batches(
    layer: QuantizedLayer, call: Call, text: TextConfig, batches: Sequence[Batch]
) -> str | None:
    with _with_random_weights(layer, text):
        return next(filter(None, (_compare(layer, call, batch) for batch in batches)), None)


def _compare(layer: QuantizedLayer, probed: Call, batch: Batch) -> str | None:
    """Some families' results move far with rounding alone. How far shows if the plain layer's input is nudged."""
    options = layer.options
    nudge = torch.finfo(options.dtype).eps * _NUDGE[options.eight_bit]
    plain = partial(_run, layer, probed, batch, plain=True)

    def noise() -> dict[str, float]:
        try:
            return _differences(layer, plain(), plain(nudge=nudge))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise NoReference(f"on random values, the stock layer raised {type(error).__name__}") from error

    try:
        found = _differences(layer, plain(), _run(layer, probed, batch, plain=False))
    except (NoReference, torch.OutOfMemoryError):
        raise
    except Exception:
        noise()  # If this fails too, no kernel is to blame.
        raise
    if not beyond(found, limit := 4 * gemms.limit(options.dtype, None)):
        return None
    usual = noise()
    return beyond(
        {name: value for name, value in found.items() if value > 3 * usual.get(name, 0)} | {"": 0}, limit
    )


@dataclass(frozen=True)
class _Pass:
    outputs: list[Tensor]  # the hidden states, and what the layer leaves for later ones
    routes: list[Tensor]
    gradients: Callable[[list[Tensor]], Sequence[Tensor]]  # of the inputs, and last of `lora` if there is one


def _differences(layer: QuantizedLayer, expected: _Pass, found: _Pass) -> dict[str, float]:
    """Rounding breaks some near ties between experts the other way. Those tokens are left out."""
    hidden = expected.outputs[0]
    tokens = hidden.shape[:2].numel()
    agreed = torch.ones(tokens, dtype=torch.bool, device=hidden.device)
    for one, other in zip(expected.routes, found.routes, strict=True):
        agreed &= (one.sort().values == other.sort().values).view(tokens, -1).all(1)
    if (share := float(agreed.float().mean())) < 0.25:
        return {f"its choice of experts at {tokens} tokens": 1 - share}
    masks: list[Any] = [1] * len(expected.outputs)
    if expected.routes:
        masks[0] = agreed.view(*hidden.shape[:2], *[1] * (hidden.ndim - 2))
    generator = torch.Generator(hidden.device).manual_seed(1)
    given = [
        mask * torch.empty_like(y).normal_(generator=generator)
        for y, mask in zip(expected.outputs, masks, strict=True)
    ]
    right, ours = expected.gradients(given), found.gradients(given)
    differences: dict[str, float] = {}
    if layer.spec.lora_elements:
        (*ours, our_lora), (*right, right_lora) = ours, right
        differences |= gemms.lora_differences(layer.spec.matrices, our_lora, right_lora, tokens)
    outputs = zip(found.outputs, expected.outputs, masks, strict=True)
    differences[f"its output at {tokens} tokens"] = max(
        difference(a * mask, b * mask) for a, b, mask in outputs
    )
    differences[f"its input's gradient at {tokens} tokens"] = max(map(difference, ours, right))
    return differences


def _run(layer: QuantizedLayer, probed: Call, batch: Batch, plain: bool, nudge: float = 0.0) -> _Pass:
    call = _random_call(probed, batch, layer.options.device, plain)
    given = _shared(call)
    inputs = [each.requires_grad_() for each in (call[0], *given)]
    if nudge:
        generator = torch.Generator(layer.options.device).manual_seed(2)
        call[0] = call[0] + nudge * call[0].detach() * torch.empty_like(call[0]).normal_(generator=generator)
    call[0] = call[0].clone()  # A stock layer may change its input in place.
    routes = layer.routes = []
    layer.recompute = batch.recompute and not plain
    with segmented(call.get("segments")):
        if plain:
            with plain_matrices(layer), layer.using(layer.spec.matrices):
                output = invoke(layer.stock_forward, call)
        elif (output := invoke(layer.fused or layer, call)) is None:
            raise NoReference("the fast layer declined the call")
    layer.routes = None
    left = [each for each in _shared(call) if not any(each is other for other in given)]
    outputs, trained = [first(output), *left], [layer.module.lora] if layer.spec.lora_elements else []
    differentiate = partial(torch.autograd.grad, outputs, [*inputs, *trained], materialize_grads=True)
    return _Pass(outputs, routes, differentiate)


def _shared(call: Call) -> list[Tensor]:
    """The keys and values that layers have left in a mapping."""
    entries = (
        entry for value in call.values() if isinstance(value, MutableMapping) for entry in value.values()
    )
    return [each for entry in entries if isinstance(entry, tuple) for each in entry if _is_heads(each)]


def _is_heads(value: Any) -> bool:
    """[rows, heads, length, width]"""
    return isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point()


def _random_call(probed: Call, batch: Batch, device: torch.device, plain: bool) -> dict[Any, Any]:
    """Like the dry run's, for another size. It is the same each time."""
    generator = torch.Generator(device).manual_seed(0)
    rows, length = batch.rows, sum(batch.lengths) // batch.rows
    cu_seqlens = torch.tensor([0, *batch.lengths], device="cpu").cumsum(0).int()
    positions = torch.cat([torch.arange(each, device=device) for each in batch.lengths]).view(rows, length)

    tree = PrefixTree(cu_seqlens.long().numpy(), np.array(batch.parents)) if batch.parents else None
    if tree:
        positions = torch.tensor(tree.depths, device=device)[None]

    def draw(like: Tensor, *size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=like.dtype, device=device)

    def resized(value: Any) -> Any:
        if isinstance(value, Segments):
            return replace(
                Segments.of(cu_seqlens, device, tree), window=value.window and batch.window, plain=plain
            )
        if isinstance(value, MutableMapping):
            return type(value)({name: resized(entry) for name, entry in value.items()})  # type: ignore[call-arg]
        if isinstance(value, tuple) and all(map(_is_heads, value)):
            return tuple(draw(t, rows, length, t.shape[1], t.shape[3]).transpose(1, 2) / 4 for t in value)
        if isinstance(value, tuple) and [getattr(each, "ndim", 0) for each in value] == [3, 3]:
            # RoPE's cosines and sines, at positions far enough to turn every pair.
            cos, sin = (each[0].to(device).float() for each in value)
            angles = torch.atan2(sin[1], cos[1]) * (97 * positions[..., None])
            return (cos[0] * angles.cos()).to(value[0].dtype), (cos[0] * angles.sin()).to(value[1].dtype)
        if isinstance(value, tuple):
            return tuple(resized(each) for each in value)
        if not isinstance(value, Tensor):
            return value
        at = next((at for at in range(value.ndim) if value.shape[at : at + 2] == (1, TOKENS)), None)
        if at is not None and value.ndim > at + 2 and value.is_floating_point():
            return draw(value, *value.shape[:at], rows, length, *value.shape[at + 2 :])
        if at is None:
            return value.to(device)
        return (
            value.to(device)
            .select(at, 0)
            .index_select(at, positions.flatten() % TOKENS)
            .unflatten(at, (rows, length))
        )

    return {key: resized(value) for key, value in probed.items()}
