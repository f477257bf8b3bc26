"""Mistral 3, Ministral 3 and Mistral Large 4. Mistral 7B and Mixtral are in `hubquant_llama`."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_llama import compressed_tensors, in_gguf
from hubquant_mistral.large4 import MistralLarge4
from hubquant_mistral.mistral3 import Ministral3, Mistral3
from hubquant_mistral.mistral_gguf import Mistral3Gguf


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Ministral3(), Mistral3(), MistralLarge4()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return [
        *compressed_tensors(architecture, Ministral3, Mistral3),
        *in_gguf(architecture, {Ministral3: Mistral3Gguf, Mistral3: Mistral3Gguf}),
    ]
