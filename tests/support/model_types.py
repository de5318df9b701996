"""Every model type that `finetune` may be given, at a tiny size and with random weights."""

import inspect
from copy import deepcopy

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto import modeling_auto

from support.architectures import SIZES

VOCABULARY = 320
TOWERS = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
CAUSAL_TYPES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *TOWERS})
_WITH_TOWERS = {
    name
    for name in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if "text_config" in CONFIG_MAPPING[name].sub_configs
}
MODEL_TYPES = sorted({*CAUSAL_TYPES, *_WITH_TOWERS})
_MOST_PARAMETERS = 10_000_000

# Each applies to the configs that take it.
_SETTINGS = SIZES | {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(("out_hidden_size", "output_proj_dims", "embedding_size", "emb_dim"), 32),
    **dict.fromkeys(("mm_embed_dim", "audio_embed_dim"), 32),
    **dict.fromkeys(("decoder_ffn_dim", "encoder_ffn_dim", "dff", "d_inner", "dim_ff"), 48),
    **dict.fromkeys(("intermediate_size_mlp", "dense_intermediate_size"), 48),
    **dict.fromkeys(("shared_intermediate_size", "moe_shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("decoder_layers", "encoder_layers", "depth"), 2),
    **dict.fromkeys(("decoder_attention_heads", "encoder_attention_heads"), 4),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "o_lora_rank", "index_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "d_head"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 2),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "mamba_d_state", "state_size"), 8),
    **dict.fromkeys(("mamba_d_head", "mamba_head_dim", "mamba_chunk_size", "ssm_state_size"), 8),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "first_k_dense_replace"), 1),
    **dict.fromkeys(("moe_k", "moe_topk", "num_experts_per_token", "index_n_heads"), 2),
    "hidden_size_global": 32,
    **dict.fromkeys(("adapter_in_dim", "adapter_input_size", "adapter_out_dim"), 32),
    "unpadded_vocab_size": VOCABULARY - 8,
    "moe_num_experts": 4,
    "position_embedding_size": 16,
    "is_decoder": True,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
_WITH_SECTIONS = ("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text")
_WITH_SECTIONS += ("glm4v_text", "glm_ocr_text")
_DRAFT = SIZES | _WINDOWS | {"vocab_size": VOCABULARY, "hidden_size_per_layer_input": 0}
_DRAFT |= {"vocab_size_per_layer_input": 0}
_PARTICULARS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _HYBRID),
    **dict.fromkeys(("bailing_hybrid", "granitemoehybrid", "kimi_linear"), _HYBRID),
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text"), _INDEXED),
    "qwen4_exp_text": _INDEXED
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 64, "indexer_compress_ratio": 2},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "gemma4_text": _WINDOWS | {"global_head_dim": 16},
    "gemma4_unified_text": _WINDOWS | {"global_head_dim": 16},
    "gemma3n_text": _WINDOWS
    | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * 2},
    "blt": {"encoder_hash_byte_group_vocab": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "dots3_note_vision_encoder": {"pyramid_num_routed": [0, 2]},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "codebook_size": 16},
    **{name: {"rope_parameters": _ROPE} for name in _WITH_SECTIONS},
    "gemma4_assistant": {"text_config": _DRAFT},
    "gemma4_unified_assistant": {"text_config": _DRAFT},
    "qwen2_vl_vision": {"embed_dim": 32},
    "xlm": {"causal": True},
    "youtu": {"pad_token_id": None},  # `from_pretrained` would zero its embedding.
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 310, "<|extra_200|>": 311}},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_vision_model": {
        "projector_input_dim": 32,
        "projector_output_dim": 32,
        "vision_output_dim": 32,
    },
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 5, "attn_layer_period": 1, "attn_layer_offset": 0},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(kind):
    """The default config of a class, and of each of its parts, but tiny and with no dropout."""
    names = inspect.signature(kind).parameters
    settings = {name: value for name, value in _SETTINGS.items() if name in names}
    noises = (name for name in names if "drop" in name or "jitter" in name)
    settings |= {name: 0.0 for name in noises if isinstance(names[name].default, float)}
    if "kv_lora_rank" in names:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    particulars = deepcopy(_PARTICULARS.get(kind.model_type, {}))
    if parts := {name: each for name, each in kind.sub_configs.items() if name not in particulars}:
        default = kind()
        for name, declared in parts.items():
            part = getattr(default, name, None)
            part_kind = declared if part is None else type(part)
            if hasattr(part_kind, "model_type"):
                settings[name] = tiny_config(part_kind)
    return kind(**settings | particulars)


def auto_class(model_type):
    """The auto class that builds a type whole, with any towers."""
    is_multimodal = model_type in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    return AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM


def tiny_model(model_type):
    config, auto = tiny_config(CONFIG_MAPPING[model_type]), auto_class(model_type)
    with torch.device("meta"):
        count = auto.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"{count:,} parameters are not tiny")
    torch.manual_seed(0)
    return auto.from_config(config)
