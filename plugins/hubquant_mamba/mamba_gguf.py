"""GGUF bindings for the hybrids of Mamba-2 and attention.

llama.cpp infers a layer's type from two numbers. The key head count is 0 in a layer without attention, and the
feed-forward length is 0 in a layer without a feed-forward block.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Arrangement, Checkpoint, Difference
from hubquant_llama import Config
from hubquant_llama.llama_gguf import GraniteGguf, GraniteMoeGguf, NeoxGguf, expert_keys
from hubquant_mamba import granite4, nemotron_h
from hubquant_mamba.mamba_block import Mamba2, time_step_limit

_MAMBA_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


class GraniteHybridGguf(GraniteGguf):
    """Granite 4 in GGUF."""

    llama_cpp_name = "granitehybrid"
    rope_types = NeoxGguf.rope_types
    # With several Mamba groups, implementations disagree on whether the norm covers each group or all groups as one.
    assumes = {"mamba_proj_bias": False, "mamba_n_groups": 1}
    layer_names = {
        **GraniteMoeGguf.layer_names,
        **{f"mamba.{leaf}": gguf_name for leaf, gguf_name in _MAMBA_NAMES.items()},
    }

    def name(self, checkpoint: Checkpoint, name: str) -> str:
        """Return the tensor's name in GGUF.

        The shared expert's fused input gets the name of the up projection. `arrangements` then splits off the gate.
        """
        if ".shared_mlp." not in name:
            return super().name(checkpoint, name)
        layer, _, leaf = name.partition(".shared_mlp.")
        projection = "up_proj" if leaf == "input_linear" else "down_proj"
        return super().name(checkpoint, f"{layer}.mlp.{projection}") + _shared_suffix(checkpoint)

    def keys(self, config: Config) -> dict[str, Any]:
        layers, shared_size = range(config["num_hidden_layers"]), config["shared_intermediate_size"]
        keys = super().keys(config) | {
            "attention.head_count_kv": [
                0 if granite4.is_mamba(config, layer) else config["num_key_value_heads"] for layer in layers
            ],
            "rope.scaling.finetuned": granite4.has_rope(config),  # For this family, this key turns RoPE on.
            **_mamba_keys(granite4.mamba_sizes(config)),
        }
        if config["mamba_expand"] != 2:
            raise self.refusal(config, f"mamba_expand to {config['mamba_expand']}")
        if not config["num_local_experts"]:
            return keys | {"feed_forward_length": shared_size}
        keys |= expert_keys(config, config["num_local_experts"])
        return keys | {"expert_shared_feed_forward_length": shared_size}

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        config, suffix = self.settings(checkpoint), _shared_suffix(checkpoint)
        halves = tuple((f"ffn_{name}{suffix}", config["shared_intermediate_size"]) for name in ("gate", "up"))
        mixer = _mamba_arrangements(granite4.mamba_sizes(config))
        return {**super().arrangements(checkpoint), **mixer, f"ffn_up{suffix}": Arrangement(parts=halves)}

    def notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().notes(checkpoint)
        yield from _time_step_notes(self.settings(checkpoint))


class NemotronHGguf(NeoxGguf):
    assumes = {"use_bias": False, "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}
    epsilon_key = "layer_norm_epsilon"
    outer_names = {"embeddings": "token_embd", "norm_f": "output_norm", "lm_head": "output"}
    layer_names = {
        "norm": "attn_norm",
        **{f"mixer.{leaf}": gguf_name for leaf, gguf_name in _MAMBA_NAMES.items()},
        **{f"mixer.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
        "mixer.o_proj": "attn_output",
        **{
            f"mixer.{block}{name}_proj": f"ffn_{name}{suffix}"
            for block, suffix in (("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp"))
            for name in ("up", "down")
        },
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
    }

    def family(self, checkpoint: Checkpoint) -> str:
        return "nemotron_h_moe" if nemotron_h.EXPERTS in self.settings(checkpoint)[nemotron_h.PATTERN] else "nemotron_h"

    def rope_keys(self, config: Config) -> dict[str, Any]:
        return {}

    def keys(self, config: Config) -> dict[str, Any]:
        pattern = config[nemotron_h.PATTERN]
        ffn_sizes = {
            nemotron_h.DENSE: config["intermediate_size"],
            nemotron_h.EXPERTS: config.get("moe_intermediate_size"),
        }
        keys = super().keys(config) | {
            "feed_forward_length": [ffn_sizes.get(kind, 0) for kind in pattern],
            "attention.head_count_kv": [
                config["num_key_value_heads"] if kind == nemotron_h.ATTENTION else 0 for kind in pattern
            ],
            "attention.layer_norm_epsilon": self.epsilon(config),
            **_mamba_keys(nemotron_h.mamba_sizes(config)),
        }
        if nemotron_h.EXPERTS not in pattern:
            return keys
        if nemotron_h.DENSE in pattern or config["mlp_bias"]:
            raise self.refusal(config, "dense feed-forward layers, or their biases, beside experts")
        return keys | {
            **expert_keys(config, config["n_routed_experts"], config["moe_intermediate_size"]),
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": config["moe_shared_expert_intermediate_size"],
            "expert_group_count": config["n_group"],
            "expert_group_used_count": config["topk_group"],
            "expert_weights_norm": bool(config["norm_topk_prob"]),
            "expert_weights_scale": float(config["routed_scaling_factor"]),
            "moe_latent_size": config.get("moe_latent_size") or 0,
        }

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        return _mamba_arrangements(nemotron_h.mamba_sizes(self.settings(checkpoint)))

    def notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        return _time_step_notes(self.settings(checkpoint))


def _shared_suffix(checkpoint: Checkpoint) -> str:
    """Return the GGUF name suffix for Granite's shared expert. A dense model's feed-forward block has no suffix."""
    return "" if granite4.is_dense(checkpoint) else "_shexp"


def _mamba_keys(mamba: Mamba2) -> dict[str, int]:
    return {
        "ssm.conv_kernel": mamba.kernel,
        "ssm.inner_size": mamba.inner,
        "ssm.state_size": mamba.state,
        "ssm.time_step_rank": mamba.heads,
        "ssm.group_count": mamba.groups,
    }


def _mamba_arrangements(mamba: Mamba2) -> dict[str, Arrangement]:
    """Return the shapes in which llama.cpp holds the small tensors of a Mamba-2 block."""
    return {
        "ssm_a": Arrangement(shape=(mamba.heads, 1), is_decay=True),
        "ssm_d": Arrangement(shape=(mamba.heads, 1)),
        "ssm_norm": Arrangement(shape=(mamba.groups, mamba.inner // mamba.groups)),
    }


def _time_step_notes(config: Config) -> Iterator[str]:
    if time_step_limit(config) != time_step_limit({}):
        yield Difference("llama.cpp ignores time_step_limit, so it computes as the model does without it.")
