"""Tiny random models of real families, saved as transformers saves them."""

from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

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
    "deepseek_v4": {
        **_SHARING,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 24,
        "sliding_window": 8,
        "o_groups": 2,
        "o_lora_rank": 16,
        "n_routed_experts": 4,
        "mlp_layer_types": ["hash_moe", "moe"],
        "index_n_heads": 32,
        "index_head_dim": 16,
        "index_topk": 8,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "gpt_oss": {**_EXPERTS, "num_local_experts": 4, "head_dim": 16, "sliding_window": 8},
    "ernie4_5_moe": {**_SHARING, "moe_num_experts": 4, "moe_k": 2},
    "granitemoe": {**_EXPERTS, "num_local_experts": 4},
    "phimoe": {**_EXPERTS, "num_local_experts": 4},
}

_DELTA = {
    **_LLAMA_LIKE,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,  # so its gates are narrower than any adapter
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_DELTA_MOE = {**_DELTA, **_SHARING, "num_experts": 4, "shared_expert_intermediate_size": 72}

HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA_MOE,
    "nemotron_h": {
        **{key: value for key, value in _SHARING.items() if key != "num_hidden_layers"},
        "layers_block_type": ["mamba", "attention", "moe", "mlp"],
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 72,
    },
    "falcon_h1": {
        **_LLAMA_LIKE,
        "mamba_d_ssm": 64,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "lfm2": {
        **_LLAMA_LIKE,
        "layer_types": ["conv", "full_attention"],
        "conv_bias": True,
        "block_multiple_of": 8,
    },
    "jamba": {
        **_LLAMA_LIKE,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "use_mamba_kernels": False,
    },
}

IMAGE_TOKEN = VOCAB_SIZE - 1
_VIT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_SQUARE = {**_VIT, "image_size": 8, "patch_size": 4}
_QWEN_VIT = {"hidden_size": 32, "intermediate_size": 64, "depth": 1, "num_heads": 2, "out_hidden_size": 80}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 3, 3]}
_ONE_OF_EACH = {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}

# The text config, the vision config, and what else the wrapper needs.
MULTIMODAL = {
    "qwen3_5": (_DELTA, _QWEN_VIT, {}),
    "qwen3_5_moe": (_DELTA_MOE, _QWEN_VIT, {}),
    "qwen2_5_vl": ({**_LLAMA_LIKE, "rope_parameters": _MROPE}, _QWEN_VIT, {}),
    "gemma3": ({**_LLAMA_LIKE, **_ONE_OF_EACH}, _SQUARE, {"mm_tokens_per_image": 4}),
    "gemma4": (
        {
            **_LLAMA_LIKE,
            **_ONE_OF_EACH,
            "global_head_dim": 32,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "hidden_size_per_layer_input": 8,
            "use_bidirectional_attention": "vision",
            "final_logit_softcapping": 2.0,
        },
        {**_VIT, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        {},
    ),
    "mistral3": ({**_LLAMA_LIKE, "model_type": "mistral"}, {**_SQUARE, "model_type": "pixtral"}, {}),
    "llama4": (
        {**_EXPERTS, "num_local_experts": 4, "intermediate_size_mlp": 136, "head_dim": 16},
        {**_SQUARE, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        {},
    ),
    "idefics3": ({**_LLAMA_LIKE, "model_type": "llama"}, _SQUARE, {"pad_token_id": 0}),
    "mllama": (
        {**_LLAMA_LIKE, "num_hidden_layers": 3, "cross_attention_layers": [1]},
        {
            **_SQUARE,
            "num_global_layers": 1,
            "attention_heads": 2,
            "vision_output_dim": 64,
            "intermediate_layers_indices": [0],
        },
        {},
    ),
}
_WITH_DEEPSTACK = {
    "qwen3_vl": (
        {**_LLAMA_LIKE, "head_dim": 20, "rope_parameters": _MROPE},
        {**_QWEN_VIT, "depth": 2, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        {},
    )
}


def auto_model(config):
    """The class with which users load such a model."""
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def load_stock(folder, **details):
    return auto_model(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **details)


def tiny_tokenizer():
    """One token for each byte, after <pad>, <s>, </s> and <unk>."""
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def tiny_model(family="llama", seed=0, dtype=torch.bfloat16, vision=(), wrapper=(), **overrides):
    """Biases and norms are random too, so that a test notices one that is dropped."""
    special = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family in MULTIMODAL | _WITH_DEEPSTACK:
        text, tower, own = deepcopy((MULTIMODAL | _WITH_DEEPSTACK)[family])
        vision, own = tower | dict(vision), own | dict(wrapper)
        if "out_hidden_size" in vision:
            vision["out_hidden_size"] = (text | overrides)["hidden_size"]
        values = {
            "text_config": special | text | overrides,
            "vision_config": vision,
            "image_token_id": IMAGE_TOKEN,
            **own,
        }
    else:
        values = special | (FAMILIES | OTHER_FAMILIES | HYBRIDS).get(family, _LLAMA_LIKE) | overrides
    config = AutoConfig.for_model(family, **values)
    torch.manual_seed(seed)
    model = auto_model(config).from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # a slow decay, so that a state which leaks is seen
                parameter.uniform_(-3, 0)
            elif parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            else:
                parameter.normal_(std=0.5 if ".conv" in name and parameter.ndim == 3 else 0.08)
            parameter.copy_(parameter.to(dtype))  # some families keep a few in float32
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.uniform_(0, 0.3)
        if family == "gemma4_text":  # It leaves attention's scale to its query norm, and scales each layer.
            for layer in model.model.layers:
                layer.self_attn.q_norm.weight *= layer.self_attn.head_dim**-0.5
                layer.layer_scalar.fill_(0.75)
    return model.eval()


def save_tiny_model(folder, family="llama", max_shard_size="1GB", **details):
    tiny_model(family, **details).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder
