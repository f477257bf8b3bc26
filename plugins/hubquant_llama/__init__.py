"""Llama and the families that are shaped like it. The other built-in plugins build on this package.

`dense` holds the class `Llama`, `moe` the mixtures of experts, and `llama_gguf` their bindings to GGUF. `gguf_only`
holds the families that are described for GGUF only.
"""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_llama import gguf_only, llama_gguf
from hubquant_llama.blocks import Config, experts, linear, mlp
from hubquant_llama.dense import Granite, Llama, Olmo3, Qwen2, Qwen3, SmolLm3
from hubquant_llama.format_bindings import compressed_tensors, in_gguf
from hubquant_llama.llama_gguf import LlamaGguf
from hubquant_llama.moe import MIXTRAL_FUSED, GraniteMoe, Mixtral, Qwen2Moe, Qwen3Moe

__all__ = [
    "Config",
    "Llama",
    "LlamaGguf",
    "Qwen3",
    "Qwen3Moe",
    "compressed_tensors",
    "experts",
    "in_gguf",
    "linear",
    "mlp",
]

_GGUF_BINDINGS: dict[type[Llama], type[LlamaGguf]] = {
    Llama: LlamaGguf,
    Granite: llama_gguf.GraniteGguf,
    GraniteMoe: llama_gguf.GraniteMoeGguf,
    Mixtral: llama_gguf.MixtralGguf,
    Olmo3: llama_gguf.Olmo3Gguf,
    Qwen2: llama_gguf.Qwen2Gguf,
    Qwen2Moe: llama_gguf.Qwen2MoeGguf,
    Qwen3: llama_gguf.Qwen3Gguf,
    Qwen3Moe: llama_gguf.Qwen3MoeGguf,
    SmolLm3: llama_gguf.SmolLm3Gguf,
    **gguf_only.GGUF_BINDINGS,
}


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [family() for family in _GGUF_BINDINGS]  # llama.cpp runs every family of this package.


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return [
        *compressed_tensors(architecture, Llama, Granite, Qwen2, Qwen3, Qwen3Moe, SmolLm3, Olmo3),
        *compressed_tensors(architecture, Mixtral, more_fused=MIXTRAL_FUSED, binding_class=Binding),
        *compressed_tensors(architecture, Qwen2Moe, runtimes={"transformers": ()}),  # vLLM has no code for its experts.
        *in_gguf(architecture, _GGUF_BINDINGS),
    ]
