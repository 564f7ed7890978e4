"""Vision models with their frozen towers, packed and as prefix trees, beside stock transformers on each chat alone."""

import pytest
import torch

from loftshard.base.errors import UserError
from loftshard.data.batch import collate, collate_tree
from loftshard.decode.decoder import Decoder
from loftshard.decode.request import Request
from loftshard.decode.sampling import Sampling
from loftshard.format.reader import ModelFolder
from tests.support.decoding import stock_of
from tests.support.images import (
    CHATS,
    VISION_FAMILIES,
    make_vision_shards,
    prompts_of,
    seeing_model,
    sequences_of,
    stock_answer_logprobs,
    stock_gradient,
    stock_inputs,
    write_records,
)
from tests.support.matrices import error


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_log_probabilities_gradients_and_answers_are_those_of_stock_transformers(tmp_path, family):
    shards = make_vision_shards(tmp_path, family)
    # This template drops the empty thought of an earlier answer, so such a chat is a sequence for each answer.
    chats = [*CHATS[:-1], CHATS[-1][:3], CHATS[-1]] if family == "qwen3_5" else CHATS
    if (
        family == "gemma4"
    ):  # Its template adds a space to a system prompt in parts. With no image, that is a text.
        chats = [*CHATS[:3], [{"role": "system", "content": "Be brief."}, *CHATS[3][1:]], CHATS[4]]
    sequences, model = (
        sequences_of(shards, write_records(tmp_path / "data.jsonl", CHATS)),
        seeing_model(shards),
    )
    for chat, sequence in zip(chats, sequences, strict=True):
        assert (
            stock_inputs(shards, chat, tmp_path)["input_ids"][0, : len(sequence.ids)].tolist()
            == sequence.ids.tolist()
        )
    expected, gradient = stock_gradient(tmp_path, chats, sequences)
    rows, tree = collate([sequences[:3], sequences[3:]]), collate_tree(sequences)
    # The first two chats share their image. The third has the same tokens as the first, and another image.
    assert len(tree.images) == 6 < len(rows.images)
    for batch, recomputed in ((rows, 0), (tree, 2)):
        model.recompute_first(recomputed)
        found = model(batch)
        gradients = torch.autograd.grad(found.sum(), [layer.module.lora for layer in model.layers])
        assert error(found.detach(), expected) < 1e-5 and error(torch.cat(gradients), gradient) < 1e-4
    both_ways = {"gemma3": [True, True], "gemma4": [True, False]}.get(family, [False, False])
    assert model.images.vision.both_ways == both_ways and model.images.vision.group_tokens

    prompts, stock = (
        prompts_of(shards, tmp_path / "data.jsonl"),
        stock_of(ModelFolder(shards), source=tmp_path / "source"),
    )
    assert prompts[0] != prompts[2] and list(prompts[0]) == list(prompts[2])
    chats = CHATS if family == "qwen3_5" else chats
    for each in Decoder(model).decode([Request(prompt, 3) for prompt in prompts], Sampling(0.0)):
        expected = stock_answer_logprobs(stock, tmp_path, chats[each.index], each.tokens)
        assert error(torch.tensor(each.logprobs), expected) < 1e-5


def test_a_model_that_treats_images_in_another_way_is_refused(tmp_path, monkeypatch):
    from transformers.models.gemma3 import modeling_gemma3 as gemma

    shards, stock = make_vision_shards(tmp_path, "gemma3"), gemma.Gemma3Model.forward

    def with_a_two_way_prompt(self, *args, **kwargs):
        if kwargs.get("token_type_ids") is not None:
            kwargs["token_type_ids"] = torch.ones_like(kwargs["token_type_ids"])
        return stock(self, *args, **kwargs)

    def with_other_positions(self, *args, **kwargs):
        if kwargs.get("pixel_values") is not None:
            kwargs["position_ids"] = (kwargs["token_type_ids"] == 0).cumsum(1)
        return stock(self, *args, **kwargs)

    for forward, cause in (
        (with_a_two_way_prompt, "mask is neither"),
        (with_other_positions, "another `position_"),
    ):
        monkeypatch.setattr(gemma.Gemma3Model, "forward", forward)
        with pytest.raises(UserError, match=f"'gemma3' cannot be given images .*{cause}"):
            seeing_model(shards)
