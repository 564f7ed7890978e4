"""`train generate`: stream an answer in one process, from weights that stay packed."""

from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from prep.errors import UserError
from prep.format.reader import ModelFolder
from prep.records.encode import Encoder
from prep.records.tokenizer import load_tokenizer
from train.adapter import TrainedWeights
from train.model.assemble import assemble_whole
from train.model.options import model_options
from train.run_folder import with_run_template
from train.settings import GenerateSettings


def generate_answer(settings: GenerateSettings) -> None:
    """Write the answer to stdout as it comes."""
    folder = ModelFolder(settings.shards)
    weights = TrainedWeights(folder, settings.run)
    tokenizer = load_tokenizer(folder.path, settings.trust_remote_code)
    encoder = Encoder(
        tokenizer, replace(settings, chat_template=with_run_template(settings.run, settings.chat_template))
    )
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    options = model_options(
        settings.compute, device, trained=weights.trained, trust_remote_code=settings.trust_remote_code
    )
    try:
        causal_lm = assemble_whole(folder, options, weights.read).causal_lm
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The packed model does not fit on one device. Export it with `train export`, and serve it from there."
        ) from error
    prompt = torch.tensor([encoder.encode_prompt(settings.prompt or "")], device=device)
    sampling = {"do_sample": True, "temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
    stops = sorted(encoder.stop_ids)
    config = GenerationConfig(
        max_new_tokens=_room(causal_lm.config, prompt.shape[1], settings.max_new_tokens),
        eos_token_id=stops,
        pad_token_id=stops[0],
        use_cache=True,
        **(sampling if settings.temperature else {"do_sample": False}),
    )
    torch.manual_seed(settings.seed)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    causal_lm.generate(
        prompt, attention_mask=torch.ones_like(prompt), generation_config=config, streamer=streamer
    )


def _room(config: Any, prompt_tokens: int, wanted: int) -> int:
    limit = getattr(config, "max_position_embeddings", None) or prompt_tokens + wanted
    if prompt_tokens >= limit:
        raise UserError(
            f"The prompt has {prompt_tokens:,} tokens, and the model has {limit:,} positions. Shorten it."
        )
    return min(wanted, limit - prompt_tokens)
