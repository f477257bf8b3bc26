"""GGUF bindings for DeepSeek V3 and its descendants."""

from typing import Any, ClassVar, cast

from hubquant_deepseek.v3 import DeepSeekV3
from hubquant_llama import Config, gguf_rope, rope
from hubquant_llama.llama_gguf import SIGMOID_GATING, NeoxGguf, expert_keys, ffn_names

_LITE_LAYER_COUNTS = (26, 27)  # llama.cpp assumes that a model with this many layers has no `q_lora_rank`.


class DeepSeekMoeGguf(NeoxGguf):
    """DeepSeek V3's mixture of experts in GGUF, with any kind of attention."""

    layer_names = {
        **NeoxGguf.layer_names,
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        **ffn_names("mlp.shared_experts", "_shexp"),
    }
    drafter_names = {
        **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
        "shared_head.norm": "nextn.shared_head_norm",
    }

    def keys(self, config: Config) -> dict[str, Any]:
        deepseek = cast(DeepSeekV3, self.architecture)
        has_experts = [deepseek.has_experts(config, layer) for layer in range(config["num_hidden_layers"])]
        if has_experts != sorted(has_experts):
            raise self.refusal(config, "a dense layer among those with experts")
        if not config["n_shared_experts"]:
            raise self.refusal(config, "n_shared_experts to 0")
        return super().keys(config) | {
            **expert_keys(config, config["n_routed_experts"], config["moe_intermediate_size"]),
            "leading_dense_block_count": has_experts.count(False),
            "expert_shared_count": config["n_shared_experts"],
            "expert_group_count": config["n_group"] or 1,
            "expert_group_used_count": config["topk_group"] or 1,
            "expert_gating_func": SIGMOID_GATING,
            "expert_weights_scale": float(config["routed_scaling_factor"]),
            "expert_weights_norm": bool(config["norm_topk_prob"]),
        }


class DeepSeekV3Gguf(DeepSeekMoeGguf):
    """DeepSeek V3 in GGUF. llama.cpp attends in the latent space, with one head of keys."""

    llama_cpp_name = "deepseek2"
    assumes: ClassVar[Config] = {**DeepSeekMoeGguf.assumes, "rope_interleave": True}
    layer_names = {
        **DeepSeekMoeGguf.layer_names,
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.embed_q": "attn_k_b",
        "self_attn.unembed_out": "attn_v_b",
    }

    def rotary_dim(self, config: Config) -> int:
        return int(config["qk_rope_head_dim"])

    def keys(self, config: Config) -> dict[str, Any]:
        """Add the keys for latent attention."""
        query_rank, latent, rope_dim = config["q_lora_rank"] or 0, config["kv_lora_rank"], self.rotary_dim(config)
        if query_rank and config["num_hidden_layers"] in _LITE_LAYER_COUNTS:
            raise self.refusal(config, f"q_lora_rank in a model of {config['num_hidden_layers']} layers")
        return super().keys(config) | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": query_rank,
            "attention.kv_lora_rank": latent,
            "attention.key_length": latent + rope_dim,
            "attention.value_length": latent,
            "attention.key_length_mla": config["qk_nope_head_dim"] + rope_dim,
            "attention.value_length_mla": config["v_head_dim"],
        }

    def rope_keys(self, config: Config) -> dict[str, Any]:
        keys, scaling = super().rope_keys(config), gguf_rope.scaling_of(config)
        if rope.rope_type(scaling) != "yarn":
            return keys
        if not scaling.get("mscale_all_dim") or scaling.get("mscale") != scaling["mscale_all_dim"]:
            raise self.refusal(config, "YaRN without an mscale that equals its mscale_all_dim")
        # For this family, llama.cpp derives the factor from `yarn_log_multiplier`.
        del keys["rope.scaling.attn_factor"]
        return keys | {"rope.scaling.yarn_log_multiplier": 0.1 * scaling["mscale_all_dim"]}
