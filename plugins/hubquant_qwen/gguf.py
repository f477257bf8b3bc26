"""Qwen3-VL and Qwen's hybrid models in GGUF."""

from collections.abc import Mapping, Sequence
from typing import Any

from hubquant.plugin import Arrangement, Checkpoint, Kept
from hubquant_llama import Config, rope, windows
from hubquant_llama.gguf import HalvesGguf, Qwen3MoeGguf


class Qwen3NextGguf(Qwen3MoeGguf):
    llama_cpp_name = "qwen3next"
    layer_names = {
        **Qwen3MoeGguf.layer_names,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkvz": "attn_qkv",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }

    def transform(self, entry: Kept) -> tuple[float, tuple[int, ...]]:
        return entry.mlx_shift, ()  # Like MLX, llama.cpp multiplies by a norm's weight alone.

    def rotated(self, config: Config) -> int:
        return int(config["head_dim"] * config["partial_rotary_factor"])

    def keys(self, config: Config) -> dict[str, Any]:
        interval, kinds = config["full_attention_interval"], windows.layer_types(config)
        if any((kind == windows.FULL) != (number % interval == 0) for number, kind in enumerate(kinds, 1)):
            raise self.refusal(config, "layer_types to a list without a regular interval")
        if config["linear_key_head_dim"] != config["linear_value_head_dim"]:
            raise self.refusal(config, "linear_key_head_dim and linear_value_head_dim to different sizes")
        return super().keys(config) | {
            "full_attention_interval": interval,
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": config["linear_num_value_heads"],
            "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        }

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        """The source has the queries, keys, values and gates of each key head in turn. The file has all of one kind."""
        config = self.settings(checkpoint)
        heads, key = config["linear_num_key_heads"], config["linear_key_head_dim"]
        value = config["linear_num_value_heads"] // heads * config["linear_value_head_dim"]
        kinds, share = ((0, key), (key, key), (2 * key, value), (2 * key + value, value)), 2 * (key + value)
        rows = tuple(
            head * share + first + row for first, size in kinds for head in range(heads) for row in range(size)
        )
        parts = ("attn_qkv", heads * (2 * key + value)), ("attn_gate", heads * value)
        return {"attn_qkv": Arrangement(rows=rows, parts=parts), "ssm_a": Arrangement(is_decay=True)}


class Qwen35Gguf(Qwen3NextGguf):
    layer_names = {
        **Qwen3NextGguf.layer_names,
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
    }

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return super().settings(checkpoint) | {"norm_topk_prob": True}  # transformers has no such key for this family.

    def family(self, checkpoint: Checkpoint) -> str:
        return "qwen35moe" if self.settings(checkpoint).get("num_experts") else "qwen35"

    def keys(self, config: Config) -> dict[str, Any]:
        return super().keys(config) | _sections(config, (11, 11, 10))

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        """The source has each key head's value heads together. The file has the first of each, then the second."""
        config = self.settings(checkpoint)
        key_heads, width = config["linear_num_key_heads"], config["linear_value_head_dim"]
        shared, keys = config["linear_num_value_heads"] // key_heads, 2 * key_heads * config["linear_key_head_dim"]
        heads = tuple(head * shared + turn for turn in range(shared) for head in range(key_heads))
        values = tuple(head * width + row for head in heads for row in range(width))
        behind_keys = Arrangement(rows=(*range(keys), *(keys + row for row in values)))
        return {
            **dict.fromkeys(("attn_qkv", "ssm_conv1d"), behind_keys),
            **dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_dt"), Arrangement(rows=heads)),
            "attn_gate": Arrangement(rows=values),
            "ssm_a": Arrangement(rows=heads, is_decay=True),
            "ssm_out": Arrangement(columns=values),
        }


class Qwen3VlGguf(Qwen3MoeGguf):
    assumes = {**HalvesGguf.assumes, "decoder_sparse_step": 1, "mlp_only_layers": []}

    def family(self, checkpoint: Checkpoint) -> str:
        return "qwen3vlmoe" if self.settings(checkpoint).get("num_experts") else "qwen3vl"

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        taps = (checkpoint.config.get("vision_config") or {}).get("deepstack_visual_indexes", (8, 16, 24))
        return super().settings(checkpoint) | {"deepstack_layers": len(taps)}

    def keys(self, config: Config) -> dict[str, Any]:
        # With the last key, an mmproj file of another converter works beside this one.
        return (
            super().keys(config) | _sections(config, (24, 20, 20)) | {"n_deepstack_layers": config["deepstack_layers"]}
        )


def _sections(config: Config, usual: Sequence[int]) -> dict[str, list[int]]:
    """The pairs that rotate by time, height and width. llama.cpp has a fourth axis."""
    return {"rope.dimension_sections": [*rope.given(config).get("mrope_section", usual), 0][:4]}
