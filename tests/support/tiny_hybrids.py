"""Tiny checkpoints of DeepSeek V3's descendants and of the hybrid families, built and saved by transformers.

The configs have the keys of the releases. Every matrix lies exactly on the 4-bit grids, so a conversion loses nothing,
and its output must give the logits that transformers computes from the source.
"""

import copy
import json
from math import log2
from pathlib import Path

import torch
import transformers

from hubquant.plugin_tools import loading
from support.tiny import _write_tokenizer, rewrite
from support.torch_judges import TOKENS

_COMMON = {
    **{"vocab_size": 320, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 257, "eos_token_id": 258},
}
_LATENT = {
    **_COMMON,
    **{"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 128},
    **{"qk_nope_head_dim": 64, "qk_rope_head_dim": 16, "v_head_dim": 32},
    **{"first_k_dense_replace": 1, "n_routed_experts": 4, "n_shared_experts": 1, "moe_intermediate_size": 64},
    **{"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
}
# With fewer heads, tokens would tie at a score of 0.
_INDEXED = {**_LATENT, "index_topk": 6, "index_n_heads": 32, "index_head_dim": 32}
YARN = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
_KIMI = {
    **_LATENT,
    **{"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "routed_scaling_factor": 2.827},
    **{"rope_theta": 50000.0, "rope_scaling": {**YARN, "beta_fast": 1.0, "beta_slow": 1.0}},
    **{"max_position_embeddings": 2048, "tie_word_embeddings": False},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_NEMOTRON = {
    **_COMMON,
    **{"model_type": "nemotron_h", "hybrid_override_pattern": "M-*M", "num_hidden_layers": 4, "head_dim": 16},
    **{"mamba_num_heads": 32, "mamba_head_dim": 6, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8},
}
_GRANITE = {
    **_COMMON,
    **{"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    **{"intermediate_size": 64, "shared_intermediate_size": 192, "num_local_experts": 4, "tie_word_embeddings": True},
    **{"mamba_n_heads": 32, "mamba_d_head": 8, "mamba_d_state": 16, "mamba_chunk_size": 8},
    **{"attention_multiplier": 0.25, "embedding_multiplier": 12, "residual_multiplier": 0.6, "logits_scaling": 6},
}
CONFIGS = {
    "kimi_k2": _KIMI,
    "kimi_k25": {
        **{"model_type": "kimi_k25", "text_config": _KIMI, "tie_word_embeddings": False},
        "media_placeholder_token_id": 300,
        "vision_config": {
            **{f"vt_{key}": size for key, size in _TOWER.items()},
            **{"init_pos_emb_height": 4, "init_pos_emb_width": 4, "patch_size": 4, "model_type": ""},
        },
    },
    "glm4_moe_lite": {**_LATENT, "model_type": "glm4_moe_lite"},
    "deepseek_v32": {**_INDEXED, "model_type": "deepseek_v32", "rope_scaling": YARN, "max_position_embeddings": 2048},
    "glm_moe_dsa": {
        **_INDEXED,
        **{"model_type": "glm_moe_dsa", "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    },
    "minimax_m2": {
        **_COMMON,
        **{"model_type": "minimax_m2", "head_dim": 16, "rotary_dim": 8, "intermediate_size": 64},
        **{"num_local_experts": 4, "num_experts_per_tok": 2},
    },
    "lfm2": {
        **{key: value for key, value in _COMMON.items() if key != "intermediate_size"},
        **{"model_type": "lfm2", "full_attn_idxs": [1], "block_ff_dim": 250, "block_multiple_of": 64},
    },
    "lfm2_moe": {
        **_COMMON,
        **{"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
        **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    },
    "nemotron_h": _NEMOTRON,
    "nemotron_h-moe": {
        **_NEMOTRON,
        **{"hybrid_override_pattern": "ME*E", "n_routed_experts": 4, "routed_scaling_factor": 2.5},
        **{"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 192},
    },
    "granitemoehybrid": _GRANITE,
    "granitemoehybrid-dense": {**_GRANITE, "num_local_experts": 0, "num_experts_per_tok": 0},
}
ABSENT = object()  # As a setting, it takes the key out of the config.


def write_hybrid(folder, kind, *, saved_config=False, **settings):
    """Write a checkpoint, and return transformers' model. With `saved_config`, config.json is as that saves it."""
    folder = Path(folder)
    config = {key: value for key, value in (CONFIGS[kind] | settings).items() if value is not ABSENT}
    model = _random_model(config)
    with loading.quiet_transformers():
        model.save_pretrained(folder)
    if kind == "kimi_k25":
        rewrite(folder, _restore_release_names)
    if not saved_config:
        (folder / "config.json").write_text(json.dumps({"architectures": [type(model).__name__]} | config))
    _write_tokenizer(folder, config["model_type"])
    return model


def add_noise(folder, word):
    """Take the matrices whose names hold the word off the grids."""
    generator = torch.Generator().manual_seed(0)

    def add(tensors):
        for tensor in (tensor for name, tensor in tensors.items() if word in name and tensor.ndim > 1):
            tensor += tensor.std() * torch.randn(tensor.shape, generator=generator)

    rewrite(folder, add)


def logits_of(model):
    return loading.run_in_torch(model, TOKENS[0])


def _random_model(config):
    config, auto_class = copy.deepcopy(config), transformers.AutoModelForCausalLM
    if config["model_type"] == "kimi_k2":  # Its own code is a copy of DeepSeek V3's.
        config["model_type"] = "deepseek_v3"
    if config["model_type"] == "kimi_k25":  # transformers reads none of the release's keys for the tower.
        auto_class = transformers.AutoModelForImageTextToText
        config["vision_config"] = {**_TOWER, "pos_emb_height": 4, "pos_emb_width": 4, "patch_size": 4}
        config |= {"projection_hidden_size": _TOWER["hidden_size"], "image_token_id": 300}
    with loading.quiet_transformers():
        model = auto_class.from_config(transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(_values(name, tensor.shape, generator))
    return model.eval()


def _restore_release_names(tensors):
    """transformers reads Kimi K2.5's release, but saves some tensors under other names."""
    for name in list(tensors):
        released = name.replace("model.blocks.", "model.layers.").replace("encoder.patch_embed.", "patch_embed.")
        tensors[released.replace("model.mm_projector.", "mm_projector.")] = tensors.pop(name)


def _values(name, shape, generator):
    if len(shape) > 1:
        step = 2.0 ** -round(log2(2 * shape[-1]) / 2)
        return torch.where(torch.randint(3, shape, generator=generator) > 0, step, -2 * step)
    values = torch.rand(shape, generator=generator)
    if name.endswith("dt_bias"):  # As in trained models, some heads take very small steps.
        return 1 - 10 * values
    return values + 0.5 if name.endswith("weight") else (values - 0.5) / 2
