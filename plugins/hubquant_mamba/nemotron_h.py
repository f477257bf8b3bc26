"""Nemotron-H, and the later Nemotron models with its model type, such as Nemotron Nano 2 and Nemotron 3."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hubquant.plugin import Checkpoint, Dropped, Entry, InputError, Kept, Linear, Role, Stored
from hubquant_deepseek.bit_rules import MixtureBits
from hubquant_deepseek.v3 import router_differences
from hubquant_llama import Config, Llama, linear
from hubquant_llama.blocks import ungated_mlp
from hubquant_mamba.mamba_block import Mamba2, time_step_limit

MAMBA, ATTENTION, DENSE, EXPERTS = "M*-E"  # The letters for the layer types in `hybrid_override_pattern`.
_LETTER_BY_TYPE = {
    **{"linear_attention": MAMBA, "full_attention": ATTENTION, "mlp": DENSE, "moe": EXPERTS},
    **{"mamba": MAMBA, "attention": ATTENTION},
}
PATTERN = "hybrid_override_pattern"
_LAYER_TYPE_KEYS = ("layers_block_type", "layer_types")
_OLDER_KEYS = {  # transformers prefers these older keys, and mlx-lm knows only the newer ones.
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
_MLX_EXPERTS = {".experts.up_proj": ".switch_mlp.fc1", ".experts.down_proj": ".switch_mlp.fc2"}


class NemotronH(MixtureBits, Llama):
    """A model in which each layer is a single block: Mamba-2, attention, a feed-forward net or a mixture of experts.

    Required keys: one of `hybrid_override_pattern`, `layers_block_type` and `layer_types`. That key's length replaces
    `num_hidden_layers`. For the experts: `n_routed_experts`, `moe_intermediate_size` and
    `moe_shared_expert_intermediate_size`.
    """

    model_types = ("nemotron_h",)
    # GPTQModel runs this family only with the repo's own code.
    runtimes = {"mlx-lm": (), "transformers": (), "vLLM": ()}
    fused = {"qkv_proj": Llama.fused["qkv_proj"]}
    defaults: Config = {
        "layer_norm_epsilon": 1e-5,
        "max_position_embeddings": 4096,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "intermediate_size": 21504,
        "mlp_bias": False,
        "use_bias": False,
        "use_conv_bias": True,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
    }
    mlx_assumes: Config = {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}
    mlx_scales_rope = False

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        config, model = self.settings(checkpoint), self.prefix(checkpoint)
        embedding_shape = (config["vocab_size"], config["hidden_size"])
        yield Linear(f"{model}.embeddings", Role.EMBEDDING, embedding_shape)
        for layer in range(config["num_hidden_layers"]):
            yield from self.layer(config, f"{model}.layers.{layer}", layer)
        yield self.norm(f"{model}.norm_f", config["hidden_size"])
        yield Linear("lm_head", Role.HEAD, embedding_shape)

    def prefix(self, checkpoint: Checkpoint) -> str:
        return "model" if "model.embeddings.weight" in checkpoint.tensors else "backbone"

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        config |= {key: config[older] for older, key in _OLDER_KEYS.items() if older in config}
        pattern = _layer_pattern(config)
        # transformers has no tied head and no attention bias here, and reads `use_bias` for the Mamba projections.
        fixed = {"tie_word_embeddings": False, "attention_bias": False, "mamba_proj_bias": config["use_bias"]}
        return config | fixed | {PATTERN: pattern, "num_hidden_layers": len(pattern)}

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        kind, block = config[PATTERN][layer], f"{prefix}.mixer"
        yield self.norm(f"{prefix}.norm", config["hidden_size"])
        if kind == MAMBA:
            yield from mamba_sizes(config).entries(block)
        elif kind == ATTENTION:
            yield from self.attention(config, prefix, layer)
        elif kind == DENSE:
            sizes = config["hidden_size"], config["intermediate_size"]
            yield from ungated_mlp(block, Role.FEED_FORWARD, *sizes, bias=config["mlp_bias"])
        else:
            yield from _mixture(config, block)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        for entry in super().attention(config, prefix, layer):
            assert isinstance(entry, Linear)
            yield replace(entry, name=entry.name.replace(".self_attn.", ".mixer."))

    def mtp(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        yield Dropped("mtp.*", "no tested loader runs Nemotron's MTP layers")

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name.replace("backbone.", "model.", 1)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        for old, new in _MLX_EXPERTS.items():
            name = name.replace(old, new)
        return name.replace("model.", "backbone.", 1)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = {key: value for key, value in super().mlx_config(checkpoint).items() if key not in _LAYER_TYPE_KEYS}
        if MAMBA not in config[PATTERN] or ATTENTION not in config[PATTERN]:
            raise InputError(
                "mlx-lm needs layers of both Mamba and attention, and this model lacks one kind. "
                "Use --format auto-round."
            )
        return config | {"time_step_limit": time_step_limit(config), "num_nextn_predict_layers": 0}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield only the notes on the router, because this family's attention has neither RoPE nor a window."""
        config = self.settings(checkpoint)
        if EXPERTS in config[PATTERN]:
            yield from router_differences(config)


def _layer_pattern(config: Config) -> str:
    """Return a letter for each layer's type. As in transformers, a list wins over `hybrid_override_pattern`."""
    types = next((config[key] for key in _LAYER_TYPE_KEYS if config.get(key)), None) or config[PATTERN]
    letters = [_LETTER_BY_TYPE.get(kind, kind) for kind in types]
    if unknown := [letter for letter in letters if letter not in _LETTER_BY_TYPE.values()]:
        raise InputError(f"config.json has a layer of the type {unknown[0]!r}, which nemotron_h does not have.")
    return "".join(letters)


def mamba_sizes(config: Config) -> Mamba2:
    """Return the sizes of the Mamba-2 blocks."""
    return Mamba2(
        hidden=config["hidden_size"],
        inner=config["mamba_num_heads"] * config["mamba_head_dim"],
        heads=config["mamba_num_heads"],
        groups=config["n_groups"],
        state=config["ssm_state_size"],
        kernel=config["conv_kernel"],
        bias=config["use_bias"],
        conv_bias=config["use_conv_bias"],
    )


def _mixture(config: Config, block: str) -> Iterator[Entry]:
    """Yield the router, the routed experts and the shared expert."""
    count, hidden, inner = config["n_routed_experts"], config["hidden_size"], config["moe_intermediate_size"]
    yield Kept(f"{block}.gate.weight", (count, hidden), precise=True)  # MLX holds the router as a bare array.
    yield Kept(f"{block}.gate.e_score_correction_bias", (count,), precise=True)
    latent = config.get("moe_latent_size")  # With this key, the routed experts work in a narrower space.
    if latent:
        yield from linear(f"{block}.fc1_latent_proj", Role.PROJECTION, latent, hidden, config["mlp_bias"])
    expert_dim = latent or hidden
    for name, shape in {"up_proj": (inner, expert_dim), "down_proj": (expert_dim, inner)}.items():
        stack = f"{block}.experts.{name}"
        stored = Stored(f"{block}.experts.{{expert}}.{name}.weight", shape), Stored(stack, (count, *shape))
        yield Linear(stack, Role.ROUTED_EXPERT, (count, *shape), stored)
    if latent:
        yield from linear(f"{block}.fc2_latent_proj", Role.PROJECTION, hidden, latent, config["mlp_bias"])
    shared = config["moe_shared_expert_intermediate_size"]
    yield from ungated_mlp(f"{block}.shared_experts", Role.SHARED_EXPERT, hidden, shared, bias=config["mlp_bias"])
