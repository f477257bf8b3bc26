"""The Llama-shaped mixtures of experts: Granite 3 MoE, Mixtral, Qwen3 MoE, and Qwen1.5 and Qwen2 MoE."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Entry, Linear, Role
from hubquant_llama.blocks import (
    NUMBERED_PROJECTIONS,
    PROJECTION_BY_NUMBER,
    Config,
    experts,
    gated_shared_expert,
    rename_words,
)
from hubquant_llama.dense import Granite, Llama, Qwen3

# transformers renames some families' experts. The output has the new names, and vLLM looks for the release's names.
_WITHOUT_VLLM = {name: globs for name, globs in Llama.runtimes.items() if name != "vLLM"}
# transformers' name for each word of a tensor name in Mixtral's releases.
MIXTRAL_WORDS = {"block_sparse_moe": "mlp", **PROJECTION_BY_NUMBER}
MIXTRAL_FUSED = {"w13": ("w1", "w3")}  # vLLM's name for the gate and up projections, under the releases' names.


class GraniteMoe(Granite):
    """Granite with experts, which the releases store in two fused tensors. Required keys: `num_local_experts`."""

    model_types = ("granitemoe",)
    # GPTQModel looks for the experts under names that no longer exist.
    runtimes = {**Granite.runtimes, "GPTQModel": ("*.experts.*",)}
    unwritten_defaults: Config = {"num_experts_per_tok": 2}

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, count, hidden = f"{prefix}.block_sparse_moe", config["num_local_experts"], config["hidden_size"]
        yield Linear(f"{block}.router.layer", Role.ROUTER, (count, hidden))
        fused = ("input_linear.weight", "output_linear.weight")
        yield from experts(block, count, hidden, config["intermediate_size"], fused=fused)

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name.replace(".router.layer", ".router")


class Mixtral(Llama):
    """Llama with a mixture of experts in every layer. Required keys: `num_local_experts`."""

    model_types = ("mixtral",)
    runtimes = _WITHOUT_VLLM
    defaults: Config = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "attention_bias": False}
    unwritten_defaults: Config = {"num_experts_per_tok": 2}
    mlx_ignores = ("head_dim",)
    mlx_scales_rope = False

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, count, hidden = f"{prefix}.block_sparse_moe", config["num_local_experts"], config["hidden_size"]
        yield Linear(f"{block}.gate", Role.ROUTER, (count, hidden))
        yield from experts(block, count, hidden, config["intermediate_size"], names=NUMBERED_PROJECTIONS)

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return rename_words(name, MIXTRAL_WORDS)


class Qwen3Moe(Qwen3):
    """Qwen3 with a mixture of experts. Without `num_experts`, every layer is dense.

    Required keys: `moe_intermediate_size` if a layer has experts, and `intermediate_size` if a layer is dense.
    """

    model_types: tuple[str, ...] = ("qwen3_moe",)
    mlx_scales_rope = False
    # GPTQModel does not expect the dense layers that `mlp_only_layers` and `decoder_sparse_step` put among the others.
    runtimes: Mapping[str, tuple[str, ...]] = {
        **Qwen3.runtimes,
        "GPTQModel": ("*.mlp.gate_proj", "*.mlp.up_proj", "*.mlp.down_proj"),
    }
    defaults: Config = {**Qwen3.defaults, "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": False}
    # `decoder_sparse_step` and `mlp_only_layers` are repeated here for a subclass that replaces `defaults`.
    unwritten_defaults: Config = {"num_experts_per_tok": 8, "decoder_sparse_step": 1, "mlp_only_layers": []}

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        if "num_local_experts" in config:  # transformers 5 saves `num_experts` under this key.
            config.setdefault("num_experts", config["num_local_experts"])
        return config

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        dense_layers, step = self.setting(config, "mlp_only_layers"), self.setting(config, "decoder_sparse_step")
        if layer in dense_layers or (layer + 1) % step or not config.get("num_experts"):
            return super().feed_forward(config, prefix, layer)
        return self.mixture(config, f"{prefix}.mlp")

    def mixture(self, config: Config, block: str) -> Iterator[Entry]:
        """Yield the router and the experts of the mixture named `block`."""
        count, hidden = config["num_experts"], config["hidden_size"]
        yield Linear(f"{block}.gate", Role.ROUTER, (count, hidden))
        yield from experts(block, count, hidden, config["moe_intermediate_size"])


class Qwen2Moe(Qwen3Moe):
    """Qwen3 MoE with Qwen2's attention and a shared expert. Required keys: `shared_expert_intermediate_size`."""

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
        # mlx-lm has no RoPE scaling for this family, and would not load a config with a `rope_scaling`.
        return super().mlx_config(checkpoint) | {"rope_scaling": None}
