"""The GGUF binding for GLM-5.3-Flash."""

from collections.abc import Mapping
from typing import Any, cast

from hubquant.plugin import Arrangement, Checkpoint, Part, Projector
from hubquant_deepseek.deepseek_gguf import DeepSeekV3Gguf
from hubquant_deepseek.v3 import OWN_INDEXER
from hubquant_glm.glm5_next import Glm5Next
from hubquant_glm.glm_gguf import INDEXER_NAMES, indexer_keys
from hubquant_llama import Config, towers
from hubquant_llama.llama_gguf import ffn_names
from hubquant_llama.windows import LINEAR

_HYPER_CONNECTIONS = [f"hc_{block}_{name}" for block in ("attn", "ffn") for name in ("fn", "base", "scale")]
_INDEXER_EPSILON = 1e-6  # transformers has no key for it.
_TOWER_BLOCK = {
    **towers.TWO_FRAME_BLOCK,
    "attn.q_norm": "attn_q_norm",
    "attn.k_norm": "attn_k_norm",
    **ffn_names("mlp"),
}
_IMAGE_TOKENS = {"min": 16, "max": 8000}  # transformers' defaults for the image processor.


class Glm5NextGguf(DeepSeekV3Gguf):
    llama_cpp_name = "glm5-next"
    needs_recent_build = True
    assumes = {"attention_bias": False, "tie_word_embeddings": False, "hc_mult": 4}
    layer_names = {
        **DeepSeekV3Gguf.layer_names,
        **{name: f"{name}.weight" for name in _HYPER_CONNECTIONS},
        **{f"self_attn.{letter}_conv1d": f"ssm_conv1d_{letter}" for letter in "qkv"},
        **{f"self_attn.{name}_proj": f"ssm_{name}" for name in ("f_a", "f_b", "g_a", "g_b")},
        "self_attn.b_proj": "ssm_beta",
        "self_attn.dt_bias": "ssm_dt.bias",
        "self_attn.A_log": "ssm_a",
        "self_attn.o_norm": "ssm_norm",
        **INDEXER_NAMES,
        "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
        "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
    }

    def config(self, checkpoint: Checkpoint, part: Part = Part.TEXT) -> dict[str, Any]:
        keys = super().config(checkpoint, part)
        return keys | {"attention.head_count_kv": keys["attention.head_count_kv"] + [1] * (part is Part.MTP)}

    def keys(self, config: Config) -> dict[str, Any]:
        if config["linear_num_heads"] != config["num_attention_heads"]:
            raise self.refusal(config, "different numbers of heads for linear and latent attention")
        if config["index_kpool"] == 1 or config["linear_lower_bound"] is None:
            raise self.refusal(config, "index_kpool to 1, or no gate_lower_bound")
        indexer_types = cast(Glm5Next, self.architecture).indexer_types(config)
        return super().keys(config) | {
            # llama.cpp takes a layer without key heads for linear attention.
            "attention.head_count_kv": [int(kind != LINEAR) for kind in config["layer_types"]],
            "attention.layer_norm_epsilon": _INDEXER_EPSILON,
            **indexer_keys(config),
            "attention.indexer.kpool": config["index_kpool"],
            "attention.indexer.kpool_select_tail": bool(config["index_kpool_always_select_tail"]),
            "attention.indexer.types": [kind == OWN_INDEXER for kind in indexer_types],
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "kda.head_dim": config["linear_head_dim"],
            "kda.gate_lower_bound": float(config["linear_lower_bound"]),
            "hyper_connection.count": config["hc_mult"],
            "hyper_connection.sinkhorn_iterations": config["hc_sinkhorn_iters"],
            "hyper_connection.epsilon": float(config["hc_eps"]),
            "swiglu_clamp_exp": float(config["swiglu_limit"]),
        }

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        config = self.settings(checkpoint)
        kernel = (1, config["linear_num_heads"] * config["linear_head_dim"], 1, config["linear_conv_kernel_dim"])
        kernels = {f"ssm_conv1d_{letter}": Arrangement(shape=kernel) for letter in "qkv"}
        return {**kernels, "ssm_a": Arrangement(is_decay=True)}

    def projector(self, checkpoint: Checkpoint, processor: Config) -> Projector:
        config = self.tower_settings(checkpoint)
        keys = towers.two_frame_size_keys(config, config["rms_norm_eps"])
        keys["swiglu_clamp"] = float(config["swiglu_limit"])
        pixels_per_token = (2 * config["patch_size"]) ** 2
        for limit, tokens in _IMAGE_TOKENS.items():
            keys[f"image_{limit}_pixels"] = processor.get(f"{limit}_image_tokens", tokens) * pixels_per_token
        names: towers.Names = {
            **towers.TWO_FRAME_PATCHES,
            **towers.block_names("blocks", config["depth"], _TOWER_BLOCK),
            "post_layernorm": "v.post_ln",
            "downsample": "mm.patch_merger",
            "merger.proj": "mm.model.fc",
            "merger.post_projection_norm": "mm.post_norm",
            **{f"merger.{name}_proj": f"mm.{name}" for name in ("gate", "up", "down")},
        }
        return Projector("glm5v", keys, names, config["hidden_act"], towers.CLIP_MEAN, towers.CLIP_STD)
