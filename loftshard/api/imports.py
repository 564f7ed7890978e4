"""Import our `prep` and `train` packages even from a script that is itself called prep.py or train.py."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def import_own_packages() -> None:
    """A script's folder comes first on `sys.path`, so ours are looked up beside this package instead."""
    beside = str(Path(__file__).resolve().parents[2])
    for name in ("prep", "train"):
        spec = importlib.machinery.PathFinder.find_spec(name, [beside])
        if spec is None or spec.loader is None or spec.origin is None:
            continue  # An installer that maps packages elsewhere finds them by itself.
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        elif (
            Path(getattr(sys.modules[name], "__file__", None) or "").resolve() != Path(spec.origin).resolve()
        ):
            raise ImportError(
                f"loftshard needs the module name {name!r}, but {sys.modules[name]!r} is already imported under it. "
                "Rename that module. A script of that name is fine as long as it is run and not imported."
            )
