"""Idefics3, SmolVLM and SmolVLM2: Llama beside a SigLIP vision tower."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Architecture, Binding, Checkpoint, Dropped, Entry, Kept, Projector, hookimpl
from hubquant_llama import Config, Llama, LlamaGguf, in_gguf, multimodal, rope, towers

_TEXT, _TOWER, _CONNECTOR = "model.text_model", "model.vision_model", "model.connector"
_MLX_PREFIXES = {_TEXT: "language_model", "lm_head": multimodal.MLX_HEAD, "model.": ""}


class Idefics3(Llama):
    """Llama beside a SigLIP tower, whose patches are merged in squares and then projected by one matrix."""

    model_types = ("idefics3", "smolvlm")
    runtimes = {"mlx-vlm": ()}
    # mlx-vlm has other defaults than transformers, or none, so these three sets are written out.
    defaults: Config = {**Llama.defaults, "max_position_embeddings": rope.LLAMA_CONTEXT}
    outer_defaults: Config = {"scale_factor": 2, "image_token_id": 128257}
    tower_defaults: Config = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_channels": 3,
        "image_size": 224,
        "patch_size": 32,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    mlx_ignores = ("head_dim", "attention_bias")
    mlx_assumes: Config = {"mlp_bias": False}
    mlx_scales_rope = False

    def prefix(self, checkpoint: Checkpoint) -> str:
        return _TEXT

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return super().settings(multimodal.nested_text_model(checkpoint, ("llama",)))

    def tower_settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the `vision_config` with `tower_defaults` filled in, and with the connector's `scale_factor`."""
        scale_factor = {**self.outer_defaults, **checkpoint.config}["scale_factor"]
        return super().tower_settings(checkpoint) | {"scale_factor": scale_factor}

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        config = self.tower_settings(checkpoint)
        yield from towers.siglip(config, _TOWER)
        shape = (self.settings(checkpoint)["hidden_size"], config["hidden_size"] * config["scale_factor"] ** 2)
        yield Kept(f"{_CONNECTOR}.modality_projection.proj.weight", shape)
        yield Dropped(f"{_TOWER}.embeddings.position_ids", "computed from the config at load time")

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name if _has_tower(checkpoint) else multimodal.replace_prefix(name, {_TEXT: "model"})

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the multimodal config, or a text-only one if the output has no tower."""
        if _has_tower(checkpoint):
            return multimodal.with_tied_key(checkpoint)
        return multimodal.text_only_config(checkpoint, self.settings(checkpoint), "llama", "LlamaForCausalLM")

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return multimodal.replace_prefix(name, _MLX_PREFIXES)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        text, tower = super().mlx_config(checkpoint), self.tower_settings(checkpoint)
        del tower["scale_factor"]
        tower.setdefault("model_type", f"{checkpoint.config['model_type']}_vision")
        return {**self.outer_defaults, **checkpoint.config, "text_config": text, "vision_config": tower}

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        unfit = dict(super().unfit_runtimes(checkpoint))
        if not _has_tower(checkpoint):
            unfit["mlx-vlm"] = "it runs this family only with its vision tower"
        elif multimodal.is_tied(checkpoint):
            unfit["mlx-vlm"] = "it cannot tie this family's head to the embedding"
        return unfit


class Idefics3Gguf(LlamaGguf):
    def projector(self, checkpoint: Checkpoint, processor: Config) -> Projector:
        config = self.tower_settings(checkpoint)
        # An image is scaled to this edge, and then cut into tiles of the tower's size.
        is_split = processor.get("do_image_splitting", True)
        longest_edge = (processor.get("size") or {}).get("longest_edge") if is_split else None
        keys = towers.size_keys(config, config["layer_norm_eps"]) | {
            "projector.scale_factor": config["scale_factor"],
            "preproc_image_size": longest_edge or config["image_size"],
        }
        names = towers.siglip_names(config) | {"modality_projection.proj": "mm.model.fc"}
        return Projector("idefics3", keys, names, config["hidden_act"])


def _has_tower(checkpoint: Checkpoint) -> bool:
    return f"{_TOWER}.post_layernorm.weight" in checkpoint.tensors


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Idefics3()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    return in_gguf(architecture, {Idefics3: Idefics3Gguf})
