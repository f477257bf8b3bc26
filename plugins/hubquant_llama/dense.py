"""The class `Llama`, which most families extend, and the dense families that differ little from it.

These classes describe Llama 2 and 3, Mistral 7B, Granite 3, Qwen2 and 2.5, Qwen3, SmolLM3 and Olmo 3.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Architecture, Checkpoint, Difference, Dropped, Entry, InputError, Kept, Linear, Role
from hubquant_llama import multimodal, rope, windows
from hubquant_llama.blocks import Config, linear, mlp

# `settings` requires a number for each of `_FLOAT_KEYS`, and an integer for the rest of `_NUMERIC_KEYS`.
_FLOAT_KEYS = ("rope_theta", "rms_norm_eps")
_NUMERIC_KEYS = (
    *_FLOAT_KEYS,
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)
_BIDIRECTIONAL_IN_VLLM = ("llama", "qwen2", "qwen3")  # vLLM follows `is_causal: false` in these families.
_OLMO3_THETA = 500000.0  # transformers' default `rope_theta` for Olmo 3.


class Llama(Architecture):
    """Llama and Mistral, in small methods that a family overrides where it differs.

    In these methods, `config` is what `settings` returns, `prefix` is a name such as `model.layers.3`, and `layer` is
    that layer's number.

    Required keys: `vocab_size`, `hidden_size`, `intermediate_size`, `num_hidden_layers` and `num_attention_heads`. A
    subclass's docstring names only its additional keys. A key in a class's `defaults` is never required. `settings`
    derives `head_dim`, `num_key_value_heads` and `tie_word_embeddings` if they are absent.
    """

    model_types: tuple[str, ...] = ("llama", "mistral")
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-lm": (), "GPTQModel": (), "transformers": (), "vLLM": ()}
    fused: Mapping[str, tuple[str, ...]] = {
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "gate_up_proj": ("gate_proj", "up_proj"),
    }
    # transformers' defaults. mlx-lm has other defaults, or none, so these are written into the config for MLX.
    defaults: Config = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "attention_bias": False, "mlp_bias": False}
    # Defaults that hubquant reads through `setting` or in a GGUF binding, and does not write into config.json.
    unwritten_defaults: Config = {}
    tower_defaults: Config = {}  # transformers' defaults for `vision_config`, in a family that has a vision tower.
    mlx_ignores: tuple[str, ...] = ()  # mlx-lm does not read these keys, so an unusual value is refused.
    mlx_assumes: Config = {}  # mlx-lm always computes with these values, so another value is refused.
    mlx_scales_rope = True  # Whether mlx-lm follows `rope_scaling`.
    norm_shift = 0.0  # This number is added to each norm's weight for MLX.

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        config, model = self.settings(checkpoint), self.prefix(checkpoint)
        embedding_shape = (config["vocab_size"], config["hidden_size"])
        yield Linear(f"{model}.embed_tokens", Role.EMBEDDING, embedding_shape)
        for layer in range(config["num_hidden_layers"]):
            yield from self.layer(config, f"{model}.layers.{layer}", layer)
        yield from self.final_norm(config, model)
        if config["tie_word_embeddings"]:
            yield Dropped("*lm_head.weight", "the head is tied to the embedding", copy_of=f"{model}.embed_tokens")
        else:
            yield Linear(self.head(checkpoint), Role.HEAD, embedding_shape)
        yield Dropped("*.rotary_emb.inv_freq", "computed from the config at load time")

    def prefix(self, checkpoint: Checkpoint) -> str:
        """Return the name under which the source holds the embedding, the layers and the final norm."""
        return "model"

    def head(self, checkpoint: Checkpoint) -> str:
        """Return the source's name for the output head."""
        return "lm_head"

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the text model's config, with `defaults`, the derived sizes and the RoPE settings filled in."""
        stated = {key: value for key, value in checkpoint.text_config.items() if value is not None}
        stated |= rope.legacy_keys(stated, self.rope_settings(stated))
        for key in _NUMERIC_KEYS:
            if not isinstance(stated.get(key, 0), int | float if key in _FLOAT_KEYS else int):
                raise InputError(f"config.json has {stated[key]!r} for {key}. Write it as a plain number.")
        with_defaults = {**self.defaults, **stated}
        derived = {
            "head_dim": with_defaults["hidden_size"] // with_defaults["num_attention_heads"],
            "num_key_value_heads": with_defaults["num_attention_heads"],
            "tie_word_embeddings": checkpoint.config.get("tie_word_embeddings", not multimodal.stores_head(checkpoint)),
        }
        return {**checkpoint.text_config, **derived, **with_defaults}

    def setting(self, config: Config, key: str) -> Any:
        """Return the config's value for `key`, or the value in `unwritten_defaults` if the config lacks the key."""
        return config[key] if key in config else self.unwritten_defaults[key]

    def tower_settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the `vision_config` with `tower_defaults` filled in."""
        return {**self.tower_defaults, **(checkpoint.config.get("vision_config") or {})}

    def rope_settings(self, config: Config) -> dict[str, Any]:
        """Return the RoPE settings that transformers computes with."""
        return rope.effective_settings(config)

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        """Yield the entries of one decoder layer."""
        yield self.norm(f"{prefix}.input_layernorm", config["hidden_size"])
        yield from self.attention(config, prefix, layer)
        yield self.norm(f"{prefix}.post_attention_layernorm", config["hidden_size"])
        yield from self.feed_forward(config, prefix, layer)

    def final_norm(self, config: Config, prefix: str) -> Iterator[Entry]:
        """Yield what lies between the last layer and the head. Here `prefix` is the model's, such as `model`."""
        yield self.norm(f"{prefix}.norm", config["hidden_size"])

    def norm(self, name: str, width: int) -> Kept:
        """Return the entry for the weight of the norm `name`."""
        return Kept(f"{name}.weight", (width,), mlx_shift=self.norm_shift)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        """Yield the query, key, value and output projections of a layer."""
        hidden = config["hidden_size"]
        inner = config["num_attention_heads"] * config["head_dim"]
        kv_shape = (config["num_key_value_heads"] * config["head_dim"], hidden)
        shapes = {"q": (self.query_rows(inner), hidden), "k": kv_shape, "v": kv_shape, "o": (hidden, inner)}
        for letter, shape in shapes.items():
            bias = self.has_bias(config, letter)
            yield from linear(f"{prefix}.self_attn.{letter}_proj", Role.ATTENTION, *shape, bias)

    def qk_norms_per_head(
        self, config: Config, prefix: str, names: tuple[str, str] = ("q_norm", "k_norm")
    ) -> Iterator[Entry]:
        """Yield the norms of the queries and of the keys, for a family that normalizes each head separately."""
        return (self.norm(f"{prefix}.self_attn.{name}", config["head_dim"]) for name in names)

    def qk_norms_across_heads(self, config: Config, prefix: str) -> Iterator[Entry]:
        """Yield the norms of the queries and of the keys, for a family that normalizes all heads together."""
        yield self.norm(f"{prefix}.self_attn.q_norm", config["num_attention_heads"] * config["head_dim"])
        yield self.norm(f"{prefix}.self_attn.k_norm", config["num_key_value_heads"] * config["head_dim"])

    def query_rows(self, inner: int) -> int:
        """Return the number of rows in `q_proj`, where `inner` is the number of heads times `head_dim`."""
        return inner

    def has_bias(self, config: Config, letter: str) -> bool:
        """Return whether the attention projection `letter` ("q", "k", "v" or "o") has a bias."""
        return bool(config["attention_bias"])

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        """Yield the feed-forward block of a layer."""
        sizes = config["hidden_size"], config["intermediate_size"]
        return mlp(f"{prefix}.mlp", Role.FEED_FORWARD, *sizes, bias=bool(config.get("mlp_bias")))

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return `settings` in mlx-lm's terms, or refuse a setting that mlx-lm cannot run."""
        config = self.settings(checkpoint)
        if config.get("rope_traditional"):  # mlx-lm follows this key, and transformers does not know it.
            config["rope_traditional"] = False
        usual = {"head_dim": config["hidden_size"] // config["num_attention_heads"], "attention_bias": False}
        allowed: dict[str, tuple[Any, ...]] = {key: (usual.get(key),) for key in self.mlx_ignores}
        allowed["hidden_act"] = (None, "silu", "swish")
        allowed |= {key: (value,) for key, value in self.mlx_assumes.items()}
        for key, values in allowed.items():
            if key in config and config[key] not in values:
                raise InputError(
                    f"config.json sets {key} to {config[key]}, which mlx-lm cannot run for {config['model_type']}."
                )
        return windows.loadable_in_mlx(rope.restated_for_mlx(config) if self.mlx_scales_rope else config)

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield the notes on RoPE and on the sliding window."""
        yield from self.mlx_rope_notes(checkpoint)
        yield from windows.differences(self.settings(checkpoint))

    def mlx_rope_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield a note for each RoPE setting that is not in effect, or that mlx-lm computes differently."""
        config = self.settings(checkpoint)
        yield from rope.ignored_setting_notes(checkpoint.text_config, config)
        yield from rope.differences(config, self.mlx_scales_rope)

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        config, unfit = self.settings(checkpoint), {}
        if rope.rope_type(config.get("rope_scaling")) == "dynamic":
            unfit["mlx-vlm"] = "it has no dynamic RoPE scaling"
        if config.get("is_causal") is False and config.get("model_type") not in _BIDIRECTIONAL_IN_VLLM:
            unfit["vLLM"] = "it is not known to follow is_causal: false for this family"
        return unfit


class Granite(Llama):
    """Llama with multipliers on its embeddings, attention scores, residuals and logits."""

    model_types: tuple[str, ...] = ("granite",)
    defaults: Config = {
        **Llama.defaults,
        **dict.fromkeys(("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
        "max_position_embeddings": 2048,
    }


class Qwen2(Llama):
    """Llama with biases on its queries, keys and values."""

    model_types = ("qwen2",)
    defaults: Config = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6}
    mlx_ignores = ("head_dim",)

    def has_bias(self, config: Config, letter: str) -> bool:
        return letter != "o"


class Qwen3(Llama):
    """Llama with a norm on each head's queries and keys."""

    model_types: tuple[str, ...] = ("qwen3",)
    defaults: Config = {
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "max_position_embeddings": 32768,
    }
    mlx_ignores: tuple[str, ...] = ("attention_bias",)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().attention(config, prefix, layer)
        yield from self.qk_norms_per_head(config, prefix)


class SmolLm3(Llama):
    """Llama in which some layers have no RoPE. mlx-lm and transformers agree on which layers those are."""

    model_types = ("smollm3",)
    defaults: Config = {
        **Llama.defaults,
        "rope_theta": 2e6,
        "max_position_embeddings": 32768,
        "no_rope_layer_interval": 4,
    }

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Add `layer_types` if the config lists none. If there is a window, the layers without RoPE use it."""
        config = super().settings(checkpoint)
        if config.get("layer_types"):
            return config
        has_window = config.get("use_sliding_window") and config.get("sliding_window")
        types = [windows.SLIDING if has_window and not rotates else windows.FULL for rotates in self.has_rope(config)]
        return config | {"layer_types": types}

    @staticmethod
    def has_rope(config: Config) -> list[bool]:
        """Return for each layer whether it has RoPE. Despite its name, `no_rope_layers` has 1 for such a layer."""
        numbers = range(1, config["num_hidden_layers"] + 1)
        flags = config.get("no_rope_layers") or [number % config["no_rope_layer_interval"] for number in numbers]
        return [bool(flag) for flag in flags]


class PostNormLlama(Llama):
    """Olmo's layout: Llama with its norms after each block, and with norms on its queries and keys."""

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from self.attention(config, prefix, layer)
        yield from self.qk_norms(config, prefix)
        yield self.norm(f"{prefix}.post_attention_layernorm", config["hidden_size"])
        yield from self.feed_forward(config, prefix, layer)
        yield self.norm(f"{prefix}.post_feedforward_layernorm", config["hidden_size"])

    def qk_norms(self, config: Config, prefix: str) -> Iterator[Entry]:
        """Yield the norms of the queries and of the keys."""
        return self.qk_norms_across_heads(config, prefix)


class Olmo3(PostNormLlama):
    """Olmo 3, which has a sliding window in three layers of four."""

    model_types = ("olmo3",)
    defaults: Config = {
        "rope_theta": _OLMO3_THETA,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "max_position_embeddings": 2048,
        "sliding_window": 4096,
    }
    full_attention_interval = 4  # This interval applies if the config lists no `layer_types`.

    def rope_settings(self, config: Config) -> dict[str, Any]:
        return rope.full_attention_settings(config)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        if {*windows.alternating_types(config, self.full_attention_interval)} != {windows.SLIDING, windows.FULL}:
            raise InputError(
                "mlx-lm needs layers with full attention and layers with a sliding window, and this olmo3 model has "
                "only one type. Use --format auto-round."
            )
        sliding_rope = rope.layer_type_settings(config, windows.SLIDING)
        if sliding_rope.get("rope_theta", config["rope_theta"]) != config["rope_theta"]:
            raise InputError(
                "config.json gives each layer type its own rope_theta, and mlx-lm has only one for olmo3. "
                "Use --format auto-round."
            )
        return config

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield only the notes on RoPE, because mlx-lm follows this family's sliding window."""
        config = self.settings(checkpoint)
        yield from rope.layered_differences(checkpoint.text_config, config, "Olmo 3")
        yield from olmo3_theta_differences(config, "mlx-lm")


def olmo3_theta_differences(config: Config, runtime: str) -> Iterator[str]:
    """Yield a `Difference` if `runtime` gives the sliding layers another `rope_theta` than transformers does."""
    if config["rope_theta"] != _OLMO3_THETA and "rope_theta" not in rope.layer_type_settings(config, windows.SLIDING):
        yield Difference(
            f"{runtime} applies rope_theta to all layers. transformers 5.27 applies it only to those with full "
            f"attention, and rotates the others by {_OLMO3_THETA:.0f}."
        )
