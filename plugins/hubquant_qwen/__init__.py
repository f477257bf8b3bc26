"""Qwen's hybrid models, in which gated delta nets replace most attention layers."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_llama import compressed_tensors
from hubquant_qwen.qwen3_5 import Qwen35
from hubquant_qwen.qwen3_next import Qwen3Next

__all__ = ["Qwen3Next", "Qwen35"]


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Qwen3Next(), Qwen35()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return compressed_tensors(architecture, Qwen3Next, Qwen35)
