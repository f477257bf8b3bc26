"""gpt-oss (20B and 120B): attention with sinks, and experts with biases and interleaved gate and up projections."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Architecture, Binding, Checkpoint, Entry, InputError, Kept, Linear, Role, Stored, hookimpl
from hubquant_llama import Config, Llama, in_gguf, linear, rope, windows
from hubquant_llama.llama_gguf import NeoxGguf, expert_keys


class GptOss(Llama):
    """gpt-oss. Required keys: `num_local_experts`."""

    model_types = ("gpt_oss",)
    runtimes = {"mlx-lm": ()}
    defaults: Config = {"rope_theta": 150000.0, "rms_norm_eps": 1e-5, "attention_bias": True, "head_dim": 64}
    unwritten_defaults: Config = {"sliding_window": 128, "num_experts_per_tok": 4, "max_position_embeddings": 131072}
    # The scaling that transformers applies if the config has no RoPE settings.
    default_rope: Config = {"rope_type": "yarn", "factor": 32.0, rope.ORIGINAL_CONTEXT: 4096, "truncate": False}
    mlx_assumes: Config = {
        "attention_bias": True,
        "tie_word_embeddings": False,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    }

    def rope_settings(self, config: Config) -> dict[str, Any]:
        has_no_rope = not config.get("rope_scaling") and config.get("rope_parameters") is None
        return super().rope_settings({**config, "rope_scaling": self.default_rope} if has_no_rope else config)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().attention(config, prefix, layer)
        yield Kept(f"{prefix}.self_attn.sinks", (config["num_attention_heads"],))

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        count, hidden, inner = config["num_local_experts"], config["hidden_size"], config["intermediate_size"]
        yield from linear(f"{prefix}.mlp.router", Role.ROUTER, count, hidden, bias=True)
        yield from _expert_stack(f"{prefix}.mlp.experts", "gate_proj", (count, inner, hidden), "gate_up_proj", 0, 2)
        yield from _expert_stack(f"{prefix}.mlp.experts", "up_proj", (count, inner, hidden), "gate_up_proj", 1, 2)
        yield from _expert_stack(f"{prefix}.mlp.experts", "down_proj", (count, hidden, inner), "down_proj", 0, 1)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name  # MLX has no `switch_mlp` in this family.

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        if (scaling := rope.rope_type(config.get("rope_scaling"))) in ("dynamic", "longrope"):
            raise InputError(f"config.json sets the RoPE type {scaling}, which mlx-lm cannot run for gpt_oss.")
        # mlx-lm loads this family only if it has layers of both kinds.
        count, types = config["num_hidden_layers"], windows.layer_types(config)
        if count < 2 or (types and windows.FULL not in types):
            raise InputError("mlx-lm needs a gpt-oss to have two layers or more, and full_attention in layer_types.")
        if types and windows.SLIDING not in types:
            # Give mlx-lm one sliding layer. Its window is as long as the context, which equals full attention.
            config["layer_types"] = [windows.SLIDING] + [windows.FULL] * (count - 1)
            context = config.get("max_position_embeddings") or self.unwritten_defaults["max_position_embeddings"]
            config["sliding_window"] = context
        elif not types and count % 2:  # mlx-lm would build the list from pairs of layers, and skip the last layer.
            config["layer_types"] = windows.alternating_types(config, 2)
        return config

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield only the notes on RoPE, because mlx-lm follows this family's sliding window."""
        return self.mlx_rope_notes(checkpoint)


def _expert_stack(
    block: str, leaf: str, shape: tuple[int, int, int], fused: str, first: int, step: int
) -> Iterator[Entry]:
    """Yield the projection `leaf` of all experts, and its biases.

    The projection's outputs are every `step`th output of the tensor `fused`, beginning at `first`.
    """
    count, outputs, inputs = shape
    name, fused = f"{block}.{leaf}", f"{block}.{fused}"
    weights = (
        Stored(f"{fused}_blocks", (count, step * outputs, inputs), first, step=step),  # MXFP4, as released.
        Stored(fused, (count, inputs, step * outputs), first, transposed=True, step=step),  # As transformers saves it.
        Stored(f"{name}.weight", shape),  # As MLX saves it.
        Stored(f"{block}.{{expert}}.{leaf}.weight", (outputs, inputs)),  # As calibration names the experts.
    )
    yield Linear(name, Role.ROUTED_EXPERT, shape, weights)
    biases = (Stored(f"{fused}_bias", (count, step * outputs), first, step=step), Stored(f"{name}.bias", shape[:2]))
    yield Kept(f"{name}.bias", shape[:2], stored=biases)


class GptOssGguf(NeoxGguf):
    llama_cpp_name = "gpt-oss"
    assumes = GptOss.mlx_assumes
    follows_window = True
    layer_names = {
        **NeoxGguf.layer_names,
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
    }

    def keys(self, config: Config) -> dict[str, Any]:
        experts = expert_keys(config, config["num_local_experts"], config["intermediate_size"])
        return super().keys(config) | self.window_keys(config, 2) | experts


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [GptOss()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return in_gguf(architecture, {GptOss: GptOssGguf})
