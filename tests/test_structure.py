"""Rules about the code itself: which way imports run, and what `--help` may load."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# From the top down: a module imports only from its own folder and those below, inside functions too.
LAYERS = [
    "loftshard.api",
    "train",
    "prep",
    "loftshard.export",
    "loftshard.run",
    "loftshard.objectives",
    "loftshard.decode",
    "loftshard.model",
    "loftshard.kernels",
    "loftshard.quantize",
    "loftshard.data",
    "loftshard.hf",
    "loftshard.format",
    "loftshard.base",
]
# Below, and still out of reach: the two commands are siblings, and training never quantizes.
FORBIDDEN = {
    "train": ["prep", "loftshard.quantize"],
    "loftshard.model": ["loftshard.quantize"],
    "loftshard.kernels": ["loftshard.quantize"],
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("loftshard", "prep", "train")
    for path in (ROOT / package).rglob("*.py")
}


def within(name, package):
    return name == package or name.startswith(f"{package}.")


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@pytest.fixture(scope="module")
def imports():
    """Every pair of a module and one that it imports, at the top, in a function or only for its types."""
    found = {(module, name) for module, path in MODULES.items() for name in imported_by(path)}
    assert ("train.cli", "loftshard.base.options") in found
    return sorted(found)


def layer_of(module):
    return next((layer for layer in LAYERS if within(module, layer)), None)


def test_every_module_has_a_layer_and_every_layer_a_module():
    assert {module for module in MODULES if not layer_of(module)} == {"loftshard"}
    assert set(LAYERS) <= MODULES.keys()


def test_imports_run_downwards(imports):
    depth = {module: LAYERS.index(layer_of(module) or "loftshard.api") for module in MODULES}
    upwards = [(m, name) for m, name in imports if name in depth and depth[name] < depth[m]]
    assert upwards == []


@pytest.mark.parametrize("package", FORBIDDEN)
def test_some_layers_are_out_of_reach(imports, package):
    names = {name for m, name in imports if within(m, package)}
    assert [name for name in names for other in FORBIDDEN[package] if within(name, other)] == []


def test_there_is_no_import_cycle(imports):
    graph = graphlib.TopologicalSorter()
    for module, name in imports:
        graph.add(module, name)
    try:
        graph.prepare()
    except graphlib.CycleError as cycle:
        pytest.fail(" imports ".join(reversed(cycle.args[1])))


def test_only_train_zero_imports_deepspeed(imports):
    assert {m for m, name in imports if within(name, "deepspeed") and not within(m, "train.zero")} == set()


@pytest.mark.parametrize(
    "module", ["prep.cli", "train.cli", "train.launcher.spawn", "train.resolve", "loftshard"]
)
def test_help_and_early_errors_load_no_heavy_library(module):
    heavy = {"torch", "numpy", "transformers", "triton", "pydantic"}
    code = f"import sys, {module}; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
