"""The GGUF binding for Ministral 3 and Mistral 3."""

from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Checkpoint, Difference, Projector, ProjectorTensor
from hubquant_llama import Config, LlamaGguf, gguf_rope, rope, towers
from hubquant_llama.llama_gguf import ffn_names
from hubquant_mistral.mistral3 import Mistral3

_PIXTRAL_BLOCK = {
    "attention_norm": "ln1",
    "attention.v_proj": "attn_v",
    "attention.o_proj": "attn_out",
    "ffn_norm": "ln2",
    **ffn_names("feed_forward"),
}
_PIXTRAL_EPSILON = 1e-5  # transformers has no key for it.


class Mistral3Gguf(LlamaGguf):
    llama_cpp_name = "mistral3"

    def keys(self, config: Config) -> dict[str, Any]:
        rope_config = rope.stated_settings(config) | gguf_rope.scaling_of(config)
        if config["model_type"] != "ministral3" or not (beta := rope_config.get("llama_4_scaling_beta")):
            return super().keys(config)
        # The queries are scaled up at each multiple of the original context.
        return super().keys(config) | {
            "attention.temperature_scale": float(beta),
            "rope.scaling.original_context_length": rope_config[rope.ORIGINAL_CONTEXT],
        }

    def notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Return the notes. If the nested text model is a `mistral`, each note refuses the conversion.

        For `mistral`, an ignored sliding window would only warn, because Mistral 7B was released with a window.
        No Mistral 3 release has a window.
        """
        notes = super().notes(checkpoint)
        return notes if self.settings(checkpoint)["model_type"] == "ministral3" else map(Difference, notes)

    def projector(self, checkpoint: Checkpoint, processor: Config) -> Projector:
        outer, config = {**Mistral3.outer_defaults, **checkpoint.config}, self.tower_settings(checkpoint)
        towers.require(outer, vision_feature_layer=-1, projector_hidden_act="gelu")
        towers.require(config, rope_theta=Mistral3.tower_rope_theta)
        heads = config["num_attention_heads"]
        rows = gguf_rope.interleaved(heads, config["hidden_size"] // heads).rows
        rotated = {f"attention.{letter}_proj": ProjectorTensor(f"attn_{letter}", rows=rows) for letter in "qk"}
        names: towers.Names = {
            "patch_conv": "v.patch_embd",
            "ln_pre": "v.pre_ln",
            **towers.block_names("transformer.layers", config["num_hidden_layers"], {**_PIXTRAL_BLOCK, **rotated}),
            "multi_modal_projector.norm": "mm.input_norm",
            "patch_merger.merging_layer": ProjectorTensor("mm.patch_merger", is_float32=True),
            "linear_1": "mm.1",
            "linear_2": "mm.2",
        }
        keys = towers.size_keys(config, _PIXTRAL_EPSILON) | {"spatial_merge_size": outer["spatial_merge_size"]}
        token_rows = {"v.token_embd.img_break": "[IMG_BREAK]"}
        return Projector("pixtral", keys, names, config["hidden_act"], towers.CLIP_MEAN, towers.CLIP_STD, token_rows)
