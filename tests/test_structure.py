"""Rules about the code itself: which way imports run, and what `--help` may load."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A module may import those that follow it in its chain, and never one before it.
CHAINS = [
    ["loftshard", "prep.cli", "prep.commands", "prep.quantize", "prep.hf", "prep.format"],
    ["loftshard", "train.cli", "train.trainer", "train.zero", "train.model", "train.kernels", "prep"],
]
FORBIDDEN = {
    "train": ["prep.quantize", "prep.commands"],
    "prep": ["train", "deepspeed"],
    "train.export": ["train.zero"],
}


def within(name, package):
    return name == package or name.startswith(f"{package}.")


def all_imports():
    for path in (
        path for package in ("loftshard", "prep", "train") for path in (ROOT / package).rglob("*.py")
    ):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_run_one_way():
    banned = [(lower, upper) for chain in CHAINS for i, lower in enumerate(chain) for upper in chain[:i]]
    banned += [(package, other) for package, others in FORBIDDEN.items() for other in others]
    imports = list(all_imports())
    assert len(imports) > 100
    assert [
        (m, name)
        for m, name in imports
        for lower, upper in banned
        if within(m, lower) and within(name, upper)
    ] == []


def test_only_train_zero_imports_deepspeed():
    assert {
        m for m, name in all_imports() if within(name, "deepspeed") and not within(m, "train.zero")
    } == set()


@pytest.mark.parametrize("module", ["prep.cli", "train.cli", "train.launcher.job", "loftshard"])
def test_help_and_early_errors_load_no_heavy_library(module):
    code = f"import sys, {module}; print(sorted({{'torch', 'numpy', 'transformers', 'triton'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
