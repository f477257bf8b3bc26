"""DeepSeek V3 and V3.2: Llama with multi-head latent attention and a mixture of experts.

`DeepSeekV3` also describes DeepSeek R1 and V3.1. Kimi K2 and GLM's mixtures of experts extend these classes.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Difference, Dropped, Entry, InputError, Kept, Linear, Role, Stored
from hubquant_deepseek.bit_rules import DeepSeekBits
from hubquant_llama import Config, Llama, experts, mlp, rope
from hubquant_llama.releases import difference

# vLLM runs these two projections as one matrix.
FUSED_LATENT_PROJECTIONS = {"fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa")}
# The runtimes of these formats attend in the latent space, and need `kv_b_proj` split into two halves.
_FORMATS_THAT_SPLIT = ("mlx", "gguf")
_KEY_HALF, _VALUE_HALF = ".embed_q", ".unembed_out"
_DRAFTER_PROJECTION = ".eh_proj.weight"  # This matrix joins a token's embedding and the hidden state.
_SPARSE, _DENSE = "sparse", "dense"  # Values in `mlp_layer_types`.
OWN_INDEXER, SHARED_INDEXER = "full", "shared"  # Values in `indexer_types`. A shared indexer is an earlier layer's.
# With this many experts in the chosen groups for each picked expert, mlx-lm's router agrees with transformers' unless
# nearly all the scores in those groups are negative.
_SAFE_CANDIDATES_PER_PICK = 16


class DeepSeekV3(DeepSeekBits, Llama):
    """DeepSeek V3.

    Required keys for the attention: `q_lora_rank` (which may be null), `kv_lora_rank`, `qk_nope_head_dim`,
    `qk_rope_head_dim` and `v_head_dim`. For the experts: `first_k_dense_replace`, `n_routed_experts`,
    `n_shared_experts` and `moe_intermediate_size`.
    """

    model_types: tuple[str, ...] = ("deepseek_v3",)
    title = "DeepSeek V3"  # The family's name in messages.
    drafts_in_mlx = False  # Whether mlx-vlm runs the family's MTP layer.
    # Only the compressed-tensors binding keeps FUSED_LATENT_PROJECTIONS in one scheme, so only it claims vLLM.
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-lm": (), "mlx-vlm": (), "GPTQModel": (), "transformers": ()}
    defaults: Config = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "moe_layer_freq": 1}
    # transformers' defaults for the router. mlx-lm has other defaults, so `mlx_config` writes these into the config.
    router_defaults: Config = {"n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5}
    unwritten_defaults: Config = {**router_defaults, "norm_topk_prob": True}
    mlx_assumes: Config = {"rope_interleave": True, "tie_word_embeddings": False, "topk_method": "noaux_tc"}

    def text(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        return _in_format(super().text(checkpoint), checkpoint.format)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        """Yield the projections and norms of multi-head latent attention, with `kv_b_proj` in two halves."""
        block, hidden, heads = f"{prefix}.self_attn", config["hidden_size"], config["num_attention_heads"]
        nope_dim, rope_dim, v_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        query_rows, latent = heads * (nope_dim + rope_dim), config["kv_lora_rank"]
        if rank := config["q_lora_rank"]:
            yield Linear(f"{block}.q_a_proj", Role.ATTENTION, (rank, hidden))
            yield self.norm(f"{block}.q_a_layernorm", rank)
            yield Linear(f"{block}.q_b_proj", Role.ATTENTION, (query_rows, rank))
        else:
            yield Linear(f"{block}.q_proj", Role.ATTENTION, (query_rows, hidden))
        yield Linear(f"{block}.kv_a_proj_with_mqa", Role.ATTENTION, (latent + rope_dim, hidden))
        yield self.norm(f"{block}.kv_a_layernorm", latent)
        # MLX attends in the latent space. Given a whole kv_b_proj, MLX would split and quantize the matrix again.
        kv_b = (f"{block}.kv_b_proj.weight", (heads * (nope_dim + v_dim), latent))
        yield Linear(f"{block}.embed_q", Role.ATTENTION, (heads, latent, nope_dim), (Stored(*kv_b, transposed=True),))
        yield Linear(f"{block}.unembed_out", Role.ATTENTION, (heads, v_dim, latent), (Stored(*kv_b, nope_dim),))
        yield Linear(f"{block}.o_proj", Role.ATTENTION, (hidden, heads * v_dim))

    def has_experts(self, config: Config, layer: int) -> bool:
        """Return whether the layer has a mixture of experts in place of a dense feed-forward block."""
        return bool(layer >= config["first_k_dense_replace"] and layer % config["moe_layer_freq"] == 0)

    def feed_forward(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        if not self.has_experts(config, layer):
            yield from super().feed_forward(config, prefix, layer)
            return
        block, count = f"{prefix}.mlp", config["n_routed_experts"]
        hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
        # MLX holds the router as a bare array, which cannot be quantized.
        yield Kept(f"{block}.gate.weight", (count, hidden))
        yield Kept(f"{block}.gate.e_score_correction_bias", (count,), precise=True)
        yield from experts(block, count, hidden, inner)
        if shared := config["n_shared_experts"]:
            yield from mlp(f"{block}.shared_experts", Role.SHARED_EXPERT, hidden, shared * inner)

    def mtp(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        """Yield the drafter: one more layer after the model's last, for multi-token prediction (MTP)."""
        # An MTP layer is recognized by its `eh_proj`. Layer numbers would drop real layers if the config miscounted.
        projections = (name for name in checkpoint.tensors if name.endswith(_DRAFTER_PROJECTION))
        for prefix in sorted(name.removesuffix(_DRAFTER_PROJECTION) for name in projections):
            if reason := self._why_no_drafter(checkpoint, prefix):
                yield Dropped(f"{prefix}.*", reason)
            else:
                yield from _in_format(self._drafter(checkpoint, prefix), checkpoint.format)

    def drafter_prefix(self, checkpoint: Checkpoint) -> str:
        """Return the name of the layer in which runtimes look for the drafter."""
        return f"{self.prefix(checkpoint)}.layers.{checkpoint.text_config['num_hidden_layers']}"

    def _why_no_drafter(self, checkpoint: Checkpoint, prefix: str) -> str:
        """Return why the MTP layer of this name is left out, or "" if it is kept."""
        if checkpoint.format == "mlx" and not self.drafts_in_mlx:
            return f"no MLX loader runs {self.title}'s MTP layer"
        if prefix != self.drafter_prefix(checkpoint):
            return "runtimes look for one MTP layer, right after the model's last layer"
        # Tools that prune experts often pass over this layer, which transformers does not load.
        block = f"{prefix}.mlp.experts."
        stored = {name.removeprefix(block).partition(".")[0] for name in checkpoint.tensors if name.startswith(block)}
        if "gate_up_proj" not in stored and len(stored) != checkpoint.text_config["n_routed_experts"]:
            return "the MTP layer has another number of experts than config.json says"
        return ""

    def _drafter(self, checkpoint: Checkpoint, prefix: str) -> Iterator[Entry]:
        config = self.settings(checkpoint)
        config.update(first_k_dense_replace=0, moe_layer_freq=1, mlp_layer_types=None)  # The layer has experts.
        hidden = config["hidden_size"]
        yield self.norm(f"{prefix}.enorm", hidden)
        yield self.norm(f"{prefix}.hnorm", hidden)
        yield Linear(f"{prefix}.eh_proj", Role.PROJECTION, (hidden, 2 * hidden))
        yield from self.layer(config, prefix, config["num_hidden_layers"])
        yield self.norm(f"{prefix}.shared_head.norm", hidden)
        for name in (f"{prefix}.embed_tokens.weight", f"{prefix}.shared_head.head.weight"):
            if checkpoint.format in _FORMATS_THAT_SPLIT:
                yield Dropped(name, "the drafter uses the model's embedding and head")
            elif name in checkpoint.tensors:  # Some releases have these copies, and servers may read them.
                yield Kept(name, (config["vocab_size"], hidden))

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        has_drafter = self.drafter_prefix(checkpoint) + _DRAFTER_PROJECTION in checkpoint.tensors
        return {**checkpoint.config, "num_nextn_predict_layers": int(has_drafter)}

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint) | {"num_nextn_predict_layers": 0}
        return config | {key: value for key, value in self.router_defaults.items() if key not in config}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().mlx_notes(checkpoint)
        config = self.settings(checkpoint)
        yield from router_differences({**self.unwritten_defaults, **config})
        if self.mlx_scales_rope and rope.rope_type(config.get("rope_scaling")) == "longrope":
            yield Difference("With the rope_type longrope, mlx-lm does not interleave its pairs as this family does.")


