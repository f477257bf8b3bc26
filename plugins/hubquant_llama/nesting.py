"""Text models that a multimodal model nests beside its towers."""

from collections.abc import Mapping
from typing import Any

from hubquant.plugin import Checkpoint

LIVE_TEXT = "model.language_model"  # Where transformers' live model has the text model.
MLX_TEXT = "language_model.model"
MLX_HEAD = "language_model.lm_head"
_SHARED_KEYS = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


def renamed(name: str, prefixes: Mapping[str, str]) -> str:
    """The name, with the first of the prefixes that it has replaced."""
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


def is_tied(checkpoint: Checkpoint) -> bool:
    """Whether the head is tied. transformers asks the top of the config, and not `text_config`."""
    has_head = any(name.endswith("lm_head.weight") for name in checkpoint.tensors)
    return bool(checkpoint.config.get("tie_word_embeddings", not has_head))


def text_only(checkpoint: Checkpoint, text: Mapping[str, Any], model_type: str, model_class: str) -> dict[str, Any]:
    """The config of the text model alone. A multimodal class would build the tower that the output lacks."""
    shared = {key: checkpoint.config[key] for key in _SHARED_KEYS if checkpoint.config.get(key) is not None}
    return {**text, **shared, "model_type": model_type, "architectures": [model_class]}
