"""MiniMax M2: Mixtral with norms on its whole queries and keys, partial RoPE, and a bias in its router."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Architecture, Binding, Checkpoint, Dropped, Entry, Kept, hookimpl
from hubquant_deepseek.bit_rules import DeepSeekBits
from hubquant_deepseek.gguf import SIGMOID
from hubquant_llama import Config, Llama, experts
from hubquant_llama.bindings import COMPRESSED_TENSORS, SERVED
from hubquant_llama.gguf import HalvesGguf, MixtralGguf, expert_keys
from hubquant_llama.moe import Mixtral


class MiniMaxM2(DeepSeekBits, Llama):
    model_types = ("minimax_m2",)
    runtimes = {"mlx-lm": (), "transformers": ()}  # GPTQModel looks for the experts under their old names.
    defaults: Config = {
        **{"rope_theta": 5e6, "rms_norm_eps": 1e-6, "max_position_embeddings": 196608},
        **{"head_dim": 128, "num_key_value_heads": 8, "num_experts_per_tok": 8},
    }
    mlx_scales_rope = False

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().attention(config, prefix, layer)
        yield self.norm(f"{prefix}.self_attn.q_norm", config["num_attention_heads"] * config["head_dim"])
        yield self.norm(f"{prefix}.self_attn.k_norm", config["num_key_value_heads"] * config["head_dim"])

    def has_bias(self, config: Config, letter: str) -> bool:
        return False

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, count, hidden = f"{prefix}.block_sparse_moe", config["num_local_experts"], config["hidden_size"]
        # The releases route in float32, and so does mlx-lm.
        yield Kept(f"{block}.gate.weight", (count, hidden), precise=True)
        yield Kept(f"{block}.e_score_correction_bias", (count,), precise=True)
        yield from experts(block, count, hidden, config["intermediate_size"], names=("w1", "w3", "w2"))

    def mtp(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        first, count = checkpoint.config["num_hidden_layers"], checkpoint.config.get("num_mtp_modules") or 0
        stored = {int(name.split(".")[2]) for name in checkpoint.tensors if name.startswith("model.layers.")}
        extra = sorted(layer for layer in stored if layer >= first)
        if len(extra) == count:  # Any other number of layers is more likely a config that miscounts.
            for layer in extra:
                yield Dropped(f"model.layers.{layer}.*", "no tested loader runs MiniMax M2's MTP layers")

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return Mixtral().torch_name(checkpoint, name)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        return {"shared_intermediate_size": 0} | config | {"rotary_dim": _rotated(config), "use_qk_norm": True}


class MiniMaxM2Gguf(HalvesGguf):
    llama_cpp_name = "minimax-m2"
    assumes = {"tie_word_embeddings": False}
    layer_names = {**MixtralGguf.layer_names, "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias"}

    def rotated(self, config: Config) -> int:
        return _rotated(config)

    def keys(self, config: Config) -> dict[str, Any]:
        routing = expert_keys(config, config["num_local_experts"], config["intermediate_size"])
        return super().keys(config) | routing | {"expert_gating_func": SIGMOID}


def _rotated(config: Config) -> int:
    """mlx-lm reads only `rotary_dim`, and transformers reads that last."""
    share, width = config.get("partial_rotary_factor"), config["head_dim"]
    return int(width * share if share else config.get("rotary_dim") or width)


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [MiniMaxM2()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    if type(architecture) is not MiniMaxM2:
        return []
    # In compressed-tensors, both loaders expect the release's names.
    return [Binding(architecture, COMPRESSED_TENSORS, SERVED, {"w13": ("w1", "w3")}), MiniMaxM2Gguf(architecture)]
