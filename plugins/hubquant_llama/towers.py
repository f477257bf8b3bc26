"""What vision towers share: the SigLIP tower of Gemma 3 and SmolVLM, and helpers that describe a tower to llama.cpp."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hubquant.plugin import Entry, InputError, Kept, ProjectorTensor
from hubquant_llama import rope
from hubquant_llama.blocks import Config, kept_with_bias

Names = Mapping[str, str | ProjectorTensor]

# CLIP's mean and standard deviation of each colour, which are the defaults of many image processors.
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
# The names that Qwen's and GLM's towers share: first within a block, and then for the patch embedding.
TWO_FRAME_BLOCK: Names = {"norm1": "ln1", "attn.qkv": "attn_qkv", "attn.proj": "attn_out", "norm2": "ln2"}
TWO_FRAME_PATCHES: Names = {
    # llama.cpp has no 3D convolution. It adds the results of a 2D one for each of the two frames.
    "patch_embed.proj.weight": ProjectorTensor(
        "v.patch_embd.weight", axes=(2, 0, 1, 3, 4), parts=("weight", "weight.1")
    ),
    "patch_embed.proj": "v.patch_embd",
}
_SIGLIP_BLOCK = {
    "layer_norm1": "ln1",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    "self_attn.out_proj": "attn_out",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def siglip(config: Config, tower: str) -> Iterator[Entry]:
    """Yield the SigLIP tower named `tower`. `config` is the `vision_config`."""
    hidden, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    kernel = (config["num_channels"], patch, patch)
    yield from kept_with_bias(f"{tower}.embeddings.patch_embedding", hidden, *kernel, mlx_axes=(0, 2, 3, 1))
    yield Kept(f"{tower}.embeddings.position_embedding.weight", ((config["image_size"] // patch) ** 2, hidden))
    for number in range(config["num_hidden_layers"]):
        layer = f"{tower}.encoder.layers.{number}"
        yield from kept_with_bias(f"{layer}.layer_norm1", hidden)
        for projection in ("q_proj", "k_proj", "v_proj", "out_proj"):
            yield from kept_with_bias(f"{layer}.self_attn.{projection}", hidden, hidden)
        yield from kept_with_bias(f"{layer}.layer_norm2", hidden)
        yield from kept_with_bias(f"{layer}.mlp.fc1", inner, hidden)
        yield from kept_with_bias(f"{layer}.mlp.fc2", hidden, inner)
    yield from kept_with_bias(f"{tower}.post_layernorm", hidden)


def siglip_names(config: Config) -> dict[str, str | ProjectorTensor]:
    """Return llama.cpp's names for a SigLIP tower."""
    if config["intermediate_size"] == config["hidden_size"]:
        # llama.cpp tells by these sizes whether an old converter has swapped the two matrices of each MLP.
        raise InputError("llama.cpp would swap its MLPs' matrices, because intermediate_size equals hidden_size.")
    return {
        "embeddings.patch_embedding": "v.patch_embd",
        "embeddings.position_embedding": "v.position_embd",
        **block_names("encoder.layers", config["num_hidden_layers"], _SIGLIP_BLOCK),
        "post_layernorm": "v.post_ln",
    }


def block_names(blocks: str, count: int, names: Names) -> dict[str, ProjectorTensor]:
    """Return llama.cpp's names for all `count` blocks in the list `blocks`, from the `names` within one block."""
    tensors = {name: ProjectorTensor(value) if isinstance(value, str) else value for name, value in names.items()}
    return {
        f"{blocks}.{number}.{name}": replace(tensor, name=f"v.blk.{number}.{tensor.name}")
        for number in range(count)
        for name, tensor in tensors.items()
    }


def size_keys(config: Config, epsilon: float) -> dict[str, Any]:
    """Return the keys that every projector has, from a `vision_config` with SigLIP's names for the sizes."""
    require(config, num_channels=3)
    return {
        "image_size": config["image_size"],
        "patch_size": config["patch_size"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": float(epsilon),
    }


def two_frame_size_keys(config: Config, epsilon: float) -> dict[str, Any]:
    """Return `size_keys` for a tower like Qwen's or GLM's, whose patches span two frames and are merged in fours."""
    require(config, in_channels=3, spatial_merge_size=2, temporal_patch_size=2, rope_theta=10000)
    sizes = {"num_hidden_layers": config["depth"], "num_attention_heads": config["num_heads"]}
    return size_keys({**config, **sizes}, epsilon)


def require(config: Config, **built_in: Any) -> None:
    """Refuse a config that states another value than the one that is built into llama.cpp's projector."""
    stated = {**config, **rope.stated_settings(config)}
    for key, value in built_in.items():
        if stated.get(key) not in (None, value):
            raise InputError(f"config.json sets {key} to {stated[key]} for it, and llama.cpp's projector has {value}.")
