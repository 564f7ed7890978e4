"""loftshard's Python API. What `__all__` lists is public; the subpackages, `prep` and `train` are not."""

import importlib
from typing import TYPE_CHECKING, Any

from loftshard.api.imports import import_own_packages

import_own_packages()

from loftshard.api.prepare import prepare  # noqa: E402
from loftshard.base.errors import UserError  # noqa: E402

if TYPE_CHECKING:
    from loftshard.api.finetune import finetune, open_run
    from loftshard.api.model import ShardedModel, load_model, save_adapter

__all__ = ["ShardedModel", "UserError", "finetune", "load_model", "open_run", "prepare", "save_adapter"]


def __getattr__(name: str) -> Any:
    """DeepSpeed is imported only by those who train."""
    if name not in __all__:
        raise AttributeError(f"module 'loftshard' has no attribute {name!r}")
    module = "finetune" if name in ("finetune", "open_run") else "model"
    return getattr(importlib.import_module(f"loftshard.api.{module}"), name)
