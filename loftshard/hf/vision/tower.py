"""The frozen vision tower and projector, whole on one device, inside a twin of the model that has no other weights.

Families differ in what a tower takes, and in what becomes of its output. So the twin's own `forward` runs on a few
images, and its call of the decoder is caught on the way in.
"""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from loftshard.hf.dry_run import replaced_forward
from loftshard.hf.meta_model import build_with_towers
from loftshard.hf.towers import language_model, tower_paths
from loftshard.hf.weights import Checkpoint

Arguments = dict[str, Any]


class _Caught(Exception):
    """Ends the twin's forward pass early."""


def vision_paths(text_model: Any) -> tuple[str, ...]:
    """Of the stubs in a model from `build_meta_model`, those that an image may reach."""
    return tuple(path for path in tower_paths(text_model) if "audio" not in path)


def vision_elements(text_model: Any, config: Any, trust_remote_code: bool) -> int:
    """The weights that a `VisionTower` holds."""
    paths = vision_paths(text_model)
    return _elements(build_with_towers(config, torch.bfloat16, trust_remote_code), paths) if paths else 0


class VisionTower:
    def __init__(
        self,
        text_model: Any,
        config: Any,
        files: Iterable[Path],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`text_model` is from `build_meta_model`. The `files` hold its towers' tensors, under a checkpoint's keys."""
        self.device, self.dtype, paths = device, dtype, vision_paths(text_model)
        self.twin = twin = build_with_towers(config, dtype, False).requires_grad_(False).eval()
        self.decoder, self.elements = language_model(twin), _elements(twin, paths)
        others = [name for name in twin.state_dict() if not _is_under(name, paths)]
        checkpoint = Checkpoint(twin, files, {}, others)
        for name, parameter in list(twin.named_parameters(remove_duplicate=False)):
            if _is_under(name, paths):
                value = checkpoint.read(name).to(device, parameter.dtype)
            else:
                value = torch.full((), 2**-6, device=device, dtype=parameter.dtype).expand(parameter.shape)
            self._assign(name, nn.Parameter(value, requires_grad=False))
        for name, buffer in list(twin.named_buffers(remove_duplicate=False)):
            self._assign(
                name, (checkpoint.read(name) if name in checkpoint else buffer).to(device, buffer.dtype)
            )
        for name, module in twin.named_modules():
            if isinstance(module, nn.Embedding) and not _is_under(name, paths):
                module.forward = partial(_embed, module.embedding_dim, dtype)  # type: ignore[method-assign]
            elif (
                type(module) is nn.Conv3d
                and not any(module.padding)
                and {module.groups, *module.dilation} == {1}
            ):
                module.forward = partial(_embed_patches, module)  # type: ignore[method-assign]

    def decoder_arguments(self, inputs: Mapping[str, Any]) -> Arguments:
        """What the model gives its decoder for the processor's `inputs`."""
        caught: list[Arguments] = []

        def catch(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> None:
            caught.append(_named(module, args, kwargs))
            raise _Caught

        with self.decoder.register_forward_pre_hook(catch, with_kwargs=True):
            self._run(inputs)
        return caught[0]

    def layer_arguments(self, inputs: Mapping[str, Any], layers: Sequence[str]) -> list[Arguments]:
        """What each of those layers is given, if none of them computes anything; and last the decoder's output."""
        calls: list[Arguments] = []

        def note(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
            calls.append(_named(layer, args, kwargs))
            return next(iter(calls[0].values())).clone()

        def finish(_: nn.Module, __: Any, output: Any) -> None:
            calls.append({"output": output[0]})
            raise _Caught

        with ExitStack() as undo:
            for layer in map(self.twin.get_submodule, layers):
                undo.enter_context(replaced_forward(layer, partial(note, layer)))
            undo.enter_context(self.decoder.register_forward_hook(finish))
            self._run(inputs)
        return calls

    def _run(self, inputs: Mapping[str, Any]) -> None:
        def placed(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            value = value.to(self.device, non_blocking=True)
            return value.to(self.dtype) if value.is_floating_point() else value

        with torch.no_grad(), suppress(_Caught):
            self.twin(**{name: placed(value) for name, value in inputs.items()}, use_cache=False)

    def _assign(self, name: str, value: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        setattr(self.twin.get_submodule(path), attribute, value)


def _elements(model: nn.Module, paths: Sequence[str]) -> int:
    return sum(each.numel() for name, each in model.named_parameters() if _is_under(name, paths))


def _is_under(name: str, paths: Sequence[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{path}." for path in paths))


def _named(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """In the order of the module's signature, and without the keywords that only pass through it."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: given[name] for name in names if name in given}


def _embed(width: int, dtype: torch.dtype, ids: Tensor) -> Tensor:
    """Another row for each token, with no table."""
    return (ids[..., None] + torch.arange(width, device=ids.device)).sin().to(dtype)


def _embed_patches(convolution: nn.Conv3d, x: Tensor) -> Tensor:
    """Over single patches, a convolution is one GEMM. cuDNN can take many times as long for it."""
    if x.shape[2:] != convolution.kernel_size:
        return nn.Conv3d.forward(convolution, x)
    return nn.functional.linear(x.flatten(1), convolution.weight.flatten(1), convolution.bias)[
        ..., None, None, None
    ]
