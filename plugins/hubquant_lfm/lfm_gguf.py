"""GGUF bindings for LFM2, dense and MoE, and for LFM3."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from hubquant.plugin import Checkpoint
from hubquant_lfm.lfm2 import Lfm2, has_attention
from hubquant_lfm.lfm3 import rope_by_layer_type
from hubquant_llama import Config, gguf_rope
from hubquant_llama.blocks import NUMBERED_PROJECTIONS
from hubquant_llama.llama_gguf import SIGMOID_GATING, NeoxGguf, expert_keys, ffn_names
from hubquant_llama.windows import FULL, SLIDING


class Lfm2Gguf(NeoxGguf):
    llama_cpp_name = "lfm2"
    assumes = {"conv_bias": False}
    epsilon_key = "norm_eps"
    outer_names = {**NeoxGguf.outer_names, "embedding_norm": "token_embd_norm"}
    layer_names = {
        **NeoxGguf.layer_names,
        "operator_norm": "attn_norm",
        **{f"self_attn.{letter}_layernorm": f"attn_{letter}_norm" for letter in "qk"},
        "self_attn.out_proj": "attn_output",
        **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "ffn_norm",
        **ffn_names("feed_forward", names=NUMBERED_PROJECTIONS),
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
        **ffn_names("feed_forward.experts", "_exps"),
    }

    def keys(self, config: Config) -> dict[str, Any]:
        """Add the number of key heads in each layer. llama.cpp treats a layer with 0 key heads as a convolution."""
        layers = range(config["num_hidden_layers"])
        return super().keys(config) | {
            "feed_forward_length": cast(Lfm2, self.architecture).intermediate_size(config),
            "attention.head_count_kv": [
                config["num_key_value_heads"] if has_attention(config, layer) else 0 for layer in layers
            ],
            "shortconv.l_cache": config["conv_L_cache"],
        }


class Lfm2MoeGguf(Lfm2Gguf):
    llama_cpp_name = "lfm2moe"
    assumes = {**Lfm2Gguf.assumes, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0}

    def keys(self, config: Config) -> dict[str, Any]:
        routing = expert_keys(config, config["num_experts"], config["moe_intermediate_size"])
        routing |= {"leading_dense_block_count": config["num_dense_layers"], "expert_gating_func": SIGMOID_GATING}
        return super().keys(config) | routing


class Lfm3Gguf(Lfm2Gguf):
    llama_cpp_name = "lfm3"
    needs_recent_build = True
    assumes = {**Lfm2Gguf.assumes, "attention_bias": False, "use_attention_gate": True}
    outer_names = {**NeoxGguf.outer_names, "embedding_norm": "output_norm"}
    layer_names = {
        **Lfm2Gguf.layer_names,
        "self_attn.gate_proj": "attn_gate",
        "post_operator_norm": "post_attention_norm",
        "post_ffn_norm": "post_ffw_norm",
    }

    def rope_keys(self, config: Config) -> dict[str, Any]:
        ropes = rope_by_layer_type(config, "llama.cpp")
        if ropes.keys() != {FULL, SLIDING}:
            raise self.refusal(config, "layer_types to a list that lacks full or sliding attention")
        if ropes[SLIDING]["partial_rotary_factor"] != 1:
            raise self.refusal(config, "a partial_rotary_factor for the sliding layers")
        return {
            "rope.freq_base": ropes[FULL]["rope_theta"],
            "rope.freq_base_swa": ropes[SLIDING]["rope_theta"],
            "rope.dimension_count": config["head_dim"],
        }

    def keys(self, config: Config) -> dict[str, Any]:
        slides = [config["layer_types"][layer] == SLIDING for layer in range(config["num_hidden_layers"])]
        window = {"attention.sliding_window": config["sliding_window"], "attention.sliding_window_pattern": slides}
        return super().keys(config) | window

    def constants(self, checkpoint: Checkpoint) -> Mapping[str, Sequence[float]]:
        """Return the frequency divisors for proportional RoPE in the layers with full attention."""
        config = self.settings(checkpoint)
        share = rope_by_layer_type(config, "llama.cpp")[FULL]["partial_rotary_factor"]
        return {"rope_freqs.weight": gguf_rope.proportional_divisors(config["head_dim"], share)}

    def notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from ()  # llama.cpp follows the sliding window, and `rope_by_layer_type` refuses what it cannot follow.
