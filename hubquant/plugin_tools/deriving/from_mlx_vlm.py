"""Describes a source from mlx-vlm's model class, with its towers. The describing itself is in from_mlx.py."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from hubquant.model.entries import is_in_tower
from hubquant.plugin_tools.deriving.description import Underivable
from hubquant.plugin_tools.deriving.from_mlx import MlxModel
from hubquant.plugin_tools.deriving.from_transformers import fill_defaults
from hubquant.plugin_tools.deriving.length_limits import with_text_settings
from hubquant.plugin_tools.loading import MLX_VLM

_SECTIONS = ("text", "vision", "perceiver", "projector", "audio")
# The classes whose `sanitize` mlx-vlm's loader calls after the model's own, in order, each with its part of the config.
_SANITIZERS = {"VisionModel": "vision_config", "LanguageModel": "text_config", "AudioModel": "audio_config"}
_TEXT_MODULES = ("language_model", "lm_head", "model")


def _package_for(config: Mapping[str, Any]) -> Any:
    """Return mlx-vlm's package for a config, or None."""
    if not find_spec("mlx_vlm"):
        return None
    from mlx_vlm.utils import get_model_type

    try:
        return import_module(f"mlx_vlm.models.{get_model_type(dict(config))}")
    except ImportError:
        return None


def is_in_mlx_vlm(config: Mapping[str, Any]) -> bool:
    """Return whether the installed mlx-vlm has a model for this config that can generate text."""
    return hasattr(getattr(_package_for(config), "Model", None), "get_input_embeddings")


class MlxVlmModel(MlxModel):
    """mlx-vlm's model for a config."""

    runtime = MLX_VLM

    def _builder(self, config: Mapping[str, Any]) -> tuple[dict[str, Any], Callable[[], Any]]:
        if not is_in_mlx_vlm(config):
            raise Underivable("the installed mlx-vlm lacks this family")
        self._package = package = _package_for(config)
        update_module_configs = import_module("mlx_vlm.utils").update_module_configs

        def new_model(completed: Mapping[str, Any]) -> Any:
            config = deepcopy(dict(completed))
            config = {"text_config": config.pop("llm_config", {}), "vision_config": {}, "audio_config": {}} | config
            self._settings = update_module_configs(package.ModelConfig.from_dict(config), package, config, _SECTIONS)
            return package.Model(self._settings)

        completed = fill_defaults(config, [field.name for field in fields(package.ModelConfig)], with_towers=True)
        # hubquant cannot join tensors, so a family's switch for packing several modules into one is turned off.
        switches = (field.name for field in fields(getattr(package, "TextConfig", package.ModelConfig)))
        completed = with_text_settings(completed, {key: False for key in switches if key.startswith("pack_")})
        for variant in _config_variants(completed):
            with suppress(Exception):
                new_model(variant)
                return variant, partial(new_model, variant)
        return completed, partial(new_model, completed)  # No variant works. Building this one raises the error again.

    def _sanitizer(self) -> Callable[[dict[str, Any]], dict[str, Any]]:
        parts = [
            getattr(self._package, name)(getattr(self._settings, section))
            for name, section in _SANITIZERS.items()
            if hasattr(getattr(self._package, name, None), "sanitize") and hasattr(self._settings, section)
        ]

        def sanitize(tensors: dict[str, Any]) -> dict[str, Any]:
            for part in (self.model, *parts):
                tensors = getattr(part, "sanitize", dict)(tensors)
            return tensors

        return sanitize

    def _is_in_tower(self, parameter: str) -> bool:
        has_own_module = "language_model" in self.model
        return is_in_tower(parameter) or (has_own_module and parameter.partition(".")[0] not in _TEXT_MODULES)


def _config_variants(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the config, and then the forms in which older releases have it. For some families, mlx-vlm needs those.

    Those releases have the text model's settings at the top, and give the tower the `model_type` of the whole model.
    """
    yield config
    if isinstance(vision := config.get("vision_config"), dict):
        retyped = config | {"vision_config": vision | {"model_type": config["model_type"]}}
        yield retyped
        yield from ((config.get("text_config") or {}) | each for each in (config, retyped))
