"""Qwen3.5, dense and MoE, with and without its vision tower."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Difference, Entry
from hubquant_llama import multimodal, rope
from hubquant_qwen.qwen3_next import Qwen3Next, is_proportional
from hubquant_qwen.qwen3_vl import vision_tower

_MLX_PREFIXES = {
    "model.language_model.visual.": "vision_tower.",
    "model.visual.": "vision_tower.",
    **multimodal.MLX_PREFIXES,
    "model.": f"{multimodal.MLX_TEXT}.",
}
# A multimodal config may have these keys, or keys that end in them, at its top level.
_SHARED_KEYS = ("dtype", "bos_token_id", "eos_token_id", "pad_token_id")


class Qwen35(Qwen3Next):
    """Qwen3-Next with a separate matrix for each input of a delta net, and with Qwen3-VL's vision tower.

    The text model has Qwen3-Next's keys and defaults. The docstring of `qwen3_vl.vision_tower` lists the required keys
    of `vision_config`.
    """

    model_types: tuple[str, ...] = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")
    runtimes: Mapping[str, tuple[str, ...]] = {
        **Qwen3Next.runtimes,
        "GPTQModel": ("*.in_proj_a", "*.in_proj_b"),
        "vLLM": (),
    }
    default_mrope_section = (11, 11, 10)  # transformers' default. mlx-vlm has none, so it is written out.

    def prefix(self, checkpoint: Checkpoint) -> str:
        return "model" if "model.embed_tokens.weight" in checkpoint.tensors else multimodal.TORCH_TEXT

    def delta_inputs(self, qkv: int, values: int, heads: int) -> dict[str, int]:
        return {"qkv": qkv, "z": values, "b": heads, "a": heads}

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        if config := checkpoint.config.get("vision_config"):
            # Some fine-tunes were saved with the tower inside the language model.
            nested = "model.language_model.visual.pos_embed.weight" in checkpoint.tensors
            yield from vision_tower(config, "model.language_model.visual" if nested else "model.visual")

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        name = name.replace("model.language_model.", "model.", 1)
        if _has_tower(checkpoint) and name.startswith("model.") and not name.startswith("model.visual."):
            return name.replace("model.", "model.language_model.", 1)
        return name

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the multimodal config, or a text-only one if the output has no tower."""
        config = super().torch_config(checkpoint)
        if _has_tower(checkpoint):
            return config
        family = config["model_type"].removesuffix("_text")
        model_class = "Qwen3_5MoeForCausalLM" if family.endswith("_moe") else "Qwen3_5ForCausalLM"
        shared = {key: value for key, value in config.items() if key.endswith(_SHARED_KEYS)}
        text = config.get("text_config") or config
        text = {key: value for key, value in text.items() if value is not None or key not in shared}
        # transformers stops generating at the top-level `eos_token_id`, whatever `text_config` says.
        if shared.get("eos_token_id") is not None:
            text["eos_token_id"] = shared["eos_token_id"]
        return shared | text | {"model_type": f"{family}_text", "architectures": [model_class]}

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return super().mlx_name(checkpoint, multimodal.replace_prefix(name, _MLX_PREFIXES))

    def mlx_text_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return what `mlx_config` nests under `text_config`, apart from the RoPE settings."""
        return super().mlx_config(checkpoint)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        parameters = self.mlx_rope_parameters(checkpoint)
        parameters.setdefault("mrope_section", list(self.default_mrope_section))
        if "type" not in parameters:
            parameters.setdefault("rope_type", "default")
        text = self.mlx_text_config(checkpoint) | {"rope_parameters": parameters}
        outer = checkpoint.config if "text_config" in checkpoint.config else {}
        return {
            **outer,
            "model_type": checkpoint.config["model_type"].removesuffix("_text"),  # mlx-lm knows no `_text` type.
            "text_config": text,
            "tie_word_embeddings": text["tie_word_embeddings"],
        }

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().mlx_notes(checkpoint)
        if is_proportional(self.settings(checkpoint)):
            yield Difference(
                "mlx-lm applies the rope_type proportional to a part of each head, and transformers to all of it."
            )

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        unfit = dict(super().unfit_runtimes(checkpoint))
        if (kind := rope.rope_type(self.settings(checkpoint).get("rope_scaling"))) not in ("default", "mrope", "yarn"):
            unfit["mlx-vlm"] = f"it ignores {kind} RoPE scaling for this family"
        return unfit


def _has_tower(checkpoint: Checkpoint) -> bool:
    return any(f"{model}.visual.pos_embed.weight" in checkpoint.tensors for model in ("model", "model.language_model"))
