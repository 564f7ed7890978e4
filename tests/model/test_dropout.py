"""LoRA dropout acts on what training has added, which for ordinary LoRA is the whole adapter."""

import numpy as np
import pytest
import torch

from loftshard.data.batch import collate
from loftshard.format.matrix import view_lora
from tests.support import reference

IDS = np.arange(5, 25)
BATCH = collate([[(IDS, np.ones(len(IDS), dtype=bool))]])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_init_is_never_dropped(whole, family):
    model, _ = whole(family, bits=2, options={"lora_dropout": 0.5})
    assert model.train()(BATCH).sum().item() == pytest.approx(model.eval()(BATCH).sum().item(), rel=1e-6)


def test_from_an_ordinary_init_it_is_stock_pefts_dropout(whole):
    model, folder = whole("llama", bits=16, options={"lora_dropout": 0.3})
    stock, layer = reference.peft_model(folder.path), folder.manifest.layers[0]
    lora = model.causal_lm.get_parameter(layer.lora_name)
    for spec in folder.manifest.matrices:
        stock.get_submodule(spec.label).lora_dropout.default = torch.nn.Dropout(0.3)
    with torch.no_grad():
        for spec in layer.matrices:
            stock.get_submodule(spec.label).lora_B.default.weight.copy_(
                view_lora(lora, spec)[1].normal_(std=0.3)
            )

    torch.manual_seed(0)
    loss = -model.train()(BATCH).mean()
    torch.manual_seed(0)
    expected = reference.mean_loss(stock, [(torch.from_numpy(IDS),) * 2])
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert loss.item() != pytest.approx(-model.eval()(BATCH).mean().item(), rel=1e-3)
    (loss + expected).backward()
    for spec in layer.matrices:
        module = stock.get_submodule(spec.label)
        wanted = module.lora_A.default.weight.grad, module.lora_B.default.weight.grad
        torch.testing.assert_close(view_lora(lora.grad, spec), wanted, atol=1e-5, rtol=1e-3)
