"""`train generate`: stream an answer in one process, from weights that stay packed."""

import json
from pathlib import Path
from typing import Any

import click
import torch
from transformers import GenerationConfig, TextStreamer

from prep.data.tokenize.encode import Encoder
from prep.data.tokenize.tokenizer import listed_ids, load_tokenizer
from prep.errors import UserError
from prep.format.hub import open_folder
from prep.hf.text_config import TextConfig
from train.load import load_whole
from train.run.folder import as_trained
from train.settings import GenerateSettings

_COLDEST = 1e-5  # Sampling below this temperature is greedy in effect, and its logits may overflow.


def generate_answer(settings: GenerateSettings) -> None:
    """Write the answer to stdout as it comes."""
    folder = open_folder(settings.shards)
    tokenizer = load_tokenizer(folder.path, settings.trust_remote_code)
    encoder = Encoder(tokenizer, as_trained(settings, settings.run))
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        causal_lm = load_whole(settings, folder, device, settings.run, settings.step).causal_lm
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The quantized model does not fit on one device. Export it with `train export`, and serve it from there."
        ) from error
    prompt = torch.tensor([encoder.encode_prompt(settings.prompt or "")], device=device)
    sampling = {"do_sample": True, "temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
    stops = sorted({*encoder.stop_ids, *_own_stop_ids(folder.path, causal_lm.config)})
    config = GenerationConfig(
        max_new_tokens=_room(causal_lm.config, prompt.shape[1], settings.max_new_tokens),
        eos_token_id=stops,
        pad_token_id=stops[0],
        stop_strings=encoder.stop_text or None,
        use_cache=True,
        **(sampling if settings.temperature >= _COLDEST else {"do_sample": False}),
    )
    torch.manual_seed(settings.seed)
    causal_lm.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        generation_config=config,
        streamer=_AnswerStreamer(tokenizer, encoder.stop_text),
        tokenizer=tokenizer,
    )


class _AnswerStreamer(TextStreamer):
    """Holds back whatever may yet turn out to be `ending`, and never prints that."""

    def __init__(self, tokenizer: Any, ending: str) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._ending, self._held = ending, ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._ending:
            answer, ending, _ = (self._held + text).partition(self._ending)
            shown = len(answer) if ending or stream_end else max(len(answer) - len(self._ending), 0)
            text, self._held = answer[:shown], answer[shown:] + ending
        click.echo(text, nl=stream_end)  # `print` would fail in an ASCII locale.


def _own_stop_ids(folder: Path, config: Any) -> list[int]:
    """Those at which the source model stops, and so its export."""
    path = folder / "generation_config.json"
    if path.is_file():
        return listed_ids(json.loads(path.read_bytes()).get("eos_token_id"))
    return listed_ids(TextConfig.of(config).eos_token_id)


def _room(config: Any, prompt_tokens: int, wanted: int) -> int:
    limit = TextConfig.of(config).max_positions or prompt_tokens + wanted
    if prompt_tokens >= limit:
        raise UserError(
            f"The prompt has {prompt_tokens:,} tokens, and the model has {limit:,} positions. Shorten it."
        )
    return min(wanted, limit - prompt_tokens)
