"""Gemma 3: the text-only models (270M and 1B), and the models with a SigLIP vision tower (4B, 12B and 27B)."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Checkpoint, Entry, InputError, Kept
from hubquant_gemma.gemma2 import Gemma
from hubquant_llama import Config, Qwen3, multimodal, rope, towers, windows

# Each part's name in the releases and in MLX, mapped to its name in transformers. Fine-tunes are saved either way.
_TORCH_PREFIXES = {
    multimodal.MLX_TEXT: multimodal.TORCH_TEXT,
    multimodal.MLX_HEAD: "lm_head",
    "vision_tower.vision_model": "model.vision_tower",
    "multi_modal_projector": "model.multi_modal_projector",
}
# The names under which sources store the tower. The first is the name in the releases and in MLX.
_TOWER_NAMES = ("vision_tower.vision_model", "model.vision_tower.vision_model", "model.vision_tower", "vision_tower")


class Gemma3Text(Gemma, Qwen3):
    """Gemma 3's text model, which has norms on its queries and keys, and a sliding window in most layers.

    The norms multiply by 1 + weight, in transformers and in MLX alike, so `norm_shift` stays 0. No key is required.
    """

    model_types: tuple[str, ...] = ("gemma3_text",)
    # The multimodal releases state only the keys that differ from these defaults.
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

    def rope_settings(self, config: Config) -> dict[str, Any]:
        return rope.full_attention_settings(config)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        # transformers 5 has RoPE settings for each layer type, and lists the types. MLX reads the older keys.
        sliding_rope = rope.layer_type_settings(config, windows.SLIDING)
        config["rope_local_base_freq"] = sliding_rope.get("rope_theta", config["rope_local_base_freq"])
        config["rope_global_base_freq"] = config["rope_theta"]
        return config | {"sliding_window_pattern": _full_attention_interval(config)}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield only the notes on RoPE, because mlx-lm follows this family's sliding window."""
        return rope.layered_differences(checkpoint.text_config, self.settings(checkpoint), "Gemma 3")


def _full_attention_interval(config: Config) -> int:
    """Return the N for which every Nth layer has full attention, or refuse a config that has no such N."""
    count, types = config["num_hidden_layers"], windows.layer_types(config)
    interval: int = windows.first_full_layer(types) if types else config["sliding_window_pattern"]
    if (types and windows.FULL not in types) or interval > count or not windows.is_regular(types, interval):
        raise InputError("MLX needs full attention at a regular interval, and the layers in config.json have none.")
    return interval


class Gemma3(Gemma3Text):
    """Gemma 3's text model, nested beside a SigLIP vision tower.

    Required keys of `vision_config`: `hidden_size`, `intermediate_size`, `num_hidden_layers`, `image_size` and
    `patch_size`.
    """

    model_types = ("gemma3",)
    # vLLM looks for the tower under the release's names, but the output has transformers 5's names.
    runtimes = {"mlx-lm": (), "GPTQModel": (), "transformers": (), "mlx-vlm": ()}
    mlx_vlm_head = "language_model.lm_head"
    outer_defaults: Config = {"mm_tokens_per_image": 256}  # Defaults for the top level of the config.
    tower_defaults: Config = {
        "num_channels": 3,
        "num_attention_heads": 12,
        "layer_norm_eps": 1e-6,
        "hidden_act": "gelu_pytorch_tanh",
    }

    def prefix(self, checkpoint: Checkpoint) -> str:
        return multimodal.stored_prefix(checkpoint, multimodal.MLX_TEXT, _TORCH_PREFIXES)

    def head(self, checkpoint: Checkpoint) -> str:
        return multimodal.stored_prefix(checkpoint, multimodal.MLX_HEAD, _TORCH_PREFIXES)

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        if config := checkpoint.config.get("vision_config"):
            yield from towers.siglip(self.tower_settings(checkpoint), _stored_tower(checkpoint) or _TOWER_NAMES[0])
            projector = multimodal.stored_prefix(checkpoint, "multi_modal_projector", _TORCH_PREFIXES)
            tower_size = config["hidden_size"]
            yield Kept(f"{projector}.mm_soft_emb_norm.weight", (tower_size,))
            yield Kept(
                f"{projector}.mm_input_projection_weight", (tower_size, self.settings(checkpoint)["hidden_size"])
            )

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        spellings = dict.fromkeys(_TOWER_NAMES, _TOWER_NAMES[0]) | {
            in_torch: released for released, in_torch in _TORCH_PREFIXES.items()
        }
        return multimodal.replace_prefix(name, spellings)

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        text_only = {} if _stored_tower(checkpoint) else {multimodal.MLX_TEXT: "model"}
        return multimodal.replace_prefix(self.mlx_name(checkpoint, name), _TORCH_PREFIXES | text_only)

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the multimodal config, or a text-only one if the output has no tower."""
        if _stored_tower(checkpoint):
            return dict(checkpoint.config)
        text = self.settings(checkpoint)
        if not checkpoint.text_config.get("rope_scaling") and text.get("rope_scaling"):
            del text["rope_scaling"]  # `settings` made this key for MLX, from `rope_parameters`.
        return multimodal.text_only_config(checkpoint, text, "gemma3_text", "Gemma3ForCausalLM")

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        # mlx-lm reads `vocab_size` from the top of the config. mlx-vlm reads `mm_tokens_per_image` from `text_config`.
        text = super().mlx_config(checkpoint) | {"model_type": "gemma3_text"}
        text["mm_tokens_per_image"] = {**self.outer_defaults, **checkpoint.config}["mm_tokens_per_image"]
        return {**checkpoint.config, "text_config": text, "vocab_size": text["vocab_size"]}


def _stored_tower(checkpoint: Checkpoint) -> str | None:
    """Return the name under which the source stores the tower, or None if it has no tower."""
    return next((tower for tower in _TOWER_NAMES if f"{tower}.post_layernorm.weight" in checkpoint.tensors), None)
