"""Tiny vision models with real processors and published chat templates, and stock transformers on their records."""

import json
from functools import cache
from importlib.resources import files

import numpy as np
import PIL.Image
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from loftshard.data.prompts import with_reference
from loftshard.data.read import read_records
from loftshard.data.settings import DataSettings, RecordSettings
from loftshard.data.tokenize.cache import tokenize
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.format.matrix import as_in_model, dequantize, view_lora, view_matrix
from loftshard.format.reader import ModelFolder
from loftshard.hf.vision.processor import load_processor
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from tests.support.models import load_stock, tiny_model
from tests.support.shards import reshard

_QWEN = {
    "tokens": [
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|video_pad|>",
        "<|image_pad|>",
    ],
    "ids": {"vision_start_token_id": "<|vision_start|>", "video_token_id": "<|video_pad|>"},
    "images": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 64, "longest_edge": 1024},
    },
    "vision": {"patch_size": 4},
    "printed": "<|vision_start|><|image_pad|><|vision_end|>",
}
_GEMMA4_ROLES = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
_GEMMA4_ROLES |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
_SMOL = {
    "template": "smolvlm",
    "tokens": ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"],
    "images": {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}},
    "processor": {"image_seq_len": 1},
}
# The last of `tokens` is the one that features replace.
VISION_FAMILIES = {
    "qwen3_5": _QWEN | {"template": "qwen3_5_nothink"},
    "qwen3_vl": _QWEN | {"template": "qwen3_vl"},
    "qwen2_5_vl": _QWEN | {"template": "qwen2_5_vl"},
    "gemma3": {
        "template": "gemma3",
        "printed": "<start_of_image>",
        "tokens": [
            "<start_of_turn>",
            "<end_of_turn>",
            "<start_of_image>",
            "<end_of_image>",
            "<image_soft_token>",
        ],
        "roles": {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        "ids": {"boi_token_index": "<start_of_image>"},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        "processor": {"image_seq_length": 16},  # twice the window
        "vision": {"image_size": 16},
        "own": {"mm_tokens_per_image": 16},
    },
    "gemma4": {
        "template": "gemma4",
        "tokens": [
            "<|turn>",
            "<turn|>",
            "<|video|>",
            *sorted(_GEMMA4_ROLES.values(), key="<|image|>".__eq__),
        ],
        "roles": _GEMMA4_ROLES,
        "ids": {"boi_token_id": "<|image>", "video_token_id": "<|video|>", "audio_token_id": "<|audio|>"},
        "images": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
        "vision": {
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "position_embedding_size": 160,
            "standardize": True,
        },
    },
    "mistral3": {
        "template": "mistral_medium_3_5",
        "tokens": ["[INST]", "[/INST]", "[IMG_BREAK]", "[IMG_END]", "[IMG]"],
        "images": {
            "image_processor_type": "PixtralImageProcessor",
            "size": {"longest_edge": 32},
            "patch_size": 4,
        },
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
        "vision": {"image_size": 32},
    },
    "idefics3": _SMOL | {"images": _SMOL["images"] | {"image_processor_type": "Idefics3ImageProcessor"}},
}


# Of the model's own, only the placeholder. The GPU tests and the benchmarks use it, since they do without TRL.
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}</s>{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)


def save_vision_model(folder, family, published=True, changes=None, **text):
    """Its tokenizer has a token for each byte, and one for two line ends: Gemma's images stand between such."""
    spec = VISION_FAMILIES[family] | (changes or {})
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(spec["tokens"])
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **roles, **spec.get("roles", {}))
    tokenizer.chat_template = PLAIN_TEMPLATE.replace("IMAGE", spec.get("printed", spec["tokens"][-1]))
    if published:
        tokenizer.chat_template = (
            files("trl").joinpath(f"chat_templates/{spec['template']}.jinja").read_text("utf-8")
        )
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in spec.get("ids", {}).items()}
    own = {"image_token_id": len(tokenizer) - 1, **ids, **spec.get("own", {})}
    sizes = {"vocab_size": len(tokenizer)} | (
        {"vocab_size_per_layer_input": len(tokenizer)} if family == "gemma4" else {}
    )
    model = tiny_model(family, vision=spec.get("vision", {}), wrapper=own, **sizes | text)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(spec["images"]))
    (folder / "processor_config.json").write_text(json.dumps(spec.get("processor", {})))
    return folder


def make_vision_shards(folder, family, world_size=1, text=None, **loftq):
    source = save_vision_model(folder / "source", family, **(text or {}))
    settings = {"rank": 4, "alpha": 8, "calibration": "none", "iters": 1, **loftq}
    return reshard(
        run_loftq(LoftqSettings(model=str(source), out=folder / "loftq", **settings)),
        world_size,
        folder / "shards",
    )


def noise(seed, size=None):
    draw = np.random.RandomState(seed)
    width, height = size or draw.randint(8, 40, size=2)
    return PIL.Image.fromarray(draw.randint(256, size=(height, width, 3), dtype=np.uint8))


