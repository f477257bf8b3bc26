"""MiniMax M2, and the later releases with its model type, `minimax_m2`."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Architecture, Binding, Checkpoint, Dropped, Entry, Kept, hookimpl
from hubquant_deepseek.bit_rules import DeepSeekBits
from hubquant_llama import Config, Llama, compressed_tensors, experts, in_gguf
from hubquant_llama.blocks import NUMBERED_PROJECTIONS, rename_words
from hubquant_llama.llama_gguf import SIGMOID_GATING, MixtralGguf, NeoxGguf, expert_keys
from hubquant_llama.moe import MIXTRAL_FUSED, MIXTRAL_WORDS


class MiniMaxM2(DeepSeekBits, Llama):
    """Mixtral with norms over all heads' queries and keys, partial RoPE, and a bias in its router.

    Required keys: `num_local_experts`.
    """

    model_types = ("minimax_m2",)
    runtimes = {"mlx-lm": (), "transformers": ()}  # GPTQModel looks for the experts under their old names.
    defaults: Config = {
        "rope_theta": 5e6,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 196608,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
    }
    mlx_scales_rope = False

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().attention(config, prefix, layer)
        yield from self.qk_norms_across_heads(config, prefix)

    def has_bias(self, config: Config, letter: str) -> bool:
        return False

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, count, hidden = f"{prefix}.block_sparse_moe", config["num_local_experts"], config["hidden_size"]
        # The releases route in float32, and so does mlx-lm.
        yield Kept(f"{block}.gate.weight", (count, hidden), precise=True)
        yield Kept(f"{block}.e_score_correction_bias", (count,), precise=True)
        yield from experts(block, count, hidden, config["intermediate_size"], names=NUMBERED_PROJECTIONS)

    def mtp(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        """Drop the layers for multi-token prediction (MTP), which are numbered after the model's own layers."""
        layer_count, mtp_count = checkpoint.config["num_hidden_layers"], checkpoint.config.get("num_mtp_modules") or 0
        stored_layers = {int(name.split(".")[2]) for name in checkpoint.tensors if name.startswith("model.layers.")}
        extra_layers = sorted(layer for layer in stored_layers if layer >= layer_count)
        # Extra layers that do not match `num_mtp_modules` are more likely real layers that the config miscounts.
        if len(extra_layers) == mtp_count:
            for layer in extra_layers:
                yield Dropped(f"model.layers.{layer}.*", "no tested loader runs MiniMax M2's MTP layers")

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return rename_words(name, MIXTRAL_WORDS)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        return {"shared_intermediate_size": 0} | config | {"rotary_dim": _rotary_dim(config), "use_qk_norm": True}


class MiniMaxM2Gguf(NeoxGguf):
    llama_cpp_name = "minimax-m2"
    assumes = {"tie_word_embeddings": False}
    layer_names = {**MixtralGguf.layer_names, "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias"}

    def rotary_dim(self, config: Config) -> int:
        return _rotary_dim(config)

    def keys(self, config: Config) -> dict[str, Any]:
        routing = expert_keys(config, config["num_local_experts"], config["intermediate_size"])
        return super().keys(config) | routing | {"expert_gating_func": SIGMOID_GATING}


def _rotary_dim(config: Config) -> int:
    """Return how many of a head's dimensions RoPE rotates.

    As in transformers, `partial_rotary_factor` takes precedence over `rotary_dim`. mlx-lm reads only `rotary_dim`.
    """
    fraction, head_dim = config.get("partial_rotary_factor"), config["head_dim"]
    return int(head_dim * fraction if fraction else config.get("rotary_dim") or head_dim)


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [MiniMaxM2()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return [
        *compressed_tensors(architecture, MiniMaxM2, more_fused=MIXTRAL_FUSED, binding_class=Binding),
        *in_gguf(architecture, {MiniMaxM2: MiniMaxM2Gguf}),
    ]
