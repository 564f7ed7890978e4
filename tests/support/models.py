"""Tiny random models of real families, saved as transformers saves them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 260

# Widths of 80 and 136 are off the block size, and no parameter divides evenly among three ranks.
_LLAMA_LIKE = {
    "hidden_size": 80,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_EXPERTS = {**_LLAMA_LIKE, "intermediate_size": 48, "num_experts_per_tok": 2}
_PLAIN = {"hidden_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}

FAMILIES = {
    "llama": {**_LLAMA_LIKE, "tie_word_embeddings": True},
    "mistral": {**_LLAMA_LIKE, "sliding_window": 8},
    "qwen2": _LLAMA_LIKE,
    "qwen3": {**_LLAMA_LIKE, "head_dim": 32},
    "gemma2": {**_LLAMA_LIKE, "head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 2.0},
    "gemma3_text": {
        **_LLAMA_LIKE,
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": _LLAMA_LIKE,
    "gpt_neox": {**_PLAIN, "num_attention_heads": 5, "intermediate_size": 136},
    "falcon": _PLAIN,
    "opt": {**_PLAIN, "ffn_dim": 136, "word_embed_proj_dim": 48},
    "gpt2": {"n_embd": 80, "n_layer": 2, "n_head": 4},
    "mixtral": {**_EXPERTS, "num_local_experts": 12},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 48},
    "olmoe": {**_EXPERTS, "num_experts": 4},
}


def tiny_tokenizer():
    """One token for each byte, after <pad>, <s>, </s> and <unk>."""
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def tiny_model(family="llama", seed=0, dtype=torch.bfloat16, **overrides):
    """Biases and norms are random too, so that a test notices one that is dropped."""
    special = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **{**special, **FAMILIES.get(family, _LLAMA_LIKE), **overrides})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            else:
                parameter.normal_(std=0.08)
    return model.eval()


def save_tiny_model(folder, family="llama", max_shard_size="1GB", **details):
    tiny_model(family, **details).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder
