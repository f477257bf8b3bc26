"""Mistral 3 and Ministral 3."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_llama import compressed_tensors, in_gguf
from hubquant_mistral.gguf import Mistral3Gguf
from hubquant_mistral.multimodal import Mistral3
from hubquant_mistral.text import Ministral3


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Ministral3(), Mistral3()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return compressed_tensors(architecture, Ministral3, Mistral3) + in_gguf(
        architecture, {Ministral3: Mistral3Gguf, Mistral3: Mistral3Gguf}
    )
