"""The text model Ministral 3, and Mistral 3, which puts a Pixtral tower in front of Mistral or Ministral 3.

`mistral3` is the model type of Mistral Small 3.1 and 3.2, and of the Ministral 3 releases that have a tower.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hubquant.plugin import Checkpoint, Difference, Entry, Kept
from hubquant_llama import Config, Llama, multimodal, rope, windows

# Each part's name in the releases, mapped to its name in transformers. Fine-tunes are saved either way.
_TORCH_PREFIXES = {
    multimodal.MLX_TEXT: multimodal.TORCH_TEXT,
    multimodal.MLX_HEAD: "lm_head",
    "vision_tower": "model.vision_tower",
    "multi_modal_projector": "model.multi_modal_projector",
}
# transformers' class for each text model that Mistral 3 may nest.
_TEXT_CLASSES = {"mistral": "MistralForCausalLM", "ministral3": "Ministral3ForCausalLM"}


class Ministral3(Llama):
    """Mistral whose queries are scaled up with their position, by `llama_4_scaling_beta`."""

    model_types = ("ministral3",)
    defaults: Config = {
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "head_dim": 128,
        "max_position_embeddings": 262144,
    }
    # The settings that transformers applies if the config has no RoPE settings.
    default_rope: Config = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        rope.ORIGINAL_CONTEXT: 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        config.pop("layer_types", None)  # MLX would follow the list, but in transformers all layers slide or none does.
        return config

    def rope_settings(self, config: Config) -> dict[str, Any]:
        return rope.effective_settings(config) or dict(self.default_rope)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        # For this family, MLX reads only `rope_parameters`, and needs the keys that scale the queries there.
        config = super().mlx_config(checkpoint)
        query_scaling = {"llama_4_scaling_beta": 0.0, rope.ORIGINAL_CONTEXT: config["max_position_embeddings"]}
        rotation = config.pop("rope_scaling", None) or self.rope_settings(config)
        return config | {"rope_parameters": query_scaling | rotation | {"rope_theta": config["rope_theta"]}}


class Mistral3(Llama):
    """A Pixtral tower beside a text model. The text model's keys and defaults are those of `Llama` or `Ministral3`."""

    model_types = ("mistral3",)
    runtimes = {**Llama.runtimes, "mlx-vlm": ()}
    outer_defaults: Config = {"spatial_merge_size": 2, "image_token_index": 10}  # For the config's top level.
    # transformers' defaults for `vision_config`. mlx-vlm has others, so they are written out.
    tower_defaults: Config = {
        "model_type": "pixtral",
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_channels": 3,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
    }
    tower_rope_theta = 10000.0

    def prefix(self, checkpoint: Checkpoint) -> str:
        return _as_stored(checkpoint, multimodal.MLX_TEXT)

    def head(self, checkpoint: Checkpoint) -> str:
        return _as_stored(checkpoint, multimodal.MLX_HEAD)

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        architecture, nested = _text_model(checkpoint)
        return architecture.settings(nested)

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        config, tower = {**self.outer_defaults, **checkpoint.config}, self.tower_settings(checkpoint)
        yield from _pixtral(tower, _as_stored(checkpoint, "vision_tower"))
        projector = _as_stored(checkpoint, "multi_modal_projector")
        tower_hidden, text_hidden = tower["hidden_size"], self.settings(checkpoint)["hidden_size"]
        merged = tower_hidden * config["spatial_merge_size"] ** 2
        feature_layers = config.get("vision_feature_layer")
        features = tower_hidden * len(feature_layers) if isinstance(feature_layers, list) else tower_hidden
        yield Kept(f"{projector}.norm.weight", (tower_hidden,))
        yield Kept(f"{projector}.patch_merger.merging_layer.weight", (tower_hidden, merged))
        yield Kept(f"{projector}.linear_1.weight", (text_hidden, features))
        yield Kept(f"{projector}.linear_2.weight", (text_hidden, text_hidden))
        if config.get("multimodal_projector_bias"):
            yield Kept(f"{projector}.linear_1.bias", (text_hidden,))
            yield Kept(f"{projector}.linear_2.bias", (text_hidden,))

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        in_torch = multimodal.replace_prefix(name, _TORCH_PREFIXES)
        if _has_tower(checkpoint):
            return in_torch
        return multimodal.replace_prefix(in_torch, {multimodal.TORCH_TEXT: "model"})

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the multimodal config, or a text-only one if the output has no tower."""
        text = _text_model(checkpoint)[1].config
        if _has_tower(checkpoint):
            return multimodal.with_tied_key(checkpoint)
        return multimodal.text_only_config(checkpoint, text, text["model_type"], _TEXT_CLASSES[text["model_type"]])

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        released = multimodal.replace_prefix(name, {new: old for old, new in _TORCH_PREFIXES.items()})
        return multimodal.replace_prefix(released, {"vision_tower": "vision_tower.vision_model"})

    def mlx_text_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return what `mlx_config` nests under `text_config`."""
        architecture, nested = _text_model(checkpoint)
        text = architecture.mlx_config(nested)
        if scaling := text.get("rope_scaling"):
            # mlx-vlm reads the RoPE type only from `type`.
            text["rope_scaling"] = scaling | {"type": rope.rope_type(scaling)}
        return text

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        text, tower = self.mlx_text_config(checkpoint), self.tower_settings(checkpoint)
        tower["head_dim"] = tower["hidden_size"] // tower["num_attention_heads"]
        legacy_theta = tower.get("rope_theta", self.tower_rope_theta)
        tower["rope_theta"] = rope.stated_settings(tower).get("rope_theta", legacy_theta)
        outer = {**self.outer_defaults, **checkpoint.config}
        image_token = outer.get("image_token_id", outer["image_token_index"])
        return {**checkpoint.config, "text_config": text, "vision_config": tower, "image_token_index": image_token}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        architecture, nested = _text_model(checkpoint)
        yield from architecture.mlx_rope_notes(nested)
        # For `mistral`, an ignored sliding window only warns, because Mistral 7B was released with a window.
        # No Mistral 3 release has a window, so here the note refuses the conversion.
        yield from map(Difference, windows.differences(architecture.settings(nested)))

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        config, unfit = self.settings(checkpoint), dict(super().unfit_runtimes(checkpoint))
        kind = rope.rope_type(config.get("rope_scaling"))
        if config["model_type"] == "mistral" and kind not in ("default", "linear"):
            unfit["mlx-vlm"] = f"it ignores {kind} RoPE scaling for this family"
        elif _has_tower(checkpoint):
            unfit |= self.unfit_for_tower(checkpoint)
        return unfit

    def unfit_for_tower(self, checkpoint: Checkpoint) -> dict[str, str]:
        """Return the runtimes that compute the tower wrongly, as `unfit_runtimes` does."""
        if (activation := self.tower_settings(checkpoint)["hidden_act"]) == "silu":
            return {}
        return {"mlx-vlm": f"it runs the vision tower with silu, and the tower's hidden_act is {activation}"}


