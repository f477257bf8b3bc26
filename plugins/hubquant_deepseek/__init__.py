"""DeepSeek V3, V4 and V4.1, and their drafters."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_deepseek.v3 import DeepSeekV3
from hubquant_deepseek.v4 import DeepSeekV4
from hubquant_deepseek.v41 import DeepSeekV41
from hubquant_llama import compressed_tensors

__all__ = ["DeepSeekV3", "DeepSeekV4", "DeepSeekV41"]


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [DeepSeekV3(), DeepSeekV4(), DeepSeekV41()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    latent_inputs = {"fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa")}
    return compressed_tensors(architecture, DeepSeekV3, more_fused=latent_inputs)
