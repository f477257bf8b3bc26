"""DeepSeek V4: compressed attention, hyper-connections, hashed routing, and either kind of drafter."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Entry, Kept, Linear, Role, Stored
from hubquant_deepseek import drafters
from hubquant_deepseek.bit_rules import DeepSeekBits
from hubquant_llama import Config, experts, mlp, rope

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_INDEXED_RATIO = 4  # Layers of this compression ratio have an indexer, and their windows overlap.
_COMPRESSION = ("*.compressor.*", "*.indexer.*")  # GPTQModel skips these, and transformers wants some in float32.
# Patterns in a release's name and what transformers has in their place, in the order in which they apply.
_TORCH_RENAMES = {
    r"^embed$": "embed_tokens",
    r"^hc_head_": "hc_head.hc_",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"\.attn_norm": ".input_layernorm",
    r"\.ffn_norm": ".post_attention_layernorm",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn_sink": ".sinks",
    r"\.indexer(\.compressor)?\.": ".compressor.indexer.",
    r"\.weights_proj": ".scorer.weights_proj",
    r"\.norm\.": ".kv_norm.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.ape$": ".position_bias",
    r"\.w([qo]_[ab]|kv|gate)$": r".\1_proj",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    **{rf"\.{old}$": f".{new}" for old, new in _PROJECTIONS.items()},
}


class DeepSeekV4(DeepSeekBits):
    model_types: tuple[str, ...] = ("deepseek_v4",)
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-vlm": (), "GPTQModel": _COMPRESSION, "transformers": _COMPRESSION}
    # Patterns in a release's name and what mlx-vlm has in their place.
    mlx_renames: Mapping[str, str] = {
        r"hc_(attn|ffn)_": r"\1_hc.",
        r"hc_head_": "hc_head.",
        r"gate\.bias$": "gate.e_score_correction_bias",
    }

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        config = checkpoint.text_config
        yield Linear("embed", Role.EMBEDDING, (config["vocab_size"], config["hidden_size"]))
        for layer in range(config["num_hidden_layers"]):
            yield from self.layer(config, f"layers.{layer}", layer)
        yield from self.ending(config, "")
        yield self.head((config["vocab_size"], config["hidden_size"]))

    def head(self, shape: tuple[int, int]) -> Entry:
        return Linear("head", Role.HEAD, shape)

    def layer(self, config: Config, prefix: str, layer: int | None) -> Iterator[Entry]:
        """`layer` is None in a drafter, whose layers neither compress nor route by hash."""
        streams, hidden = config["hc_mult"], config["hidden_size"]
        for name, block in (("attn", self.attention), ("ffn", self.mixture)):
            yield from _hyper_connection(config, f"{prefix}.hc_{name}", (2 + streams) * streams, scales=3)
            yield Kept(f"{prefix}.{name}_norm.weight", (hidden,))
            yield from block(config, f"{prefix}.{name}", layer)

    def ending(self, config: Config, prefix: str) -> Iterator[Kept]:
        """What turns the last layer's streams into one normalized state."""
        yield from _hyper_connection(config, f"{prefix}hc_head", config["hc_mult"], scales=1)
        yield Kept(f"{prefix}norm.weight", (config["hidden_size"],))

    def attention(self, config: Config, block: str, layer: int | None) -> Iterator[Entry]:
        hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
        query_rank, groups, rank = config["q_lora_rank"], config["o_groups"], config["o_lora_rank"]
        yield Linear(f"{block}.wq_a", Role.ATTENTION, (query_rank, hidden))
        yield Kept(f"{block}.q_norm.weight", (query_rank,))
        yield Linear(f"{block}.wq_b", Role.ATTENTION, (heads * width, query_rank))
        yield Linear(f"{block}.wkv", Role.ATTENTION, (width, hidden))
        yield Kept(f"{block}.kv_norm.weight", (width,))
        if layer is not None:
            yield from self.compression(config, block, layer)
        yield Kept(f"{block}.attn_sink", (heads,), precise=True)
        # One matrix for each group of heads. The release lays them end to end.
        inputs = heads * width // groups
        stored = Stored(f"{block}.wo_a.weight", (groups * rank, inputs))
        yield Linear(f"{block}.wo_a", Role.ATTENTION, (groups, rank, inputs), (stored,))
        yield Linear(f"{block}.wo_b", Role.ATTENTION, (hidden, groups * rank))

    def compression(self, config: Config, block: str, layer: int) -> Iterator[Entry]:
        if ratio := config["compress_ratios"][layer]:
            yield from _compressor(config, f"{block}.compressor", ratio, config["head_dim"])
        if ratio == _INDEXED_RATIO:
            yield from self.index_queries(config, f"{block}.indexer")
            yield from _compressor(config, f"{block}.indexer.compressor", ratio, config["index_head_dim"], Role.INDEXER)

    def index_queries(self, config: Config, indexer: str) -> Iterator[Entry]:
        heads = config["index_n_heads"]
        yield Linear(f"{indexer}.wq_b", Role.INDEXER, (heads * config["index_head_dim"], config["q_lora_rank"]))
        yield Linear(f"{indexer}.weights_proj", Role.GATE, (heads, config["hidden_size"]))

    def mixture(self, config: Config, block: str, layer: int | None) -> Iterator[Entry]:
        count, hidden, inner = config["n_routed_experts"], config["hidden_size"], config["moe_intermediate_size"]
        yield Kept(f"{block}.gate.weight", (count, hidden))  # A bare array in MLX, which cannot be quantized.
        yield from self.routing(config, f"{block}.gate", layer)
        names, shared = tuple(_PROJECTIONS), inner * config["n_shared_experts"]
        yield from experts(block, count, hidden, inner, names=names)
        yield from mlp(f"{block}.shared_experts", Role.SHARED_EXPERT, hidden, shared, names=names)

    def routing(self, config: Config, gate: str, layer: int | None) -> Iterator[Entry]:
        if layer is not None and layer < config["num_hash_layers"]:  # The token's id picks its experts.
            yield Kept(f"{gate}.tid2eid", (config["vocab_size"], config["num_experts_per_tok"]), precise=True)
        else:
            yield Kept(f"{gate}.bias", (config["n_routed_experts"],), precise=True)

    def mtp(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        if not (stages := drafters.stages(checkpoint)):
            return
        config, last, dspark = checkpoint.text_config, f"mtp.{stages[-1]}", self.has_dspark(checkpoint)
        config = {**config, "n_routed_experts": config.get("dspark_n_routed_experts") or config["n_routed_experts"]}
        # DSpark's stages count from 0, so one that is skipped is reported as missing.
        numbers = sorted({*stages, *range(len(stages))}) if dspark else stages[-1:]
        body = [entry for stage in numbers for entry in self.layer(config, f"mtp.{stage}", None)]
        body += self.ending(config, f"{last}.")
        yield from drafters.dspark(config, last, body) if dspark else drafters.classic(config, last, body)

    def has_dspark(self, checkpoint: Checkpoint) -> bool:
        """By its input projection, or by a later stage. It is asked for every name, so it must not scan them all."""
        return any(f"mtp.{name}.weight" in checkpoint.tensors for name in ("0.main_proj", "1.attn_norm", "2.attn_norm"))

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        if name.startswith("mtp."):
            return name
        for old, new in _TORCH_RENAMES.items():
            name = re.sub(old, new, name)
        return "lm_head" if name == "head" else f"model.{name}"

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return _without_storage(checkpoint.config)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        if name.startswith("mtp."):
            name = drafters.place_in_drafter(name, self.has_dspark(checkpoint))
        else:
            name = self.place_in_model(name)
        for old, new in self.mlx_renames.items():
            name = re.sub(old, new, name)
        name = re.sub(r"(?<=shared_experts\.)w\d", lambda match: _PROJECTIONS[match[0]], name)
        return super().mlx_name(checkpoint, name)

    def place_in_model(self, name: str) -> str:
        if name == "head":
            return "language_model.lm_head"
        return f"language_model.model.{'embed_tokens' if name == 'embed' else name}"

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return _with_older_rope(_without_storage(checkpoint.config))

    def mlx_drafter_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config, family = _with_older_rope(_without_storage(checkpoint.text_config)), checkpoint.config["model_type"]
        # A block is the token that the model has chosen, and the drafts that follow it.
        if not self.has_dspark(checkpoint):
            return {"model_type": f"{family}_mtp", "text_config": config, "block_size": 2}
        return {
            "model_type": f"{family}_dspark",
            "text_config": config,
            "block_size": config["dspark_block_size"] + 1,
            "n_mtp_layers": len(drafters.stages(checkpoint)),
            "target_layer_ids": config["dspark_target_layer_ids"],
            "mask_token_id": config["dspark_noise_token_id"],
            "markov_rank": config["dspark_markov_rank"],
        }


def _hyper_connection(config: Config, name: str, mixes: int, scales: int) -> Iterator[Kept]:
    yield Kept(f"{name}_fn", (mixes, config["hc_mult"] * config["hidden_size"]), precise=True)
    yield Kept(f"{name}_base", (mixes,), precise=True)
    yield Kept(f"{name}_scale", (scales,), precise=True)


def _compressor(config: Config, name: str, ratio: int, width: int, role: Role = Role.ATTENTION) -> Iterator[Entry]:
    outputs = 2 * width if ratio == _INDEXED_RATIO else width
    yield Linear(f"{name}.wkv", role, (outputs, config["hidden_size"]))
    yield Linear(f"{name}.wgate", Role.GATE, (outputs, config["hidden_size"]))
    yield Kept(f"{name}.ape", (ratio, outputs), precise=True)
    yield Kept(f"{name}.norm.weight", (width,))


def _with_older_rope(config: dict[str, Any]) -> dict[str, Any]:
    """With the RoPE settings in the keys of the releases, which are all that mlx-vlm reads."""
    scaling = rope.given(config)
    if "main" in scaling and "compress" in scaling:  # As transformers 5 saves them.
        main, scaling = scaling["main"], scaling["compress"]
        config = config | {"rope_theta": main["rope_theta"], "compress_rope_theta": scaling["rope_theta"]}
    if rope.rope_type(scaling) != "yarn":
        return config
    original = scaling.get(rope.ORIGINAL) or config["max_position_embeddings"]
    return config | {"rope_scaling": scaling | {rope.ORIGINAL: original}}


def _without_storage(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "expert_dtype"}
