"""Finds the parts of a source's config.json that are read before a plugin has checked it. Any value may be wrong."""

from collections.abc import Mapping
from typing import Any


def text_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the text model's settings, which a multimodal config nests under `text_config`."""
    nested = config.get("text_config")
    return nested if nested and isinstance(nested, Mapping) else config


def quantization_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the config's `quantization_config`, or {} if it has none."""
    settings = config.get("quantization_config")
    return settings if isinstance(settings, Mapping) else {}
