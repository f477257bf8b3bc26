"""Liquid AI's LFM2, dense and MoE, and LFM3."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_lfm.lfm2 import Lfm2, Lfm2Moe
from hubquant_lfm.lfm3 import Lfm3
from hubquant_lfm.lfm_gguf import Lfm2Gguf, Lfm2MoeGguf, Lfm3Gguf
from hubquant_llama.format_bindings import COMPRESSED_TENSORS, TRANSFORMERS_AND_VLLM, compressed_tensors, in_gguf


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Lfm2(), Lfm2Moe(), Lfm3()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    if type(architecture) not in (Lfm2, Lfm2Moe):
        compressed_too = compressed_tensors(architecture, Lfm3, runtimes={"transformers": ()})
        return [*compressed_too, *in_gguf(architecture, {Lfm3: Lfm3Gguf})]
    # In compressed-tensors, transformers and vLLM expect the release's names.
    compressed = Binding(architecture, COMPRESSED_TENSORS, TRANSFORMERS_AND_VLLM)
    return [compressed, *in_gguf(architecture, {Lfm2: Lfm2Gguf, Lfm2Moe: Lfm2MoeGguf})]
