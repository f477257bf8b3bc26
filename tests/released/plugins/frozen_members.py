"""A plugin that overrides every `mlx_*` and `torch_*` member, written against plugin API 1. Never edit it."""

from hubquant.plugin import Architecture, Dropped, Kept, Linear, Preset, Role, Stored, hookimpl
from hubquant_deepseek import DeepSeekV3
from hubquant_qwen import Qwen35

HUBQUANT_API = 1


class Renamed(Qwen35):
    model_types = ("qwen3_5",)
    runtimes = {**Qwen35.runtimes, "transformers": ("*.in_proj_z",)}
    fused = {"qk_proj": ("q_proj", "k_proj")}

    def mlx_name(self, checkpoint, name):
        has_tower = "model.visual.pos_embed.weight" in checkpoint.tensors  # Also where the tower is dropped.
        return super().mlx_name(checkpoint, name).replace(".mlp.", ".ffn_vl." if has_tower else ".ffn.")

    def mlx_config(self, checkpoint):
        return super().mlx_config(checkpoint) | {"made_for": checkpoint.format}

    def mlx_drafter_config(self, checkpoint):
        return super().mlx_drafter_config(checkpoint) | {"block_size": 7}

    def mlx_notes(self, checkpoint):
        yield from super().mlx_notes(checkpoint)
        yield "A note of the frozen plugin."

    def torch_name(self, checkpoint, name):
        return super().torch_name(checkpoint, name).replace(".self_attn.", ".attention.")

    def torch_config(self, checkpoint):
        return super().torch_config(checkpoint) | {"made_for": checkpoint.format}


class Latent(DeepSeekV3):
    model_types = ("deepseek_v3",)

    def torch_config(self, checkpoint):
        return super().torch_config(checkpoint) | {"latent": True}


class Bare(Architecture):
    """It takes the base class's members, and gives `Kept` its fields by position."""

    model_types = ("llama",)
    runtimes = {"mlx-lm": (), "mlx-vlm": (), "transformers": ()}
    mlx_vlm_head = "lm_head"

    def text(self, checkpoint):
        config = checkpoint.text_config
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        yield Linear("model.embed_tokens", Role.EMBEDDING, (config["vocab_size"], hidden))
        for layer in range(config["num_hidden_layers"]):
            yield Linear(f"model.layers.{layer}.mlp.up_proj", Role.FEED_FORWARD, (inner, hidden))
            yield Kept(f"model.layers.{layer}.mlp.down_proj.weight", (hidden, inner), False, 0.0, (1, 0))
        yield Kept("model.ln_f.weight", (hidden,), True, 1.0, (), (Stored("model.norm.weight", (hidden,)),))
        yield Dropped("model.layers.*", "not a part of this test")

    def vision(self, checkpoint):
        yield Kept("lm_head.weight", (checkpoint.config["vocab_size"], checkpoint.config["hidden_size"]))

    def mlx_name(self, checkpoint, name):
        return super().mlx_name(checkpoint, name).replace("lm_head.weight", "tower.weight")

    def mlx_config(self, checkpoint):
        return super().mlx_config(checkpoint) | {"notes": list(super().mlx_notes(checkpoint))}

    def torch_name(self, checkpoint, name):
        return super().torch_name(checkpoint, name).replace("lm_head.", "tower.")

    def torch_config(self, checkpoint):
        return super().torch_config(checkpoint) | {"bare": True}


@hookimpl
def hubquant_architectures():
    return [Renamed(), Latent(), Bare()]


@hookimpl
def hubquant_presets():
    return [Preset("fp8", base="mxfp8", widths={Role.HEAD: 6})]
