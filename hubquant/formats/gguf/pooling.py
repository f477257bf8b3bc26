"""Pooling in a GGUF header: how an embedding model makes one vector of a text's hidden states."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.errors import CannotRunError
from hubquant.json_text import read_object
from hubquant.model.binding import Difference
from hubquant.text import matches

# llama.cpp's numbers, by what sentence-transformers calls each kind of pooling.
_POOLINGS = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
RANK_POOLING = 4  # A reranker's scoring head takes the place of pooling.


def pooling_keys(files: Mapping[str, bytes]) -> dict[str, int]:
    """Return the pooling key of a sentence-transformers model, or refuse what llama.cpp cannot compute."""
    if projections := [file for file in files if matches(file, "*_Dense/config.json")]:
        raise CannotRunError(
            f"This embedding model projects its vectors ({projections[0]}), which GGUF output lacks. Use another "
            "--format."
        )
    if not (file := next((file for file in files if matches(file, "*_Pooling/config.json")), None)):
        return {}
    config = read_object(files, file)
    switched_on = [
        key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]
    ]
    mode = "+".join(switched_on) or str(config.get("pooling_mode"))
    if mode not in _POOLINGS:
        raise CannotRunError(f"{file} pools by {mode}, which llama.cpp cannot. Use another --format.")
    return {"pooling_type": _POOLINGS[mode]}


def pooling_notes(keys: Mapping[str, Any]) -> Iterator[str]:
    """Yield a difference if llama-server would pool wrongly. `keys` are the family's, without their prefix."""
    if keys.get("attention.causal") is False and keys.get("pooling_type") == _POOLINGS["lasttoken"]:
        yield Difference(
            "This model attends in both directions and pools by lasttoken. With that pooling, llama-server reads a "
            "text in parts and reuses the beginning of an earlier one, so those tokens do not see the rest."
        )
