"""Gemma 2 (2B, 9B and 27B), and the class `Gemma`, which holds what Gemma 2, 3 and 4 share."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Entry, InputError
from hubquant_llama import Config, Llama

SOFTCAP_KEYS = ("attn_logit_softcapping", "final_logit_softcapping")
_MAX_GPTQMODEL_LAYERS = 42  # GPTQModel assumes that a deeper model is the 27B, and refuses to load it.


class Gemma(Llama):
    """What Gemma 2, 3 and 4 have in common: four norms in a layer, GELU, and a head that is tied by default."""

    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-lm": (), "GPTQModel": (), "transformers": (), "vLLM": ()}
    reads_bidirectional = True
    mlx_ignores: tuple[str, ...] = ("attention_bias",)
    mlx_assumes: Config = {"hidden_activation": "gelu_pytorch_tanh", "hidden_act": "gelu_pytorch_tanh"}

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        tied = checkpoint.config.get("tie_word_embeddings", checkpoint.text_config.get("tie_word_embeddings", True))
        return config | {"tie_word_embeddings": tied}

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().layer(config, prefix, layer)
        yield self.norm(f"{prefix}.pre_feedforward_layernorm", config["hidden_size"])
        yield self.norm(f"{prefix}.post_feedforward_layernorm", config["hidden_size"])


class Gemma2(Gemma):
    """Gemma 2, which soft-caps its attention scores and its logits.

    The norms multiply by 1 + weight, in transformers and in MLX alike, so `norm_shift` stays 0.
    """

    model_types = ("gemma2",)
    defaults: Config = {
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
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
        for key in SOFTCAP_KEYS:
            if key in checkpoint.config and checkpoint.config[key] is None:
                raise InputError(
                    f"config.json turns {key} off, which mlx-lm cannot do for gemma2. Use --format auto-round."
                )
        return super().mlx_config(checkpoint)

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        if checkpoint.format == "gptq" and checkpoint.config["num_hidden_layers"] > _MAX_GPTQMODEL_LAYERS:
            raise InputError(
                f"GPTQModel does not load a Gemma 2 of more than {_MAX_GPTQMODEL_LAYERS} layers. "
                "Use --format auto-round or --format compressed-tensors."
            )
        return super().torch_config(checkpoint)