class DeepSeekV3WithLayerTypes(DeepSeekV3):
    """A descendant of V3 in which transformers takes the layers that have experts from `mlp_layer_types`.

    MLX and vLLM read `first_k_dense_replace` instead, so the output's config states the layout under both keys.
    """

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        count = config["num_hidden_layers"]
        types = (config.get("mlp_layer_types") or [])[:count]
        if len(types) == count:
            config["first_k_dense_replace"] = types.index(_SPARSE) if _SPARSE in types else count
        return config | {"mlp_layer_types": types if len(types) == count else None}

    def has_experts(self, config: Config, layer: int) -> bool:
        types = config["mlp_layer_types"]
        return bool(types[layer] == _SPARSE) if types else super().has_experts(config, layer)

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = self.settings(checkpoint)
        types = [_SPARSE if self.has_experts(config, layer) else _DENSE for layer in range(config["num_hidden_layers"])]
        layout = {"mlp_layer_types": types, "first_k_dense_replace": config["first_k_dense_replace"]}
        return super().torch_config(checkpoint) | layout

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        for layer in range(config["num_hidden_layers"]):
            if self.has_experts(config, layer) != super().has_experts(config, layer):
                raise InputError(
                    "MLX needs the dense layers first, and mlp_layer_types in config.json has one among those with "
                    "experts. Use --format auto-round."
                )
        return config


