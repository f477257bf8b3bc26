"""GGUF bindings for Gemma 2, 3 and 4. `gemma_projectors` has their vision towers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from hubquant.plugin import Arrangement, Checkpoint, Part, Projector
from hubquant_gemma.gemma2 import SOFTCAP_KEYS, Gemma
from hubquant_gemma.gemma4 import reuses_keys
from hubquant_gemma.gemma_projectors import gemma3_projector, gemma4_projector
from hubquant_llama import Config, gguf_rope, rope, windows
from hubquant_llama.llama_gguf import NeoxGguf, ffn_names


class GemmaGguf(NeoxGguf):
    """What Gemma 2, 3 and 4 have in common in GGUF."""

    assumes: ClassVar[Config] = {**NeoxGguf.assumes, **Gemma.mlx_assumes}
    follows_window = True
    shifts_norms = True
    layers_of_27b = 0  # llama.cpp recognizes the 27B by this layer count, and scales its queries differently.
    layer_names = {
        **NeoxGguf.layer_names,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def keys(self, config: Config) -> dict[str, Any]:
        # With "vision", only image tokens attend in both directions.
        if config.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise self.refusal(config, "use_bidirectional_attention")
        cap = config.get("final_logit_softcapping")
        return super().keys(config) | ({"final_logit_softcapping": float(cap)} if cap else {})

    def query_gain(self, config: Config) -> float:
        """Return the source's scale for attention scores, divided by the scale that llama.cpp applies."""
        is_27b = config["num_hidden_layers"] == self.layers_of_27b
        assumed_scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        return math.sqrt(assumed_scalar / config["query_pre_attn_scalar"])


class Gemma2Gguf(GemmaGguf):
    llama_cpp_name = "gemma2"
    assumes = {**GemmaGguf.assumes, "tie_word_embeddings": True}
    layers_of_27b = 46

    def config(self, checkpoint: Checkpoint, part: Part = Part.TEXT) -> dict[str, Any]:
        for key in SOFTCAP_KEYS:
            if key in checkpoint.config and checkpoint.config[key] is None:
                raise self.refusal(checkpoint.config, f"{key} to null")
        return super().config(checkpoint, part)

    def keys(self, config: Config) -> dict[str, Any]:
        if self.query_gain(config) != 1:
            raise self.refusal(config, f"query_pre_attn_scalar to {config['query_pre_attn_scalar']}")
        cap = {"attn_logit_softcapping": float(config["attn_logit_softcapping"])}
        return super().keys(config) | self.window_keys(config, 2) | cap


class Gemma3Gguf(GemmaGguf):
    llama_cpp_name = "gemma3"
    rotates_by_layer_type = True
    layers_of_27b = 62

    def keys(self, config: Config) -> dict[str, Any]:
        sliding_rope = rope.layer_type_settings(config, windows.SLIDING)
        if rope.rope_type(sliding_rope) != "default":
            raise self.refusal(config, "a RoPE scaling for the sliding layers")
        base = {"rope.freq_base_swa": float(sliding_rope.get("rope_theta", config["rope_local_base_freq"]))}
        return super().keys(config) | self.window_keys(config, 6) | base

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        """Fold `query_gain` into the norm of the queries."""
        return {"attn_q_norm": Arrangement(gain=self.query_gain(self.settings(checkpoint)))}

    def projector(self, checkpoint: Checkpoint, processor: Config) -> Projector:
        return gemma3_projector(checkpoint.config, self.tower_settings(checkpoint))


@dataclass(frozen=True)
class Gemma4Gguf(GemmaGguf):
    runtimes: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {"llama.cpp": ("*.per_layer_model_projection",)}
    )

    llama_cpp_name = "gemma4"
    shifts_norms = False
    needs_merges = True  # Every version of Ollama tokenizes this family by its merges.
    rotates_by_layer_type = True
    visible_tokens = (
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
    )
    outer_names = {
        **GemmaGguf.outer_names,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
    }
    layer_names = {
        **GemmaGguf.layer_names,
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        **ffn_names("experts", "_exps"),
    }

    def keys(self, config: Config) -> dict[str, Any]:
        slides = [kind == windows.SLIDING for kind in config["layer_types"]]
        shared, first_shared = config["num_kv_shared_layers"], len(slides) - config["num_kv_shared_layers"]
        # A sharing layer reuses the keys of the last non-sharing layer of its type. llama.cpp assumes that the last two
        # non-sharing layers are a sliding layer and then a layer with full attention.
        if shared and slides[max(first_shared - 2, 0) : first_shared] != [True, False]:
            raise self.refusal(
                config, "layer_types so that the layers that share keys do not follow a sliding and then a full layer"
            )
        is_wide = [config["use_double_wide_mlp"] and reuses_keys(config, layer) for layer in range(len(slides))]
        keys = super().keys(config) | {
            "feed_forward_length": [config["intermediate_size"] * (2 if wide else 1) for wide in is_wide],
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
            "attention.head_count_kv": [
                config["num_key_value_heads" if is_sliding else "num_global_key_value_heads"] for is_sliding in slides
            ],
            "attention.sliding_window": config["sliding_window"],
            "attention.sliding_window_pattern": slides,
            "attention.shared_kv_layers": shared,
            **{f"attention.{kind}_length": config["global_head_dim"] for kind in ("key", "value")},
            **{f"attention.{kind}_length_swa": config["head_dim"] for kind in ("key", "value")},
        }
        if config["enable_moe_block"]:
            keys |= {"expert_count": config["num_experts"], "expert_used_count": config["top_k_experts"]}
            keys["expert_feed_forward_length"] = config["moe_intermediate_size"]
        return keys

    def rope_keys(self, config: Config) -> dict[str, Any]:
        full_rope, sliding_rope = (rope.layer_type_settings(config, kind) for kind in (windows.FULL, windows.SLIDING))
        if rope.rope_type(sliding_rope) != "default" or rope.rope_type(full_rope) not in ("default", "proportional"):
            raise self.refusal(config, "a RoPE scaling")
        return {
            "rope.freq_base": float(full_rope["rope_theta"]),
            "rope.freq_base_swa": float(sliding_rope["rope_theta"]),
            "rope.dimension_count": config["global_head_dim"],
            "rope.dimension_count_swa": config["head_dim"],
        }

    def constants(self, checkpoint: Checkpoint) -> Mapping[str, Sequence[float]]:
        """Return the frequency divisors for proportional RoPE in the layers with full attention."""
        config = self.settings(checkpoint)
        full_rope = rope.layer_type_settings(config, windows.FULL)
        proportional = full_rope if rope.rope_type(full_rope) == "proportional" else {}
        share, factor = proportional.get("partial_rotary_factor", 1), proportional.get("factor", 1.0)
        return {"rope_freqs.weight": gguf_rope.proportional_divisors(config["global_head_dim"], share, factor)}

    def projector(self, checkpoint: Checkpoint, processor: Config) -> Projector | None:
        config = checkpoint.config.get("vision_config")
        return None if config is None else gemma4_projector(config)
