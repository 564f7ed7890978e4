"""Runs with random trained values, and the model that each stands for, built with no code of the export."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch

from loftshard.export import low_bit
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.checksummed import writing_checksummed
from loftshard.format.matrix import dequantize, view_lora, view_matrix
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import TensorEntry, dtype_name
from loftshard.run.adapter import run_metadata
from loftshard.run.folder import ADAPTER_NAME
from tests.support.models import load_stock
from tests.support.shards import make_shards

TOKENS = torch.randint(4, 200, (2, 24), generator=torch.Generator().manual_seed(0))


@dataclass
class Trained:
    folder: Path
    shards: ModelFolder
    values: dict
    rows: dict = field(default_factory=dict)  # by table, the ids that `values[TABLE.rows]` is added to
    tokens = TOKENS

    @property
    def run(self):
        return self.folder / "run"

    def save(self):
        self.run.mkdir(exist_ok=True)
        entries = [TensorEntry(name, dtype_name(v.dtype), tuple(v.shape)) for name, v in self.values.items()]
        metadata = run_metadata(self.shards.manifest.model_id, 17, self.rows)
        with writing_checksummed(self.run / ADAPTER_NAME, entries, metadata) as write:
            for value in self.values.values():
                write(value)

    def export(self, out, **settings):
        defaults = {"shards": self.shards.path, "run": self.run, "dtype": "float32"}
        if settings.get("format", "merged") in ("merged", "peft"):
            defaults["base"] = "quantized"  # as `logits` is
        return export(ExportSettings(out=out, **{**defaults, **settings}))

    def weights(self, adapted=True, trained=True):
        """Each parameter in float64, as transformers names and shapes it."""

        def read(name):
            return self.values[name] if trained and name in self.values else self.shards.read(name)

        weights = {p.name: read(p.name).double() for p in self.shards.manifest.ordinary_parameters}
        for table, ids in self.rows.items() if trained else ():
            weights[table][ids] += self.values[f"{table}.rows"]
        for layer in self.shards.manifest.layers:
            for spec in layer.matrices:
                weight = dequantize(view_matrix(read(layer.packed_name), spec), spec, torch.float64)
                if adapted and spec.lora_rank:
                    a, b = view_lora(read(layer.lora_name).double(), spec)
                    weight = weight + spec.lora_scale * b @ a
                weights[spec.name] = weight.mT if spec.transposed else weight
        return weights

    def weights_on_original(self):
        """The source's parameters plus all that training changed, in float64."""
        source = load_stock(self.folder / "source", dtype=torch.float32)
        after, before = self.weights(), self.weights(trained=False)
        return {
            name: p.detach().double() + after.get(name, 0) - before.get(name, 0)
            for name, p in source.named_parameters()
        }

    @functools.cached_property
    def logits(self):
        return self.logits_of(self.weights())

    @functools.cached_property
    def logits_on_original(self):
        return self.logits_of(self.weights_on_original())

    def logits_of(self, weights):
        model = load_stock(self.folder / "source", dtype=torch.float32)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter.copy_(weights[name])
            return model(self.tokens).logits

    def error_of(self, model, on_original=False):
        """How far a model's logits are from the right ones, relative to their size."""
        # With gradients on, bitsandbytes keeps off its CPU fast path, which rounds the scales to bf16.
        model.enable_input_require_grads()
        logits = model(TOKENS).logits.detach().float()
        expected = self.logits_on_original if on_original else self.logits
        return float((logits - expected).norm() / expected.norm())


def train_randomly(folder, family="llama", world_size=2, also=(), **settings):
    """Moves every A and B, and the parameters whose names end as in `also`."""
    shards = ModelFolder(make_shards(folder, family, world_size, **settings))
    return move_randomly(folder, shards, also)


def move_randomly(folder, shards, also):
    generator = torch.Generator().manual_seed(1)
    values = {}
    for parameter in shards.manifest.parameters:
        if parameter.name.endswith((".lora", *also)):
            value = shards.read(parameter.name) + 0.05 * torch.randn(parameter.shape, generator=generator)
            values[parameter.name] = value.bfloat16() if parameter.name.endswith(".packed") else value
    trained = Trained(folder, shards, values)
    trained.save()
    return trained


def record_solved(monkeypatch):
    """What a low-bit export's solver gives, before the format packs it: float32 matrices by name."""
    values, save = {}, low_bit.LowBitModel._save

    def record(self, spec, matrix):
        values[spec.name] = self._grids[spec.name].dequantize(matrix)
        save(self, spec, matrix)

    monkeypatch.setattr(low_bit.LowBitModel, "_save", record)
    return values


def record_windows(monkeypatch):
    """The tokens that each export calibrates on, and those that it measures on."""
    drawn, draw = [], low_bit.calibration_windows
    monkeypatch.setattr(
        low_bit, "calibration_windows", lambda *given: drawn.append(draw(*given)) or drawn[-1]
    )
    return drawn


def kl(full, other):
    full, other = full.log_softmax(-1), other.log_softmax(-1)
    return float((full.exp() * (full - other)).sum(-1).mean())


def reported_kl(out):
    return float(re.search(r"unquantized model: (\S+) per token", (out / "README.md").read_text())[1])


def plainly_rounded(weights, names):
    """Those matrices on W4A16's grid, by rounding to the nearest."""
    blocks = {name: weights[name].unflatten(-1, (-1, 64)) for name in names}
    steps = {name: block.abs().amax(-1, keepdim=True) / 7 for name, block in blocks.items()}
    return {name: ((blocks[name] / step).round() * step).flatten(-2) for name, step in steps.items()}
