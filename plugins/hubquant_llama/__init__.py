"""Llama and the families that are shaped like it."""

from hubquant.plugin import Architecture, hookimpl
from hubquant_llama.dense import Granite, Llama, Qwen2, Qwen3
from hubquant_llama.moe import GraniteMoe, Mixtral, Qwen3Moe
from hubquant_llama.parts import Config, experts, linear, mlp

__all__ = ["Config", "Llama", "Qwen3", "Qwen3Moe", "experts", "linear", "mlp"]


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Llama(), Granite(), Qwen2(), Qwen3(), GraniteMoe(), Mixtral(), Qwen3Moe()]
