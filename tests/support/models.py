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

_SHARING = {**_EXPERTS, "moe_intermediate_size": 48}
_LATENT = {
    **_SHARING,
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 24,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 24,
}
_GPT = FAMILIES["gpt2"]

# Each is here for something that none above has.
OTHER_FAMILIES = {
    "granite": {
        **_LLAMA_LIKE,
        "logits_scaling": 4.0,
        "residual_multiplier": 0.5,
        "embedding_multiplier": 3.0,
    },
    "cohere": {**_LLAMA_LIKE, "use_qk_norm": True, "logit_scale": 0.5},
    "olmo2": _LLAMA_LIKE,
    "stablelm": {**_LLAMA_LIKE, "partial_rotary_factor": 0.4, "qk_layernorm": True},
    "starcoder2": {**_LLAMA_LIKE, "sliding_window": 8},
    "gptj": {**_GPT, "rotary_dim": 8},
    "gpt_neo": {**_PLAIN, "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 8},
    "bloom": _PLAIN,
    "mpt": {"d_model": 80, "n_layers": 2, "n_heads": 4},
    "phi": {**_LLAMA_LIKE, "partial_rotary_factor": 0.4},
    "gpt_bigcode": _GPT,
    "openai-gpt": _GPT,
    "smollm3": {**_LLAMA_LIKE, "no_rope_layers": [1, 0]},
    "minicpm3": {**_LATENT, "dim_model_base": 40},
    "qwen2_moe": {**_SHARING, "num_experts": 4, "shared_expert_intermediate_size": 72},
    "deepseek_v3": _LATENT,
    "deepseek_v32": {**_LATENT, "index_topk": 8, "index_n_heads": 32, "index_head_dim": 16},
    "gpt_oss": {**_EXPERTS, "num_local_experts": 4, "head_dim": 16, "sliding_window": 8},
    "ernie4_5_moe": {**_SHARING, "moe_num_experts": 4, "moe_k": 2},
    "granitemoe": {**_EXPERTS, "num_local_experts": 4},
    "phimoe": {**_EXPERTS, "num_local_experts": 4},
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
    shape = (FAMILIES | OTHER_FAMILIES).get(family, _LLAMA_LIKE)
    config = AutoConfig.for_model(family, **{**special, **shape, **overrides})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            else:
                parameter.normal_(std=0.08)
            parameter.copy_(parameter.to(dtype))  # some families keep a few in float32
    return model.eval()


def save_tiny_model(folder, family="llama", max_shard_size="1GB", **details):
    tiny_model(family, **details).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder
