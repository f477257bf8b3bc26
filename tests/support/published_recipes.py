"""Recipes that other people published, one in each dialect, built from their rules.

Each has the form that its own tool writes. Nothing here comes from hubquant, whose plans are compared with them.
"""

import json
import re
from pathlib import Path

ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
DELTA_NET = (
    "linear_attn.in_proj_qkv",
    "linear_attn.in_proj_z",
    "linear_attn.in_proj_b",
    "linear_attn.in_proj_a",
    "linear_attn.out_proj",
)
EXPERT_STACKS = ("mlp.switch_mlp.gate_proj", "mlp.switch_mlp.up_proj", "mlp.switch_mlp.down_proj")
SHARED_EXPERT_MODULES = (
    "mlp.shared_expert.gate_proj",
    "mlp.shared_expert.down_proj",
    "mlp.shared_expert.up_proj",
    "mlp.shared_expert_gate",
)
DENSE_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
QWEN_LAYERS = "model.language_model.layers"


def recipe_file(recipe):
    """Write a recipe into the current folder, and return its path."""
    path = Path("published.json")
    path.write_text(json.dumps(recipe, indent=2))
    return path


def optiq_122b():
    """mlx-optiq's recipe for Qwen3.5-122B-A10B at 2.5 bits per weight.

    All 469 modules that are not routed experts have 4 bits. So have 31 of the 144 expert stacks: those of the first
    five and the last five layers, and the down_proj of layer 42. The other 113 stacks have 2 bits.
    """
    per_layer = {"language_model.lm_head": {"bits": 4, "group_size": 64}}
    # The tool lists the modules from the model's end to its start, and an export must keep that order.
    for layer in reversed(range(48)):
        for module in reversed([*_token_mixer(layer), "mlp.gate", *EXPERT_STACKS, *SHARED_EXPERT_MODULES]):
            is_raised = layer < 5 or layer >= 43 or (layer, module) == (42, "mlp.switch_mlp.down_proj")
            bits = 2 if module in EXPERT_STACKS and not is_raised else 4
            per_layer[f"language_model.model.layers.{layer}.{module}"] = {"bits": bits, "group_size": 64}
    return {
        "method": "static_mixed_precision",
        "base_model": "mlx-community/Qwen3.5-122B-A10B-bf16",
        "reference": "structural_rules",
        "target_bpw": 2.5,
        "achieved_bpw": 2.500170325457317,
        "n_high_bits": 469 + 31,
        "n_low_bits": 113,
        "threshold": 0.0,
        "per_layer": per_layer,
    }


def gptq_dense():
    """A GPTQModel recipe for a dense Qwen3.5 of 32 layers, with an anchored regex for each of 200 modules.

    They have 3 bits in groups of 128, except that 30 have 4 bits and one has groups of 64.
    """
    layers_at_4_bits = {
        "self_attn.k_proj": range(3, 32, 4),
        "self_attn.v_proj": range(3, 31, 4),
        "self_attn.o_proj": (11, 15, 23, 27, 31),
        "linear_attn.out_proj": (10, 12, 13, 14, 20, 21, 24, 26, 28, 30),
    }
    grid = {"desc_act": False, "act_group_aware": True, "sym": True}
    dynamic = {}
    for layer in range(32):
        for module in (*_token_mixer(layer), *DENSE_MLP):
            # GPTQModel never quantizes these two, so the recipe does not mention them.
            if module in ("linear_attn.in_proj_a", "linear_attn.in_proj_b"):
                continue
            bits = 4 if layer in layers_at_4_bits.get(module, ()) else 3
            group_size = 64 if (layer, module) == (8, "linear_attn.out_proj") else 128
            pattern = re.escape(f"{QWEN_LAYERS}.{layer}.{module}")
            dynamic[f"^{pattern}$"] = {"bits": bits, "group_size": group_size, **grid}
    return {
        "quant_method": "gptq",
        "method": "gptq",
        "checkpoint_format": "gptq",
        "format": "gptq",
        "pack_dtype": "int32",
        "bits": 3,
        "group_size": 128,
        "sym": True,
        "desc_act": False,
        "lm_head": False,
        "dynamic": dynamic,
        "meta": {
            "quantizer": ["gptqmodel:7.5.0"],
            "damp_percent": 0.05,
            "damp_auto_increment": 0.01,
            "act_group_aware": True,
            "true_sequential": True,
            "fallback": {"strategy": "rtn", "threshold": "0.5%", "smooth": None},
            # GPTQModel also records settings like these, which a reader must pass over.
            "gptaq": None,
            "offload_to_disk": True,
            "hessian": {"staging_dtype": "float32"},
        },
    }


def auto_round_moe():
    """An AutoRound recipe for a Qwen3.5 MoE of 48 layers, which quantizes only the routed experts, to 4 bits.

    It keeps the rest in float with 420 names and 7 regexes, and spells the float type in two ways.
    """
    data_types = {}
    for layer in range(48):
        for module in _token_mixer(layer):
            data_types[f"{QWEN_LAYERS}.{layer}.{module}"] = "float"
        for module in SHARED_EXPERT_MODULES:
            data_types[f"{QWEN_LAYERS}.{layer}.{module}"] = "fp"
    # Its author's two slips are kept, because a plan must point them out. No module is called shared_experts, and
    # [0-47] is a class of six characters rather than a range of 48 layers.
    for word in ("attn", "shared_expert", "shared_experts", "mtp", "visual", "vision"):
        data_types[f".*{word}.*"] = "fp" if word in ("shared_expert", "visual") else "float"
    data_types[rf".*{re.escape(QWEN_LAYERS)}\.[0-47]\.mlp\.gate.*"] = "float"
    return {
        "quant_method": "auto-round",
        "autoround_version": "0.13.1",
        "packing_format": "auto_round:auto_gptq",
        "data_type": "int",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "nsamples": 640,
        "batch_size": 16,
        "gradient_accumulate_steps": 2,
        "low_gpu_mem_usage": True,
        "block_name_to_quantize": QWEN_LAYERS,
        "extra_config": {key: {"bits": 16, "data_type": data_type} for key, data_type in data_types.items()},
    }


def deepseek_drafter():
    """A list of 33 modules for the three stages of DeepSeek V4.1's drafter: 9 expert stacks at 4 bits, the rest at 8.

    It leaves out attn.wo_a, which its author's runtime cannot take quantized.
    """
    bits = dict.fromkeys(("mtp.0.main_proj", "mtp.2.markov_head.embed", "mtp.2.markov_head.head"), 8)
    for stage in range(3):
        for name in ("wq_a", "wq_b", "wkv", "wo_b"):
            bits[f"mtp.{stage}.attn.{name}"] = 8
        for name in ("w1", "w2", "w3"):
            bits[f"mtp.{stage}.ffn.shared_experts.{name}"] = 8
        for name in ("gate_proj", "up_proj", "down_proj"):
            bits[f"mtp.{stage}.ffn.experts.{name}"] = 4
    modules = {name: {"group_size": 64, "bits": width} for name, width in bits.items()}
    return {"group_size": 64, "bits": 8, "expert_bits": 4, "modules": modules}


def _token_mixer(layer):
    """The linear modules of a Qwen3.5 layer's attention. Every fourth layer has full attention."""
    return ATTENTION if layer % 4 == 3 else DELTA_NET
