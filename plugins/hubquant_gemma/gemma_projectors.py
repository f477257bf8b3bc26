"""The vision towers of Gemma 3 and Gemma 4 as llama.cpp's projectors."""

import math

from hubquant.plugin import Projector, ProjectorTensor
from hubquant_gemma.gemma3 import Gemma3
from hubquant_gemma.gemma4_towers import VISION_DEFAULTS
from hubquant_llama import Config, towers
from hubquant_llama.llama_gguf import ffn_names

_GELU = "gelu_pytorch_tanh"
_GEMMA4_MATRICES = {
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    "self_attn.o_proj": "attn_out",
    **ffn_names("mlp"),
}
_GEMMA4_BLOCK = {
    **_GEMMA4_MATRICES,  # These keys name the limits of a clipped matrix, and the next ones its weight.
    **{f"{name}.linear": gguf_name for name, gguf_name in _GEMMA4_MATRICES.items()},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_UNUSED_IMAGE_SIZE = 224  # Gemma 4 takes images of any size, and llama.cpp still requires the key.
_NO_AUDIO = "The audio tower is left out, so this model takes images and text but no sound."
_OLDER_BUILDS = (
    "For images, use a build of llama.cpp from June 2026 or later. Earlier ones, such as b9222, normalize Gemma 4's "
    "image embeddings after their projection, where the source does so before it."
)


def gemma3_projector(outer: Config, config: Config) -> Projector:
    """Return Gemma 3's projector. `outer` is the whole config, and `config` has the tower's settings."""
    tokens_per_side = math.isqrt({**Gemma3.outer_defaults, **outer}["mm_tokens_per_image"])
    pooling = {"projector.scale_factor": config["image_size"] // config["patch_size"] // tokens_per_side}
    names = towers.siglip_names(config) | {
        # llama.cpp transposes this matrix as it runs, which some of its backends cannot do in bfloat16.
        "mm_input_projection_weight": ProjectorTensor("mm.input_projection.weight", is_float32=True),
        # This is Gemma's norm, which multiplies by 1 + weight. The tower's norms are SigLIP's, which do not.
        "mm_soft_emb_norm": ProjectorTensor("mm.soft_emb_norm", shift=1.0),
    }
    return Projector(
        "gemma3", towers.size_keys(config, config["layer_norm_eps"]) | pooling, names, config["hidden_act"]
    )


def gemma4_projector(vision_config: Config) -> Projector:
    """Return Gemma 4's projector for images."""
    config = {**VISION_DEFAULTS, **vision_config, "image_size": _UNUSED_IMAGE_SIZE}
    hidden, heads, patch = config["hidden_size"], config["num_attention_heads"], config["patch_size"]
    towers.require(config, rope_theta=100, hidden_activation=_GELU, num_key_value_heads=heads, head_dim=hidden // heads)
    keys = towers.size_keys(config, config.get("rms_norm_eps", 1e-6))
    keys["projector.scale_factor"] = config.get("pooling_kernel_size", 3)
    names: towers.Names = {
        # The source multiplies each patch's pixels by a matrix, and llama.cpp convolves.
        "patch_embedder.input_proj": ProjectorTensor("v.patch_embd", (hidden, patch, patch, 3), axes=(0, 3, 1, 2)),
        "position_embedding_table": "v.position_embd.weight",
        **towers.block_names("encoder.layers", config["num_hidden_layers"], _GEMMA4_BLOCK),
        "std_bias": "v.std_bias",
        "std_scale": "v.std_scale",
        "embed_vision.embedding_projection": "mm.input_projection",
    }
    return Projector(
        "gemma4v",
        keys,
        names,
        image_mean=(0, 0, 0),
        image_std=(1, 1, 1),
        left_out={"*audio*": _NO_AUDIO},
        notes=(_OLDER_BUILDS,),
        type_key="clip.vision.projector_type",
    )
