"""Kimi K2.5's vision tower. The release, transformers and mlx-vlm each have their own keys for its sizes."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any

from hubquant.plugin import Checkpoint, Entry, Kept
from hubquant_llama import Config

_POSITIONS = "vision_tower.patch_embed.pos_emb.weight"
_SIZES = {  # By transformers' key: the release's key, and the default.
    "hidden_size": ("vt_hidden_size", 1152),
    "intermediate_size": ("vt_intermediate_size", 4304),
    "num_hidden_layers": ("vt_num_hidden_layers", 27),
    "num_attention_heads": ("vt_num_attention_heads", 16),
    "pos_emb_height": ("init_pos_emb_height", 64),
    "pos_emb_width": ("init_pos_emb_width", 64),
    "pos_emb_time": ("init_pos_emb_time", 4),
    "patch_size": ("patch_size", 14),
    "merge_kernel_size": ("merge_kernel_size", [2, 2]),
}


def is_in(checkpoint: Checkpoint) -> bool:
    return _POSITIONS in checkpoint.tensors


def tower(config: Config, text_width: int) -> Iterator[Entry]:
    sizes = _sizes(config)
    hidden, inner, patch = sizes["hidden_size"], sizes["intermediate_size"], sizes["patch_size"]
    merged = hidden * prod(sizes["merge_kernel_size"])
    yield from _with_bias("vision_tower.patch_embed.proj", hidden, 3, patch, patch, mlx_axes=(0, 2, 3, 1))
    yield Kept(_POSITIONS, (sizes["pos_emb_height"], sizes["pos_emb_width"], hidden))
    for number in range(sizes["num_hidden_layers"]):
        block = f"vision_tower.encoder.blocks.{number}"
        yield from _with_bias(f"{block}.norm0", hidden)
        yield from _with_bias(f"{block}.wqkv", 3 * hidden, hidden)
        yield from _with_bias(f"{block}.wo", hidden, hidden)
        yield from _with_bias(f"{block}.norm1", hidden)
        yield from _with_bias(f"{block}.mlp.fc0", inner, hidden)
        yield from _with_bias(f"{block}.mlp.fc1", hidden, inner)
    yield from _with_bias("vision_tower.encoder.final_layernorm", hidden)
    yield from _with_bias("mm_projector.pre_norm", hidden)
    yield from _with_bias("mm_projector.proj.0", merged, merged)
    yield from _with_bias("mm_projector.proj.2", text_width, merged)


def mlx_name(name: str) -> str:
    return re.sub(r"\.(wqkv|wo)\.", r".attn.\1.", name.replace(".encoder.", "."))


def mlx_settings(config: Config) -> dict[str, Any]:
    """The `vision_config` for mlx-vlm."""
    sizes = _sizes(config)
    return {
        **config,
        **sizes,
        "model_type": "moonvit",
        "depth": sizes["num_hidden_layers"],
        "embed_dim": sizes["hidden_size"],
        "num_heads": sizes["num_attention_heads"],
        "init_pos_emb_height": sizes["pos_emb_height"],
        "init_pos_emb_width": sizes["pos_emb_width"],
    }


def torch_settings(config: Config) -> dict[str, Any]:
    """The keys of the whole model's config from which transformers builds the tower and its projector."""
    sizes = _sizes(config)
    return {"vision_config": {**config, **sizes}, "projection_hidden_size": sizes["hidden_size"]}


def _sizes(config: Config) -> dict[str, Any]:
    return {key: config.get(key, config.get(released, default)) for key, (released, default) in _SIZES.items()}


def _with_bias(name: str, *shape: int, mlx_axes: tuple[int, ...] = ()) -> Iterator[Entry]:
    yield Kept(f"{name}.weight", shape, mlx_axes=mlx_axes)
    yield Kept(f"{name}.bias", shape[:1])
