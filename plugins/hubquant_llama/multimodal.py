"""Names and configs for a text model that a multimodal model nests beside its towers."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from hubquant.plugin import Checkpoint, InputError

TORCH_TEXT = "model.language_model"  # The text model's name in a model that transformers has loaded.
MLX_TEXT = "language_model.model"
MLX_HEAD = "language_model.lm_head"
MLX_PREFIXES = {TORCH_TEXT: MLX_TEXT, "lm_head": MLX_HEAD}  # MLX's name for each of transformers' names.
# Keys at the top of a multimodal config that also hold for its text model.
SHARED_KEYS = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


def replace_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    """Return `name` with its prefix replaced. `prefixes` maps old prefixes to new ones, and the first match wins."""
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def stored_prefix(checkpoint: Checkpoint, released: str, torch_prefixes: Mapping[str, str]) -> str:
    """Return the source's name for a part of the model, given the name that the part has in the releases.

    A fine-tune may have been saved under transformers' names, which `torch_prefixes` gives for each released name.
    """
    return torch_prefixes[released] if f"{TORCH_TEXT}.embed_tokens.weight" in checkpoint.tensors else released


def stores_head(checkpoint: Checkpoint) -> bool:
    """Return whether the source has a tensor for the output head."""
    return any(name.endswith("lm_head.weight") for name in checkpoint.tensors)


def is_tied(checkpoint: Checkpoint) -> bool:
    """Return whether the head is tied to the embedding. transformers reads the top-level key, not `text_config`'s."""
    return bool(checkpoint.config.get("tie_word_embeddings", not stores_head(checkpoint)))


def with_tied_key(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the config with `tie_word_embeddings` both at its top and in `text_config`, where servers read it."""
    tied = {"tie_word_embeddings": is_tied(checkpoint)}
    return {**checkpoint.config, **tied, "text_config": {**checkpoint.text_config, **tied}}


def nested_text_model(checkpoint: Checkpoint, model_types: Collection[str]) -> Checkpoint:
    """Return a checkpoint whose config is the text model's alone, or refuse a type that is not in `model_types`.

    The first of `model_types` applies if `text_config` states none.
    """
    text = {"model_type": next(iter(model_types)), **checkpoint.text_config, "tie_word_embeddings": is_tied(checkpoint)}
    if text["model_type"] not in model_types:
        raise InputError(
            f"This {checkpoint.config['model_type']} model nests a {text['model_type']} text model, and hubquant knows "
            f"the family only with {' or '.join(model_types)}. A plugin can add it: see `hubquant plugins new`."
        )
    return replace(checkpoint, config=text)


def text_only_config(
    checkpoint: Checkpoint, text: Mapping[str, Any], model_type: str, model_class: str
) -> dict[str, Any]:
    """Return a config for the text model alone, for an output without a tower.

    transformers' multimodal classes always build a tower, so the config must name the text-only `model_class`.
    """
    shared = {key: checkpoint.config[key] for key in SHARED_KEYS if checkpoint.config.get(key) is not None}
    return {**text, **shared, "model_type": model_type, "architectures": [model_class]}
