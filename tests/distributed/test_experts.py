"""Two ranks whose tokens go to disjoint experts, against plain PyTorch with each expert's own Q + sBA."""

import json

import pytest
import torch
from safetensors.torch import load_file

from loftshard.format.matrix import dequantize, view_lora, view_matrix
from loftshard.format.reader import ModelFolder
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from tests.support import reference, runs
from tests.support.matrices import error
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import reshard

STEPS, EXPERTS = 3, 6
TEXTS = {"abcabcbbca": {0, 1}, "XYZZYXXYZY": {2, 3}}  # and no token goes to the last two experts
SETTINGS = {"steps": STEPS, "batch_size": 2, "packing": False, "schedule": "constant"}
VARIANTS = {
    "kept": (4, {}),
    "recomputed": (4, {"recompute": "all"}),
    "bf16": (4, {"compute": "bf16"}),
    "full weights": (16, {"recompute": "1"}),
}


def save_steered_model(folder):
    """One feature of each embedding says which pair of experts its routers choose."""
    model, tokenizer = tiny_model("mixtral", num_local_experts=EXPERTS), tiny_tokenizer()
    with torch.no_grad():
        model.model.embed_tokens.weight[:, :2] = torch.tensor([20.0, 0.0])
        model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids(list("XYZ")), :2] = torch.tensor(
            [0.0, 20.0], dtype=torch.bfloat16
        )
        for layer in model.model.layers:
            layer.mlp.gate.weight[:, :2] = torch.tensor([[1, -1]] * 2 + [[-1, 1]] * 2 + [[-1, -1]] * 2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def train_variants(world, root, data):
    found = {}
    for name, (bits, more) in VARIANTS.items():
        trainer = runs.trainer(
            world, shards=root / f"shards-{bits}", data=data, out=root / name, **SETTINGS, **more
        )
        seen = found[name] = []
        experts = trainer.partitions.model.layers[0].module.mlp.experts
        # The last token is the end of the text, which both ranks have.
        experts.register_forward_pre_hook(
            lambda _, args, seen=seen: seen.append(set(args[1][:-1].flatten().tolist()))
        )
        trainer.train()
        trainer.close()
        world.sum(0)
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    source, data = save_steered_model(root / "source"), root / "texts.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    for bits, lora_rank in ((4, 4), (16, 0)):
        settings = LoftqSettings(
            model=source, bits=bits, rank=lora_rank, calibration="none", out=root / f"{bits}"
        )
        reshard(run_loftq(settings), 2, root / f"shards-{bits}")
    return root, str(data), run_ranks(2, train_variants, root, str(data), timeout=200)


class Adapted(torch.nn.Module):
    def __init__(self, shards):
        super().__init__()
        folder, self.stock = ModelFolder(shards), reference.stock_model(shards)
        self.layers = [(layer, folder.read(layer.packed_name)) for layer in folder.manifest.layers]
        self.factors = torch.nn.ParameterList(folder.read(layer.lora_name) for layer, _ in self.layers)

    def forward(self, input_ids):
        weights = {}
        for (layer, packed), lora in zip(self.layers, self.factors, strict=True):
            for spec in layer.matrices:
                a, b = view_lora(lora, spec)
                weights[spec.name] = dequantize(view_matrix(packed, spec), spec) + spec.lora_scale * b @ a
        return torch.func.functional_call(self.stock, weights, (input_ids,))


def train_plainly(model, shards, data, metrics):
    steps = reference.examples_by_step(shards, data, STEPS, batch_size=2, packing=False)
    return reference.train_plainly(model, steps, column(metrics, "lr"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_ranks_really_route_to_disjoint_experts(job, variant):
    first, second = (found[variant] for found in job[2])
    assert len(first) >= STEPS
    for pair in zip(first, second, strict=True):
        assert sorted(pair, key=min) == list(TEXTS.values())


@pytest.mark.parametrize("variant", ["kept", "recomputed", "bf16"])
def test_training_matches_plain_pytorch(job, variant):
    root, data, _ = job
    shards, metrics = root / "shards-4", runs.read_metrics(root / variant)
    model = Adapted(shards)
    losses, norms = train_plainly(model, shards, data, metrics)
    loss_tolerance, norm_tolerance = (2e-3, 3e-2) if variant == "bf16" else (1e-5, 1e-4)
    assert column(metrics, "loss") == pytest.approx(losses, rel=loss_tolerance)
    assert column(metrics, "grad_norm") == pytest.approx(norms, rel=norm_tolerance)
    adapter = load_file(root / variant / "adapter.safetensors")
    for (layer, _), expected in zip(model.layers, model.factors, strict=True):
        start = ModelFolder(shards).read(layer.lora_name)
        for spec in filter(lambda spec: spec.experts, layer.matrices):
            changes = (view_lora(lora - start, spec) for lora in (adapter[layer.lora_name], expected))
            for ours, plain in zip(*changes, strict=True):
                assert ours.flatten(1).any(1).tolist() == [True] * 4 + [False] * 2
                assert variant == "bf16" or error(ours, plain) < 1e-2  # Adam magnifies the least gradients


def test_fully_trained_experts_match_plain_pytorch(job):
    root, data, _ = job
    shards, metrics = root / "shards-16", runs.read_metrics(root / "full weights")
    model = reference.stock_model(shards)
    model.model.layers.requires_grad_()
    losses, norms = train_plainly(model, shards, data, metrics)
    assert column(metrics, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(metrics, "grad_norm") == pytest.approx(norms, rel=1e-4)
