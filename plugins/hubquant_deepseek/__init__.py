"""DeepSeek V3, V3.2, V4 and V4.1 with their drafters, and Kimi K2 and K2.5, which are built on V3."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_deepseek.deepseek_gguf import DeepSeekV3Gguf
from hubquant_deepseek.kimi import KimiK2, KimiK25, KimiK25Binding
from hubquant_deepseek.v3 import FUSED_LATENT_PROJECTIONS, DeepSeekV3, DeepSeekV32
from hubquant_deepseek.v4 import DeepSeekV4
from hubquant_deepseek.v41 import DeepSeekV41
from hubquant_llama import compressed_tensors, in_gguf

__all__ = ["DeepSeekV3", "DeepSeekV4", "DeepSeekV32", "DeepSeekV41"]


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [DeepSeekV3(), DeepSeekV32(), DeepSeekV4(), DeepSeekV41(), KimiK2(), KimiK25()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return [
        *compressed_tensors(architecture, DeepSeekV3, DeepSeekV32, KimiK2, more_fused=FUSED_LATENT_PROJECTIONS),
        *compressed_tensors(architecture, KimiK25, more_fused=FUSED_LATENT_PROJECTIONS, binding_class=KimiK25Binding),
        *in_gguf(architecture, dict.fromkeys((DeepSeekV3, KimiK2, KimiK25), DeepSeekV3Gguf)),
    ]
