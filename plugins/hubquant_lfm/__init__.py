"""LFM2, dense and MoE."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_lfm.dense import Lfm2
from hubquant_lfm.gguf import Lfm2Gguf, Lfm2MoeGguf
from hubquant_lfm.moe import Lfm2Moe
from hubquant_llama.bindings import COMPRESSED_TENSORS, SERVED, in_gguf


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Lfm2(), Lfm2Moe()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    if type(architecture) not in (Lfm2, Lfm2Moe):
        return []
    served = Binding(architecture, COMPRESSED_TENSORS, SERVED)  # Both loaders expect the release's names.
    return [served, *in_gguf(architecture, {Lfm2: Lfm2Gguf, Lfm2Moe: Lfm2MoeGguf})]
