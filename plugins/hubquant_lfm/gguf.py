"""LFM2, dense and MoE, in GGUF."""

from typing import Any, cast

from hubquant_deepseek.gguf import SIGMOID
from hubquant_lfm.dense import GATE_UP_DOWN, Lfm2, attends
from hubquant_llama import Config
from hubquant_llama.gguf import HalvesGguf, expert_keys, gated


class Lfm2Gguf(HalvesGguf):
    llama_cpp_name = "lfm2"
    assumes = {"conv_bias": False}
    outer_names = {**HalvesGguf.outer_names, "embedding_norm": "token_embd_norm"}
    layer_names = {
        **HalvesGguf.layer_names,
        "operator_norm": "attn_norm",
        **{f"self_attn.{letter}_layernorm": f"attn_{letter}_norm" for letter in "qk"},
        "self_attn.out_proj": "attn_output",
        **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "ffn_norm",
        **gated("feed_forward", names=GATE_UP_DOWN),
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
        **gated("feed_forward.experts", "_exps"),
    }

    def epsilon(self, config: Config) -> float:
        return float(config["norm_eps"])

    def keys(self, config: Config) -> dict[str, Any]:
        """llama.cpp knows a layer of convolution by its having no key heads."""
        layers = range(config["num_hidden_layers"])
        return super().keys(config) | {
            "feed_forward_length": cast(Lfm2, self.architecture).inner_width(config),
            "attention.head_count_kv": [config["num_key_value_heads"] if attends(config, n) else 0 for n in layers],
            "shortconv.l_cache": config["conv_L_cache"],
        }


class Lfm2MoeGguf(Lfm2Gguf):
    llama_cpp_name = "lfm2moe"
    assumes = {**Lfm2Gguf.assumes, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0}

    def keys(self, config: Config) -> dict[str, Any]:
        routing = expert_keys(config, config["num_experts"], config["moe_intermediate_size"])
        return (
            super().keys(config)
            | routing
            | {"leading_dense_block_count": config["num_dense_layers"], "expert_gating_func": SIGMOID}
        )
