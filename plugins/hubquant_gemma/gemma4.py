"""Gemma 4, with and without its vision and audio towers.

The layers with full attention have wider heads than the sliding layers. The small releases add an embedding for each
layer, and their last layers reuse an earlier layer's keys and values. The large releases use their keys as values in
full attention, and one of them has experts.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Dropped, Entry, InputError, Kept, Linear, Role
from hubquant_gemma import gemma4_towers as towers
from hubquant_gemma.gemma2 import Gemma
from hubquant_llama import Config, experts, linear, mlp, multimodal, rope, windows

_LAYER_TYPES = (windows.SLIDING, windows.FULL)
_FORMATS_WITHOUT_EXPERTS = ("gptq", "compressed-tensors")
_MLX_PREFIXES = {**multimodal.MLX_PREFIXES, "model.": ""}
_OUTSIDE_LAYERS = ("*.per_layer_model_projection",)  # torch's loaders look for packed modules only in the layers.


class Gemma4Text(Gemma):
    """Gemma 4's text model. Unlike the norms of earlier Gemmas, its norms multiply by the weight alone.

    Required keys, only with `enable_moe_block`: `num_experts` and `moe_intermediate_size`. GGUF then also needs
    `top_k_experts`.
    """

    model_types: tuple[str, ...] = ("gemma4_text",)
    runtimes: Mapping[str, tuple[str, ...]] = {
        "mlx-lm": (),
        "GPTQModel": _OUTSIDE_LAYERS,
        "transformers": _OUTSIDE_LAYERS,
        "vLLM": (),
    }
    # MLX defaults to the smallest release's settings, so all of transformers' defaults are written out.
    defaults: Config = {
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
        "hidden_size": 2304,
        "hidden_size_per_layer_input": 256,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_kv_shared_layers": 0,
        "head_dim": 256,
        "attention_bias": False,
        "attention_k_eq_v": False,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
        "final_logit_softcapping": None,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            windows.SLIDING: {"rope_type": "default", "rope_theta": 10000.0},
            windows.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
        "sliding_window": 512,
    }
    unwritten_defaults: Config = {"global_head_dim": 512}
    full_attention_interval = 6  # This interval applies if the config lists no `layer_types`.

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        # transformers gives the last layer full attention, whatever the list says.
        config["layer_types"] = [*windows.alternating_types(config, self.full_attention_interval)[:-1], windows.FULL]
        config["global_head_dim"], config["num_global_key_value_heads"] = _full_attention_sizes(
            config, self.unwritten_defaults
        )
        config.pop("per_layer_config", None)
        return config

    def rope_settings(self, config: Config) -> dict[str, Any]:
        return {}  # Each layer type has its own settings in `rope_parameters`, which MLX reads as transformers does.

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        entries = super().text(checkpoint)
        yield next(entries)  # The embedding comes first.
        config, model = self.settings(checkpoint), self.prefix(checkpoint)
        if per_layer_dim := config["hidden_size_per_layer_input"]:
            all_layers_dim = config["num_hidden_layers"] * per_layer_dim
            yield Linear(
                f"{model}.embed_tokens_per_layer", Role.TABLE, (config["vocab_size_per_layer_input"], all_layers_dim)
            )
            yield Linear(
                f"{model}.per_layer_model_projection", Role.PROJECTION, (all_layers_dim, config["hidden_size"])
            )
            yield self.norm(f"{model}.per_layer_projection_norm", per_layer_dim)
        yield from entries

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().layer(config, prefix, layer)
        hidden = config["hidden_size"]
        if per_layer_dim := config["hidden_size_per_layer_input"]:
            yield Linear(f"{prefix}.per_layer_input_gate", Role.PROJECTION, (per_layer_dim, hidden))
            yield Linear(f"{prefix}.per_layer_projection", Role.PROJECTION, (hidden, per_layer_dim))
            yield self.norm(f"{prefix}.post_per_layer_input_norm", hidden)
        yield Kept(f"{prefix}.layer_scalar", (1,))

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, hidden, bias = f"{prefix}.self_attn", config["hidden_size"], config["attention_bias"]
        is_full = config["layer_types"][layer] == windows.FULL
        head_dim = config["global_head_dim" if is_full else "head_dim"]
        kv_rows = head_dim * config["num_global_key_value_heads" if is_full else "num_key_value_heads"]
        inner = head_dim * config["num_attention_heads"]
        yield from linear(f"{block}.q_proj", Role.ATTENTION, inner, hidden, bias)
        yield self.norm(f"{block}.q_norm", head_dim)
        if reuses_keys(config, layer):
            yield Dropped(f"{block}.[kv]_*", "the layer reuses the keys and values of an earlier one")
        else:
            yield from linear(f"{block}.k_proj", Role.ATTENTION, kv_rows, hidden, bias)
            yield self.norm(f"{block}.k_norm", head_dim)
            if not (is_full and config["attention_k_eq_v"]):
                yield from linear(f"{block}.v_proj", Role.ATTENTION, kv_rows, hidden, bias)
        yield from linear(f"{block}.o_proj", Role.ATTENTION, hidden, inner, bias)

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        if config["use_double_wide_mlp"] and reuses_keys(config, layer):
            inner *= 2
        if not config["enable_moe_block"]:
            yield from mlp(f"{prefix}.mlp", Role.FEED_FORWARD, hidden, inner)
            return
        count = config["num_experts"]
        yield from mlp(f"{prefix}.mlp", Role.SHARED_EXPERT, hidden, inner)
        yield self.norm(f"{prefix}.post_feedforward_layernorm_1", hidden)
        yield Kept(f"{prefix}.router.scale", (hidden,))
        yield Linear(f"{prefix}.router.proj", Role.ROUTER, (count, hidden))
        yield Kept(f"{prefix}.router.per_expert_scale", (count,))
        yield self.norm(f"{prefix}.pre_feedforward_layernorm_2", hidden)
        yield from experts(prefix, count, hidden, config["moe_intermediate_size"])
        yield self.norm(f"{prefix}.post_feedforward_layernorm_2", hidden)

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        if checkpoint.format in _FORMATS_WITHOUT_EXPERTS and self.settings(checkpoint)["enable_moe_block"]:
            raise InputError(
                f"The loaders of the {checkpoint.format} format do not find Gemma 4's experts, and would fill them "
                "with noise. Use --format auto-round."
            )
        return super().torch_config(checkpoint)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name.replace(".experts.", ".experts.switch_glu.")

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        if not config["attention_k_eq_v"] and config["num_global_key_value_heads"] != config["num_key_value_heads"]:
            raise InputError(
                "per_layer_config in config.json changes num_key_value_heads, which mlx-lm follows only with "
                "attention_k_eq_v. Use --format auto-round."
            )
        rope_parameters = {
            kind: rope.restated_for_mlx(_with_rope_of(config, kind))["rope_scaling"] for kind in _LAYER_TYPES
        }
        return config | {"rope_parameters": rope_parameters}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield only the notes on RoPE, because mlx-lm follows this family's sliding window."""
        config = self.settings(checkpoint)
        notes = (note for kind in _LAYER_TYPES for note in rope.differences(_with_rope_of(config, kind)))
        yield from dict.fromkeys(notes)  # Both layer types may give the same note.


