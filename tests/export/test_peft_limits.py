"""Models that PEFT or a quantized loader treats in its own way: an export loads as trained, or is refused."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from loftshard.base.errors import UserError
from tests.support.models import save_tiny_model
from tests.support.stage_one import prepare


@pytest.fixture
def trained_on(train_prepared, tmp_path):
    def make(family, **settings):
        # Square stacks, on which factors of the wrong orientation would load.
        source = save_tiny_model(tmp_path / "source", family, hidden_size=64, intermediate_size=64)
        return train_prepared(prepare(source, tmp_path / "loftq", calibration="none", iters=1, **settings))

    return make


def adapter_error(trained, out, **settings):
    model = AutoPeftModelForCausalLM.from_pretrained(trained.export(out, **settings), dtype=torch.float32)
    weights = trained.weights_on_original() if settings.get("base") else trained.weights()
    # The source's own values stand only for the towers, which are no parameters of the shards.
    expected = trained.logits_of({**trained.weights_on_original(), **trained.shards.buffers(), **weights})
    model.enable_input_require_grads()  # which keeps bitsandbytes from rounding its scales
    return float((model(input_ids=trained.tokens).logits.detach() - expected).norm() / expected.norm())


@pytest.mark.parametrize("family", ["falcon_h1", "nemotron_h"])
def test_a_projection_that_peft_refuses_is_merged_into_the_base(trained_on, tmp_path, family):
    trained = trained_on(family)
    for format in ("peft", "bnb"):
        assert adapter_error(trained, tmp_path / format, format=format) < 1e-5
        assert "out_proj, so their adapters are merged" in (
            tmp_path / format / "README.md"
        ).read_text().replace("\\", "")
    with pytest.raises(UserError, match="--target-modules that leaves out out_proj"):
        trained.export(tmp_path / "plain", format="peft", base="original")
    assert not (tmp_path / "plain").exists()


def test_a_mamba_model_has_a_plain_adapter_without_that_projection(trained_on, tmp_path):
    trained = trained_on("falcon_h1", target_modules=["in_proj", "q_proj"])
    assert adapter_error(trained, tmp_path / "plain", format="peft", base="original") < 1e-5


def test_a_float32_export_widens_a_convolution(trained_on, tmp_path):
    assert adapter_error(trained_on("lfm2"), tmp_path / "bnb", format="bnb") < 1e-5


def test_stacks_outside_the_experts_interface(trained_on, tmp_path):
    trained = trained_on("llama4")
    assert adapter_error(trained, tmp_path / "peft", format="peft") < 1e-5
    assert adapter_error(trained, tmp_path / "plain", format="peft", base="original") < 1e-5
    for format in ("bnb", "compressed-tensors"):
        with pytest.raises(UserError, match="replaces its Llama4TextExperts"):
            trained.export(tmp_path / format, format=format)
