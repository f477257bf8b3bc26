"""Liquid AI's LFM2, dense and MoE, and LFM3."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_lfm.lfm2 import Lfm2, Lfm2Moe
from hubquant_lfm.lfm3 import Lfm3
from hubquant_lfm.lfm_gguf import Lfm2Gguf, Lfm2MoeGguf, Lfm3Gguf
from hubquant_llama import compressed_tensors, in_gguf


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Lfm2(), Lfm2Moe(), Lfm3()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return [
        *compressed_tensors(architecture, Lfm2, Lfm2Moe, binding_class=Binding),
        *compressed_tensors(architecture, Lfm3, runtimes={"transformers": ()}),
        *in_gguf(architecture, {Lfm2: Lfm2Gguf, Lfm2Moe: Lfm2MoeGguf, Lfm3: Lfm3Gguf}),
    ]
