"""Runs a model in mlx-lm or mlx-vlm by the calls that their generation makes, with a cache and perhaps an image."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import mlx.core as mx
import numpy as np


def run_as_generation(
    model: Any, runtime: str, tokens: Sequence[int], image: Mapping[str, np.ndarray] | None = None, steps: int = 0
) -> np.ndarray:
    """Return the logits, as [tokens, vocabulary]. The last `steps` tokens are given one at a time, after the prompt."""
    language_model = model.language_model if runtime == "mlx-vlm" else model
    cache = import_module(f"{runtime.replace('-', '_')}.models.cache").make_prompt_cache(language_model)
    prompt, later = mx.array([list(tokens[: len(tokens) - steps])]), tokens[len(tokens) - steps :]
    inputs = {key: mx.array(value) for key, value in (image or {}).items()}
    if runtime == "mlx-vlm":
        for remembered in ("_position_ids", "_rope_deltas"):  # Of the previous prompt.
            if hasattr(language_model, remembered):
                setattr(language_model, remembered, None)
        pixels = inputs.pop("pixel_values", None)
        embedded = model.get_input_embeddings(prompt, pixels, mask=mx.ones_like(prompt), **inputs).to_dict()
        inputs |= {key: value for key, value in embedded.items() if value is not None}

    def logits(ids: Any, **inputs: Any) -> np.ndarray:
        output = language_model(ids, cache=cache, **inputs)
        return np.array(getattr(output, "logits", output)[0])

    return np.concatenate([logits(prompt, **inputs), *(logits(mx.array([[token]])) for token in later)])
