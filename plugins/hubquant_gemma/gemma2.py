"""Gemma 2, which caps its attention scores and its logits."""

from typing import Any

from hubquant.plugin import Checkpoint, InputError
from hubquant_gemma.base import Gemma
from hubquant_llama import Config

_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_MOST_GPTQMODEL_LAYERS = 42  # By this it knows the 27B model, which it does not load.


class Gemma2(Gemma):
    """Its norms multiply by 1 + weight. MLX's do the same for this family, so they are not shifted."""

    model_types = ("gemma2",)
    defaults: Config = {
        **_CAPS,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
    }
    mlx_assumes: Config = {**Gemma.mlx_assumes, "tie_word_embeddings": True}
    mlx_scales_rope = False

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        for key, default in _CAPS.items():
            if checkpoint.config.get(key, default) is None:
                raise InputError(
                    f"config.json turns {key} off, which mlx-lm cannot do for gemma2. Use --format auto-round."
                )
        return super().mlx_config(checkpoint)

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        if checkpoint.format == "gptq" and checkpoint.config["num_hidden_layers"] > _MOST_GPTQMODEL_LAYERS:
            raise InputError(
                f"GPTQModel does not load a Gemma 2 of more than {_MOST_GPTQMODEL_LAYERS} layers. "
                "Use --format auto-round or --format compressed-tensors."
            )
        return super().torch_config(checkpoint)
