"""GGUF bindings for GLM's mixtures of experts. GLM-4.7 Flash uses DeepSeek V3's binding."""

from collections.abc import Iterator
from typing import Any, cast

from hubquant.plugin import Checkpoint
from hubquant_deepseek.deepseek_gguf import DeepSeekMoeGguf, DeepSeekV3Gguf
from hubquant_glm.glm_moe import GlmMoeDsa
from hubquant_llama import Config

INDEXER_NAMES = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}


def indexer_keys(config: Config) -> dict[str, Any]:
    """Return the keys for the indexer's sizes."""
    return {
        "attention.indexer.head_count": config["index_n_heads"],
        "attention.indexer.key_length": config["index_head_dim"],
        "attention.indexer.top_k": config["index_topk"],
    }


class Glm4MoeGguf(DeepSeekMoeGguf):
    llama_cpp_name = "glm4moe"
    assumes = {"mlp_bias": False}
    rotates_a_part = True
    layer_names = {**DeepSeekMoeGguf.layer_names, "post_attention_layernorm": "post_attention_norm"}


class GlmMoeDsaGguf(DeepSeekV3Gguf):
    """GLM-5 in GGUF."""

    llama_cpp_name = "glm-dsa"
    rope_types = ()
    layer_names = {**DeepSeekV3Gguf.layer_names, **INDEXER_NAMES}

    def keys(self, config: Config) -> dict[str, Any]:
        if cast(GlmMoeDsa, self.architecture).shares_indexers(config):
            raise self.refusal(config, "some layers to share an indexer")
        return super().keys(config) | {
            **indexer_keys(config),
            "attention.indexer.types": [True] * config["num_hidden_layers"],
        }

    def notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().notes(checkpoint)
        top_k = self.settings(checkpoint)["index_topk"]
        yield f"llama.cpp b9222 has no indexer, so beyond {top_k} tokens it attends to more than the source did."
