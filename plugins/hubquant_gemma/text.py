"""Gemma 3's text model: norms on queries and keys, and a sliding window in most layers."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Checkpoint, InputError
from hubquant_gemma.base import Gemma
from hubquant_llama import Config, Qwen3, layered_rope, windows


class Gemma3Text(Gemma, Qwen3):
    """Its norms multiply by 1 + weight. MLX's do the same for this family, so they are not shifted."""

    model_types: tuple[str, ...] = ("gemma3_text",)
    # The multimodal releases state only what differs from these.
    defaults: Config = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10000.0,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    }
    mlx_assumes: Config = {**Gemma.mlx_assumes, "final_logit_softcapping": None}

    def _rotation(self, config: Config) -> dict[str, Any]:
        return layered_rope.full_rotation(config)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        # transformers 5 has a rotation for each kind of layer, and lists the kinds. MLX reads the older keys.
        local = layered_rope.of_type(config, windows.SLIDING)
        config["rope_local_base_freq"] = local.get("rope_theta", config["rope_local_base_freq"])
        config["rope_global_base_freq"] = config["rope_theta"]
        return config | {"sliding_window_pattern": _pattern(config)}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """For this family, mlx-lm does follow sliding_window."""
        return layered_rope.differences(checkpoint.text_config, self.settings(checkpoint), "Gemma 3")


def _pattern(config: Config) -> int:
    """Every how many layers one attends to the whole text."""
    count, kinds = config["num_hidden_layers"], windows.layer_types(config)
    full = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
    pattern: int = min(full, default=count + 1) if kinds else config["sliding_window_pattern"]
    if pattern > count or (kinds and full != list(range(pattern, len(kinds) + 1, pattern))):
        raise InputError("MLX needs full attention at a regular interval, and the layers in config.json have none.")
    return pattern
