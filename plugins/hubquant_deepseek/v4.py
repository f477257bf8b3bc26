"""DeepSeek V4, such as V4-Flash: compressed attention, hyper-connections, hashed routing and a drafter.

A release has one of two drafters. The classic drafter has one layer, and DSpark has several stages.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Dropped, Entry, Kept, Linear, Role, Stored
from hubquant_deepseek.bit_rules import DeepSeekBits
from hubquant_llama import Config, experts, mlp, rope
from hubquant_llama.blocks import NUMBERED_PROJECTIONS, PROJECTION_BY_NUMBER

_INDEXED_RATIO = 4  # Layers of this compression ratio have an indexer, and their windows overlap.
# GPTQModel skips these modules, and transformers wants some of them in float32.
_COMPRESSOR_MODULES = ("*.compressor.*", "*.indexer.*")
# Regular expressions that turn a release's tensor name into transformers' name. They apply in this order.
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
    **{rf"\.{old}$": f".{new}" for old, new in PROJECTION_BY_NUMBER.items()},
}
_STAGE = re.compile(r"mtp\.(\d+)\.")
_MARKOV_NAMES = {"embed": "markov_w1", "head": "markov_w2"}  # V4.1's names, mapped to the names in V4 and in MLX.


class DeepSeekV4(DeepSeekBits):
    """DeepSeek V4, under the tensor names of its releases.

    Required keys: `vocab_size`, `hidden_size`, `num_hidden_layers` and `hc_mult`. For the attention:
    `num_attention_heads`, `head_dim`, `q_lora_rank`, `o_groups`, `o_lora_rank`, `compress_ratios`, `index_n_heads` and
    `index_head_dim`. For the experts: `n_routed_experts`, `n_shared_experts`, `moe_intermediate_size`,
    `num_experts_per_tok` and `num_hash_layers`. For DSpark: `dspark_markov_rank`, `dspark_target_layer_ids`,
    `dspark_block_size` and `dspark_noise_token_id`. MLX also needs `max_position_embeddings` if a YaRN scaling states
    no original context.
    """

    model_types: tuple[str, ...] = ("deepseek_v4",)
    runtimes: Mapping[str, tuple[str, ...]] = {
        "mlx-vlm": (),
        "GPTQModel": _COMPRESSOR_MODULES,
        "transformers": _COMPRESSOR_MODULES,
    }
    # Regular expressions that turn a release's tensor name into mlx-vlm's name.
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
        """Return the entry of the output head."""
        return Linear("head", Role.HEAD, shape)

    def layer(self, config: Config, prefix: str, layer: int | None) -> Iterator[Entry]:
        """Yield one layer. `layer` is None in a drafter, whose layers neither compress nor route by hash."""
        for name, block_entries in (("attn", self.attention), ("ffn", self.mixture)):
            yield from hyper_connection(config, f"{prefix}.hc_{name}")
            yield Kept(f"{prefix}.{name}_norm.weight", (config["hidden_size"],))
            yield from block_entries(config, f"{prefix}.{name}", layer)

    def ending(self, config: Config, prefix: str) -> Iterator[Kept]:
        """Yield the tensors that turn the last layer's residual streams into one normalized state."""
        yield from _stream_mixer(config, f"{prefix}hc_head", config["hc_mult"], scales=1)
        yield Kept(f"{prefix}norm.weight", (config["hidden_size"],))

    def attention(self, config: Config, block: str, layer: int | None) -> Iterator[Entry]:
        """Yield the attention named `block`."""
        hidden, heads, head_dim = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
        query_rank, groups, output_rank = config["q_lora_rank"], config["o_groups"], config["o_lora_rank"]
        yield Linear(f"{block}.wq_a", Role.ATTENTION, (query_rank, hidden))
        yield Kept(f"{block}.q_norm.weight", (query_rank,))
        yield Linear(f"{block}.wq_b", Role.ATTENTION, (heads * head_dim, query_rank))
        yield Linear(f"{block}.wkv", Role.ATTENTION, (head_dim, hidden))
        yield Kept(f"{block}.kv_norm.weight", (head_dim,))
        if layer is not None:
            yield from self.compression(config, block, layer)
        yield Kept(f"{block}.attn_sink", (heads,), precise=True)
        # `wo_a` has one matrix for each group of heads. The release concatenates their rows.
        inputs = heads * head_dim // groups
        stored = Stored(f"{block}.wo_a.weight", (groups * output_rank, inputs))
        yield Linear(f"{block}.wo_a", Role.ATTENTION, (groups, output_rank, inputs), (stored,))
        yield Linear(f"{block}.wo_b", Role.ATTENTION, (hidden, groups * output_rank))

    def compression(self, config: Config, block: str, layer: int) -> Iterator[Entry]:
        """Yield the layer's compressor of keys and values and its indexer, if the layer has them."""
        if ratio := config["compress_ratios"][layer]:
            yield from _compressor(config, f"{block}.compressor", ratio, config["head_dim"])
        if ratio == _INDEXED_RATIO:
            yield from self.index_queries(config, f"{block}.indexer")
            yield from _compressor(config, f"{block}.indexer.compressor", ratio, config["index_head_dim"], Role.INDEXER)

    def index_queries(self, config: Config, indexer: str) -> Iterator[Entry]:
        """Yield the indexer's projections for its queries and for the weights of its heads."""
        heads = config["index_n_heads"]
        yield Linear(f"{indexer}.wq_b", Role.INDEXER, (heads * config["index_head_dim"], config["q_lora_rank"]))
        yield Linear(f"{indexer}.weights_proj", Role.GATE, (heads, config["hidden_size"]))

    def mixture(self, config: Config, block: str, layer: int | None) -> Iterator[Entry]:
        """Yield the router, the routed experts and the shared expert of the mixture named `block`."""
        count, hidden, inner = config["n_routed_experts"], config["hidden_size"], config["moe_intermediate_size"]
        # MLX holds the router as a bare array, which cannot be quantized.
        yield Kept(f"{block}.gate.weight", (count, hidden))
        yield from self.routing(config, f"{block}.gate", layer)
        shared = inner * config["n_shared_experts"]
        yield from experts(block, count, hidden, inner, names=NUMBERED_PROJECTIONS)
        yield from mlp(f"{block}.shared_experts", Role.SHARED_EXPERT, hidden, shared, names=NUMBERED_PROJECTIONS)

    def routing(self, config: Config, gate: str, layer: int | None) -> Iterator[Entry]:
        """Yield the router's table from token ids to experts in a hashed layer, or else the router's bias."""
        if layer is not None and layer < config["num_hash_layers"]:  # The token's id picks its experts.
            yield Kept(f"{gate}.tid2eid", (config["vocab_size"], config["num_experts_per_tok"]), precise=True)
        else:
            yield Kept(f"{gate}.bias", (config["n_routed_experts"],), precise=True)

    def mtp(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        stages = _drafter_stages(checkpoint)
        if not stages:
            return
        config, last_stage, is_dspark = checkpoint.text_config, f"mtp.{stages[-1]}", self.has_dspark(checkpoint)
        config = {**config, "n_routed_experts": config.get("dspark_n_routed_experts") or config["n_routed_experts"]}
        # DSpark's stages count from 0. Every number is expected, so that a skipped stage is reported as missing.
        expected = sorted({*stages, *range(len(stages))}) if is_dspark else stages[-1:]
        body = [entry for stage in expected for entry in self.layer(config, f"mtp.{stage}", None)]
        body += self.ending(config, f"{last_stage}.")
        drafter = _dspark_drafter if is_dspark else _classic_drafter
        yield from drafter(config, last_stage, body)

    def has_dspark(self, checkpoint: Checkpoint) -> bool:
        """Return whether the drafter is DSpark, which has `main_proj` and later stages.

        `mlx_name` calls this method for every drafter tensor, so three lookups replace a scan of all the tensors.
        """
        return any(f"mtp.{name}.weight" in checkpoint.tensors for name in ("0.main_proj", "1.attn_norm", "2.attn_norm"))

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        if name.startswith("mtp."):
            return name
        for old, new in _TORCH_RENAMES.items():
            name = re.sub(old, new, name)
        return "lm_head" if name == "head" else f"model.{name}"

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return _without_expert_dtype(checkpoint.config)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        if name.startswith("mtp."):
            name = _place_in_drafter(name, self.has_dspark(checkpoint))
        else:
            name = self.place_in_model(name)
        for old, new in self.mlx_renames.items():
            name = re.sub(old, new, name)
        name = re.sub(r"(?<=shared_experts\.)w\d", lambda match: PROJECTION_BY_NUMBER[match[0]], name)
        return super().mlx_name(checkpoint, name)

    def place_in_model(self, name: str) -> str:
        """Return the name with the prefix that it has in mlx-vlm's main model."""
        if name == "head":
            return "language_model.lm_head"
        return f"language_model.model.{'embed_tokens' if name == 'embed' else name}"

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return _with_legacy_rope(_without_expert_dtype(checkpoint.config))

    def mlx_drafter_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = _with_legacy_rope(_without_expert_dtype(checkpoint.text_config))
        family = checkpoint.config["model_type"]
        # A block is the token that the model has chosen, and the drafts that follow it.
        if not self.has_dspark(checkpoint):
            return {"model_type": f"{family}_mtp", "text_config": config, "block_size": 2}
        return {
            "model_type": f"{family}_dspark",
            "text_config": config,
            "block_size": config["dspark_block_size"] + 1,
            "n_mtp_layers": len(_drafter_stages(checkpoint)),
            "target_layer_ids": config["dspark_target_layer_ids"],
            "mask_token_id": config["dspark_noise_token_id"],
            "markov_rank": config["dspark_markov_rank"],
        }


def hyper_connection(config: Config, name: str) -> Iterator[Kept]:
    """Yield the tensors that mix the `hc_mult` residual streams before and after one block."""
    return _stream_mixer(config, name, (2 + config["hc_mult"]) * config["hc_mult"], scales=3)


def _stream_mixer(config: Config, name: str, mixes: int, scales: int) -> Iterator[Kept]:
    """Yield the float32 tensors that compute `mixes` weights for mixing the residual streams."""
    yield Kept(f"{name}_fn", (mixes, config["hc_mult"] * config["hidden_size"]), precise=True)
    yield Kept(f"{name}_base", (mixes,), precise=True)
    yield Kept(f"{name}_scale", (scales,), precise=True)


def _compressor(config: Config, name: str, ratio: int, head_dim: int, role: Role = Role.ATTENTION) -> Iterator[Entry]:
    outputs = 2 * head_dim if ratio == _INDEXED_RATIO else head_dim
    yield Linear(f"{name}.wkv", role, (outputs, config["hidden_size"]))
    yield Linear(f"{name}.wgate", Role.GATE, (outputs, config["hidden_size"]))
    yield Kept(f"{name}.ape", (ratio, outputs), precise=True)
    yield Kept(f"{name}.norm.weight", (head_dim,))


def _with_legacy_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with its RoPE settings under the releases' keys, which are the only ones that mlx-vlm reads."""
    scaling = rope.stated_settings(config)
    if "main" in scaling and "compress" in scaling:  # transformers 5 saves the settings in this form.
        main, scaling = scaling["main"], scaling["compress"]
        config = config | {"rope_theta": main["rope_theta"], "compress_rope_theta": scaling["rope_theta"]}
    if rope.rope_type(scaling) != "yarn":
        return config
    original = scaling.get(rope.ORIGINAL_CONTEXT) or config["max_position_embeddings"]
    return config | {"rope_scaling": scaling | {rope.ORIGINAL_CONTEXT: original}}


def _without_expert_dtype(config: Config) -> dict[str, Any]:
    """Return the config without `expert_dtype`, which describes how the source stores its experts."""
    return {key: value for key, value in config.items() if key != "expert_dtype"}


def _drafter_stages(checkpoint: Checkpoint) -> list[int]:
    """Return the numbers of the drafter's stages, read from the tensor names.

    The config cannot be trusted: V4-Flash-0731 declares one stage and has three.
    """
    return sorted({int(match[1]) for match in map(_STAGE.match, checkpoint.tensors) if match})


def _classic_drafter(config: Config, stage: str, body: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the classic drafter's input norms and projections, and then `body`, which holds the drafter's layer."""
    hidden = config["hidden_size"]
    for letter in "eh":  # "e" is the next token's embedding, and "h" is the model's hidden state.
        yield Kept(f"{stage}.{letter}norm.weight", (hidden,))
        yield Linear(f"{stage}.{letter}_proj", Role.PROJECTION, (hidden, hidden))
    yield from body


def _dspark_drafter(config: Config, last_stage: str, body: Iterable[Entry]) -> Iterator[Entry]:
    """Yield DSpark's input projection, then the stages in `body`, and then the Markov head."""
    hidden, markov_shape = config["hidden_size"], (config["vocab_size"], config["dspark_markov_rank"])
    yield Linear("mtp.0.main_proj", Role.PROJECTION, (hidden, hidden * len(config["dspark_target_layer_ids"])))
    yield Kept("mtp.0.main_norm.weight", (hidden,))
    yield from body
    for spellings in _MARKOV_NAMES.items():
        stored = tuple(Stored(f"{last_stage}.markov_head.{name}.weight", markov_shape) for name in spellings)
        yield Linear(f"{last_stage}.markov_head.{spellings[0]}", Role.MARKOV_HEAD, markov_shape, stored)
    yield Dropped("mtp.*.confidence_head.*", "mlx-vlm has no confidence head, and refuses a drafter with one")


def _place_in_drafter(name: str, is_dspark: bool) -> str:
    """Return the name that a tensor of `mtp.N` has in mlx-vlm's drafter."""
    _, stage, rest = name.split(".", 2)
    if not is_dspark:
        return f"decoder.{rest}" if rest.removeprefix("hc_").startswith(("attn", "ffn")) else rest
    if rest.startswith("markov_head."):
        return f"markov_head.{_MARKOV_NAMES[rest.partition('.')[2]]}"
    return f"stages.{stage}.{rest}"
