"""Kimi K2, which is DeepSeek V3 under another name, and K2.5, which adds a vision tower."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Checkpoint, Entry, TransformersBinding
from hubquant_deepseek import moonvit
from hubquant_deepseek.v3 import DeepSeekV3
from hubquant_llama import Config

_IN_TRANSFORMERS = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
_TEXT = "language_model."
_SHARED_KEYS = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


class KimiK2(DeepSeekV3):
    model_types: tuple[str, ...] = ("kimi_k2",)
    title = "Kimi K2"
    defaults: Config = {**DeepSeekV3.defaults, "max_position_embeddings": 4096}

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """transformers knows `kimi_k2` only from the repo's own code, which the output leaves out."""
        return super().torch_config(checkpoint) | _IN_TRANSFORMERS


class KimiK25(KimiK2):
    model_types = ("kimi_k25",)
    title = "Kimi K2.5"
    # For AutoRound files, transformers does not split the tower's `wqkv`, and fills its place with random weights.
    runtimes = {"mlx-lm": (), "mlx-vlm": ()}

    def prefix(self, checkpoint: Checkpoint) -> str:
        return f"{_TEXT}model"

    def head(self, checkpoint: Checkpoint) -> str:
        return f"{_TEXT}lm_head"

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        if config := checkpoint.config.get("vision_config"):
            yield from moonvit.tower(config, checkpoint.text_config["hidden_size"])

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        if moonvit.is_in(checkpoint) and name.startswith(f"{_TEXT}model."):
            return name.replace(f"{_TEXT}model.", f"model.{_TEXT}", 1)
        return name.removeprefix(_TEXT)

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The multimodal class always builds a tower, so a model without one must be of the text-only class."""
        config, text = checkpoint.config, {**checkpoint.text_config, **_IN_TRANSFORMERS}
        if moonvit.is_in(checkpoint):
            return {**config, "text_config": text} | moonvit.torch_settings(config["vision_config"])
        return text | {key: config[key] for key in _SHARED_KEYS if config.get(key) is not None}

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return super().mlx_name(checkpoint, name) if name.startswith(_TEXT) else moonvit.mlx_name(name)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = {**checkpoint.config, "text_config": super().mlx_config(checkpoint)}
        if vision := config.get("vision_config"):
            config["vision_config"] = moonvit.mlx_settings(vision)
        return config


class KimiK25Binding(TransformersBinding):
    """Kimi K2.5 in compressed-tensors, where both loaders expect the release's names if there is a tower."""

    def name(self, checkpoint: Checkpoint, name: str) -> str:
        return name if moonvit.is_in(checkpoint) else super().name(checkpoint, name)
