"""Helpers with which a plugin binds its families to GGUF or to compressed-tensors."""

from collections.abc import Mapping
from typing import Any

from hubquant.plugin import Architecture, Binding, GgufBinding, TransformersBinding

_TRANSFORMERS_AND_VLLM: Mapping[str, tuple[str, ...]] = {"transformers": (), "vLLM": ()}


def in_gguf(architecture: Architecture, bindings: Mapping[Any, type[GgufBinding]]) -> list[Binding]:
    """Return a list with the GGUF binding for the architecture's exact class, or [] if `bindings` has none."""
    binding_class = bindings.get(type(architecture))
    return [binding_class(architecture)] if binding_class else []


def compressed_tensors(
    architecture: Architecture,
    *families: type[Architecture],
    runtimes: Mapping[str, tuple[str, ...]] = _TRANSFORMERS_AND_VLLM,
    more_fused: Mapping[str, tuple[str, ...]] | None = None,
    binding_class: type[Binding] = TransformersBinding,
) -> list[Binding]:
    """Return a list with the compressed-tensors binding, or [] if the architecture's class is not among `families`.

    A subclass gets no binding, because it is another family and has not been tested in this format. Give `Binding`
    as the `binding_class` if transformers and vLLM expect the release's own names.
    """
    if type(architecture) not in families:
        return []
    return [binding_class(architecture, "compressed-tensors", runtimes, more_fused or {})]
