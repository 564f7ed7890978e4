"""A multimodal model as a language model: its own class and names, with stubs for the parts that text never reaches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel

from loftshard.base.errors import UserError
from loftshard.hf.dry_run import counting_calls, dry_run


class Tower(nn.Module):
    """Stands where a vision or audio tower, or its projector, was. The checkpoint's tensors for it are carried."""

    anchor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("anchor", torch.empty(0, device="cpu"), persistent=False)

    @property
    def device(self) -> torch.device:
        """The model's. Some wrappers ask their tower for it even on text."""
        return self.anchor.device


def is_multimodal(config: Any) -> bool:
    names = {*config.sub_configs, *(name for name, value in vars(config).items() if value is not None)}
    return any(
        name == "text_config" or (name.endswith("_config") and ("vision" in name or "audio" in name))
        for name in names
    )


@contextmanager
def towers_optional(model_config: Any) -> Iterator[None]:
    """While the model is built, a tower that needs a missing package, such as timm, is a stub from the start."""
    stock = AutoModel.from_config

    def from_config(config: Any, **details: Any) -> nn.Module:
        try:
            return stock(config, **details)
        except ImportError:
            if type(config) is type(model_config.get_text_config(decoder=True)):
                raise
            return Tower()

    own = vars(AutoModel)["from_config"]  # the classmethod itself, not yet bound
    if is_multimodal(model_config):
        AutoModel.from_config = from_config
    try:
        yield
    finally:
        AutoModel.from_config = own


def remove_towers(model: Any) -> None:
    """Run the meta model on text, and put a `Tower` in the place of whatever that did not use."""
    with counting_calls(model.modules()) as calls:
        failure = dry_run(model).failure
    if failure:
        raise UserError(
            f"The model type {model.config.model_type!r} is multimodal, and does not run on text alone ({failure}). "
            "loftshard tunes a multimodal model's language model, which must also run without its towers."
        )
    for parent, name in list(_unused(model, set(calls), language_model(model))):
        # A bare parameter, such as the embedding of an image's line break, has its stub too.
        if isinstance(getattr(parent, name), nn.Parameter):
            delattr(parent, name)
        setattr(parent, name, Tower())


def tower_paths(model: nn.Module) -> list[str]:
    return [path for path, module in model.named_modules() if isinstance(module, Tower)]


def model_body(model: Any) -> nn.Module:
    """The module that takes token ids and returns what the head reads.

    In a multimodal model that is more than the decoder: the wrapper may embed the tokens and make the masks.
    """
    if is_multimodal(model.config) and not _holds(model.base_model, model.get_output_embeddings()):
        return model.base_model
    return language_model(model)


def language_model(model: Any) -> nn.Module:
    """transformers' `get_decoder`, which in some families stops at a model that still has its head."""
    decoder = model.get_decoder()
    inner = [child for child in decoder.children() if isinstance(child, PreTrainedModel)]
    return inner[0] if len(inner) == 1 and _holds(decoder, model.get_output_embeddings()) else decoder


def _unused(
    module: nn.Module, called: set[nn.Module], decoder: nn.Module, in_decoder: bool = False
) -> Iterator[tuple[nn.Module, str]]:
    """Each unused part, as its parent and its name there.

    The decoder may read a small module's weight without calling it, and its layers call only some experts.
    """
    in_decoder = in_decoder or module is decoder
    if not in_decoder:
        yield from ((module, name) for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if called.isdisjoint(child.modules()):
            if child.state_dict() and not (in_decoder and next(child.children(), None) is None):
                yield module, name
        elif not isinstance(module, nn.ModuleList) and next(child.children(), None) is not None:
            yield from _unused(child, called, decoder, in_decoder)


def _holds(module: nn.Module, part: nn.Module) -> bool:
    return any(inner is part for inner in module.modules())
