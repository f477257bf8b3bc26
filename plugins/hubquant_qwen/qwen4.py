"""Qwen4, dense and MoE, and its preview Qwen3.8-Flash-Next (`qwen4_exp`)."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hubquant.plugin import Checkpoint, Dropped, Entry, Kept, Linear, Role
from hubquant_llama import Config, Llama, multimodal
from hubquant_llama.releases import for_mlx_vlm
from hubquant_llama.windows import FULL
from hubquant_qwen import ngrams
from hubquant_qwen.qwen3_5 import Qwen35
from hubquant_qwen.qwen3_vl import Qwen3Vl, vision_tower

# The releases call a layer with an indexer `full_attention`. transformers and mlx-vlm save it under these names.
_INDEXED = ("indexed_attention", "qwen_sparse_attention")
_HYPER_CONNECTIONS = ("*.input_mix_weight_down", "*.input_mix_weight_up")
_TOWER = "model.visual"


class Qwen4(Qwen35):
    """Qwen3.5 with `hc_count` residual streams, and with an indexer that picks the tokens to attend to.

    Hyper-connections mix the streams into each block's input, and take the place of the layers' norms.
    """

    model_types: tuple[str, ...] = ("qwen4", "qwen4_text")
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-vlm": (), "transformers": ("*.hyper_connection_mixer.*",)}
    defaults: Config = {
        **Qwen35.defaults,
        "partial_rotary_factor": 1.0,
        "head_dim": 256,
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }
    tower_defaults: Config = {**Qwen3Vl.tower_defaults, "out_hidden_size": 2048, "deepstack_visual_indexes": []}
    norm_shift = 0.0  # Unlike in Qwen3.5, MLX adds the 1 as it computes.
    text_only_class = "Qwen4ForCausalLM"

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        text = dict(checkpoint.text_config)
        if types := text.get("layer_types"):
            text["layer_types"] = [FULL if kind in _INDEXED else kind for kind in types]
        nested = {**checkpoint.config, "text_config": text} if checkpoint.config.get("text_config") else text
        config = super().settings(replace(checkpoint, config=nested))
        return config | {
            "output_gate_type": config.get("output_gate_type") or config.get("hidden_act", "silu"),
            "tie_word_embeddings": multimodal.is_tied(checkpoint),
        }

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from self.hyper_connection(config, f"{prefix}.attn_hyper_connection")
        yield from self.attention(config, prefix, layer)
        yield from self.hyper_connection(config, f"{prefix}.mlp_hyper_connection")
        yield from self.feed_forward(config, prefix, layer)

    def final_norm(self, config: Config, prefix: str) -> Iterator[Entry]:
        return self.hyper_connection(config, f"{prefix}.hyper_connection_mixer", injects=False)

    def hyper_connection(self, config: Config, name: str, injects: bool = True) -> Iterator[Entry]:
        """Yield the tensors that mix the streams into one. With `injects`, add the gate on a block's output."""
        streams, rank = config["hc_count"] * config["hidden_size"], config["hc_lowrank"]
        yield self.norm(f"{name}.hc_norm", streams)
        yield Linear(f"{name}.input_mix_weight_down", Role.PROJECTION, (rank, streams))
        yield Linear(f"{name}.input_mix_weight_up", Role.PROJECTION, (streams, rank))
        if injects:
            yield Linear(f"{name}.block_inject_weight", Role.GATE, (config["hc_count"], streams))

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().attention(config, prefix, layer)
        if self.has_full_attention(config, layer):
            indexer, indexer_dim = f"{prefix}.self_attn.indexer", config["indexer_head_dim"]
            rows = (config["indexer_n_heads"] + config["indexer_kv_heads"]) * indexer_dim
            yield Linear(f"{indexer}.index_qk_proj", Role.INDEXER, (rows, config["hidden_size"]))
            yield self.norm(f"{indexer}.q_layernorm", indexer_dim)
            yield self.norm(f"{indexer}.k_layernorm", indexer_dim)

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        return vision_tower(self.tower_settings(checkpoint), _TOWER)

    def mtp(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        config = self.drafter_settings(checkpoint)
        if checkpoint.format == "mlx" and not (config.get("num_experts") and config["mtp_num_hidden_layers"] == 1):
            yield Dropped("mtp.*", "mlx-vlm runs only a Qwen4 drafter that is one layer with experts")
            return
        hidden = config["hidden_size"]
        config |= {"full_attention_interval": 1, "layer_types": None, "ple_layer_ids": []}
        yield self.norm("mtp.pre_fc_norm_embedding", hidden)
        yield self.norm("mtp.pre_fc_norm_hidden", config["hc_count"] * hidden)
        yield Linear("mtp.fc_embedding", Role.PROJECTION, (hidden, hidden))
        yield Linear("mtp.fc_hidden", Role.PROJECTION, (hidden, hidden))
        for layer in range(config["mtp_num_hidden_layers"]):
            yield from self.layer(config, f"mtp.layers.{layer}", layer)
        yield from self.final_norm(config, "mtp")

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().torch_config(checkpoint)
        return config if "text_config" in config else config | {"architectures": [self.text_only_class]}

    def mlx_text_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        # Unlike for Qwen3.5, mlx-vlm follows any `layer_types`.
        return Llama.mlx_config(self, checkpoint) | {"model_type": self.model_types[1]}

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        tower = self.tower_settings(checkpoint) | {"model_type": self.model_types[0]}
        return super().mlx_config(checkpoint) | {"vision_config": tower}

    def mlx_drafter_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        text = self.mlx_config(checkpoint)["text_config"] | {"mtp_num_hidden_layers": 1}
        tied = text["tie_word_embeddings"]
        return {"model_type": "qwen4_exp_mtp", "text_config": text, "block_size": 2, "tie_word_embeddings": tied}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        return for_mlx_vlm(self.mlx_rope_notes(checkpoint))


class Qwen4Moe(Qwen4):
    """Qwen4 with experts, and with an n-gram embedding in the layers that `ple_layer_ids` counts from 1."""

    model_types: tuple[str, ...] = ("qwen4_moe", "qwen4_moe_text")
    defaults: Config = {
        **Qwen4.defaults,
        "indexer_n_heads": 4,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 512,
        "seed": 1234,
    }
    text_only_class = "Qwen4MoeForCausalLM"

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        return config | {
            "ple_layer_ids": sorted(set(config.get("ple_layer_ids") or ())),
            "ple_embed_dim": config.get("ple_embed_dim") or config["hidden_size"],
        }

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        for entry in super().text(checkpoint):
            if isinstance(entry, Linear) and entry.role is Role.TABLE:
                yield from ngrams.as_stored(entry, self.settings(checkpoint)["split_ngram_parts"], checkpoint.format)
            else:
                yield entry

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        if layer + 1 in config["ple_layer_ids"]:
            block, hidden, looked_up = f"{prefix}.ple", config["hidden_size"], config["ple_embed_dim"]
            streams = config["hc_count"] * hidden
            yield from ngrams.ngram_embedding(config, f"{block}.ple_embedding", layer)
            yield Linear(f"{block}.key_proj", Role.PROJECTION, (streams, looked_up))
            yield Linear(f"{block}.value_proj", Role.PROJECTION, (hidden, looked_up))
            yield from (self.norm(f"{block}.norm_{name}", streams) for name in ("key", "query", "conv"))
            yield Kept(f"{block}.conv1d.weight", (streams, 1, config["ple_conv_kernel_size"]), mlx_axes=(0, 2, 1))
        yield from super().layer(config, prefix, layer)

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().torch_config(checkpoint)
        # A text-only config takes its stop tokens from the top of the source's. The first one also pads the n-grams.
        own, stops = (_as_list(section.get("eos_token_id")) for section in (checkpoint.text_config, config))
        if "text_config" in config or stops[:1] == own[:1]:
            return config
        return config | {"eos_token_id": list(dict.fromkeys([*own[:1], *stops]))}

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        return super().mlx_name(checkpoint, name).replace(".shard_", ".shards.")


class Qwen4Exp(Qwen4Moe):
    """Qwen3.8-Flash-Next, which computes as Qwen4 MoE does. GPTQModel knows the family only under this name."""

    model_types = ("qwen4_exp", "qwen4_exp_text")
    runtimes = {
        **Qwen4Moe.runtimes,
        "GPTQModel": (*_HYPER_CONNECTIONS, "*.ple.*", "*.indexer.*", "*.in_proj_a", "*.in_proj_b"),
    }
    tower_defaults: Config = {**Qwen4.tower_defaults, "out_hidden_size": 3584}
    text_only_class = "Qwen4ExpForCausalLM"


def _as_list(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())
