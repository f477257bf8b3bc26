"""GLM-5.3-Flash (`glm5_next`): GLM-5 with linear attention in most layers, several residual streams, and a tower."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Entry, Kept, Linear, Role
from hubquant_deepseek.v3 import router_differences
from hubquant_deepseek.v4 import hyper_connection
from hubquant_glm.glm_moe import GlmMoeDsa
from hubquant_llama import Config, Llama, multimodal
from hubquant_llama.blocks import PROJECTIONS, kept_with_bias
from hubquant_llama.releases import for_mlx_vlm
from hubquant_llama.windows import LINEAR

_SPARSE = "deepseek_sparse_attention"
_TOWER = "model.visual"
_MLX_PREFIXES = {_TOWER: "vision_tower", **multimodal.MLX_PREFIXES}
_IN_FORGET_GATE = re.compile(r"(?<=self_attn\.)(?=f_[ab]_proj|dt_bias|A_log)")
_HYPER_CONNECTION = re.compile(r"hc_(attn|ffn)_(fn|base|scale)")
# transformers' key for each key of the releases' `linear_attn_config`. If a config has both, the release's key wins.
_LINEAR_KEYS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


class Glm5Next(GlmMoeDsa):
    """GLM-5.3-Flash. Its linear attention is Kimi's (KDA), and its latent attention has no RoPE."""

    model_types = ("glm5_next",)
    title = "GLM-5.3-Flash"
    runtimes = {"mlx-vlm": (), "transformers": ()}
    mlx_fused = {
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "fbg_a_proj": ("f_a_proj", "b_proj", "g_a_proj"),
        "qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
        "gate_up_proj": ("gate_proj", "up_proj"),
    }
    defaults: Config = {
        **GlmMoeDsa.defaults,
        "max_position_embeddings": 1048576,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "qk_rope_head_dim": 0,
        "swiglu_limit": 10.0,
        "index_kpool": 16,
        "index_kpool_always_select_tail": True,
        "linear_head_dim": 128,
        "linear_num_heads": 64,
        "linear_conv_kernel_dim": 4,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
    }
    mlx_assumes: Config = {"attention_bias": False, "mla_use_nope": True}
    # transformers' defaults for `vision_config`. mlx-vlm has others, so they are written out.
    tower_defaults: Config = {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "projection_intermediate_size": 10240,
        "out_hidden_size": 1536,
        "num_heads": 16,
        "in_channels": 3,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "attention_bias": True,
        "image_size": 336,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "swiglu_limit": 10.0,
    }

    def prefix(self, checkpoint: Checkpoint) -> str:
        return multimodal.TORCH_TEXT

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config: dict[str, Any] = super().settings(checkpoint) | {"tie_word_embeddings": multimodal.is_tied(checkpoint)}
        if not config["mlp_layer_types"]:  # transformers does not read this key.
            config["first_k_dense_replace"] = self.defaults["first_k_dense_replace"]
        config.setdefault("linear_lower_bound", -5.0)
        if (linear := config.get("linear_attn_config")) is not None:
            config |= {key: linear[name] for name, key in _LINEAR_KEYS.items() if name in linear}
            if config["linear_lower_bound"] is None and linear.get("safe_gate", True):
                config["linear_lower_bound"] = -5.0
        layers = range(config["num_hidden_layers"])
        types = config.get("layer_types") or [_SPARSE if layer % 4 == 3 else LINEAR for layer in layers]
        return config | {"layer_types": [LINEAR if types[layer] == LINEAR else _SPARSE for layer in layers]}

    def layer(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        if layer < config["num_hidden_layers"]:  # The drafter has only one residual stream.
            yield from hyper_connection(config, f"{prefix}.hc_attn")
            yield from hyper_connection(config, f"{prefix}.hc_ffn")
        yield from super().layer(config, prefix, layer)

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        if config["layer_types"][layer : layer + 1] != [LINEAR]:
            yield from super().attention(config, prefix, layer)
            return
        block, hidden = f"{prefix}.self_attn", config["hidden_size"]
        heads, head_dim = config["linear_num_heads"], config["linear_head_dim"]
        inner = heads * head_dim
        for letter in "qkv":
            yield Linear(f"{block}.{letter}_proj", Role.LINEAR_ATTENTION, (inner, hidden))
            yield Kept(f"{block}.{letter}_conv1d.weight", (inner, 1, config["linear_conv_kernel_dim"]))
        for gate in "fg":  # The forget gate and the output gate.
            yield Linear(f"{block}.{gate}_a_proj", Role.LINEAR_ATTENTION, (head_dim, hidden))
            yield Linear(f"{block}.{gate}_b_proj", Role.LINEAR_ATTENTION, (inner, head_dim))
        yield Linear(f"{block}.b_proj", Role.LINEAR_ATTENTION, (heads, hidden))
        yield Kept(f"{block}.dt_bias", (inner,), precise=True)
        yield Kept(f"{block}.A_log", (heads,), precise=True)
        yield self.norm(f"{block}.o_norm", head_dim)
        yield Linear(f"{block}.o_proj", Role.LINEAR_ATTENTION, (hidden, inner))

    def indexer(self, config: Config, block: str, layer: int) -> Iterator[Entry]:
        if entries := list(super().indexer(config, block, layer)):
            yield from entries
            head_dim = config["index_head_dim"]
            yield Kept(f"{block}.index_kpool_compress_ape", (config["index_kpool"], head_dim), precise=True)
            yield Kept(f"{block}.index_kpool_compress_gate", (head_dim, config["hidden_size"]), precise=True)

    def vision(self, checkpoint: Checkpoint) -> Iterator[Entry]:
        return _tower(self.tower_settings(checkpoint))

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        return {}

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return _HYPER_CONNECTION.sub(r"\1_hc.\2", _IN_FORGET_GATE.sub("forget_gate.", name))

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return dict(checkpoint.config)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        """Return the name that mlx-vlm reads. While loading, mlx-vlm itself renames and joins some more tensors."""
        in_mlx = super().mlx_name(checkpoint, name)
        if not name.startswith(f"{self.drafter_prefix(checkpoint)}."):
            return multimodal.replace_prefix(in_mlx, _MLX_PREFIXES)
        in_drafter = in_mlx.removeprefix("mtp.")
        is_outside_block = in_drafter.startswith(("enorm", "hnorm", "eh_proj", "shared_head"))
        return in_drafter if is_outside_block else f"mtp_block.{in_drafter}"

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        text = Llama.mlx_config(self, checkpoint) | {"model_type": "glm5_next_text"}
        text["indexer_types"] = self.indexer_types(text)
        outer = checkpoint.config if checkpoint.config.get("text_config") else {"model_type": "glm5_next"}
        return {**outer, "text_config": text, "vision_config": self.tower_settings(checkpoint)}

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        # Unlike mlx-lm, mlx-vlm never picks an expert outside the best groups.
        return for_mlx_vlm(router_differences(self.settings(checkpoint) | {"n_group": 1}))

    def mlx_drafter_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        text = self.mlx_config(checkpoint)["text_config"] | {"num_nextn_predict_layers": 1}
        return {"model_type": "glm5_next_mtp", "text_config": text, "block_size": 2}


def _tower(config: Config) -> Iterator[Entry]:
    """Yield the vision tower. `config` is the `vision_config`."""
    hidden, out, patch, merge = (
        config[key] for key in ("hidden_size", "out_hidden_size", "patch_size", "spatial_merge_size")
    )

    def matrix(name: str, *shape: int, bias: bool = False) -> Iterator[Entry]:
        return kept_with_bias(name, *shape) if bias else iter([Kept(f"{name}.weight", shape)])

    def gated(name: str, outer: int, inner: int, bias: bool = False) -> Iterator[Entry]:
        for projection, shape in zip(PROJECTIONS, ((inner, outer), (inner, outer), (outer, inner)), strict=True):
            yield from matrix(f"{name}.{projection}", *shape, bias=bias)

    kernel = (config["in_channels"], config["temporal_patch_size"], patch, patch)
    yield from kept_with_bias(f"{_TOWER}.patch_embed.proj", hidden, *kernel, mlx_axes=(0, 2, 3, 4, 1))
    for number in range(config["depth"]):
        block, bias = f"{_TOWER}.blocks.{number}", config["attention_bias"]
        yield from (Kept(f"{block}.norm{place}.weight", (hidden,)) for place in (1, 2))
        yield from matrix(f"{block}.attn.qkv", 3 * hidden, hidden, bias=bias)
        yield from (Kept(f"{block}.attn.{letter}_norm.weight", (hidden // config["num_heads"],)) for letter in "qk")
        yield from matrix(f"{block}.attn.proj", hidden, hidden, bias=bias)
        yield from gated(f"{block}.mlp", hidden, config["intermediate_size"], bias)
    yield Kept(f"{_TOWER}.post_layernorm.weight", (hidden,))
    yield from kept_with_bias(f"{_TOWER}.downsample", out, hidden, merge, merge, mlx_axes=(0, 2, 3, 1))
    yield from matrix(f"{_TOWER}.merger.proj", out, out)
    yield from kept_with_bias(f"{_TOWER}.merger.post_projection_norm", out)
    yield from gated(f"{_TOWER}.merger", out, config["projection_intermediate_size"])
