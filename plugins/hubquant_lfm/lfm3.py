"""LFM3: LFM2 with sliding windows, a gate on each attention head, and a norm after each block."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Checkpoint, Entry, InputError, Linear, Role, Stored
from hubquant_lfm.lfm2 import CONVOLUTION, Lfm2
from hubquant_llama import Config, Llama, multimodal, rope
from hubquant_llama.windows import FULL, SLIDING

_MLX_PREFIXES = {"model.": f"{multimodal.MLX_TEXT}.", "lm_head": multimodal.MLX_HEAD}
_DEFAULT_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


class Lfm3(Lfm2):
    """The text-only LFM3."""

    model_types = ("lfm3",)
    runtimes = {"mlx-vlm": (), "transformers": ()}
    defaults: Config = {
        "norm_eps": 1e-5,
        "max_position_embeddings": 128000,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "conv_bias": False,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
    }
    mlx_ignores = ()
    mlx_assumes: Config = {"attention_bias": False, "use_attention_gate": True}

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = Llama.settings(self, checkpoint)
        usual = (SLIDING, CONVOLUTION, FULL, CONVOLUTION)
        types = [usual[layer % 4] if layer else CONVOLUTION for layer in range(config["num_hidden_layers"])]
        return config | {
            "norm_eps": config.get("rms_norm_eps") or config["norm_eps"],
            "layer_types": config.get("layer_types") or types,
            "rope_parameters": rope.stated_settings(checkpoint.text_config) or _DEFAULT_ROPES,
        }

    def rope_settings(self, config: Config) -> dict[str, Any]:
        return {}  # Each layer type has its own settings, which `rope_by_layer_type` returns.

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().layer(config, prefix, layer)
        if config["use_sandwich_norm"]:
            yield self.norm(f"{prefix}.post_operator_norm", config["hidden_size"])
            yield self.norm(f"{prefix}.post_ffn_norm", config["hidden_size"])

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, shape = f"{prefix}.self_attn", (config["num_attention_heads"], config["hidden_size"])
        yield from Llama.attention(self, config, prefix, layer)
        yield from self.qk_norms_per_head(config, prefix)
        if config["use_attention_gate"]:  # The first name is the releases', and the second is transformers'.
            stored = tuple(Stored(f"{block}.{name}.weight", shape) for name in ("gate_proj", "g_proj"))
            yield Linear(f"{block}.gate_proj", Role.GATE, shape, stored)

    def has_bias(self, config: Config, letter: str) -> bool:
        return bool(config["attention_bias"])

    def intermediate_size(self, config: Config) -> int:
        return int(config["intermediate_size"])

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name.replace(".self_attn.gate_proj", ".self_attn.g_proj")

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return multimodal.replace_prefix(name, _MLX_PREFIXES)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = Llama.mlx_config(self, checkpoint)
        return config | {"rope_parameters": rope_by_layer_type(config, "mlx-vlm")}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from ()  # mlx-vlm follows the sliding window, and `rope_by_layer_type` refuses what it cannot follow.


def rope_by_layer_type(config: Config, runtime: str) -> dict[str, dict[str, float]]:
    """Return the `rope_theta` of each type of attention layer, and the share of a head's pairs that it rotates.

    mlx-vlm and llama.cpp know no other RoPE settings for this family.
    """
    found = {}
    for layer_type in (kind for kind in (FULL, SLIDING) if kind in config["layer_types"]):
        settings = config["rope_parameters"][layer_type]
        kind, share = rope.rope_type(settings), settings.get("partial_rotary_factor", 1.0)
        if kind not in ("default", "proportional") or (kind == "proportional" and settings.get("factor", 1) != 1):
            raise InputError(f"config.json scales RoPE, which {runtime} cannot run for lfm3. Use --format auto-round.")
        if kind == "default" and share != 1:
            raise InputError(
                f"config.json has a partial_rotary_factor for {layer_type}, which transformers ignores under the "
                f"rope_type default, and {runtime} follows. If it is meant, set that rope_type to proportional."
            )
        found[layer_type] = {"rope_theta": float(settings["rope_theta"]), "partial_rotary_factor": share}
    return found
