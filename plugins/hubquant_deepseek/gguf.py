"""DeepSeek V3 and its descendants in GGUF."""

from typing import Any, ClassVar, cast

from hubquant_deepseek.v3 import ROUTING, DeepSeekV3
from hubquant_llama import Config, gguf_rope, rope
from hubquant_llama.gguf import HalvesGguf, expert_keys, gated

SIGMOID = 2  # llama.cpp's number for this way to turn a router's outputs into scores.
_LITE_DEPTHS = (26, 27)  # By these llama.cpp knows a model whose queries have no latent.


class RoutedGguf(HalvesGguf):
    """DeepSeek V3's experts, whatever the attention."""

    layer_names = {
        **HalvesGguf.layer_names,
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        **gated("mlp.shared_experts", "_shexp"),
    }

    def keys(self, config: Config) -> dict[str, Any]:
        config = {**ROUTING, "norm_topk_prob": True, **config}
        sparse = [
            cast(DeepSeekV3, self.architecture).has_experts(config, n) for n in range(config["num_hidden_layers"])
        ]
        if sparse != sorted(sparse):
            raise self.refusal(config, "a dense layer among those with experts")
        if not config["n_shared_experts"]:
            raise self.refusal(config, "n_shared_experts to 0")
        return super().keys(config) | {
            **expert_keys(config, config["n_routed_experts"], config["moe_intermediate_size"]),
            "leading_dense_block_count": sparse.count(False),
            "expert_shared_count": config["n_shared_experts"],
            "expert_group_count": config["n_group"] or 1,
            "expert_group_used_count": config["topk_group"] or 1,
            "expert_gating_func": SIGMOID,
            "expert_weights_scale": float(config["routed_scaling_factor"]),
            "expert_weights_norm": bool(config["norm_topk_prob"]),
        }


class DeepSeekV3Gguf(RoutedGguf):
    llama_cpp_name = "deepseek2"
    assumes: ClassVar[Config] = {**RoutedGguf.assumes, "rope_interleave": True}
    layer_names = {
        **RoutedGguf.layer_names,
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.embed_q": "attn_k_b",
        "self_attn.unembed_out": "attn_v_b",
    }

    def rotated(self, config: Config) -> int:
        return int(config["qk_rope_head_dim"])

    def keys(self, config: Config) -> dict[str, Any]:
        """llama.cpp attends in the latent space, with one head of keys."""
        rank, latent, rotated = config["q_lora_rank"] or 0, config["kv_lora_rank"], self.rotated(config)
        if rank and config["num_hidden_layers"] in _LITE_DEPTHS:
            raise self.refusal(config, f"q_lora_rank in a model of {config['num_hidden_layers']} layers")
        return super().keys(config) | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": rank,
            "attention.kv_lora_rank": latent,
            "attention.key_length": latent + rotated,
            "attention.value_length": latent,
            "attention.key_length_mla": config["qk_nope_head_dim"] + rotated,
            "attention.value_length_mla": config["v_head_dim"],
        }

    def rope_keys(self, config: Config) -> dict[str, Any]:
        keys, scaling = super().rope_keys(config), gguf_rope.scaling_of(config)
        if rope.rope_type(scaling) != "yarn":
            return keys
        if not scaling.get("mscale_all_dim") or scaling.get("mscale") != scaling["mscale_all_dim"]:
            raise self.refusal(config, "YaRN without an mscale that equals its mscale_all_dim")
        del keys["rope.scaling.attn_factor"]  # For this family, llama.cpp derives it from the next key.
        return keys | {"rope.scaling.yarn_log_multiplier": 0.1 * scaling["mscale_all_dim"]}
