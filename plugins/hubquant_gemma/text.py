"""Gemma 3's text model: Llama with four norms in a layer, and a sliding window in most layers."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Entry, InputError
from hubquant_llama import Config, Qwen3


class Gemma3Text(Qwen3):
    """Its norms multiply by 1 + weight. MLX's do the same for this family, so they are not shifted."""

    model_types: tuple[str, ...] = ("gemma3_text",)
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-lm": (), "GPTQModel": (), "transformers": ()}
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
    mlx_assumes: Config = {
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_act": "gelu_pytorch_tanh",
        "final_logit_softcapping": None,
    }

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        tied = checkpoint.config.get("tie_word_embeddings", checkpoint.text_config.get("tie_word_embeddings", True))
        return config | {"tie_word_embeddings": tied}

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().layer(config, prefix, layer)
        yield self.norm(f"{prefix}.pre_feedforward_layernorm", config["hidden_size"])
        yield self.norm(f"{prefix}.post_feedforward_layernorm", config["hidden_size"])

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        if config.get("use_bidirectional_attention"):
            raise InputError("config.json sets use_bidirectional_attention, which mlx-lm cannot run for gemma3_text.")
        # transformers 5 has a rotation for each kind of layer, and lists the kinds. MLX reads the older keys.
        ropes = config.get("rope_parameters") or {}
        local, full = (dict(ropes.get(kind) or {}) for kind in ("sliding_attention", "full_attention"))
        config["rope_local_base_freq"] = local.get("rope_theta", config["rope_local_base_freq"])
        config["rope_theta"] = config["rope_global_base_freq"] = full.pop("rope_theta", config["rope_theta"])
        if full.get("rope_type", "default") != "default":
            config["rope_scaling"] = config.get("rope_scaling") or full
        return config | {"sliding_window_pattern": _pattern(config)}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        return iter(())  # For this family, mlx-lm does follow sliding_window.


def _pattern(config: Config) -> int:
    """Every how many layers one attends to the whole text."""
    count, kinds = config["num_hidden_layers"], config.get("layer_types") or []
    full = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
    pattern: int = min(full, default=count + 1) if kinds else config["sliding_window_pattern"]
    if pattern > count or (kinds and full != list(range(pattern, count + 1, pattern))):
        raise InputError("MLX needs full attention at a regular interval, and the layers in config.json have none.")
    return pattern
