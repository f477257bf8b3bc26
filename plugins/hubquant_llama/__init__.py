"""Llama and the families that are shaped like it."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_llama import gguf
from hubquant_llama.bindings import COMPRESSED_TENSORS, SERVED, compressed_tensors, in_gguf
from hubquant_llama.dense import Granite, Llama, Qwen2, Qwen3, SmolLm3
from hubquant_llama.gguf import LlamaGguf
from hubquant_llama.moe import GraniteMoe, Mixtral, Qwen2Moe, Qwen3Moe
from hubquant_llama.olmo import Olmo3
from hubquant_llama.parts import Config, experts, linear, mlp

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

_IN_GGUF = {
    Llama: LlamaGguf,
    Granite: gguf.GraniteGguf,
    GraniteMoe: gguf.GraniteMoeGguf,
    Mixtral: gguf.MixtralGguf,
    Olmo3: gguf.Olmo3Gguf,
    Qwen2: gguf.Qwen2Gguf,
    Qwen2Moe: gguf.Qwen2MoeGguf,
    Qwen3: gguf.Qwen3Gguf,
    Qwen3Moe: gguf.Qwen3MoeGguf,
    SmolLm3: gguf.SmolLm3Gguf,
}


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Llama(), Granite(), Qwen2(), Qwen3(), SmolLm3(), Olmo3(), GraniteMoe(), Mixtral(), Qwen2Moe(), Qwen3Moe()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return [*_in_compressed_tensors(architecture), *in_gguf(architecture, _IN_GGUF)]


def _in_compressed_tensors(architecture: Architecture) -> list[Binding]:
    if type(architecture) is Mixtral:  # In this format, both loaders expect the release's names.
        return [Binding(architecture, COMPRESSED_TENSORS, SERVED, {"w13": ("w1", "w3")})]
    if type(architecture) in (SmolLm3, Olmo3, Qwen2Moe):  # vLLM has no code of its own for these.
        return compressed_tensors(architecture, type(architecture), runtimes={"transformers": ()})
    return compressed_tensors(architecture, Llama, Granite, Qwen2, Qwen3, Qwen3Moe)
