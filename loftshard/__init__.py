"""loftshard's Python API. What `__all__` lists is public; the packages `prep` and `train` are not."""

from typing import TYPE_CHECKING, Any

from loftshard._imports import import_own_packages

import_own_packages()

from loftshard._prepare import prepare  # noqa: E402
from prep.errors import UserError  # noqa: E402

if TYPE_CHECKING:
    from loftshard._model import ShardedModel, load_model, save_adapter

__all__ = ["ShardedModel", "UserError", "load_model", "prepare", "save_adapter"]


def __getattr__(name: str) -> Any:
    """DeepSpeed is imported only by those who train."""
    if name not in __all__:
        raise AttributeError(f"module 'loftshard' has no attribute {name!r}")
    from loftshard import _model

    return getattr(_model, name)
