"""Gemma 3, with and without its vision tower."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_gemma.multimodal import Gemma3
from hubquant_gemma.text import Gemma3Text
from hubquant_llama import compressed_tensors


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Gemma3Text(), Gemma3()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return compressed_tensors(architecture, Gemma3Text, Gemma3)
