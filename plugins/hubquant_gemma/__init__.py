"""Gemma 2, 3 and 4, with and without their towers."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_gemma.gemma2 import Gemma2
from hubquant_gemma.gemma3 import Gemma3, Gemma3Text
from hubquant_gemma.gemma4 import Gemma4, Gemma4Text
from hubquant_gemma.gemma_gguf import Gemma2Gguf, Gemma3Gguf, Gemma4Gguf
from hubquant_llama import compressed_tensors, in_gguf


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Gemma2(), Gemma3Text(), Gemma3(), Gemma4Text(), Gemma4()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return [
        *compressed_tensors(architecture, Gemma2, Gemma3Text, Gemma4Text, Gemma4),
        *compressed_tensors(architecture, Gemma3, runtimes={"transformers": ()}),
        *in_gguf(architecture, {Gemma2: Gemma2Gguf, Gemma3Text: Gemma3Gguf, Gemma3: Gemma3Gguf}),
        *in_gguf(architecture, {Gemma4Text: Gemma4Gguf, Gemma4: Gemma4Gguf}),
    ]
