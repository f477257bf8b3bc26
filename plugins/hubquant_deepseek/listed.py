"""The descendants of DeepSeek V3 for which transformers reads from `mlp_layer_types` which layers have experts."""

from typing import Any

from hubquant.plugin import Checkpoint, InputError
from hubquant_deepseek.v3 import DeepSeekV3
from hubquant_llama import Config

_SPARSE, _DENSE = "sparse", "dense"


class ListedMixtures(DeepSeekV3):
    """MLX and vLLM read `first_k_dense_replace` instead, so the output's config says the same in both ways."""

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        count = config["num_hidden_layers"]
        kinds = (config.get("mlp_layer_types") or [])[:count]
        if len(kinds) == count:
            config["first_k_dense_replace"] = kinds.index(_SPARSE) if _SPARSE in kinds else count
        return config | {"mlp_layer_types": kinds if len(kinds) == count else None}

    def has_experts(self, config: Config, layer: int) -> bool:
        kinds = config["mlp_layer_types"]
        return bool(kinds[layer] == _SPARSE) if kinds else super().has_experts(config, layer)

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = self.settings(checkpoint)
        kinds = [_SPARSE if self.has_experts(config, n) else _DENSE for n in range(config["num_hidden_layers"])]
        layout = {"mlp_layer_types": kinds, "first_k_dense_replace": config["first_k_dense_replace"]}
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