class Gemma4(Gemma4Text):
    """Gemma 4's text model, nested beside its towers. `gemma4_towers` has the towers' keys and defaults.

    The audio tower counts as a part of `vision`, so the two towers are kept or dropped together.
    """

    model_types = ("gemma4",)
    runtimes = {**Gemma4Text.runtimes, "mlx-vlm": ()}

    def prefix(self, checkpoint: Checkpoint) -> str:
        return multimodal.TORCH_TEXT

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        return towers.entries(checkpoint.config, self.settings(checkpoint)["hidden_size"])

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        if towers.are_stored(checkpoint):
            return name
        return multimodal.replace_prefix(name, {multimodal.TORCH_TEXT: "model"})

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().torch_config(checkpoint)
        if towers.are_stored(checkpoint):
            return config
        text = {**checkpoint.text_config, "tie_word_embeddings": self.settings(checkpoint)["tie_word_embeddings"]}
        return multimodal.text_only_config(checkpoint, text, "gemma4_text", "Gemma4ForCausalLM")

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return super().mlx_name(checkpoint, multimodal.replace_prefix(name, _MLX_PREFIXES))

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        # mlx-lm reads `vocab_size` from the top of the config.
        # mlx-vlm builds an audio tower unless `audio_config` is null.
        text = super().mlx_config(checkpoint)
        return {"audio_config": None, **checkpoint.config, "text_config": text, "vocab_size": text["vocab_size"]}

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        unfit = dict(super().unfit_runtimes(checkpoint))
        if not self.settings(checkpoint)["tie_word_embeddings"]:
            unfit["mlx-vlm"] = "it always ties the head of Gemma 4"
        if checkpoint.config.get("vision_config", {}) is None:
            unfit["mlx-vlm"] = "it fails on a null vision_config"
        return unfit


def reuses_keys(config: Config, layer: int) -> bool:
    """Return whether the layer reuses the keys and values of an earlier layer."""
    return bool(layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"])


def _with_rope_of(config: Config, layer_type: str) -> dict[str, Any]:
    """Return the config with one layer type's RoPE settings as its `rope_scaling`."""
    scaling = rope.without_truncate(rope.layer_type_settings(config, layer_type))
    return {**config, "rope_scaling": scaling, "partial_rotary_factor": None}


def _full_attention_sizes(config: Config, defaults: Config) -> tuple[int, int]:
    """Return the `head_dim` and the `num_key_value_heads` of the layers with full attention.

    The releases state these sizes as `global_head_dim` and `num_global_key_value_heads`. transformers saves them in
    `per_layer_config`.
    """
    sliding = {key: config[key] for key in ("head_dim", "num_key_value_heads")}
    if "per_layer_config" not in config:
        heads = config["attention_k_eq_v"] and config.get("num_global_key_value_heads")
        return config.get("global_head_dim") or defaults["global_head_dim"], heads or sliding["num_key_value_heads"]
    overrides = {int(layer): sizes for layer, sizes in (config["per_layer_config"] or {}).items()}
    types = config["layer_types"]
    sizes_by_layer = [sliding | overrides.get(layer, {}) for layer in range(len(types))]
    full = {key: sizes_by_layer[-1][key] for key in sliding}
    if sizes_by_layer != [full if kind == windows.FULL else sliding for kind in types]:
        raise InputError(
            "per_layer_config in config.json may only give all layers of full attention one head_dim and one "
            "num_key_value_heads. Check that it agrees with layer_types."
        )
    return full["head_dim"], full["num_key_value_heads"]
