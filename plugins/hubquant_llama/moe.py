"""Llama-shaped mixtures of experts."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Entry, Linear, Role
from hubquant_llama.dense import Granite, Llama, Qwen3
from hubquant_llama.parts import Config, experts, gated_shared_expert

# For the families whose experts transformers renames. Its names are written, and vLLM looks for the release's.
_WITHOUT_VLLM = {name: barred for name, barred in Llama.runtimes.items() if name != "vLLM"}
_MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class GraniteMoe(Granite):
    model_types = ("granitemoe",)
    runtimes = {**_WITHOUT_VLLM, "GPTQModel": ("*.experts.*",)}  # It looks for them under names that no longer exist.

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, count, hidden = f"{prefix}.block_sparse_moe", config["num_local_experts"], config["hidden_size"]
        yield Linear(f"{block}.router.layer", Role.ROUTER, (count, hidden))
        fused = ("input_linear.weight", "output_linear.weight")
        yield from experts(block, count, hidden, config["intermediate_size"], fused=fused)

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name.replace(".router.layer", ".router")


class Mixtral(Llama):
    model_types = ("mixtral",)
    runtimes = _WITHOUT_VLLM
    defaults: Config = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "attention_bias": False}
    mlx_ignores = ("head_dim",)
    mlx_scales_rope = False

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, count, hidden = f"{prefix}.block_sparse_moe", config["num_local_experts"], config["hidden_size"]
        yield Linear(f"{block}.gate", Role.ROUTER, (count, hidden))
        yield from experts(block, count, hidden, config["intermediate_size"], names=("w1", "w3", "w2"))

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return ".".join(_MIXTRAL_NAMES.get(word, word) for word in name.split("."))


class Qwen3Moe(Qwen3):
    model_types: tuple[str, ...] = ("qwen3_moe",)
    mlx_scales_rope = False
    # GPTQModel does not expect the dense layers that `mlp_only_layers` and `decoder_sparse_step` put among the others.
    runtimes: Mapping[str, tuple[str, ...]] = {
        **Qwen3.runtimes,
        "GPTQModel": ("*.mlp.gate_proj", "*.mlp.up_proj", "*.mlp.down_proj"),
    }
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


class Qwen2Moe(Qwen3Moe):
    """Qwen3 MoE with Qwen2's attention and a shared expert."""

    model_types = ("qwen2_moe",)
    runtimes = {**_WITHOUT_VLLM, "GPTQModel": Qwen3Moe.runtimes["GPTQModel"]}
    defaults: Config = {**Qwen3Moe.defaults, "qkv_bias": True, "num_experts_per_tok": 4}
    mlx_ignores = ("head_dim",)
    mlx_assumes: Config = {
        "qkv_bias": True,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "tie_word_embeddings": False,
    }

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        return Llama.attention(self, config, prefix, layer)

    def has_bias(self, config: Config, letter: str) -> bool:
        return config["qkv_bias"] and letter != "o"

    def mixture(self, config: Config, block: str) -> Iterator[Entry]:
        yield from super().mixture(config, block)
        yield from gated_shared_expert(block, config["hidden_size"], config["shared_expert_intermediate_size"])

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        # mlx-lm follows no scaling for this family, and would not load a config that has one.
        return super().mlx_config(checkpoint) | {"rope_scaling": None}
