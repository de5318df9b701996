"""Any of transformers' causal language models, at a tiny size and with random weights."""

import inspect

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

VOCABULARY = 96

SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("head_dim", "global_head_dim", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 64),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "sliding_window": 5,
    "rotary_dim": 4,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "first_k_dense_replace": 1,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_group": 1,
    "topk_group": 1,
}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_PARTICULARS = {
    "deepseek_v3": _LATENT_ATTENTION,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": _LINEAR_ATTENTION,
    "qwen3_5_text": _LINEAR_ATTENTION,
}


def tiny_config(model_type, **changes):
    """The type's default config, but tiny and with no dropout."""
    kind = CONFIG_MAPPING[model_type]
    names = inspect.signature(kind).parameters
    sizes = {name: size for name, size in SIZES.items() if name in names}
    dropouts = {name: 0.0 for name in names if "dropout" in name or name.endswith("pdrop")}
    return kind(**sizes | dropouts | _PARTICULARS.get(model_type, {}) | changes)


def tiny_model(model_type, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(model_type, **changes)).train()
