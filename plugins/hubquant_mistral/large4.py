"""Mistral Large 4, whose release has Mistral's own tensor names beside a config.json."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hubquant.plugin import Checkpoint, Dropped, Entry, InputError, Kept, Linear, Role, Stored
from hubquant_deepseek.bit_rules import DeepSeekBits
from hubquant_deepseek.v3 import OWN_INDEXER, indexer_types
from hubquant_llama import Config, Llama, experts, mlp, multimodal, rope
from hubquant_llama.blocks import NUMBERED_PROJECTIONS, PROJECTION_BY_NUMBER, rename_words
from hubquant_llama.gguf_rope import interleaved
from hubquant_mistral.mistral3 import Mistral3

_ROTATED = ("q_proj.weight", "k_proj.weight")
# The release's word for each of transformers' projections.
_RELEASE_WORDS = {
    **{projection: number for number, projection in PROJECTION_BY_NUMBER.items()},
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
}
# The release's name for each part of Mistral 3's tower.
_RELEASE_TOWER = {
    "vision_tower": "vision_encoder",
    "multi_modal_projector.norm": "pre_mm_projector_norm",
    "multi_modal_projector.patch_merger": "patch_merger",
    "multi_modal_projector.linear_1": "vision_language_adapter.w_in",
    "multi_modal_projector.linear_2": "vision_language_adapter.w_out",
}
_MLX_PREFIXES = {
    "tok_embeddings": f"{multimodal.MLX_TEXT}.embed_tokens",
    "lerope": f"{multimodal.MLX_TEXT}.rotary_emb",
    "layers": f"{multimodal.MLX_TEXT}.layers",
    "norm": f"{multimodal.MLX_TEXT}.norm",
    "output": multimodal.MLX_HEAD,
}
_TORCH_PREFIXES = {
    "tok_embeddings": f"{multimodal.TORCH_TEXT}.embed_tokens",
    "lerope": f"{multimodal.TORCH_TEXT}.rotary_emb",
    "layers": f"{multimodal.TORCH_TEXT}.layers",
    "norm": f"{multimodal.TORCH_TEXT}.norm",
    "output": "lm_head",
    **{part: f"model.{part}" for part in ("vision_tower", "multi_modal_projector")},
}
# transformers' word for each word in a text layer's names. The only `wk` is the indexer's, which keeps that name.
_TORCH_WORDS = {release: word for word, release in _RELEASE_WORDS.items() if release != "wk"} | {
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    "wkv_b": "kv_b_proj",
    "kv_a_norm": "kv_a_layernorm",
    "ssmax_scaling": "softmax_scaling",
    "s": "scale",
    "b": "bias",
    "feed_forward": "mlp",
    **{word: f"mlp.{word}" for word in ("gate", "experts", "shared_experts")},
}
_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 2048.0, rope.ORIGINAL_CONTEXT: 512, "attention_factor": 1.0}


class MistralLarge4(DeepSeekBits, Mistral3):
    """Latent attention with an indexer and learned RoPE frequencies, experts, and Mistral 3's tower.

    A layer may use an earlier layer's keys and values, or an earlier layer's indexer.

    Required keys: `moe_intermediate_size`.
    """

    model_types = ("mistral_large4",)
    runtimes = {"mlx-vlm": (), "transformers": ()}
    defaults: Config = {
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 1048576,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "index_head_dim": 128,
        "index_n_heads": 32,
    }
    mlx_assumes: Config = {"attention_bias": False, "tie_word_embeddings": False}

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Write out the lists that say what each layer has, as transformers fills them in."""
        config = Llama.settings(self, checkpoint) | {
            "tie_word_embeddings": checkpoint.config.get("tie_word_embeddings", False)
        }
        layers = range(config["num_hidden_layers"])
        interval = config.get("no_rope_layer_interval", 4)
        if types := config.get("mlp_layer_types"):
            config["first_k_dense_replace"] = types.count("dense")
            if types != sorted(types):
                raise InputError("mlx-vlm needs the dense layers first, and mlp_layer_types in config.json has others.")
        return config | {
            "n_routed_experts": config.get("num_experts") or config["n_routed_experts"],
            "no_rope_layers": config.get("no_rope_layers") or [int((layer + 1) % interval > 0) for layer in layers],
            "kv_source_layers": config.get("kv_source_layers") or list(layers),
            "indexer_types": indexer_types(config),
        }

    def rope_settings(self, config: Config) -> dict[str, Any]:
        return rope.effective_settings(config) or dict(_DEFAULT_ROPE)

    def tower_settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 30, "patch_size": 14}
        usual = {} if checkpoint.config.get("vision_config") else sizes | {"image_size": 1540, "hidden_act": "silu"}
        return super().tower_settings(checkpoint) | usual

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        config = self.settings(checkpoint)
        shape = config["vocab_size"], config["hidden_size"]
        yield Linear("tok_embeddings", Role.EMBEDDING, shape)
        yield Kept("lerope.alpha", (config["qk_rope_head_dim"] // 2,), precise=True)
        for layer in range(config["num_hidden_layers"]):
            prefix = f"layers.{layer}"
            yield self.norm(f"{prefix}.attention_norm", config["hidden_size"])
            yield from self.attention(config, prefix, layer)
            yield self.norm(f"{prefix}.ffn_norm", config["hidden_size"])
            yield from self.feed_forward(config, prefix, layer)
        yield self.norm("norm", config["hidden_size"])
        yield Linear("output", Role.HEAD, shape)
        yield Dropped("*.qscale_act", "scales for FP8 activations, which the output does not use")

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        block, hidden, heads = f"{prefix}.attention", config["hidden_size"], config["num_attention_heads"]
        latent, v_dim = config["kv_lora_rank"], config["v_head_dim"]
        qk_dim = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
        # Despite its name, `no_rope_layers` has 1 for a layer with RoPE.
        rope_dim = config["qk_rope_head_dim"] if config["no_rope_layers"][layer] else 0
        yield Linear(f"{block}.wq", Role.ATTENTION, (heads * qk_dim, hidden))
        yield from _query_scaling(block, heads)
        if config["kv_source_layers"][layer] == layer:
            yield Linear(f"{block}.wkv_a_with_mqa", Role.ATTENTION, (latent + rope_dim, hidden))
            yield self.norm(f"{block}.kv_a_norm", latent)
        if config["indexer_types"][layer] == OWN_INDEXER:
            yield from _indexer(config, f"{block}.indexer")
        yield Linear(f"{block}.wkv_b", Role.ATTENTION, (heads * (qk_dim - rope_dim + v_dim), latent))
        yield Linear(f"{block}.wo", Role.ATTENTION, (hidden, heads * v_dim))

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        hidden, count, inner = config["hidden_size"], config["n_routed_experts"], config["moe_intermediate_size"]
        if layer < config["first_k_dense_replace"]:
            sizes = hidden, config["intermediate_size"]
            yield from mlp(f"{prefix}.feed_forward", Role.FEED_FORWARD, *sizes, names=NUMBERED_PROJECTIONS)
            return
        yield Kept(f"{prefix}.gate.weight", (count, hidden), precise=True)  # MLX multiplies by the bare array.
        yield from experts(prefix, count, hidden, inner, names=NUMBERED_PROJECTIONS)
        if shared := config["n_shared_experts"]:
            yield from mlp(
                f"{prefix}.shared_experts", Role.SHARED_EXPERT, hidden, shared * inner, names=NUMBERED_PROJECTIONS
            )

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        """Yield Mistral 3's tower, read from the release's names.

        The release rotates neighbouring rows of a head. The loaders' Pixtral rotates its halves, so the rows are moved.
        """
        tower = self.tower_settings(checkpoint)
        heads = tower["num_attention_heads"]
        to_neighbours = interleaved(heads, tower["hidden_size"] // heads).rows
        to_halves = tuple(sorted(range(len(to_neighbours)), key=to_neighbours.__getitem__))
        for entry in super().vision(checkpoint):
            assert isinstance(entry, Kept)
            released = rename_words(multimodal.replace_prefix(entry.name, _RELEASE_TOWER), _RELEASE_WORDS)
            stored = Stored(released, entry.shape)
            yield replace(entry, stored=(stored,), rows=to_halves if entry.name.endswith(_ROTATED) else ())

    def mtp(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        yield Dropped(
            "mtp_dspark.*", "config.json does not describe this drafter, which mlx-vlm can split off the source"
        )

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        if name.startswith("layers."):
            name = rename_words(name, _TORCH_WORDS)
        return multimodal.replace_prefix(name, _TORCH_PREFIXES)

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return dict(checkpoint.config)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        if name.startswith("layers."):
            _, number, rest = name.split(".", 2)
            block = "feed_forward." if rest.startswith(("gate.", "experts.", "shared_experts.")) else ""
            name = f"layers.{number}.{block}{rename_words(rest, _RELEASE_WORDS)}"
        return super().mlx_name(checkpoint, multimodal.replace_prefix(name, _MLX_PREFIXES))

    def mlx_text_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = Llama.mlx_config(self, checkpoint)
        scaling = self.rope_settings(checkpoint.text_config)
        kind = rope.rope_type(scaling)
        is_plain_yarn = scaling.get("attention_factor") == 1 and scaling.get("truncate", True)
        if kind != "default" and (kind != "yarn" or not is_plain_yarn or scaling.get("mscale_all_dim")):
            raise InputError("mlx-vlm scales this family's RoPE only by YaRN with an attention_factor of 1.")
        parameters = {} if kind == "default" else config["rope_scaling"]
        return config | {"rope_parameters": parameters | {"rope_theta": config["rope_theta"]}, "nvfp4": False}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from ()  # `mlx_text_config` refuses the RoPE settings that mlx-vlm cannot follow.

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        return self.unfit_for_tower(checkpoint) if "vision_encoder.ln_pre.weight" in checkpoint.tensors else {}


def _query_scaling(block: str, heads: int) -> Iterator[Entry]:
    """Yield the slope and the offset by which each head's queries grow with the logarithm of their position."""
    return (Kept(f"{block}.ssmax_scaling.{letter}", (heads,)) for letter in "sb")


def _indexer(config: Config, block: str) -> Iterator[Entry]:
    hidden, heads, head_dim = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    for norm, size in (("q_input_norm", hidden), ("k_norm", head_dim)):
        yield from (Kept(f"{block}.{norm}.{kind}", (size,)) for kind in ("weight", "bias"))
    yield Linear(f"{block}.wq_b", Role.INDEXER, (heads * head_dim, hidden))
    yield from _query_scaling(block, heads)
    yield Linear(f"{block}.wk", Role.GATE, (head_dim, hidden))
    yield Linear(f"{block}.weights_proj", Role.GATE, (heads, hidden))
