"""GGUF bindings for Qwen3-Next, Qwen3.5 and Qwen3-VL. `qwen_projector` has their vision tower."""

from collections.abc import Mapping, Sequence
from typing import Any

from hubquant.plugin import Arrangement, Checkpoint, Kept, Projector
from hubquant_llama import Config, rope, windows
from hubquant_llama.llama_gguf import QWEN_RERANK_OPENING, NeoxGguf, Qwen3MoeGguf
from hubquant_qwen.qwen3_5 import Qwen35
from hubquant_qwen.qwen3_vl import Qwen3Vl
from hubquant_qwen.qwen_projector import qwen_projector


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
    drafter_names = {
        "mtp.pre_fc_norm_embedding": "nextn.enorm",
        "mtp.pre_fc_norm_hidden": "nextn.hnorm",
        "mtp.fc": "nextn.eh_proj",
        "mtp.norm": "nextn.shared_head_norm",
    }
    rotates_a_part = True

    def transform(self, entry: Kept) -> tuple[float, tuple[int, ...]]:
        return entry.mlx_shift, ()  # Like MLX, llama.cpp multiplies by a norm's weight alone.

    def keys(self, config: Config) -> dict[str, Any]:
        interval, types = config["full_attention_interval"], windows.layer_types(config)
        if not windows.is_regular(types, interval):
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
        """Sort the rows of a delta net's input projection by kind, and split off the gates.

        The source has each key head's queries, keys, values and gates together. The file has all queries, then all
        keys, then all values, and the gates in a tensor of their own.
        """
        config = self.settings(checkpoint)
        heads, key_rows = config["linear_num_key_heads"], config["linear_key_head_dim"]
        value_rows = config["linear_num_value_heads"] // heads * config["linear_value_head_dim"]  # For each key head.
        head_rows = 2 * (key_rows + value_rows)
        rows: list[int] = []
        first = 0
        for size in (key_rows, key_rows, value_rows, value_rows):
            rows += (head * head_rows + first + row for head in range(heads) for row in range(size))
            first += size
        parts = ("attn_qkv", heads * (2 * key_rows + value_rows)), ("attn_gate", heads * value_rows)
        return {"attn_qkv": Arrangement(rows=tuple(rows), parts=parts), "ssm_a": Arrangement(is_decay=True)}


class Qwen35Gguf(Qwen3NextGguf):
    drafter_build = "b9180"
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
        return super().keys(config) | _mrope_keys(config, Qwen35.default_mrope_section)

    def projector(self, checkpoint: Checkpoint, processor: Config) -> Projector:
        return qwen_projector(self.tower_settings(checkpoint))

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        """Reorder the value heads of a delta net.

        The source has each key head's value heads together. The file has the first value head of every key head, then
        the second of every key head, and so on.
        """
        config = self.settings(checkpoint)
        key_heads, head_dim = config["linear_num_key_heads"], config["linear_value_head_dim"]
        per_key_head = config["linear_num_value_heads"] // key_heads
        qk_rows = 2 * key_heads * config["linear_key_head_dim"]
        head_order = tuple(head * per_key_head + index for index in range(per_key_head) for head in range(key_heads))
        value_order = tuple(head * head_dim + row for head in head_order for row in range(head_dim))
        qkv_order = Arrangement(rows=(*range(qk_rows), *(qk_rows + row for row in value_order)))
        return {
            **dict.fromkeys(("attn_qkv", "ssm_conv1d"), qkv_order),
            **dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_dt"), Arrangement(rows=head_order)),
            "attn_gate": Arrangement(rows=value_order),
            "ssm_a": Arrangement(rows=head_order, is_decay=True),
            "ssm_out": Arrangement(columns=value_order),
        }


class Qwen3VlGguf(Qwen3MoeGguf):
    rerank_prompt = (
        f"{QWEN_RERANK_OPENING}Given a search query, retrieve relevant candidates that answer the query."
        "<Query>:{query}\n<Document>:{document}<|im_end|>\n<|im_start|>assistant\n"
    )
    assumes = {**NeoxGguf.assumes, "decoder_sparse_step": 1, "mlp_only_layers": []}

    def family(self, checkpoint: Checkpoint) -> str:
        return "qwen3vlmoe" if self.settings(checkpoint).get("num_experts") else "qwen3vl"

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        tower = self.tower_settings(checkpoint)
        return super().settings(checkpoint) | {"deepstack_layers": len(tower["deepstack_visual_indexes"])}

    def keys(self, config: Config) -> dict[str, Any]:
        deepstack = {"n_deepstack_layers": config["deepstack_layers"]}
        return super().keys(config) | _mrope_keys(config, Qwen3Vl.default_mrope_section) | deepstack

    def projector(self, checkpoint: Checkpoint, processor: Config) -> Projector:
        tower = self.tower_settings(checkpoint)
        return qwen_projector(tower, tower["deepstack_visual_indexes"])


def _mrope_keys(config: Config, default: Sequence[int]) -> dict[str, list[int]]:
    """Return the key for M-RoPE's sections: how many pairs rotate by time, by height and by width.

    llama.cpp has a fourth axis, which gets 0 pairs.
    """
    return {"rope.dimension_sections": [*rope.stated_settings(config).get("mrope_section", default), 0][:4]}
