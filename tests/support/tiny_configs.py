"""The config.json of each tiny checkpoint, in the style of its family's releases.

Every input width is a multiple of 64, and a matrix's two sides differ where the architecture allows it, so that a
transposition cannot hide. Values differ from the loaders' defaults, so that a lost key changes the logits.
"""

import copy

# The ids below 256 are the bytes.
SPECIAL_TOKENS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
PAD, BOS, EOS, VISION_START, VISION_END, IMAGE, VIDEO = range(256, 256 + len(SPECIAL_TOKENS))

COMMON = {
    "vocab_size": 320,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": EOS,
}
FLAT = COMMON | {"intermediate_size": 448, "rope_theta": 50000.0, "bos_token_id": BOS, "tie_word_embeddings": False}
WIDE_HEADS = {"head_dim": 64, "attention_bias": False}
GRANITE = {
    "attention_bias": False,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
LOCAL_EXPERTS = {"intermediate_size": 192, "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"moe_intermediate_size": 192, "num_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE = QWEN_EXPERTS | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
DELTA_NET = WIDE_HEADS | {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_value_head_dim": 64,
    "linear_num_value_heads": 4,
    "rms_norm_eps": 1e-6,
}
QWEN3_5 = (COMMON | DELTA_NET) | {
    "attn_output_gate": True,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
VISION = {
    "deepstack_visual_indexes": [],
    "depth": 2,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 64,
    "in_channels": 3,
    "intermediate_size": 320,
    "num_heads": 2,
    "num_position_embeddings": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
GEMMA3 = FLAT | {
    "hidden_size": 256,  # MLX rounds its square root to bfloat16, which holds this one exactly.
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "sliding_window": 8,
    "sliding_window_pattern": 3,
    "tie_word_embeddings": True,
}
del GEMMA3["hidden_act"]
SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 64,
    "image_size": 56,
    "intermediate_size": 80,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "patch_size": 14,
    "vision_use_head": False,
}
PHI3 = FLAT | {
    "pad_token_id": PAD,
    "partial_rotary_factor": 0.75,
    # So short that the tests' texts take long_factor, which is all that mlx-lm knows.
    "original_max_position_embeddings": 16,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 12, "long_factor": [1 + n / 2 for n in range(12)]},
}
GLM4_MOE = (FLAT | WIDE_HEADS) | {
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.25,
    "rope_scaling": None,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 192,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
GPT_OSS = (FLAT | WIDE_HEADS | LOCAL_EXPERTS) | {
    "attention_bias": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "swiglu_limit": 7.0,
    # The releases do not truncate, but mlx-lm always does.
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "truncate": True},
}

# model_type: (the transformers class, the config's keys)
TEXT_MODELS = {
    "llama": ("LlamaForCausalLM", FLAT | WIDE_HEADS | {"mlp_bias": False}),
    "mistral": ("MistralForCausalLM", FLAT | {"head_dim": 64, "sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", FLAT | {"use_sliding_window": False, "sliding_window": 4096}),
    "qwen3": ("Qwen3ForCausalLM", FLAT | WIDE_HEADS),
    "granite": ("GraniteForCausalLM", FLAT | GRANITE | {"mlp_bias": False}),
    "granitemoe": ("GraniteMoeForCausalLM", FLAT | GRANITE | LOCAL_EXPERTS),
    "mixtral": ("MixtralForCausalLM", FLAT | LOCAL_EXPERTS | {"sliding_window": None}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", FLAT | WIDE_HEADS | QWEN3_MOE),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        FLAT | DELTA_NET | QWEN3_MOE | SHARED_EXPERT | {"partial_rotary_factor": 0.25},
    ),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", QWEN3_5 | {"intermediate_size": 448, "tie_word_embeddings": True}),
    "qwen3_5_moe_text": (
        "Qwen3_5MoeForCausalLM",
        QWEN3_5 | QWEN_EXPERTS | SHARED_EXPERT | {"tie_word_embeddings": False},
    ),
    "gemma3_text": ("Gemma3ForCausalLM", GEMMA3),
    "phi3": ("Phi3ForCausalLM", PHI3),
    "glm4_moe": ("Glm4MoeForCausalLM", GLM4_MOE),
    "gpt_oss": ("GptOssForCausalLM", GPT_OSS),
}
MULTIMODAL = ("qwen3_5", "qwen3_5_moe")


def tiny_config(model_type, dtype, tied, overrides):
    if model_type in MULTIMODAL:
        return _multimodal_config(model_type, dtype, tied, overrides)
    if model_type == "gemma3":
        return _gemma3_config(dtype, tied, overrides)
    architecture, keys = TEXT_MODELS[model_type]
    is_qwen3_5 = model_type.startswith("qwen3_5")
    config = {"architectures": [architecture], "model_type": model_type, **copy.deepcopy(keys), **overrides}
    config["dtype" if is_qwen3_5 else "torch_dtype"] = dtype
    if tied is not None:
        config["tie_word_embeddings"] = tied
    if is_qwen3_5:
        config.setdefault("layer_types", _layer_types(config))
    return config


def _layer_types(config):
    numbers = range(1, config["num_hidden_layers"] + 1)
    return ["linear_attention" if n % config["full_attention_interval"] else "full_attention" for n in numbers]


def _gemma3_config(dtype, tied, overrides):
    text = tiny_config("gemma3_text", dtype, tied, overrides)
    # The releases say nothing of a tied head.
    untied = {} if text.pop("tie_word_embeddings") else {"tie_word_embeddings": False}
    return {
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": "gemma3",
        "torch_dtype": text.pop("torch_dtype"),
        "eos_token_id": text.pop("eos_token_id"),
        "text_config": text | untied,
        "vision_config": dict(SIGLIP),
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
        "boi_token_index": VISION_START,
        "eoi_token_index": VISION_END,
        **untied,
    }


def _multimodal_config(model_type, dtype, tied, overrides):
    text = tiny_config(f"{model_type}_text", dtype, tied, overrides)
    vision = VISION | {"model_type": model_type, "out_hidden_size": text["hidden_size"]} | text.pop("vision_config", {})
    # The releases repeat the flag inside text_config only when it is true.
    tied = text["tie_word_embeddings"] or text.pop("tie_word_embeddings")
    return {
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": model_type,
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": tied,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": VISION_START,
        "vision_end_token_id": VISION_END,
    }
