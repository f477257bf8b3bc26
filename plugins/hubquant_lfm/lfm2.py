"""LFM2, in which gated short convolutions replace most attention layers: the dense models, and LFM2 MoE (8B-A1B)."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import ceil
from typing import Any

from hubquant.plugin import Checkpoint, Entry, InputError, Kept, Linear, Role
from hubquant_deepseek.bit_rules import MixtureBits
from hubquant_llama import Config, Llama, experts, linear, mlp
from hubquant_llama.blocks import NUMBERED_PROJECTIONS, PROJECTION_BY_NUMBER, rename_words
from hubquant_llama.moe import MIXTRAL_FUSED
from hubquant_llama.windows import FULL

CONVOLUTION = "conv"  # A value in `layer_types`.


class Lfm2(Llama):
    """The dense LFM2 models. `block_ff_dim` may stand in for `intermediate_size`."""

    model_types: tuple[str, ...] = ("lfm2",)
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-lm": (), "GPTQModel": (), "transformers": (), "vLLM": ()}
    fused = {"qkv_proj": Llama.fused["qkv_proj"], **MIXTRAL_FUSED}
    defaults: Config = {
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    mlx_ignores: tuple[str, ...] = ("head_dim",)
    mlx_assumes: Config = {"tie_word_embeddings": True}
    mlx_scales_rope = False

    def final_norm(self, config: Config, prefix: str) -> Iterator[Entry]:
        yield self.norm(f"{prefix}.embedding_norm", config["hidden_size"])

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        if "tie_embedding" in config:  # The releases use this key, and transformers prefers it.
            config["tie_word_embeddings"] = config["tie_embedding"]
        return config

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield self.norm(f"{prefix}.operator_norm", config["hidden_size"])
        if has_attention(config, layer):
            yield from self.attention(config, prefix, layer)
        else:
            yield from self.convolution(config, f"{prefix}.conv")
        yield self.norm(f"{prefix}.ffn_norm", config["hidden_size"])
        yield from self.feed_forward(config, prefix, layer)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        for entry in super().attention(config, prefix, layer):
            assert isinstance(entry, Linear)
            yield replace(entry, name=entry.name.replace(".o_proj", ".out_proj"))
        yield from self.qk_norms_per_head(config, prefix, ("q_layernorm", "k_layernorm"))

    def has_bias(self, config: Config, letter: str) -> bool:
        return False

    def convolution(self, config: Config, block: str) -> Iterator[Entry]:
        """Yield the gated short convolution named `block`."""
        hidden, bias = config["hidden_size"], config["conv_bias"]
        yield from linear(f"{block}.in_proj", Role.LINEAR_ATTENTION, 3 * hidden, hidden, bias)
        yield Kept(f"{block}.conv.weight", (hidden, 1, config["conv_L_cache"]), mlx_axes=(0, 2, 1))
        if bias:
            yield Kept(f"{block}.conv.bias", (hidden,))
        yield from linear(f"{block}.out_proj", Role.LINEAR_ATTENTION, hidden, hidden, bias)

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        sizes = config["hidden_size"], self.intermediate_size(config)
        return mlp(f"{prefix}.feed_forward", Role.FEED_FORWARD, *sizes, names=NUMBERED_PROJECTIONS)

    def intermediate_size(self, config: Config) -> int:
        """Return the intermediate size of a dense feed-forward block, which the config may ask to shrink and round."""
        size: int = config.get("block_ff_dim") or config["intermediate_size"]
        if not config["block_auto_adjust_ff_dim"]:
            return size
        multiple: int = config["block_multiple_of"]
        adjusted = int(config["block_ffn_dim_multiplier"] * int(2 * size / 3))
        return multiple * ceil(adjusted / multiple)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        layers = range(config["num_hidden_layers"])
        attention_layers = [layer for layer in layers if has_attention(config, layer)]
        if len(attention_layers) in (0, len(layers)):
            raise InputError(
                "mlx-lm needs layers of both attention and convolution, and this model has one kind. "
                "Use --format auto-round."
            )
        config.pop("rope_parameters", None)  # mlx-lm would prefer this key to the `rope_theta` that is in effect.
        types = [FULL if layer in attention_layers else CONVOLUTION for layer in layers]
        return config | {"layer_types": types, "full_attn_idxs": attention_layers, "block_dim": config["hidden_size"]}


def has_attention(config: Config, layer: int) -> bool:
    """Return whether the layer has attention in place of a convolution.

    As in transformers, `layer_types` takes precedence over `full_attn_idxs`.
    """
    if types := config.get("layer_types"):
        return bool(types[layer] != CONVOLUTION)
    return config.get("full_attn_idxs") is None or layer in config["full_attn_idxs"]


class Lfm2Moe(MixtureBits, Lfm2):
    """LFM2 with experts in all but its first layers.

    Required keys: `num_experts` and `moe_intermediate_size`. `block_ff_dim` does not stand in for `intermediate_size`.
    """

    model_types = ("lfm2_moe",)
    runtimes = {"mlx-lm": (), "transformers": ()}  # GPTQModel looks for the experts under their old names.
    defaults: Config = {
        **Lfm2.defaults,
        "num_dense_layers": 2,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "norm_topk_prob": True,
    }

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        if layer < config["num_dense_layers"]:
            yield from super().feed_forward(config, prefix, layer)
            return
        block, count, hidden = f"{prefix}.feed_forward", config["num_experts"], config["hidden_size"]
        yield Linear(f"{block}.gate", Role.ROUTER, (count, hidden))
        if config["use_expert_bias"]:
            yield Kept(f"{block}.expert_bias", (count,), precise=True)
        yield from experts(block, count, hidden, config["moe_intermediate_size"], names=NUMBERED_PROJECTIONS)

    def intermediate_size(self, config: Config) -> int:
        return int(config["intermediate_size"])

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return rename_words(name, PROJECTION_BY_NUMBER) if ".experts." in name else name

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return super().mlx_name(checkpoint, rename_words(name, PROJECTION_BY_NUMBER))
