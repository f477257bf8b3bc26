"""The GGUF binding for Qwen4 MoE. llama.cpp has no dense Qwen4."""

import re
from collections.abc import Mapping
from typing import Any

from hubquant.plugin import Arrangement, Checkpoint, Kept
from hubquant_llama import Config
from hubquant_qwen import ngrams
from hubquant_qwen.qwen_gguf import Qwen35Gguf

_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
# transformers multiplies by 1 + weight in these norms.
_SHIFTED_NORM = re.compile(r"\.(hc_norm|[qk]_norm|[qk]_layernorm|norm_(key|query|conv))\.weight$")


class Qwen4MoeGguf(Qwen35Gguf):
    needs_recent_build = True
    assumes = {**Qwen35Gguf.assumes, "output_gate_type": "sigmoid", "norm_topk_prob": True, "attention_bias": False}
    drafter_names = {}  # llama.cpp needs the drafter's two projections joined into one matrix.
    outer_names = {**Qwen35Gguf.outer_names, **{name: f"output_hc_{short}" for name, short in _MIXER.items()}}
    layer_names = {
        **Qwen35Gguf.layer_names,
        **{
            f"{block}_hyper_connection.{name}": f"hc_{gguf_block}_{short}"
            for block, gguf_block in (("attn", "attn"), ("mlp", "ffn"))
            for name, short in (*_MIXER.items(), ("block_inject_weight", "inject"))
        },
        "self_attn.indexer.index_qk_proj": "indexer_qk",
        **{f"self_attn.indexer.{letter}_layernorm": f"indexer.{letter}_norm" for letter in "qk"},
        **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
        **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    }

    def family(self, checkpoint: Checkpoint) -> str:
        return "qwen4exp"

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        own = {"norm_topk_prob": checkpoint.text_config.get("norm_topk_prob", True)}  # Qwen3.5 has no such key.
        return super().settings(checkpoint) | own | {"image_token_id": checkpoint.config.get("image_token_id")}

    def name(self, checkpoint: Checkpoint, name: str) -> str:
        return "per_layer_token_embd" if name.endswith(".ngram_embedding") else super().name(checkpoint, name)

    def header_key(self, name: str) -> str | None:
        return _HASH_KEYS.get(name.rpartition(".")[2])

    def transform(self, entry: Kept) -> tuple[float, tuple[int, ...]]:
        return float(bool(_SHIFTED_NORM.search(entry.name))), ()  # llama.cpp multiplies by a norm's weight alone.

    def keys(self, config: Config) -> dict[str, Any]:
        ratio, interval = config["indexer_compress_ratio"], config["full_attention_interval"]
        if ratio == 1:
            raise self.refusal(config, "indexer_compress_ratio to 1")
        layers = range(1, config["num_hidden_layers"] + 1)
        return super().keys(config) | {
            "hyper_connection.count": config["hc_count"],
            "hyper_connection.low_rank": config["hc_lowrank"],
            "attention.indexer.head_count": config["indexer_n_heads"],
            "attention.indexer.key_length": config["indexer_head_dim"],
            "attention.indexer.top_k": config["indexer_budget"],
            "attention.compress_ratios": [0 if number % interval else ratio for number in layers],
            **(self._ngram_keys(config) if config["ple_layer_ids"] else {}),
        }

    def _ngram_keys(self, config: Config) -> dict[str, Any]:
        if len(config["ple_layer_ids"]) > 1 or config["ple_embed_dim"] != config["hidden_size"]:
            raise self.refusal(config, "several ple_layer_ids, or a ple_embed_dim other than hidden_size")
        stop, image = config["eos_token_id"], config["image_token_id"]
        return {
            "ple.layers": [config["ple_layer_ids"][0] - 1],
            "ple.ngram_size": config["ngram_size"],
            "ple.heads_per_ngram": config["heads_per_ngram"],
            "ple.conv_kernel": config["ple_conv_kernel_size"],
            "ple.eos_token_id": stop[0] if isinstance(stop, list) else stop,
            **({} if image is None else {"ple.image_token_id": image}),
            "embedding_length_per_layer_input": config["ple_embed_dim"] // ngrams.head_count(config),
        }

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        config = self.settings(checkpoint)
        indexer_dim = config["indexer_head_dim"]
        parts = ("indexer.q_proj", config["indexer_n_heads"] * indexer_dim), ("indexer.k_proj", indexer_dim)
        return {**super().arrangements(checkpoint), "indexer_qk": Arrangement(parts=parts)}
