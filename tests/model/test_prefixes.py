"""A prefix tree gives what stock transformers gives on separate rows. test_families.py has every family."""

import pytest
import torch

from loftshard.data.batch import collate, collate_tree
from loftshard.hf.layer.rope import fixed_rope_length
from loftshard.model.isolation import probe_sharing
from loftshard.model.proof.trees import why_not_shared
from tests.support.gradients import stock
from tests.support.long_context import gradients
from tests.support.matrices import error
from tests.support.models import VOCAB_SIZE
from tests.support.prefixes import forking

SEQUENCES = forking()
ROWS = [[each] for each in SEQUENCES]


# A window and soft caps; sinks and experts; the gated delta rule; a convolution alone.
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "qwen3_5_text", "lfm2"])
def test_loss_and_gradients_are_the_stock_models_however_memory_is_saved(whole, monkeypatch, family):
    monkeypatch.setattr("loftshard.model.activations.offload.PINNED_CHUNK_BYTES", 1024)
    monkeypatch.setattr("loftshard.kernels.attention.blockwise.BLOCK", 5)
    model, folder = whole(family, bits=4, **({"attn_logit_softcapping": 0.5} if family == "gemma2" else {}))
    batch, (loss, gradient) = collate_tree(SEQUENCES), stock(folder, ROWS, torch.float32)
    assert batch.repeats and batch.input_ids.numel() < sum(len(ids) for ids, _ in SEQUENCES) / 2
    for savings in ((0, None, 0), (2, None, 1), (0, 7, 0), (2, 7, 2)):
        logprobs, found = gradients(model, batch, *savings)
        assert error(-logprobs.sum(), loss) < 1e-6 and error(-found, gradient) < 1e-5, savings


def test_each_label_keeps_its_place_and_its_weight_whatever_is_trained(whole):
    model, _ = whole("qwen3_5_text", bits=4)
    trained = [each.requires_grad_() for name, each in model.named_parameters() if "packed" not in name]
    for each in trained:
        each.data = each.data.float()

    def results(batch):
        logprobs = model(batch)
        return logprobs, *torch.autograd.grad(logprobs, trained, torch.linspace(-1, 2, len(logprobs)))

    assert max(map(error, results(collate_tree(SEQUENCES)), results(collate(ROWS)))) < 1e-5


@torch.no_grad()
def test_a_sequence_whose_length_changes_its_rope_shares_nothing(whole):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
    model, _ = whole("llama", rope_parameters=rope, max_position_embeddings=20)
    batch, expected = (
        collate_tree(SEQUENCES, longest=fixed_rope_length(model.causal_lm)),
        model(collate(ROWS)),
    )
    assert batch.tree and error(model(batch), expected) < 1e-6
    assert error(model(collate_tree(SEQUENCES)), expected) > 1e-4


@torch.no_grad()
def test_a_model_that_counts_its_own_positions_is_found_out(whole):
    model, _ = whole("llama")
    assert why_not_shared(model) is None
    model.takes_positions = False
    assert "states change by" in probe_sharing(lambda batch: model(batch, states_only=True), VOCAB_SIZE)