def said(role, *parts):
    """Numbers are images."""
    parts = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": f"{p}.png"}
        for p in parts
    ]
    return {"role": role, "content": parts}


SYSTEM = said("system", "Be brief.")
CHATS = [
    [SYSTEM, said("user", 0, "What is it?"), said("assistant", "A cat.")],
    [SYSTEM, said("user", 0, "What is it doing?"), said("assistant", "It sleeps.")],
    [SYSTEM, said("user", 1, "What is it?"), said("assistant", "A dog.")],
    [SYSTEM, said("user", "No picture."), said("assistant", "None.")],
    [
        SYSTEM,
        said("user", "Is", 2, "like", 3, 0),
        said("assistant", "No."),
        said("user", "And", 4),
        said("assistant", "Yes."),
    ],
]


def write_records(path, records):
    """Beside the images 0.png to 4.png, of which the first two have one size."""
    for number in range(5):
        noise(number, (24, 16) if number < 2 else None).save(path.parent / f"{number}.png")
    rows = ({"messages": each} if isinstance(each, list) else each for each in records)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@cache
def _processor(folder):
    """Without torchvision, `AutoProcessor` cannot load those that also take videos."""
    return load_processor(folder, PreTrainedTokenizerFast.from_pretrained(folder))[1]


def stock_inputs(folder, messages, images_folder, prompt=False):
    processor = _processor(folder)
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    names = [
        part["image"]
        for message in messages
        for part in message["content"]
        if isinstance(part, dict) and "image" in part
    ]
    images = [[PIL.Image.open(images_folder / name) for name in names]] if names else None
    return dict(processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))


def stock_logprobs(model, folder, messages, images_folder, supervised):
    """Of a chat's last answers. Only which tokens are labels is taken from loftshard."""
    inputs = stock_inputs(folder, messages, images_folder)
    labels = torch.from_numpy(np.flatnonzero(supervised))
    logprobs = model(**inputs, use_cache=False).logits[0, labels - 1].log_softmax(-1)
    return logprobs.gather(1, inputs["input_ids"][0, labels, None])[:, 0]


def seeing_model(shards, device="cpu", dtype=torch.float32, **options):
    """The packed model in this process, with its tower."""
    folder = ModelFolder(shards)
    trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
    model = assemble_whole(folder, ModelOptions(torch.device(device), dtype, trained, **options), folder.read)
    model.load_tower(folder, Encoder(load_tokenizer(shards), RecordSettings(), lambda _: None))
    return model


def sequences_of(shards, source):
    data = tokenize(source, shards, DataSettings())
    return [sequence for index in range(len(data)) for sequence in data.sequences(index)]


def prompts_of(shards, source):
    encoder = Encoder(load_tokenizer(shards), RecordSettings(), lambda _: None)
    return [
        encoder.encode_prompt(with_reference(each).record) for each in read_records(source, RecordSettings())
    ]


def stock_answer_logprobs(model, folder, chat, tokens):
    """Of an answer in the place of a chat's last, from one whole pass of the stock model."""
    inputs = stock_inputs(folder / "shards", chat[:-1], folder, prompt=True)
    length, answer = inputs["input_ids"].shape[1], torch.tensor([tokens])
    for name in [name for name in inputs if name.endswith("token_type_ids")]:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(tokens)))
    inputs |= {"input_ids": torch.cat([inputs["input_ids"], answer], 1), "attention_mask": None}
    with torch.no_grad():
        return (
            model(**inputs, use_cache=False)
            .logits[0, length - 1 : -1]
            .log_softmax(-1)
            .gather(1, answer.T)[:, 0]
        )


def stock_gradient(folder, chats, sequences):
    """Stock transformers on each chat alone, with Q + sBA: the labels' log-probabilities, and their sum's gradient."""
    shards = ModelFolder(folder / "shards")
    model = load_stock(folder / "source", dtype=torch.float32, attn_implementation="eager").requires_grad_(
        False
    )
    leaves, weights = [shards.read(layer.lora_name).requires_grad_() for layer in shards.manifest.layers], {}
    for layer, lora in zip(shards.manifest.layers, leaves, strict=True):
        for spec in layer.matrices:
            (a, b), base = (
                view_lora(lora, spec),
                dequantize(view_matrix(shards.read(layer.packed_name), spec), spec),
            )
            weights[spec.name] = as_in_model(base + spec.lora_scale * b @ a, spec)

    def forward(**inputs):
        return torch.func.functional_call(model, weights, (), inputs)

    both = zip(chats, sequences, strict=True)
    logprobs = torch.cat(
        [stock_logprobs(forward, shards.path, chat, folder, each.supervised) for chat, each in both]
    )
    return logprobs.detach(), torch.cat(torch.autograd.grad(logprobs.sum(), leaves))
