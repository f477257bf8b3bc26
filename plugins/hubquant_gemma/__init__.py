"""Gemma 3, with and without its vision tower."""

from hubquant.plugin import Architecture, hookimpl
from hubquant_gemma.multimodal import Gemma3
from hubquant_gemma.text import Gemma3Text


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Gemma3Text(), Gemma3()]
