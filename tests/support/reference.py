"""Plain PyTorch training on a stock transformers + PEFT model, one unpadded example at a time."""

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig

from loftshard.data.settings import DataSettings
from loftshard.data.tokenize.cache import tokenize
from loftshard.format.matrix import as_in_model, dequantize, view_lora, view_matrix
from loftshard.format.reader import ModelFolder
from tests.support.models import auto_model, load_stock
from train.data.sampler import Sampler


def stock_model(shards, source=None):
    """In float32, holding the dequantized Q, and the towers of `source`. Nothing in it is trainable."""
    folder = ModelFolder(shards)
    config = AutoConfig.from_pretrained(shards)
    details = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = load_stock(source, **details) if source else auto_model(config).from_config(config, **details)
    model.requires_grad_(False).eval()
    for spec in folder.manifest.ordinary_parameters:
        model.get_parameter(spec.name).copy_(folder.read(spec.name))
    for layer in folder.manifest.layers:
        packed = folder.read(layer.packed_name)
        for matrix in layer.matrices:
            model.get_parameter(matrix.name).copy_(
                as_in_model(dequantize(view_matrix(packed, matrix), matrix), matrix)
            )
    return model


def peft_model(shards, weights_file=None, source=None):
    """With the shards' init, or with the adapter and the whole tables of a run's file."""
    folder, saved = ModelFolder(shards), load_file(weights_file) if weights_file else {}
    matrices = [matrix for matrix in folder.manifest.matrices if matrix.lora_rank]
    first = matrices[0]
    config = LoraConfig(
        r=first.lora_rank,
        lora_alpha=first.lora_scale * first.lora_rank,
        target_modules=[matrix.label for matrix in matrices],
        fan_in_fan_out=first.transposed,
    )
    model = get_peft_model(stock_model(shards, source), config).get_base_model()
    with torch.no_grad():
        for layer in folder.manifest.layers:
            lora = saved[layer.lora_name] if saved else folder.read(layer.lora_name)
            for matrix in filter(lambda matrix: matrix.lora_rank, layer.matrices):
                a, b = view_lora(lora, matrix)
                model.get_submodule(matrix.label).lora_A.default.weight.copy_(a)
                model.get_submodule(matrix.label).lora_B.default.weight.copy_(b)
        for name in saved.keys() & {spec.name for spec in folder.manifest.ordinary_parameters}:
            model.get_parameter(name).copy_(saved[name])
    return model.eval()


def examples_by_step(shards, source, steps, seq_len=64, batch_size=5, packing=True, seed=0):
    """Each step's examples as (ids, labels), with -100 where nothing is learned."""
    data = tokenize(source, shards, DataSettings(seq_len=seq_len))
    details = {"seq_len": seq_len, "batch_size": batch_size, "packing": packing, "seed": seed}
    sampler = Sampler(data, micro_batch_size=1, process_rank=0, world_size=1, **details)
    return [[labelled(data, index) for row in sampler.rows(step) for index in row] for step in range(steps)]


def labelled(data, index):
    ids, supervised = (torch.tensor(array.tolist()) for array in data.sequences(int(index))[0])
    return ids, torch.where(supervised.bool(), ids, -100)


def mean_loss(model, examples):
    losses = [
        torch.nn.functional.cross_entropy(
            model(input_ids=ids[None]).logits[0, :-1], labels[1:], reduction="sum"
        )
        for ids, labels in examples
    ]
    return sum(losses) / sum((labels[1:] != -100).sum() for _, labels in examples)


def train_plainly(model, steps, rates, block_of=None, switch_every=None, max_grad_norm=1.0, lr_scales=None):
    """AdamW on what is trainable; or BAdam, where `block_of(visit)` lists the parameters. Returns losses and norms."""
    losses, norms = [], []
    for index, (examples, rate) in enumerate(zip(steps, rates, strict=True)):
        if index % (switch_every or len(steps)) == 0:
            if block_of:
                model.requires_grad_(False)
                for parameter in block_of(index // switch_every):
                    parameter.requires_grad_(True)
            active = [parameter for parameter in model.parameters() if parameter.requires_grad]
            adam = torch.optim.AdamW([{"params": [each]} for each in active], weight_decay=0.0)
        for group in adam.param_groups:
            group["lr"] = rate * (lr_scales or {}).get(group["params"][0], 1)
        loss = mean_loss(model, examples)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(active, max_grad_norm).item())
        adam.step()
        adam.zero_grad()
    return losses, norms
