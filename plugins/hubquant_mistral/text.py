"""Ministral 3: Mistral whose queries grow with their position."""

from typing import Any

from hubquant.plugin import Checkpoint
from hubquant_llama import Config, Llama, rope

_ROTATION = {  # What transformers assumes where a config has none.
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    rope.ORIGINAL: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Llama):
    model_types = ("ministral3",)
    defaults: Config = {
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "head_dim": 128,
        "max_position_embeddings": 262144,
    }

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().settings(checkpoint)
        config.pop("layer_types", None)  # MLX would follow them. In transformers, all layers slide or none does.
        return config

    def _rotation(self, config: Config) -> dict[str, Any]:
        return rope.rotation(config) or dict(_ROTATION)

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        # For this family, MLX reads only `rope_parameters`, and needs the queries' settings in it.
        config = super().mlx_config(checkpoint)
        needed = {"llama_4_scaling_beta": 0.0, rope.ORIGINAL: config["max_position_embeddings"]}
        rotation = config.pop("rope_scaling", None) or self._rotation(config)
        return config | {"rope_parameters": needed | rotation | {"rope_theta": config["rope_theta"]}}
