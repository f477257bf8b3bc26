"""GGUF bindings for Llama and the families that are shaped like it, and the base classes for all other families."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast

from hubquant.plugin import Arrangement, Checkpoint, GgufBinding, InputError, Kept, OllamaSupport, Part, scaled_context
from hubquant_llama import gguf_rope, rope, windows
from hubquant_llama.blocks import PROJECTIONS, Config
from hubquant_llama.dense import Llama, Olmo3, SmolLm3, olmo3_theta_differences
from hubquant_llama.ollama_support import ollama_support

_GGUF_PROJECTIONS = ("gate", "up", "down")
SIGMOID_GATING = 2  # The value of `expert_gating_func` for a router whose scores are sigmoids.
# Qwen trained its rerankers on prompts that begin with this text.
QWEN_RERANK_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
)
# With `attention.causal` false, llama.cpp gives transformers' logits in these families. Its sliding windows differ.
_BIDIRECTIONAL = (
    *("llama", "mistral3", "smollm3", "granite", "granitemoe", "phi3", "deepseek2", "glm4moe", "minimax-m2"),
    *("qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"),
)


def ffn_names(block: str, suffix: str = "", names: Sequence[str] = PROJECTIONS) -> dict[str, str]:
    """Map the projections of the gated `block` to llama.cpp's names. `suffix` is `_exps` or `_shexp` for experts."""
    return {
        f"{block}.{name}": f"ffn_{projection}{suffix}"
        for name, projection in zip(names, _GGUF_PROJECTIONS, strict=True)
    }


