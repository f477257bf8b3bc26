"""Qwen3-VL, dense and MoE, and its vision tower, which Qwen3.5 has too."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hubquant.plugin import Checkpoint, Entry, Kept, Linear, Role, Stored
from hubquant_llama import Config, Qwen3, Qwen3Moe, multimodal, rope
from hubquant_llama.blocks import kept_with_bias

_TOWER = "model.visual"
_MLX_PREFIXES = {**multimodal.MLX_PREFIXES, _TOWER: "vision_tower"}


class Qwen3Vl(Qwen3):
    """Qwen3 beside a vision tower, with multimodal RoPE (M-RoPE), which has axes for time, height and width."""

    model_types: tuple[str, ...] = ("qwen3_vl",)
    runtimes: Mapping[str, tuple[str, ...]] = {**Qwen3.runtimes, "mlx-vlm": ()}
    defaults: Config = {**Qwen3.defaults, "rope_theta": 500000.0, "max_position_embeddings": 128000, "head_dim": 128}
    default_mrope_section = (24, 20, 20)
    # transformers' defaults for `vision_config`. mlx-vlm has others, so they are written out.
    tower_defaults: Config = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "in_channels": 3,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "out_hidden_size": 3584,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    }
    # The model type and class for an output without a tower. A text token has the same position on all three axes of
    # M-RoPE, so plain RoPE gives the same results.
    text_only_model = ("qwen3", "Qwen3ForCausalLM")

    def prefix(self, checkpoint: Checkpoint) -> str:
        return multimodal.TORCH_TEXT

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return super().settings(checkpoint) | {"tie_word_embeddings": multimodal.is_tied(checkpoint)}

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        config = self.tower_settings(checkpoint)
        return vision_tower(config, _TOWER, deepstack_layers=len(config["deepstack_visual_indexes"]))

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name if _has_tower(checkpoint) else multimodal.replace_prefix(name, {multimodal.TORCH_TEXT: "model"})

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the multimodal config, or a text-only one if the output has no tower."""
        if _has_tower(checkpoint):
            return dict(checkpoint.config)
        text = self.settings(checkpoint)
        # Servers treat a model as multimodal if its scaling has M-RoPE's keys.
        scaling = {key: value for key, value in (text.get("rope_scaling") or {}).items() if "mrope" not in key}
        text["rope_scaling"] = None if rope.rope_type(scaling) in ("default", "mrope") else scaling
        text.pop("rope_parameters", None)
        return multimodal.text_only_config(checkpoint, text, *self.text_only_model)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return super().mlx_name(checkpoint, multimodal.replace_prefix(name, _MLX_PREFIXES))

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        text = super().mlx_config(checkpoint)
        text.setdefault("model_type", f"{self.model_types[0]}_text")
        scaling = {
            "mrope_section": list(self.default_mrope_section),
            **(text.get("rope_scaling") or self.rope_settings(text)),
        }
        text["rope_scaling"] = scaling | {"rope_type": rope.rope_type(scaling)}
        # mlx-vlm needs the releases' `model_type` for the tower, but transformers saves a different one.
        tower = self.tower_settings(checkpoint) | {"model_type": self.model_types[0]}
        return {**checkpoint.config, "text_config": text, "vision_config": tower}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        return self.mlx_rope_notes(checkpoint)

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        unfit = dict(super().unfit_runtimes(checkpoint))
        if (kind := rope.rope_type(self.settings(checkpoint).get("rope_scaling"))) not in ("default", "mrope"):
            unfit["mlx-vlm"] = f"it has no {kind} RoPE scaling for Qwen3-VL"
        return unfit


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    """Qwen3-VL with Qwen3 MoE's experts."""

    model_types = ("qwen3_vl_moe",)
    runtimes = {**Qwen3Moe.runtimes, "mlx-vlm": ()}
    defaults: Config = {
        **Qwen3Moe.defaults,
        "rope_theta": 500000.0,
        "max_position_embeddings": 128000,
        "num_experts_per_tok": 4,
    }
    mlx_assumes: Config = {"tie_word_embeddings": False}
    text_only_model = ("qwen3_moe", "Qwen3MoeForCausalLM")

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        # transformers always normalises the routing weights of this family, and MLX follows the key.
        return super().settings(checkpoint) | {"norm_topk_prob": True}

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        """Yield the entries, with the experts' stacks accepted in both orientations.

        The releases store an expert as (inputs, outputs). transformers 5 saves the transpose under the same name. The
        shapes may not tell the two apart, so `transformers_version` decides which orientation is tried first.
        """
        saved_by_v5 = str(checkpoint.config.get("transformers_version")).partition(".")[0] not in ("4", "None")
        for entry in super().text(checkpoint):
            if isinstance(entry, Linear) and entry.role is Role.ROUTED_EXPERT:
                per_expert, stack = entry.stored
                stacks = (stack, _transposed(stack)) if saved_by_v5 else (_transposed(stack), stack)
                yield replace(entry, stored=(per_expert, *stacks))
            else:
                yield entry


def _transposed(stack: Stored) -> Stored:
    """Return the same stack, stored as (count, inputs, outputs)."""
    count, outputs, inputs = stack.shape
    return replace(stack, shape=(count, inputs, outputs), transposed=True)


def _has_tower(checkpoint: Checkpoint) -> bool:
    return f"{_TOWER}.pos_embed.weight" in checkpoint.tensors


def vision_tower(config: Config, tower: str, deepstack_layers: int = 0) -> Iterator[Entry]:
    """Yield the vision tower named `tower`. `config` is the `vision_config`.

    `deepstack_layers` counts the blocks whose output goes through a merger of its own into the first text layers.

    Required keys: `depth`, `hidden_size`, `intermediate_size`, `in_channels`, `patch_size`, `temporal_patch_size`,
    `spatial_merge_size`, `num_position_embeddings` and `out_hidden_size`.
    """
    hidden, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    merged = hidden * config["spatial_merge_size"] ** 2
    kernel = (config["in_channels"], config["temporal_patch_size"], patch, patch)
    yield from kept_with_bias(f"{tower}.patch_embed.proj", hidden, *kernel, mlx_axes=(0, 2, 3, 4, 1))
    yield Kept(f"{tower}.pos_embed.weight", (config["num_position_embeddings"], hidden))
    for number in range(config["depth"]):
        block = f"{tower}.blocks.{number}"
        yield from kept_with_bias(f"{block}.norm1", hidden)
        yield from kept_with_bias(f"{block}.attn.qkv", 3 * hidden, hidden)
        yield from kept_with_bias(f"{block}.attn.proj", hidden, hidden)
        yield from kept_with_bias(f"{block}.norm2", hidden)
        yield from kept_with_bias(f"{block}.mlp.linear_fc1", inner, hidden)
        yield from kept_with_bias(f"{block}.mlp.linear_fc2", hidden, inner)
    yield from kept_with_bias(f"{tower}.merger.norm", hidden)
    yield from kept_with_bias(f"{tower}.merger.linear_fc1", merged, merged)
    yield from kept_with_bias(f"{tower}.merger.linear_fc2", config["out_hidden_size"], merged)
    for number in range(deepstack_layers):
        merger = f"{tower}.deepstack_merger_list.{number}"
        yield from kept_with_bias(f"{merger}.norm", merged)
        yield from kept_with_bias(f"{merger}.linear_fc1", merged, merged)
        yield from kept_with_bias(f"{merger}.linear_fc2", config["out_hidden_size"], merged)
