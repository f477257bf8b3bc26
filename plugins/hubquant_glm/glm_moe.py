"""GLM's mixtures of experts: GLM-4.5 to 4.7 (`glm4_moe`), GLM-4.7 Flash (`glm4_moe_lite`) and GLM-5."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Checkpoint, Difference, Entry
from hubquant_deepseek import DeepSeekV3, DeepSeekV32
from hubquant_deepseek.v3 import SHARED_INDEXER, DeepSeekV3WithLayerTypes, indexer_types
from hubquant_llama import Config, Llama

_NEGLIGIBLE_EPSILON = 1e-5  # An `rms_norm_eps` up to this value is close enough to transformers' fixed 1e-6.


class Glm4Moe(DeepSeekV3):
    """DeepSeek V3's experts and MTP layer, with Llama's attention.

    Required keys: `first_k_dense_replace`, `n_routed_experts`, `n_shared_experts` and `moe_intermediate_size`.
    """

    model_types = ("glm4_moe",)
    title = "GLM-4 MoE"
    runtimes = {"mlx-lm": (), "transformers": (), "vLLM": ()}  # GPTQModel loads the model, but fails in the router.
    defaults: Config = {
        **DeepSeekV3.defaults,
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "partial_rotary_factor": 0.5,
        "attention_bias": False,
        "use_qk_norm": False,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "max_position_embeddings": 131072,
    }
    mlx_assumes: Config = {"tie_word_embeddings": False}
    mlx_scales_rope = False

    def attention(self, config: Config, prefix: str, layer: int) -> Iterator[Entry]:
        yield from Llama.attention(self, config, prefix, layer)
        if config["use_qk_norm"]:
            yield from self.qk_norms_per_head(config, prefix)

    def has_bias(self, config: Config, letter: str) -> bool:
        return config["attention_bias"] and letter != "o"


class Glm4MoeLite(DeepSeekV3WithLayerTypes):
    """DeepSeek V3 with other defaults."""

    model_types = ("glm4_moe_lite",)
    title = "GLM-4 MoE Lite"
    runtimes = {"mlx-lm": (), "transformers": ()}
    defaults: Config = {
        **DeepSeekV3.defaults,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 4,
    }

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().mlx_notes(checkpoint)
        if self.settings(checkpoint)["rms_norm_eps"] > _NEGLIGIBLE_EPSILON:
            yield Difference(
                "mlx-lm uses rms_norm_eps in the norms of the latent queries and keys, where transformers uses 1e-6."
            )


class GlmMoeDsa(DeepSeekV32):
    """GLM-5: DeepSeek V3.2, in which a layer may attend to the tokens that an earlier layer's indexer picked."""

    model_types = ("glm_moe_dsa",)
    title = "GLM-5"
    drafts_in_mlx = True
    runtimes = {**DeepSeekV32.runtimes, "mlx-vlm": ()}
    defaults: Config = {
        **DeepSeekV32.defaults,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "attention_bias": False,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }

    def indexer(self, config: Config, block: str, layer: int) -> Iterator[Entry]:
        is_drafter = layer == config["num_hidden_layers"]
        if is_drafter or indexer_types(config)[layer] != SHARED_INDEXER:
            yield from super().indexer(config, block, layer)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().mlx_config(checkpoint)
        # For this family, MLX reads `rope_parameters` and nothing else.
        rope = {**(config.get("rope_scaling") or {"rope_type": "default"}), "rope_theta": config["rope_theta"]}
        return config | {"rope_parameters": rope, "indexer_types": self.indexer_types(config)}

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        in_drafter = name.replace(f"{self.drafter_prefix(checkpoint)}.", "mtp.")
        return super().mlx_name(checkpoint, in_drafter.replace(".shared_head.norm.", ".shared_head_norm."))

    def mlx_drafter_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        text = self.mlx_config(checkpoint) | {"num_nextn_predict_layers": 1}
        return {"model_type": "glm_moe_dsa_mtp", "text_config": text, "block_size": 2}

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        unfit = dict(super().unfit_runtimes(checkpoint))
        if self.shares_indexers(self.settings(checkpoint)):
            unfit["mlx-lm"] = "it cannot share an indexer between layers"
        return unfit

    def shares_indexers(self, config: Config) -> bool:
        """Return whether any layer uses an earlier layer's indexer."""
        return SHARED_INDEXER in self.indexer_types(config)

    def indexer_types(self, config: Config) -> list[str]:
        """Return "full" or "shared" for each layer. A pruned model's config may still list more layers."""
        types = indexer_types(config)
        return [types[layer] for layer in range(config["num_hidden_layers"])]
