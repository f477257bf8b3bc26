"""Phi-3, and Phi-4, which has its model type: Llama with fused projections."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Architecture, Checkpoint, Entry, Linear, Role, hookimpl
from hubquant_llama import Config, Llama


class Phi3(Llama):
    model_types = ("phi3",)
    runtimes = {"mlx-lm": (), "transformers": ()}  # GPTQModel looks for gate_proj and up_proj apart.
    defaults: Config = {"rope_theta": 10000.0, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    mlx_ignores = ("head_dim",)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        inner, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
        yield Linear(f"{prefix}.self_attn.qkv_proj", Role.ATTENTION, (inner + 2 * keys, config["hidden_size"]))
        yield Linear(f"{prefix}.self_attn.o_proj", Role.ATTENTION, (config["hidden_size"], inner))

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        yield Linear(f"{prefix}.mlp.gate_up_proj", Role.FEED_FORWARD, (2 * inner, hidden))
        yield Linear(f"{prefix}.mlp.down_proj", Role.FEED_FORWARD, (hidden, inner))

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        rope = (config := super().mlx_config(checkpoint)).get("rope_scaling") or {}
        # mlx-lm needs the key `type`. transformers takes "su" and "yarn" for this too, and knows no other scaling.
        return config | {"rope_scaling": rope | {"type": "longrope"} if "long_factor" in rope else None}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().mlx_notes(checkpoint)
        if (rope := self.mlx_config(checkpoint)["rope_scaling"]) and rope["long_factor"] != rope["short_factor"]:
            yield "mlx-lm rotates by long_factor at every length, where transformers uses short_factor for short texts."


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Phi3()]
