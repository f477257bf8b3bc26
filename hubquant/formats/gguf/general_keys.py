"""The `general.*` keys of a GGUF header: the model's licence, origin and size, and its author's sampling settings."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from hubquant.json_text import read_object
from hubquant.records.files import GENERATION_CONFIG
from hubquant.records.manifest import CardChoices
from hubquant.records.results import Origin
from hubquant_cards import source_metadata, template_metadata

# llama.cpp's name for each setting of generation_config.json, and the largest value that makes sense.
_SAMPLING = {
    "temperature": ("temp", 100),
    "top_k": ("top_k", 2**31 - 1),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 1),
    "repetition_penalty": ("penalty_repeat", 100),
}
_LICENCE_KEYS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}


def identity_keys(architecture: str, file_kind: str = "model") -> dict[str, Any]:
    """Return the keys with which the header of every weight file begins."""
    return {"general.architecture": architecture, "general.type": file_kind, "general.quantization_version": 2}


def sampling_settings(files: Mapping[str, bytes]) -> dict[str, float]:
    """Return the sampling settings of the source. With `do_sample: false`, transformers applies only the penalty."""
    config = read_object(files, GENERATION_CONFIG)
    keys = ["repetition_penalty"] if config.get("do_sample") is False else _SAMPLING
    given = {key: config[key] for key in keys if type(config.get(key)) in (int, float)}
    if given.get("top_k") == -1:  # vLLM's way to say "no limit".
        given["top_k"] = 0
    return {key: float(value) for key, value in given.items() if 0 <= value <= _SAMPLING[key][1]}


def general_keys(
    source: Origin | None, card: CardChoices, parameters: int, sampling: Mapping[str, float]
) -> dict[str, Any]:
    """Return the keys that describe the model.

    The licence and the base models are the card's, so the header reveals no more than the card.
    """
    keys: dict[str, Any] = {"size_label": _size_label(parameters), "quantized_by": "hubquant"}
    metadata = source_metadata(asdict(source), card.to_dict()) if source else {}
    metadata |= template_metadata(card.template or "")
    keys |= {name: ",".join(texts) for key, name in _LICENCE_KEYS.items() if (texts := _texts(metadata.get(key)))}
    if bases := _texts(metadata.get("base_model")):
        keys["base_model.count"] = len(bases)
    for number, repo in enumerate(bases):
        organization, _, name = repo.rpartition("/")
        facts = {"name": name, "organization": organization, "repo_url": f"https://huggingface.co/{repo}"}
        keys |= {f"base_model.{number}.{key}": value for key, value in facts.items() if value}
    keys |= {f"sampling.{_SAMPLING[key][0]}": value for key, value in sampling.items()}
    if "sampling.top_k" in keys:
        keys["sampling.top_k"] = np.int32(keys["sampling.top_k"])
    return {f"general.{key}": value for key, value in keys.items()}


def _texts(value: object) -> list[str]:
    """Return the texts of a value from a card's metadata, which may be a list, null or anything else."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str) and item]


def _size_label(parameters: int) -> str:
    """Return a count as in "135M", "1.3B" or "70B"."""
    units = ((1e12, "T"), (1e9, "B"), (1e6, "M"))
    scale, unit = next((each for each in units if parameters >= each[0]), (1e3, "K"))
    return f"{parameters / scale:.{int(parameters < 9.95 * scale)}f}{unit}"
