"""Builds a source's model in a runtime's library, and returns a `Description` of it that is not yet checked."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import transformers

from hubquant.errors import UnsupportedError
from hubquant.model.configs import without_code
from hubquant.model.entries import Shape
from hubquant.plugin_tools.deriving.description import Description
from hubquant.plugin_tools.deriving.from_mlx import MlxModel, is_in_mlx
from hubquant.plugin_tools.deriving.from_mlx_vlm import MlxVlmModel
from hubquant.plugin_tools.deriving.from_transformers import TorchModel, is_language_model
from hubquant.plugin_tools.deriving.lookup import not_a_language_model
from hubquant.plugin_tools.loading import MLX_LM, MLX_VLM, TRANSFORMERS

MODEL_CLASSES: dict[str, type[MlxModel | TorchModel]] = {
    MLX_LM: MlxModel,
    MLX_VLM: MlxVlmModel,
    TRANSFORMERS: TorchModel,
}
_STORAGE_KEYS = ("quantization", "quantization_config")


def describe(format: str, config: Mapping[str, Any], shapes: Mapping[str, Shape], runtime: str = MLX_LM) -> Description:
    """Describe how source tensors of these names and shapes become the parameters of the runtime's model."""
    config = {key: value for key, value in without_code(config).items() if key not in _STORAGE_KEYS}
    sections = (config, *(value for value in config.values() if isinstance(value, dict)))
    depths = (value for section in sections for key, value in section.items() if re.search(r"(layers?|depth)$", key))
    # Building a model with an absurd number of layers would never end.
    if any(isinstance(depth, int) and depth > max(len(shapes), 1000) for depth in depths):
        raise UnsupportedError(
            "config.json asks for more layers than the source has tensors. Restore it from its repo."
        )
    is_in_transformers = is_language_model(config)
    if not is_in_transformers and config["model_type"] in transformers.CONFIG_MAPPING and not is_in_mlx(config):
        raise not_a_language_model(config["model_type"])
    model = MODEL_CLASSES[runtime](config)
    description = model.describe(format, shapes)
    if is_in_transformers:
        torch_model = model if isinstance(model, TorchModel) else TorchModel(config)
        description = replace(description, live_names=torch_model.live_names(description.entries))
    return description
