"""Hybrids of Mamba-2 and attention: Nemotron-H and Granite 4."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_llama import compressed_tensors, in_gguf
from hubquant_mamba.granite4 import GraniteMoeHybrid
from hubquant_mamba.mamba_gguf import GraniteHybridGguf, NemotronHGguf
from hubquant_mamba.nemotron_h import NemotronH


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [NemotronH(), GraniteMoeHybrid()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return [
        *compressed_tensors(architecture, NemotronH),
        *in_gguf(architecture, {NemotronH: NemotronHGguf, GraniteMoeHybrid: GraniteHybridGguf}),
    ]
