"""Bindings to the formats that a family must claim for itself."""

from collections.abc import Mapping
from typing import Any

from hubquant.plugin import Architecture, Binding, GgufBinding, TransformersBinding

COMPRESSED_TENSORS = "compressed-tensors"
SERVED: Mapping[str, tuple[str, ...]] = {"transformers": (), "vLLM": ()}


def in_gguf(architecture: Architecture, bindings: Mapping[Any, type[GgufBinding]]) -> list[Binding]:
    """The binding, if `bindings` has one for exactly the architecture's class."""
    return [binding(architecture)] if (binding := bindings.get(type(architecture))) else []


def compressed_tensors(
    architecture: Architecture,
    *families: type[Architecture],
    runtimes: Mapping[str, tuple[str, ...]] = SERVED,
    more_fused: Mapping[str, tuple[str, ...]] | None = None,
) -> list[Binding]:
    """The binding, if the architecture is exactly one of `families`. A subclass is another family, and untested."""
    if type(architecture) not in families:
        return []
    return [TransformersBinding(architecture, COMPRESSED_TENSORS, runtimes, more_fused or {})]
