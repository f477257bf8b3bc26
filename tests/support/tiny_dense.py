"""Tiny checkpoints of Qwen2 MoE, Olmo 3, SmolLM3, Gemma 2 and 4, Qwen3-VL and Mistral 3, in their releases' layouts.

Names and shapes come from transformers' classes. The matrices lie on the 4-bit grid of every format, so a conversion
loses nothing, and its output must compute what the source computes in transformers.
"""

import copy
import json
import math
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from support.tiny import _split_experts, _write_tokenizer

ABSENT = object()  # As a setting, it removes the key.
SLIDING, FULL = "sliding_attention", "full_attention"
IMAGE, VIDEO, AUDIO, IMAGE_START, IMAGE_END = range(270, 275)
_TEXT = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 160, "decoder_sparse_step": 1}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8, "beta_fast": 32, "beta_slow": 1}
MINISTRAL_ROPE = YARN | {"type": "yarn", "rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL_ROPE["llama_4_scaling_beta"] = 0.1
MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [12, 10, 10]}
GEMMA4_ROPE = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
_QWEN3_VL = {"head_dim": 64, "rope_theta": 5000000, "rope_scaling": MROPE}
_MINISTRAL = {"model_type": "ministral3", "head_dim": 64, "rope_parameters": MINISTRAL_ROPE, "sliding_window": None}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 32,
    "global_head_dim": 64,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 8,
    "rope_parameters": GEMMA4_ROPE,
    "final_logit_softcapping": 30.0,
    "hidden_activation": "gelu_pytorch_tanh",
    "vocab_size_per_layer_input": 288,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "num_global_key_value_heads": None,
}
_GEMMA4_LARGE = _GEMMA4 | {
    "attention_k_eq_v": True,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
_GEMMA4_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 48}
_GEMMA4_AUDIO["subsampling_conv_channels"] = [128, 4]


def _alone(model_class, model_type, **settings):
    return _TEXT | {"architectures": [f"{model_class}ForCausalLM"], "model_type": model_type} | settings


def _nested(model_class, model_type, text, **outer):
    names = {"architectures": [f"{model_class}ForConditionalGeneration"], "model_type": model_type}
    return names | {"text_config": _TEXT | text} | outer


def _qwen3_vl(model_class, model_type, text, tied):
    tower = {"model_type": model_type, "depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    tower |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO}
    tokens |= {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
    text = _QWEN3_VL | {"model_type": f"{model_type}_text"} | text
    outer = {"tie_word_embeddings": tied, "transformers_version": "4.57.0.dev0"}
    return _nested(model_class, model_type, text, vision_config=tower, **outer, **tokens)


def _mistral3(text, rotation):
    tower = _TOWER | {"model_type": "pixtral", "image_size": 32, "head_dim": 16, "hidden_act": "silu"} | rotation
    return _nested("Mistral3", "mistral3", text, vision_config=tower, image_token_index=IMAGE, spatial_merge_size=2)


def _gemma4(text, tower, audio=None):
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
    towers = {"vision_config": _GEMMA4_TOWER | tower, "audio_config": audio}
    return _nested("Gemma4", "gemma4", text, tie_word_embeddings=True, **towers, **tokens)


CONFIGS = {
    "qwen2_moe": _alone("Qwen2Moe", "qwen2_moe", **_EXPERTS)
    | {"shared_expert_intermediate_size": 128, "rope_theta": 1e6, "sliding_window": 8, "use_sliding_window": False},
    "olmo3": _alone("Olmo3", "olmo3", layer_types=[SLIDING, FULL], sliding_window=8, rope_theta=500000)
    | {"rope_scaling": YARN | {"attention_factor": 1.2079441541679836}},
    "smollm3": _alone("SmolLM3", "smollm3", no_rope_layers=[1, 0], layer_types=[FULL, FULL], rope_theta=5e6)
    | {"use_sliding_window": False, "sliding_window": None, "tie_word_embeddings": True},
    "gemma2": _alone("Gemma2", "gemma2", head_dim=64, query_pre_attn_scalar=64, hidden_act="gelu_pytorch_tanh")
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "sliding_window": 64},
    "qwen3_vl": _qwen3_vl("Qwen3VL", "qwen3_vl", {"tie_word_embeddings": True}, tied=True),
    "qwen3_vl_moe": _qwen3_vl("Qwen3VLMoe", "qwen3_vl_moe", _EXPERTS | {"norm_topk_prob": True}, tied=False),
    "ministral3": _alone("Ministral3", "ministral3") | _MINISTRAL,
    "mistral3": _mistral3(  # Mistral Small 3, whose config says nothing of its head.
        {"model_type": "mistral", "head_dim": 64, "rope_theta": 1e9, "sliding_window": None}, {"rope_theta": 1e4}
    ),
    "mistral3-ministral": _mistral3(
        _MINISTRAL | {"tie_word_embeddings": True}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    ),
    "gemma4_text": _alone("Gemma4", "gemma4_text") | _GEMMA4_SMALL,
    "gemma4-small": _gemma4(_GEMMA4_SMALL, {"use_clipped_linears": True}, _GEMMA4_AUDIO),
    "gemma4-large": _gemma4(_GEMMA4_LARGE, {"standardize": True}),
    "gemma4-moe": _gemma4(_GEMMA4_LARGE | _GEMMA4_EXPERTS, {"standardize": True}),
}
_MISTRAL3_NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.vision_tower.": "vision_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
}


def write_dense(folder, kind, outer=None, **settings):
    """Write a checkpoint and return its folder. `settings` change the text model's config, and `outer` the top."""
    config = copy.deepcopy(CONFIGS[kind]) | {"dtype": "float32"}  # In bfloat16, MLX's scales would be rounded.
    for section, changes in ((config.get("text_config", config), settings), (config, outer or {})):
        section.update(changes)
        for key in [key for key in changes if changes[key] is ABSENT]:
            del section[key]
    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tokenizer(folder, config["model_type"])
    save_file(_as_released(_random_tensors(kind, config), config), folder / "model.safetensors", {"format": "pt"})
    return folder


def _random_tensors(kind, config):
    model_class = getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings and kind != "mistral3":
        del shapes["lm_head.weight"]
    generator = torch.Generator().manual_seed(0)
    return {name: _random(name, shape, generator) for name, shape in shapes.items()}


def _random(name, shape, generator):
    if name.endswith(("_min", "_max")):
        return torch.tensor(1.5 if name.endswith("_max") else -1.5)
    if len(shape) < 2:
        return torch.rand(shape, generator=generator) / 2 + (-0.25 if name.endswith("bias") else 0.4)
    inputs = shape[-1] if len(shape) <= 3 else shape[1:].numel()
    step = 2.0 ** -round(math.log2(2 * inputs) / 2)
    return torch.where(torch.randint(3, shape, generator=generator) > 0, step, -2 * step)


def _as_released(tensors, config):
    family, text = config["model_type"], config.get("text_config", config)
    if family == "qwen2_moe":
        return _split_experts(tensors)
    if family == "qwen3_vl_moe":
        return {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()}
    if family == "mistral3":
        for live, released in _MISTRAL3_NAMES.items():
            tensors = {name.replace(live, released): tensor for name, tensor in tensors.items()}
    if family == "gemma4" and text.get("num_kv_shared_layers"):  # The last layers have keys that nothing reads.
        last = f".layers.{text['num_hidden_layers'] - 1}."
        unread = [name for name in tensors if ".layers.1.self_attn.k_" in name or ".layers.1.self_attn.v_" in name]
        tensors |= {name.replace(".layers.1.", last): tensors[name].clone() for name in unread}
    return tensors
