"""The vision tower of Qwen3-VL and Qwen3.5 as llama.cpp's projector."""

import math
from collections.abc import Sequence

from hubquant.plugin import InputError, Projector
from hubquant_llama import Config, towers
from hubquant_qwen.qwen3_vl import Qwen3Vl

_BLOCK = {**towers.TWO_FRAME_BLOCK, "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
_MERGER = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
_EPSILON = 1e-6  # transformers has no key for it.


def qwen_projector(vision_config: Config, deepstack_layers: Sequence[int] = ()) -> Projector:
    """Return the projector of a tower. `deepstack_layers` are the blocks whose output has a merger of its own."""
    config = {**Qwen3Vl.tower_defaults, **vision_config}
    config["image_size"] = config["patch_size"] * math.isqrt(config["num_position_embeddings"])
    keys = towers.two_frame_size_keys(config, _EPSILON)
    is_deepstack = [block in deepstack_layers for block in range(config["depth"])]
    if list(deepstack_layers) != [block for block, has_merger in enumerate(is_deepstack) if has_merger]:
        raise InputError("llama.cpp's projector needs deepstack_visual_indexes that rise, and that lie in the tower.")
    keys |= {"spatial_merge_size": 2, "is_deepstack_layers": is_deepstack}
    names: towers.Names = {
        **towers.TWO_FRAME_PATCHES,
        "pos_embed": "v.position_embd",
        **towers.block_names("blocks", config["depth"], _BLOCK),
        "merger.norm": "v.post_ln",
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
        **{
            f"deepstack_merger_list.{number}.{name}": f"v.deepstack.{block}.{gguf_name}"
            for number, block in enumerate(deepstack_layers)
            for name, gguf_name in _MERGER.items()
        },
    }
    return Projector("qwen3vl_merger", keys, names, config.get("hidden_act", "gelu_pytorch_tanh"))