class LlamaGguf(GgufBinding):
    """Llama in GGUF. In the methods of this class, `config` is what `settings` returns."""

    llama_cpp_name = "llama"
    rotates_neighbours = True  # Whether llama.cpp's RoPE pairs neighbouring rows, so that rows must be reordered.
    # The RoPE scalings that llama.cpp has for the family.
    rope_types: ClassVar[tuple[str, ...]] = (*gguf_rope.TYPES_IN_KEYS, "llama3", "longrope")
    assumes: ClassVar[Config] = {}  # llama.cpp always computes with these values, so another value is refused.
    follows_window = False  # Whether llama.cpp applies the family's sliding window.
    rotates_a_part = False  # Whether RoPE rotates only the `partial_rotary_factor` of each head.
    heads_span_hidden = False  # Whether llama.cpp needs the heads together to be as wide as `hidden_size`.
    rotates_by_layer_type = False  # Whether sliding layers have their own RoPE settings.
    shifts_norms = False  # Whether transformers multiplies by 1 + weight. llama.cpp multiplies by the weight alone.
    epsilon_key = "rms_norm_eps"  # The config's key for the epsilon of the norms.
    outer_names = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
    layer_names = {
        "input_layernorm": "attn_norm",
        **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
        **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        **ffn_names("mlp"),
        "mlp.gate": "ffn_gate_inp",
        **ffn_names("mlp.experts", "_exps"),
    }

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the architecture's `settings`, with its `unwritten_defaults` and a `model_type` filled in."""
        llama = cast(Llama, self.architecture)
        return {"model_type": checkpoint.config["model_type"], **llama.unwritten_defaults, **llama.settings(checkpoint)}

    def tower_settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the architecture's `tower_settings`."""
        return cast(Llama, self.architecture).tower_settings(checkpoint)

    def transform(self, entry: Kept) -> tuple[float, tuple[int, ...]]:
        return float(self.shifts_norms and entry.name.endswith("norm.weight")), ()

    def family(self, checkpoint: Checkpoint) -> str:
        return self.llama_cpp_name

    def config(self, checkpoint: Checkpoint, part: Part = Part.TEXT) -> dict[str, Any]:
        """Return the file's keys, or refuse a setting that llama.cpp cannot run."""
        config = self.settings(checkpoint)
        for key, value in {"hidden_act": "silu", **self.assumes}.items():
            if config.get(key) not in (None, value, "swish" if value == "silu" else value):
                raise self.refusal(config, f"{key} to {config[key]}")
        if self.heads_span_hidden and config["head_dim"] * config["num_attention_heads"] != config["hidden_size"]:
            raise self.refusal(config, f"head_dim to {config['head_dim']}")
        if config.get("is_causal") is not False:
            return self.keys(config)
        if self.family(checkpoint) not in _BIDIRECTIONAL:
            raise self.refusal(config, "is_causal to false, or use_bidirectional_attention")
        return self.keys(config) | {"attention.causal": False}

    def keys(self, config: Config) -> dict[str, Any]:
        """Return the keys for sizes, heads and RoPE, without the family's prefix."""
        return {
            "vocab_size": config["vocab_size"],
            "block_count": config["num_hidden_layers"],
            "context_length": self.context_length(config),
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config.get("intermediate_size") or 0,
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": config["head_dim"],
            "attention.value_length": config["head_dim"],
            "attention.layer_norm_rms_epsilon": self.epsilon(config),
            **self.rope_keys(config),
        }

    def in_ollama(self, checkpoint: Checkpoint, pre_tokenizer: str) -> OllamaSupport:
        return ollama_support(self.family(checkpoint), self.config(checkpoint), pre_tokenizer)

    def context_length(self, config: Config) -> int:
        """Return the scaled context, because llama-server takes no text longer than the file's `context_length`."""
        return scaled_context(
            config.get("rope_scaling") or {}, int(config.get("max_position_embeddings") or rope.LLAMA_CONTEXT)
        )

    def epsilon(self, config: Config) -> float:
        """Return the epsilon of the norms."""
        return float(config[self.epsilon_key])

    def rotary_dim(self, config: Config) -> int:
        """Return how many of a head's dimensions RoPE rotates."""
        return int(config["head_dim"] * (config["partial_rotary_factor"] if self.rotates_a_part else 1))

    def rope_keys(self, config: Config) -> dict[str, Any]:
        """Return the `rope.*` keys, or refuse a scaling that llama.cpp lacks for this family."""
        keys = {"rope.freq_base": float(config["rope_theta"]), "rope.dimension_count": self.rotary_dim(config)}
        scaling = gguf_rope.scaling_of(config)
        kind = rope.rope_type(scaling)
        if kind not in (*gguf_rope.UNSCALED_TYPES, *self.rope_types):
            raise InputError(
                f"config.json sets the RoPE type {kind}, which llama.cpp cannot run for {config['model_type']}."
            )
        return keys | {f"rope.scaling.{key}": value for key, value in gguf_rope.scaling_keys(config, scaling).items()}

    def constants(self, checkpoint: Checkpoint) -> Mapping[str, Sequence[float]]:
        """Return the tensors of frequency divisors for LongRoPE or for Llama 3's scaling."""
        config = self.settings(checkpoint)
        rotary_dim, scaling = self.rotary_dim(config), gguf_rope.scaling_of(config)
        if rope.rope_type(scaling) == "longrope":
            return {f"rope_factors_{length}.weight": scaling[f"{length}_factor"] for length in ("long", "short")}
        if rope.rope_type(scaling) == "llama3":
            return {"rope_freqs.weight": gguf_rope.llama3_divisors(scaling, config["rope_theta"], rotary_dim)}
        return {}

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        if not self.rotates_neighbours:
            return {}
        config = self.settings(checkpoint)
        heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
        return {name: gguf_rope.interleaved(count, config["head_dim"]) for name, count in heads.items()}

    def notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        config = self.settings(checkpoint)
        if self.rotates_by_layer_type:
            config["rope_scaling"] = rope.without_truncate(config.get("rope_scaling") or {})
        else:
            yield from rope.layer_type_notes(checkpoint.text_config, "llama.cpp")
        yield from gguf_rope.differences(config)
        if not self.follows_window:
            yield from windows.ignored_window_notes(
                "llama.cpp", {"max_position_embeddings": rope.LLAMA_CONTEXT, **config}
            )

    def refusal(self, config: Config, setting: str) -> InputError:
        """Return the error for a setting that llama.cpp cannot run. `setting` follows the words "config.json sets"."""
        return InputError(
            f"config.json sets {setting}, which llama.cpp cannot run for {config['model_type']}. Use another --format."
        )

    def window_keys(self, config: Config, usual_interval: int) -> dict[str, Any]:
        """Return the keys for a family whose layers slide, except for full attention at a regular interval.

        llama.cpp assumes `usual_interval` for the family, so the interval is written only if it differs.
        """
        types = windows.alternating_types(config, config.get("sliding_window_pattern") or usual_interval)
        interval = windows.first_full_layer(types) if windows.FULL in types else max(len(types) + 1, usual_interval)
        if types != windows.alternating_types({"num_hidden_layers": len(types)}, interval):
            raise self.refusal(config, "layer_types to a list without a regular interval")
        if interval == 1:
            raise self.refusal(config, "layer_types to a list without a sliding layer")
        pattern = {} if interval == usual_interval else {"attention.sliding_window_pattern": interval}
        return {"attention.sliding_window": config["sliding_window"], **pattern}


