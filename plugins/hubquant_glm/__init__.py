"""GLM's mixtures of experts, which descend from DeepSeek V3 and V3.2."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_deepseek.deepseek_gguf import DeepSeekV3Gguf
from hubquant_deepseek.v3 import FUSED_LATENT_PROJECTIONS
from hubquant_glm.glm5_next import Glm5Next
from hubquant_glm.glm5_next_gguf import Glm5NextGguf
from hubquant_glm.glm_gguf import Glm4MoeGguf, GlmMoeDsaGguf
from hubquant_glm.glm_moe import Glm4Moe, Glm4MoeLite, GlmMoeDsa
from hubquant_llama import compressed_tensors, in_gguf

__all__ = ["Glm4Moe"]


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Glm4Moe(), Glm4MoeLite(), GlmMoeDsa(), Glm5Next()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    # GLM-5.3-Flash has no compressed-tensors binding, because transformers fails to join its convolutions there.
    return [
        *compressed_tensors(architecture, Glm4MoeLite, GlmMoeDsa, more_fused=FUSED_LATENT_PROJECTIONS),
        *compressed_tensors(architecture, Glm4Moe),
        *in_gguf(architecture, {Glm5Next: Glm5NextGguf}),
        *in_gguf(architecture, {Glm4Moe: Glm4MoeGguf, Glm4MoeLite: DeepSeekV3Gguf, GlmMoeDsa: GlmMoeDsaGguf}),
    ]
