"""Stock transformers as the judge of a decoder's completions."""

from operator import attrgetter

import torch

from loftshard.decode.sampling import sample
from loftshard.format.matrix import as_in_model, view_lora
from tests.support.models import VOCAB_SIZE
from tests.support.reference import stock_model

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 10,
    "long_factor": [9.0] * 10,
}


def prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(4, VOCAB_SIZE - 1, (length,), generator=generator).tolist() for length in lengths]


def stock_of(folder, lora_factor=1, source=None):
    """Holding Q + sBA, with A and B each multiplied by `lora_factor`."""
    model = stock_model(folder.path, source)
    for name, buffer in folder.buffers().items():
        attrgetter(name)(model).copy_(buffer)
    for layer in folder.manifest.layers:
        for spec in layer.matrices:
            a, b = view_lora(lora_factor * folder.read(layer.lora_name), spec)
            model.get_parameter(spec.name).add_(as_in_model(spec.lora_scale * b @ a, spec))
    model.folder = folder
    return model


def completed(decoder, requests, sampling):
    found = sorted(decoder.decode(requests, sampling), key=lambda each: each.index)
    assert [each.request for each in found] == requests
    return found


def assert_follows(completion, stock, sampling, dtype=torch.float32):
    """Stock `generate`, led along the completion's tokens, would have chosen each itself."""
    prompt, tokens, seen = list(completion.request.prompt), completion.tokens, []
    assert len(tokens) == completion.limit or completion.stopped

    def lead(so_far, scores):
        seen.append(scores[0].clone())
        return torch.full_like(scores, -torch.inf).index_fill_(1, torch.tensor(tokens[len(seen) - 1]), 0.0)

    ids = torch.tensor([prompt])
    options = {
        "max_new_tokens": len(tokens),
        "eos_token_id": 2**30,
        "do_sample": False,
        "logits_processor": [lead],
    }
    stock.generate(ids, attention_mask=torch.ones_like(ids), **options)
    logits = torch.stack(seen)
    expected = (logits / (sampling.temperature or 1)).log_softmax(1)[range(len(tokens)), tokens]
    errors = (torch.tensor(completion.logprobs) - expected).abs()
    if dtype is torch.float32:
        keys, positions = (
            torch.tensor([completion.key] * len(tokens)),
            len(prompt) + torch.arange(len(tokens)),
        )
        chosen = sample(logits, keys, positions, sampling)[0] if sampling.temperature else logits.argmax(1)
        assert tokens == chosen.tolist() and errors.max() < 1e-4
    else:  # Rounding breaks near ties, also between experts, the other way.
        assert errors.median() < 0.08 * logits.std()
        assert (
            sampling.temperature or (logits.log_softmax(1).amax(1) - expected).median() < 0.08 * logits.std()
        )