def expert_keys(config: Config, count: int, inner: int | None = None) -> dict[str, Any]:
    """Return the keys for `count` routed experts. If given, `inner` is written as an expert's intermediate size."""
    keys = {"expert_count": count, "expert_used_count": config["num_experts_per_tok"]}
    if inner is not None:
        keys["expert_feed_forward_length"] = inner
    return keys


class NeoxGguf(LlamaGguf):
    """A family for which llama.cpp uses GPT-NeoX's RoPE, which pairs the two halves of a head as transformers does."""

    rotates_neighbours = False
    rope_types: ClassVar[tuple[str, ...]] = gguf_rope.TYPES_IN_KEYS
    assumes: ClassVar[Config] = {"attention_bias": False, "mlp_bias": False}


class GraniteGguf(LlamaGguf):
    """Granite in GGUF, with keys for its four multipliers."""

    llama_cpp_name = "granite"

    def keys(self, config: Config) -> dict[str, Any]:
        scales = {
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        }
        return super().keys(config) | {gguf_key: float(config[config_key]) for gguf_key, config_key in scales.items()}


class GraniteMoeGguf(GraniteGguf):
    llama_cpp_name = "granitemoe"
    layer_names = {
        **LlamaGguf.layer_names,
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        **ffn_names("block_sparse_moe.experts", "_exps"),
    }

    def keys(self, config: Config) -> dict[str, Any]:
        return super().keys(config) | expert_keys(config, config["num_local_experts"])


class MixtralGguf(LlamaGguf):
    layer_names = {**GraniteMoeGguf.layer_names, "block_sparse_moe.gate": "ffn_gate_inp"}

    def keys(self, config: Config) -> dict[str, Any]:
        return super().keys(config) | expert_keys(config, config["num_local_experts"])


class Qwen2Gguf(NeoxGguf):
    llama_cpp_name = "qwen2"
    assumes = {}
    heads_span_hidden = True


class Qwen3Gguf(NeoxGguf):
    llama_cpp_name = "qwen3"
    rerank_prompt = (
        f"{QWEN_RERANK_OPENING}Given a web search query, retrieve relevant passages that answer the query\n"
        "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


class Qwen3MoeGguf(NeoxGguf):
    llama_cpp_name = "qwen3moe"
    assumes = {**NeoxGguf.assumes, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    layer_names = {
        **LlamaGguf.layer_names,
        **ffn_names("mlp.shared_expert", "_shexp"),
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }

    def keys(self, config: Config) -> dict[str, Any]:
        keys = super().keys(config)
        if config.get("num_experts"):
            keys |= expert_keys(config, config["num_experts"], config["moe_intermediate_size"])
        if shared := config.get("shared_expert_intermediate_size"):
            keys["expert_shared_feed_forward_length"] = shared
        return keys


class Qwen2MoeGguf(Qwen3MoeGguf, Qwen2Gguf):
    llama_cpp_name = "qwen2moe"
    assumes = {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": [], "tie_word_embeddings": False}


class SmolLm3Gguf(LlamaGguf):
    llama_cpp_name = "smollm3"
    rope_types = gguf_rope.TYPES_IN_KEYS
    assumes = NeoxGguf.assumes

    def keys(self, config: Config) -> dict[str, Any]:
        has_rope = SmolLm3.has_rope(config)[: config["num_hidden_layers"]]
        if any(rotates != bool(number % 4) for number, rotates in enumerate(has_rope, 1)):
            raise self.refusal(config, "a pattern of layers without RoPE that is not every fourth layer")
        return super().keys(config)


class Olmo3Gguf(NeoxGguf):
    llama_cpp_name = "olmo2"
    assumes = {**NeoxGguf.assumes, "tie_word_embeddings": False}
    follows_window = True
    rotates_by_layer_type = True
    layer_names = {
        **LlamaGguf.layer_names,
        "post_attention_layernorm": "post_attention_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def keys(self, config: Config) -> dict[str, Any]:
        sliding_rope, theta = rope.layer_type_settings(config, windows.SLIDING), config["rope_theta"]
        if rope.rope_type(sliding_rope) != "default" or sliding_rope.get("rope_theta", theta) != theta:
            raise self.refusal(config, "a rotation of its own for the sliding layers")
        return super().keys(config) | self.window_keys(config, Olmo3.full_attention_interval)

    def notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().notes(checkpoint)
        yield from olmo3_theta_differences(self.settings(checkpoint), "llama.cpp")
