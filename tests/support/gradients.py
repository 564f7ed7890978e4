"""A model's loss and LoRA's gradient on a few examples: ours, and those of stock transformers in float64."""

import numpy as np
import torch
from torch.func import functional_call
from transformers import AutoConfig, AutoModelForCausalLM

from loftshard.data.batch import collate
from loftshard.format.matrix import as_in_model, dequantize, view_lora, view_matrix


def examples(lengths):
    random = np.random.default_rng(0)
    return [[(random.integers(4, 260, n), random.random(n) < 0.7) for n in row] for row in lengths]


def loss_and_gradient(model, rows, recomputed=0):
    model.recompute_first(recomputed)
    loss = -model(collate(rows)).sum()
    return loss.detach(), torch.cat(torch.autograd.grad(loss, [layer.module.lora for layer in model.layers]))


def stock(folder, rows, dtype, buffers=None):
    """With Q + sBA as its weights, where A and B are first rounded to `dtype`."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    config = AutoConfig.from_pretrained(folder.path)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float64, **eager).eval()
    weights = {spec.name: folder.read(spec.name).double() for spec in folder.manifest.ordinary_parameters}
    weights |= {name: buffer.double() for name, buffer in (buffers or folder.buffers()).items()}
    leaves = [
        folder.read(layer.lora_name).to(dtype).double().requires_grad_() for layer in folder.manifest.layers
    ]
    for layer, lora in zip(folder.manifest.layers, leaves, strict=True):
        for spec in layer.matrices:
            a, b = view_lora(lora, spec)
            base = dequantize(view_matrix(folder.read(layer.packed_name), spec), spec, torch.float64)
            weights[spec.name] = as_in_model(base + spec.lora_scale * b @ a, spec)
    loss = 0
    for ids, supervised in (map(torch.from_numpy, example) for row in rows for example in row):
        logits = functional_call(model, weights, ids[None], {"use_cache": False}).logits[0, :-1]
        loss += torch.nn.functional.cross_entropy(
            logits[supervised[1:]], ids[1:][supervised[1:]], reduction="sum"
        )
    return loss, torch.cat(torch.autograd.grad(loss, leaves))
