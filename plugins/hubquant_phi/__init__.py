"""Phi-3, Phi-3.5 mini and Phi-4, which all have the model type `phi3`."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Architecture, Binding, Checkpoint, Entry, Linear, Role, hookimpl
from hubquant_llama import Config, Llama, compressed_tensors, in_gguf, rope
from hubquant_llama.blocks import fused_mlp
from hubquant_llama.llama_gguf import NeoxGguf


class Phi3(Llama):
    """Llama with its queries, keys and values fused into one matrix, and its gate and up projections into another."""

    model_types = ("phi3",)
    runtimes = {"mlx-lm": (), "transformers": ()}  # GPTQModel looks for separate gate_proj and up_proj.
    defaults: Config = {"rope_theta": 10000.0, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    unwritten_defaults: Config = {rope.ORIGINAL_CONTEXT: 4096, "partial_rotary_factor": 1}
    mlx_ignores = ("head_dim",)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        inner = config["num_attention_heads"] * config["head_dim"]
        kv_rows = config["num_key_value_heads"] * config["head_dim"]
        yield Linear(f"{prefix}.self_attn.qkv_proj", Role.ATTENTION, (inner + 2 * kv_rows, config["hidden_size"]))
        yield Linear(f"{prefix}.self_attn.o_proj", Role.ATTENTION, (config["hidden_size"], inner))

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        return fused_mlp(f"{prefix}.mlp", Role.FEED_FORWARD, config["hidden_size"], config["intermediate_size"])

    def rope_settings(self, config: Config) -> dict[str, Any]:
        rotation = super().rope_settings(config)
        if rope.rope_type(rotation) not in ("longrope", "su", "yarn"):  # transformers reads all three as LongRoPE.
            return rotation
        types = {key: "longrope" for key in rope.TYPE_KEYS if key in rotation}
        return rotation | types | {rope.ORIGINAL_CONTEXT: self.setting(config, rope.ORIGINAL_CONTEXT)}

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        if rope.rope_type(config.get("rope_scaling")) != "longrope":
            return config | {"rope_scaling": None}
        scaling = config["rope_scaling"] | {"type": "longrope"}  # mlx-lm needs this key.
        if rope.ORIGINAL_CONTEXT not in rope.stated_settings(checkpoint.text_config):
            del scaling[rope.ORIGINAL_CONTEXT]  # mlx-lm reads this key from the top of the config.
        return config | {"rope_scaling": scaling}

    def mlx_rope_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield the notes on RoPE. For this family, mlx-lm follows LongRoPE and no other scaling."""
        config = self.settings(checkpoint)
        yield from rope.ignored_setting_notes(checkpoint.text_config, config)
        yield from rope.differences(config, scales=rope.rope_type(config.get("rope_scaling")) == "longrope")


class Phi3Gguf(NeoxGguf):
    llama_cpp_name = "phi3"
    rope_types = ("longrope",)
    rotates_a_part = True
    has_stripping_tokens = True
    layer_names = {**NeoxGguf.layer_names, "self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Phi3()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    compressed = compressed_tensors(architecture, Phi3, runtimes={"transformers": ()})
    return compressed + in_gguf(architecture, {Phi3: Phi3Gguf})
