"""A tiny checkpoint of each family for vLLM's loader: with enough heads to be split, and exact in every scheme."""

from functools import partial
from pathlib import Path

import torch

from support.outputs import read_json
from support.tiny import _extra_layer, edit_config, rewrite, write_tiny
from support.tiny_configs import VISION
from support.tiny_dense import CONFIGS as DENSE
from support.tiny_dense import write_dense
from support.tiny_hybrids import _TOWER, write_hybrid
from support.tiny_hybrids import CONFIGS as HYBRIDS

_LARGEST_GROUP = 128
_WIDE = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 512}
_HEADS = _WIDE | {"head_dim": 128}
_EXPERTS = {"moe_intermediate_size": 256, "num_experts": 8}
_LOCAL_EXPERTS = _WIDE | {"num_local_experts": 8}
_DELTA_NET = {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
_DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN_NEXT = _WIDE | _DELTA_NET | {"num_hidden_layers": 2, "full_attention_interval": 2}
_QWEN_MOE = _EXPERTS | {"shared_expert_intermediate_size": 256}
_QWEN_TOWER = {"vision_config": {"num_heads": 8, "hidden_size": 128}}
_ROUTED = {"moe_intermediate_size": 256, "n_routed_experts": 8}
_LATENT = _WIDE | _ROUTED | {"num_key_value_heads": 8, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_LATENT |= {"norm_topk_prob": True, "qk_rope_head_dim": 64, "v_head_dim": 64}
_INDEXED = _LATENT | {"index_head_dim": 128}
_LFM = _WIDE | {"conv_dim": 256, "block_dim": 256, "conv_L_cache": 3}
_MAMBA = _WIDE | {"head_dim": 64, "mamba_head_dim": 16, "n_groups": 8, "ssm_state_size": 16}
_GEMMA4 = _WIDE | {"global_head_dim": 64}
_GEMMA4_LARGE = _GEMMA4 | {"num_global_key_value_heads": 2}


def _qwen_vl(folder, kind, **settings):
    write_dense(folder, kind, {"vision_config": _QWEN_VL_TOWER | {"model_type": kind}}, **settings)


def _wider_tower(folder, kind, **settings):
    tower = DENSE[kind]["vision_config"] | {"num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 128}
    write_dense(folder, kind, {"vision_config": tower}, **settings)


def _deepseek_v3(folder, kind, **settings):
    write_hybrid(folder, "kimi_k2", model_type=kind, **settings)


def _kimi_k25(folder, kind, **settings):
    write_hybrid(folder, kind, text_config=HYBRIDS[kind]["text_config"] | settings)

    def for_the_tiny_tower(config):
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        config["projection_hidden_size"] = _TOWER["hidden_size"]
        config["vision_config"] = _TOWER | {
            "num_attention_heads": 8,
            "pos_emb_height": 4,
            "pos_emb_width": 4,
            "patch_size": 4,
        }

    edit_config(folder, for_the_tiny_tower)


_QWEN_VL_TOWER = VISION | {"num_heads": 8, "hidden_size": 128, "out_hidden_size": 256, "deepstack_visual_indexes": [0]}
# kind: (its writer, the settings that differ from the writer's own)
SOURCES = {
    "llama": (write_tiny, _HEADS),
    "mistral": (write_tiny, _WIDE),
    "qwen2": (write_tiny, _WIDE),
    "qwen3": (write_tiny, _WIDE),
    "granite": (write_tiny, _WIDE),
    "mixtral": (write_tiny, _LOCAL_EXPERTS),
    "qwen3_moe": (write_tiny, _HEADS | _EXPERTS | {"moe_intermediate_size": 768}),
    "qwen3_next": (write_tiny, _QWEN_NEXT | _QWEN_MOE),
    "qwen3_5": (write_tiny, _QWEN_NEXT | _QWEN_TOWER),
    "qwen3_5_text": (write_tiny, _QWEN_NEXT | {"linear_num_value_heads": 32}),
    "qwen3_5_moe": (write_tiny, _QWEN_NEXT | _QWEN_MOE | _QWEN_TOWER),
    "qwen3_5_moe_text": (write_tiny, _QWEN_NEXT | _QWEN_MOE),
    "gemma3_text": (write_tiny, _WIDE),
    "glm4_moe": (write_tiny, _WIDE | _ROUTED),
    "granitemoe": (write_tiny, _LOCAL_EXPERTS),
    "olmo3": (write_dense, _WIDE),
    "smollm3": (write_dense, _WIDE),
    "gemma2": (write_dense, _WIDE),
    "ministral3": (write_dense, _WIDE),
    "mistral3": (_wider_tower, _WIDE),
    "mistral3-ministral": (write_dense, _WIDE),
    "qwen3_vl": (_qwen_vl, _WIDE),
    "qwen3_vl_moe": (_qwen_vl, _WIDE | _EXPERTS),
    "gemma4_text": (write_dense, _GEMMA4),
    "gemma4-small": (write_dense, _GEMMA4),
    "gemma4-large": (_wider_tower, _GEMMA4_LARGE),
    "gemma4-moe": (_wider_tower, _GEMMA4_LARGE | _EXPERTS),
    "deepseek_v3": (_deepseek_v3, _LATENT),
    "kimi_k2": (write_hybrid, _LATENT),
    "kimi_k25": (_kimi_k25, _LATENT),
    "glm4_moe_lite": (write_hybrid, _LATENT),
    "deepseek_v32": (write_hybrid, _INDEXED),
    "glm_moe_dsa": (write_hybrid, _INDEXED),
    "minimax_m2": (
        write_hybrid,
        _LOCAL_EXPERTS | {"head_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    ),
    "lfm2": (write_hybrid, _LFM | {"block_ff_dim": 768}),
    "lfm2_moe": (write_hybrid, _LFM | _EXPERTS),
    "nemotron_h": (write_hybrid, _MAMBA),
    "nemotron_h-moe": (write_hybrid, _MAMBA | _ROUTED | {"moe_shared_expert_intermediate_size": 256}),
}
_WITH_EXTRA_LAYER = ("deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa")
WITH_DRAFTERS = (*_WITH_EXTRA_LAYER, "glm4_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe")


def write_for_vllm(folder, kind, **settings):
    """Write a checkpoint in bfloat16, and return its folder."""
    write, defaults = SOURCES[kind]
    write(Path(folder), kind, **defaults | settings)
    if kind in _WITH_EXTRA_LAYER:
        edit_config(folder, lambda config: config.update(num_nextn_predict_layers=1))
        rewrite(folder, lambda tensors: tensors.update(_extra_layer(tensors, read_json(Path(folder, "config.json")))))
    rewrite(folder, partial(_put_on_grid, has_transposed_experts=kind == "qwen3_vl_moe"))
    edit_config(folder, lambda config: config.update(dtype="bfloat16"))
    return Path(folder)


def _put_on_grid(tensors, has_transposed_experts):
    """Give each group the codes 1 and -2, times a power of two of its own, so that a misplaced scale shows.

    Each tensor has a further power of two, so that NVFP4's global scales differ unless they are shared on purpose.
    """
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.ndim > 1:
            turn = (lambda matrix: matrix.mT) if has_transposed_experts and ".experts." in name else torch.clone
            *rows, columns = turn(tensor).shape
            codes = torch.where(torch.randint(3, (*rows, columns), generator=generator) > 0, 1.0, -2.0)
            powers = torch.randint(-7, -4, (*rows, -(-columns // _LARGEST_GROUP)), generator=generator)
            powers += torch.randint(3, (), generator=generator)
            tensor = turn(codes * torch.exp2(powers).repeat_interleave(_LARGEST_GROUP, -1)[..., :columns])
        tensors[name] = tensor.bfloat16() if tensor.is_floating_point() else tensor
