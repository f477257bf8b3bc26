"""The vision tower of Qwen3-VL and Qwen3.5."""

from collections.abc import Iterator

from hubquant.plugin import Entry, Kept
from hubquant_llama import Config


def vision_tower(config: Config, tower: str, taps: int = 0) -> Iterator[Entry]:
    """`taps` counts the blocks whose output goes through a merger of its own into the first text layers."""

    def with_bias(name: str, *shape: int, mlx_axes: tuple[int, ...] = ()) -> Iterator[Entry]:
        yield Kept(f"{tower}.{name}.weight", shape, mlx_axes=mlx_axes)
        yield Kept(f"{tower}.{name}.bias", shape[:1])

    hidden, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    merged = hidden * config["spatial_merge_size"] ** 2
    kernel = (config["in_channels"], config["temporal_patch_size"], patch, patch)
    yield from with_bias("patch_embed.proj", hidden, *kernel, mlx_axes=(0, 2, 3, 4, 1))
    yield Kept(f"{tower}.pos_embed.weight", (config["num_position_embeddings"], hidden))
    for block in range(config["depth"]):
        yield from with_bias(f"blocks.{block}.norm1", hidden)
        yield from with_bias(f"blocks.{block}.attn.qkv", 3 * hidden, hidden)
        yield from with_bias(f"blocks.{block}.attn.proj", hidden, hidden)
        yield from with_bias(f"blocks.{block}.norm2", hidden)
        yield from with_bias(f"blocks.{block}.mlp.linear_fc1", inner, hidden)
        yield from with_bias(f"blocks.{block}.mlp.linear_fc2", hidden, inner)
    yield from with_bias("merger.norm", hidden)
    yield from with_bias("merger.linear_fc1", merged, merged)
    yield from with_bias("merger.linear_fc2", config["out_hidden_size"], merged)
    for merger in (f"deepstack_merger_list.{tap}" for tap in range(taps)):
        yield from with_bias(f"{merger}.norm", merged)
        yield from with_bias(f"{merger}.linear_fc1", merged, merged)
        yield from with_bias(f"{merger}.linear_fc2", config["out_hidden_size"], merged)
