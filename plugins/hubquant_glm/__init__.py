"""GLM's mixtures of experts, which descend from DeepSeek V3 and V3.2."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_deepseek.v3 import LATENT_INPUTS
from hubquant_glm.glm4 import Glm4Moe, Glm4MoeLite
from hubquant_glm.glm5 import GlmMoeDsa
from hubquant_llama import compressed_tensors

__all__ = ["Glm4Moe"]


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Glm4Moe(), Glm4MoeLite(), GlmMoeDsa()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    latent = compressed_tensors(architecture, Glm4MoeLite, GlmMoeDsa, more_fused=LATENT_INPUTS)
    return latent or compressed_tensors(architecture, Glm4Moe)
