"""Gemma 3's text model: Llama with four norms in a layer, and a sliding window in most layers."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Entry, InputError
from hubquant_llama import Config, Qwen3, rope, windows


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

    def _rotation(self, config: Config) -> dict[str, Any]:
        """That of the layers with full attention. For this family, transformers merges `rope_scaling` into it."""
        full = _by_layer_type(config, windows.FULL) if config.get("rope_parameters") else {"rope_type": "default"}
        return {**full, **(config.get("rope_scaling") or {})}

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().layer(config, prefix, layer)
        yield self.norm(f"{prefix}.pre_feedforward_layernorm", config["hidden_size"])
        yield self.norm(f"{prefix}.post_feedforward_layernorm", config["hidden_size"])

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        if config.get("use_bidirectional_attention"):
            raise InputError("config.json sets use_bidirectional_attention, which mlx-lm cannot run for gemma3_text.")
        # transformers 5 has a rotation for each kind of layer, and lists the kinds. MLX reads the older keys.
        local = _by_layer_type(config, windows.SLIDING)
        config["rope_local_base_freq"] = local.get("rope_theta", config["rope_local_base_freq"])
        config["rope_global_base_freq"] = config["rope_theta"]
        return config | {"sliding_window_pattern": _pattern(config)}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """For this family, mlx-lm does follow sliding_window."""
        config, source = self.settings(checkpoint), checkpoint.text_config
        # transformers does not find `truncate` among the settings of a layer type, so it too truncates.
        scaling = {key: value for key, value in (config.get("rope_scaling") or {}).items() if key != "truncate"}
        yield from rope.differences(config | {"rope_scaling": scaling})
        if rope.rope_type(_by_layer_type(config, windows.SLIDING)) != "default":
            yield "mlx-lm ignores the RoPE scaling of the sliding_attention layers."
        is_flat = {*(source.get("rope_parameters") or {})} - {windows.FULL, windows.SLIDING}
        if is_flat or rope.rope_type(source.get("rope_scaling")) not in ("default", rope.rope_type(scaling)):
            yield (
                "For Gemma 3, transformers reads rope_parameters only by layer type, and a scaling only by its "
                "rope_type. config.json has other RoPE settings, which the output ignores too."
            )


def _by_layer_type(config: Config, layer_type: str) -> Config:
    return (config.get("rope_parameters") or {}).get(layer_type) or {}


def _pattern(config: Config) -> int:
    """Every how many layers one attends to the whole text."""
    count, kinds = config["num_hidden_layers"], windows.layer_types(config)
    full = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
    pattern: int = min(full, default=count + 1) if kinds else config["sliding_window_pattern"]
    if pattern > count or (kinds and full != list(range(pattern, len(kinds) + 1, pattern))):
        raise InputError("MLX needs full attention at a regular interval, and the layers in config.json have none.")
    return pattern