def _text_model(checkpoint: Checkpoint) -> tuple[Llama, Checkpoint]:
    """Return the nested text model's architecture, and a checkpoint whose config is that text model's alone."""
    text = dict(multimodal.nested_text_model(checkpoint, _TEXT_CLASSES).config)
    text.pop("layer_types", None)  # transformers follows the list only in a Mistral that is not nested.
    architecture = Llama() if text["model_type"] == "mistral" else Ministral3()
    return architecture, replace(checkpoint, config=text)


def _as_stored(checkpoint: Checkpoint, part: str) -> str:
    return multimodal.stored_prefix(checkpoint, part, _TORCH_PREFIXES)


def _has_tower(checkpoint: Checkpoint) -> bool:
    return f"{_as_stored(checkpoint, 'vision_tower')}.ln_pre.weight" in checkpoint.tensors


def _pixtral(config: Config, tower: str) -> Iterator[Entry]:
    """Yield the Pixtral tower named `tower`. `config` is the `vision_config`."""
    hidden, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    yield Kept(f"{tower}.patch_conv.weight", (hidden, config["num_channels"], patch, patch), mlx_axes=(0, 2, 3, 1))
    yield Kept(f"{tower}.ln_pre.weight", (hidden,))
    for number in range(config["num_hidden_layers"]):
        layer = f"{tower}.transformer.layers.{number}"
        yield Kept(f"{layer}.attention_norm.weight", (hidden,))
        yield from (Kept(f"{layer}.attention.{letter}_proj.weight", (hidden, hidden)) for letter in "qkvo")
        yield Kept(f"{layer}.ffn_norm.weight", (hidden,))
        yield Kept(f"{layer}.feed_forward.gate_proj.weight", (inner, hidden))
        yield Kept(f"{layer}.feed_forward.up_proj.weight", (inner, hidden))
        yield Kept(f"{layer}.feed_forward.down_proj.weight", (hidden, inner))
