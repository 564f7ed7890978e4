"""loftshard's Python API. What `__all__` lists is public; the subpackages, `prep` and `train` are not."""

from typing import TYPE_CHECKING, Any

from loftshard.api.imports import import_own_packages

import_own_packages()

from loftshard.api.prepare import prepare  # noqa: E402
from loftshard.base.errors import UserError  # noqa: E402

if TYPE_CHECKING:
    from loftshard.api.model import ShardedModel, load_model, save_adapter

__all__ = ["ShardedModel", "UserError", "load_model", "prepare", "save_adapter"]


def __getattr__(name: str) -> Any:
    """DeepSpeed is imported only by those who train."""
    if name not in __all__:
        raise AttributeError(f"module 'loftshard' has no attribute {name!r}")
    from loftshard.api import model

    return getattr(model, name)
