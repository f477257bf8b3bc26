"""Llama-shaped mixtures of experts."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Checkpoint, Entry, Linear, Role
from hubquant_llama.dense import Llama, Qwen3
from hubquant_llama.parts import Config, experts


class GraniteMoe(Llama):
    model_types = ("granitemoe",)
    runtimes = {**Llama.runtimes, "GPTQModel": ("*.experts.*",)}

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, count, hidden = f"{prefix}.block_sparse_moe", config["num_local_experts"], config["hidden_size"]
        yield Linear(f"{block}.router.layer", Role.ROUTER, (count, hidden))
        fused = ("input_linear.weight", "output_linear.weight")
        yield from experts(block, count, hidden, config["intermediate_size"], fused=fused)


class Mixtral(Llama):
    model_types = ("mixtral",)
    defaults: Config = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "attention_bias": False}
    mlx_ignores = ("head_dim",)

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, count, hidden = f"{prefix}.block_sparse_moe", config["num_local_experts"], config["hidden_size"]
        yield Linear(f"{block}.gate", Role.ROUTER, (count, hidden))
        yield from experts(block, count, hidden, config["intermediate_size"], names=("w1", "w3", "w2"))


class Qwen3Moe(Qwen3):
    model_types: tuple[str, ...] = ("qwen3_moe",)
    defaults: Config = {**Qwen3.defaults, "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": False}

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        if "num_local_experts" in config:  # As transformers 5 saves it.
            config.setdefault("num_experts", config["num_local_experts"])
        return config

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        skipped = layer in config.get("mlp_only_layers", ()) or (layer + 1) % config.get("decoder_sparse_step", 1)
        if skipped or not config.get("num_experts"):
            return super().feed_forward(config, prefix, layer)
        return self.mixture(config, f"{prefix}.mlp")

    def mixture(self, config: Config, block: str) -> Iterator[Entry]:
        count, hidden = config["num_experts"], config["hidden_size"]
        yield Linear(f"{block}.gate", Role.ROUTER, (count, hidden))
        yield from experts(block, count, hidden, config["moe_intermediate_size"])