class DeepSeekV32(DeepSeekV3WithLayerTypes):
    """DeepSeek V3.2: V3 with an indexer, which picks the tokens that each layer attends to.

    Required keys: V3's keys, except for `first_k_dense_replace`. The indexer needs a `q_lora_rank` that is not null.
    """

    model_types: tuple[str, ...] = ("deepseek_v32",)
    title = "DeepSeek V3.2"
    # mlx-vlm loads this family, but interleaves the indexer's RoPE pairs, and so picks other tokens.
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-lm": (), "GPTQModel": (), "transformers": ()}
    defaults: Config = {
        **DeepSeekV3WithLayerTypes.defaults,
        "max_position_embeddings": 163840,
        "first_k_dense_replace": 3,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "indexer_rope_interleave": False,
    }
    mlx_assumes: Config = {**DeepSeekV3WithLayerTypes.mlx_assumes, "mlp_bias": False}

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from super().attention(config, prefix, layer)
        yield from self.indexer(config, f"{prefix}.self_attn.indexer", layer)

    def indexer(self, config: Config, block: str, layer: int) -> Iterator[Entry]:
        """Yield the entries of the indexer named `block`."""
        hidden, heads, head_dim = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
        yield Linear(f"{block}.wq_b", Role.INDEXER, (heads * head_dim, config["q_lora_rank"]))
        # All heads share these two small matrices, and vLLM runs them as one in float.
        yield Linear(f"{block}.wk", Role.GATE, (head_dim, hidden))
        yield Kept(f"{block}.k_norm.weight", (head_dim,))
        yield Kept(f"{block}.k_norm.bias", (head_dim,))
        yield Linear(f"{block}.weights_proj", Role.GATE, (heads, hidden))

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        # mlx-lm follows `indexer_rope_interleave`. transformers ignores the key, and always uses the family's default.
        return super().mlx_config(checkpoint) | {"indexer_rope_interleave": self.defaults["indexer_rope_interleave"]}


def _in_format(entries: Iterable[Entry], format: str) -> Iterator[Entry]:
    """Yield the entries. For a format that wants `kv_b_proj` whole, join the halves that `attention` yields."""
    is_split = format in _FORMATS_THAT_SPLIT
    for entry in entries:
        if is_split or not isinstance(entry, Linear) or not entry.name.endswith((_KEY_HALF, _VALUE_HALF)):
            yield entry
        elif entry.name.endswith(_KEY_HALF):
            whole = entry.stored[0]
            yield Linear(whole.name.removesuffix(".weight"), entry.role, whole.shape)


def indexer_types(config: Config) -> list[str]:
    """Return each layer's type of indexer, for a descendant of V3.2 in which layers may share indexers.

    A config states the types as a list, as a string of letters, or as a period.
    """
    if listed := config.get("indexer_types") or config.get("index_topk_pattern"):
        return [{"F": OWN_INDEXER, "S": SHARED_INDEXER}.get(kind, kind) for kind in listed]
    period, offset = max(config.get("index_topk_freq") or 1, 1), config.get("index_skip_topk_offset", 2)
    numbers = range(1, config["num_hidden_layers"] + 1)
    return [SHARED_INDEXER if max(number - offset, 0) % period else OWN_INDEXER for number in numbers]


def router_differences(config: Config) -> Iterator[str]:
    """Yield a note for each way in which mlx-lm's router differs from transformers', for a router like V3's."""
    experts_per_token = config["num_experts_per_tok"]
    if experts_per_token == 1 and config["norm_topk_prob"]:
        yield difference(
            config, "mlx-lm ignores norm_topk_prob with one expert for a token, so it weights that expert less."
        )
    groups, chosen_groups = config["n_group"] or 1, config["topk_group"] or 1
    if chosen_groups >= groups:
        return
    candidates = config["n_routed_experts"] // groups * chosen_groups
    # mlx-lm masks the other groups with 0 and not with -inf. Whether that matters depends on the weights' values.
    if candidates < _SAFE_CANDIDATES_PER_PICK * experts_per_token:
        note = (
            "mlx-lm can pick experts outside the topk_group best groups, where e_score_correction_bias makes the "
            "scores within them negative. transformers never does."
        )
        yield difference(config, note, "topk_group")
