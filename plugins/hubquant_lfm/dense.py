"""LFM2: gated short convolutions in place of most attention layers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import ceil
from typing import Any

from hubquant.plugin import Checkpoint, Entry, InputError, Kept, Linear, Role
from hubquant_llama import Config, Llama, linear, mlp

GATE_UP_DOWN = ("w1", "w3", "w2")
_ATTENTION, _CONVOLUTION = "full_attention", "conv"


class Lfm2(Llama):
    model_types: tuple[str, ...] = ("lfm2",)
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-lm": (), "GPTQModel": (), "transformers": ()}
    fused = {"qkv_proj": Llama.fused["qkv_proj"], "w13": ("w1", "w3")}
    defaults: Config = {
        **{"rope_theta": 1e6, "norm_eps": 1e-5, "max_position_embeddings": 128000, "num_key_value_heads": 8},
        **{"tie_word_embeddings": True, "conv_bias": False, "conv_L_cache": 3},
        **{"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    }
    mlx_ignores = ("head_dim",)
    mlx_assumes: Config = {"tie_word_embeddings": True}
    mlx_scales_rope = False

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        for entry in super().text(checkpoint):
            if isinstance(entry, Kept) and entry.name == "model.norm.weight":
                yield replace(entry, name="model.embedding_norm.weight")
            else:
                yield entry

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        if "tie_embedding" in config:  # The releases' key, which transformers prefers.
            config["tie_word_embeddings"] = config["tie_embedding"]
        return config

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield self.norm(f"{prefix}.operator_norm", config["hidden_size"])
        if attends(config, layer):
            yield from self.attention(config, prefix, layer)
        else:
            yield from self.convolution(config, f"{prefix}.conv")
        yield self.norm(f"{prefix}.ffn_norm", config["hidden_size"])
        yield from self.feed_forward(config, prefix, layer)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        for entry in super().attention(config, prefix, layer):
            assert isinstance(entry, Linear)
            yield replace(entry, name=entry.name.replace(".o_proj", ".out_proj"))
        yield self.norm(f"{prefix}.self_attn.q_layernorm", config["head_dim"])
        yield self.norm(f"{prefix}.self_attn.k_layernorm", config["head_dim"])

    def has_bias(self, config: Config, letter: str) -> bool:
        return False

    def convolution(self, config: Config, block: str) -> Iterator[Entry]:
        hidden, bias = config["hidden_size"], config["conv_bias"]
        yield from linear(f"{block}.in_proj", Role.LINEAR_ATTENTION, 3 * hidden, hidden, bias)
        yield Kept(f"{block}.conv.weight", (hidden, 1, config["conv_L_cache"]), mlx_axes=(0, 2, 1))
        if bias:
            yield Kept(f"{block}.conv.bias", (hidden,))
        yield from linear(f"{block}.out_proj", Role.LINEAR_ATTENTION, hidden, hidden, bias)

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        sizes = config["hidden_size"], self.inner_width(config)
        return mlp(f"{prefix}.feed_forward", Role.FEED_FORWARD, *sizes, names=GATE_UP_DOWN)

    def inner_width(self, config: Config) -> int:
        """The width of a dense feed-forward block."""
        width: int = config.get("block_ff_dim") or config["intermediate_size"]
        if not config["block_auto_adjust_ff_dim"]:
            return width
        multiple: int = config["block_multiple_of"]
        return multiple * ceil(int(config["block_ffn_dim_multiplier"] * int(2 * width / 3)) / multiple)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        layers = range(config["num_hidden_layers"])
        attending = [layer for layer in layers if attends(config, layer)]
        if len(attending) in (0, len(layers)):
            raise InputError(
                "mlx-lm needs layers of both attention and convolution, and this model has one kind. "
                "Use --format auto-round."
            )
        config.pop("rope_parameters", None)  # mlx-lm would prefer it to the `rope_theta` that is in effect.
        kinds = [_ATTENTION if layer in attending else _CONVOLUTION for layer in layers]
        return config | {"layer_types": kinds, "full_attn_idxs": attending, "block_dim": config["hidden_size"]}


def attends(config: Config, layer: int) -> bool:
    """transformers prefers `layer_types`, and mlx-lm the list of indices."""
    if kinds := config.get("layer_types"):
        return bool(kinds[layer] != _CONVOLUTION)
    return config.get("full_attn_idxs") is None or layer in config["full_attn_idxs"]
