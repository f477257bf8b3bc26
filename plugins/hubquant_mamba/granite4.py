"""Granite 4 (`granitemoehybrid`), with and without routed experts."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Checkpoint, Entry, Linear, Role, Stored
from hubquant_deepseek.bit_rules import MixtureBits
from hubquant_llama import Config
from hubquant_llama.blocks import fused_mlp
from hubquant_llama.moe import GraniteMoe
from hubquant_mamba.mamba_block import Mamba2, time_step_limit


class GraniteMoeHybrid(MixtureBits, GraniteMoe):
    """Granite MoE with a shared expert, and with Mamba-2 in place of most attention layers.

    A model whose `num_local_experts` is 0 is dense: the shared expert is its whole feed-forward block.
    """

    model_types = ("granitemoehybrid",)
    runtimes = {"mlx-lm": (), "transformers": ()}  # GPTQModel patches a method that transformers no longer has.
    defaults: Config = {
        **GraniteMoe.defaults,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    }
    mlx_ignores = ("head_dim",)
    mlx_assumes: Config = {"mamba_n_groups": 1}  # mlx-lm would normalize all groups as one.
    mlx_scales_rope = False

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        """Yield the entries. For a dense model in MLX, split each `input_linear` into its gate and up projections."""
        is_split = checkpoint.format == "mlx" and is_dense(checkpoint)
        for entry in super().text(checkpoint):
            if is_split and isinstance(entry, Linear) and entry.name.endswith(".input_linear"):
                yield from _gate_and_up(entry)
            else:
                yield entry

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        if not is_mamba(config, layer):
            return super().attention(config, prefix, layer)
        return mamba_sizes(config).entries(f"{prefix}.mamba")

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        if config["num_local_experts"]:
            yield from super().feed_forward(config, prefix, layer)
        role = Role.SHARED_EXPERT if config["num_local_experts"] else Role.FEED_FORWARD
        sizes = config["hidden_size"], config["shared_intermediate_size"]
        yield from fused_mlp(f"{prefix}.shared_mlp", role, *sizes, names=("input_linear", "output_linear"))

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        if is_dense(checkpoint):  # mlx-lm then has Llama's feed-forward block.
            return name.replace(".shared_mlp.", ".mlp.").replace(".output_linear", ".down_proj")
        return super().mlx_name(checkpoint, name)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        config.pop("rope_parameters", None)  # mlx-lm would prefer this key to the `rope_theta` that is in effect.
        if is_dense(checkpoint):
            config |= {"intermediate_size": config["shared_intermediate_size"], "mlp_bias": False}
        layers = range(config["num_hidden_layers"])
        return config | {
            "layer_types": ["mamba" if is_mamba(config, layer) else "attention" for layer in layers],
            "position_embedding_type": "rope" if has_rope(config) else "nope",
            "mamba_d_head": config["mamba_expand"] * config["hidden_size"] // config["mamba_n_heads"],
            "time_step_limit": time_step_limit(config),
        }

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        if has_rope(checkpoint.config):
            yield from super().mlx_notes(checkpoint)


def is_dense(checkpoint: Checkpoint) -> bool:
    """Return whether the model has no routed experts."""
    return checkpoint.config.get("num_local_experts") == 0


def is_mamba(config: Config, layer: int) -> bool:
    """Return whether the layer has Mamba-2 in place of attention."""
    types = config.get("layers_block_type") or config.get("layer_types")
    return not types or types[layer] in ("mamba", "linear_attention")


def mamba_sizes(config: Config) -> Mamba2:
    """Return the sizes of the Mamba-2 blocks."""
    return Mamba2(
        hidden=config["hidden_size"],
        inner=config["mamba_expand"] * config["hidden_size"],
        heads=config["mamba_n_heads"],
        groups=config["mamba_n_groups"],
        state=config["mamba_d_state"],
        kernel=config["mamba_d_conv"],
        bias=config["mamba_proj_bias"],
        conv_bias=config["mamba_conv_bias"],
    )


def has_rope(config: Config) -> bool:
    """Return whether attention uses RoPE. If the key is absent, transformers uses no RoPE, although mlx-lm would."""
    return config.get("position_embedding_type") == "rope"


def _gate_and_up(fused: Linear) -> Iterator[Entry]:
    """Yield the gate and up projections, which are the two halves of the rows of `fused`."""
    block = fused.name.removesuffix(".input_linear")
    rows, hidden = fused.shape
    for name, first_row in (("gate_proj", 0), ("up_proj", rows // 2)):
        stored = Stored(f"{fused.name}.weight", fused.shape, first_row)
        yield Linear(f"{block}.{name}", fused.role, (rows // 2, hidden), (stored,))
