"""Qwen3-Next (80B-A3B): gated delta nets, gated attention, a shared expert and a multi-token drafter (MTP)."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Dropped, Entry, InputError, Kept, Linear, Role
from hubquant_llama import Config, Qwen3Moe, rope, windows
from hubquant_llama.blocks import gated_shared_expert

_ATTENTION_TENSOR = re.compile(r"model\.layers\.(\d+)\.(self_attn|linear_attn)\.")
_LAYER_TYPES = {"self_attn": windows.FULL, "linear_attn": windows.LINEAR}


class Qwen3Next(Qwen3Moe):
    """Qwen3 MoE in which gated delta nets replace most attention layers.

    Required keys: `linear_num_key_heads`, `linear_num_value_heads`, `linear_key_head_dim`, `linear_value_head_dim` and
    `linear_conv_kernel_dim`. With experts, `shared_expert_intermediate_size` is required too.
    """

    model_types: tuple[str, ...] = ("qwen3_next",)
    runtimes: Mapping[str, tuple[str, ...]] = {
        **Qwen3Moe.runtimes,
        "mlx-vlm": (),
        "GPTQModel": (*Qwen3Moe.runtimes["GPTQModel"], "*.in_proj_ba"),
        "vLLM": ("lm_head",),  # vLLM builds this family's head without the quantization settings.
    }
    fused = {**Qwen3Moe.fused, "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"), "in_proj_ba": ("in_proj_b", "in_proj_a")}
    defaults: Config = {**Qwen3Moe.defaults, "norm_topk_prob": True, "partial_rotary_factor": 0.25}
    unwritten_defaults: Config = {**Qwen3Moe.unwritten_defaults, "full_attention_interval": 4}
    mlx_ignores = ()
    mlx_scales_rope = True
    norm_shift = 1.0  # The release multiplies by 1 + weight, and MLX by the weight.

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Make `full_attention_interval`, which MLX reads, agree with `layer_types`, which transformers reads."""
        config = super().settings(checkpoint) | _stored_layer_types(checkpoint)
        if types := config.get("layer_types"):
            interval = windows.first_full_layer(types)
        else:
            interval = self.setting(config, "full_attention_interval")
        return config | {"full_attention_interval": interval}

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        """Yield full attention or a gated delta net, according to the layer's type."""
        if self.has_full_attention(config, layer):
            return super().attention(config, prefix, layer)
        return self.delta_net(config, f"{prefix}.linear_attn")

    def has_full_attention(self, config: Config, layer: int) -> bool:
        """Return whether the layer has full attention in place of a gated delta net."""
        if types := config.get("layer_types"):
            return bool(types[layer] == windows.FULL)
        return not (layer + 1) % config["full_attention_interval"]

    def query_rows(self, inner: int) -> int:
        return 2 * inner  # Each head's query is followed by its output gate.

    def delta_net(self, config: Config, net: str) -> Iterator[Entry]:
        """Yield the entries of the gated delta net named `net`."""
        hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = heads * config["linear_value_head_dim"]
        for name, rows in self.delta_inputs(2 * keys + values, values, heads).items():
            yield Linear(f"{net}.in_proj_{name}", Role.LINEAR_ATTENTION, (rows, hidden))
        # mlx-lm adds 1 to the norms itself if it finds this kernel in torch's axis order. So `norm_shift` and
        # `mlx_axes` must be applied together.
        yield Kept(f"{net}.conv1d.weight", (2 * keys + values, 1, config["linear_conv_kernel_dim"]), mlx_axes=(0, 2, 1))
        yield Kept(f"{net}.dt_bias", (heads,))
        yield Kept(f"{net}.A_log", (heads,), precise=True)
        yield Kept(f"{net}.norm.weight", (config["linear_value_head_dim"],), precise=True)
        yield Linear(f"{net}.out_proj", Role.LINEAR_ATTENTION, (hidden, values))

    def delta_inputs(self, qkv: int, values: int, heads: int) -> dict[str, int]:
        """Return the rows of each of a delta net's input projections, by the name that follows `in_proj_`."""
        return {"qkvz": qkv + values, "ba": 2 * heads}

    def mixture(self, config: Config, block: str) -> Iterator[Entry]:
        yield from super().mixture(config, block)
        yield from gated_shared_expert(block, config["hidden_size"], config["shared_expert_intermediate_size"])

    def mtp(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        if any(".switch_mlp." in name or name.startswith("language_model.") for name in checkpoint.tensors):
            yield Dropped("*mtp.*", "an MLX folder does not say whether its drafter's norms were shifted")
            return
        config: Config = self.drafter_settings(checkpoint) | {"full_attention_interval": 1, "layer_types": None}
        hidden = config["hidden_size"]
        yield self.norm("mtp.pre_fc_norm_embedding", hidden)
        yield self.norm("mtp.pre_fc_norm_hidden", hidden)
        yield Linear("mtp.fc", Role.PROJECTION, (hidden, 2 * hidden))
        for layer in range(config["mtp_num_hidden_layers"]):
            yield from self.layer(config, f"mtp.layers.{layer}", layer)
        yield self.norm("mtp.norm", hidden)

    def drafter_settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the drafter's config, with the number of its layers read from the tensor names."""
        config = self.settings(checkpoint)
        layers = {name.split(".")[2] for name in checkpoint.tensors if name.startswith("mtp.layers.")}
        # MLX runs the drafter with Qwen3.5's layers, whose RoPE has three axes. Text uses only the first.
        rotary_dim = int(config["head_dim"] * config["partial_rotary_factor"])
        parameters = {"rope_type": "default", "mrope_section": [rotary_dim // 2, 0, 0]}
        parameters |= {key: config[key] for key in rope.TOP_LEVEL_KEYS}
        parameters |= self.mlx_rope_parameters(checkpoint)
        return config | {"rope_parameters": parameters, "mtp_num_hidden_layers": len(layers) or 1}

    def mlx_rope_parameters(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the RoPE settings in effect as one dictionary, which is how MLX's Qwen3.5 layers read them."""
        config = rope.restated_for_mlx(self.settings(checkpoint))
        parameters: dict[str, Any] = config.get("rope_scaling") or self.rope_settings(checkpoint.text_config)
        return parameters | {key: config[key] for key in rope.TOP_LEVEL_KEYS}

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        text = {**checkpoint.text_config, **_stored_layer_types(checkpoint)}
        return {**checkpoint.config, "text_config": text} if checkpoint.config.get("text_config") else text

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        types, interval = config.get("layer_types") or [], config["full_attention_interval"]
        if not windows.is_regular(types, interval):
            raise InputError("MLX needs full attention at a regular interval, and layer_types in config.json has none.")
        if interval > config["num_hidden_layers"]:
            raise InputError("MLX needs a layer with full attention, and this model has none. Use --format auto-round.")
        if is_proportional(config):  # `rope_scaling` has this factor too, and mlx-lm would apply it twice.
            config["partial_rotary_factor"] = 1.0
        return config

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return super().mlx_name(checkpoint, name).removeprefix("mtp.")

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from self.mlx_rope_notes(checkpoint)
        if checkpoint.config["model_type"] == "qwen3_next" and "mtp.fc.weight" in checkpoint.tensors:
            yield "mlx-vlm 0.8.6 loads Qwen3-Next's drafter, but cannot yet decode with it. --drop mtp leaves it out."

    def mlx_drafter_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = self.drafter_settings(checkpoint)
        return {
            "model_type": "qwen3_5_mtp",
            "text_config": config,
            "block_size": config["mtp_num_hidden_layers"] + 2,
            "tie_word_embeddings": config["tie_word_embeddings"],
        }


def is_proportional(config: Config) -> bool:
    """Return whether the config's RoPE type is `proportional`."""
    return rope.rope_type(config.get("rope_scaling")) == "proportional"


def _stored_layer_types(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Return a `layer_types` read from the tensor names, if the config's list has the wrong length.

    The length is wrong if layers were added or removed and the list was not updated. Return an empty mapping if the
    list is right or absent, or if the tensors do not match `num_hidden_layers` either.
    """
    listed, count = checkpoint.text_config.get("layer_types"), checkpoint.text_config.get("num_hidden_layers")
    if not listed or len(listed) == count:
        return {}
    stored = {
        int(match[1]): _LAYER_TYPES[match[2]] for match in map(_ATTENTION_TENSOR.search, checkpoint.tensors) if match
    }
    return {"layer_types": [stored[layer] for layer in sorted(stored)]} if len(stored) == count else {}
