"""Layer types and sliding windows: which layers have a window in transformers, and whether a runtime follows it.

The rules are tables by `model_type`, because one class may describe several model types.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from hubquant.plugin import scaled_context
from hubquant_llama.blocks import Config
from hubquant_llama.releases import BUILT_IN, difference

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"  # Values in `layer_types`.
_SLIDES_IN_MLX = ("llama", "mistral", "smollm3")  # mlx-lm can build sliding layers for these families.
# These families have no window unless `use_sliding_window` is true.
_OPT_IN = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
# These families keep their window even if `use_sliding_window` is false.
_ALWAYS_ON = ("mistral", "ministral3", "mixtral", "phi3", "smollm3", "gemma2", "starcoder2")
# transformers reads `layer_types` for these families.
_READS_LAYER_TYPES = ("mistral", "qwen2", "qwen2_moe", "qwen3", "smollm3", "gemma2")
_DEFAULT_WINDOW = 4096  # transformers' default for Mistral and Qwen.
_DEFAULT_MAX_WINDOW_LAYERS = 28  # transformers' default for Qwen.


def layer_types(config: Config) -> list[str]:
    """Return the config's `layer_types`, cut to `num_hidden_layers`. A pruned model may still list more layers."""
    return list((config.get("layer_types") or [])[: config["num_hidden_layers"]])


def alternating_types(config: Config, interval: int) -> list[str]:
    """Return the config's layer types. If it lists none, every `interval`th layer is full and the others slide."""
    numbers = range(1, config["num_hidden_layers"] + 1)
    return layer_types(config) or [SLIDING if number % interval else FULL for number in numbers]


def first_full_layer(types: Sequence[str]) -> int:
    """Return the number of the first layer with full attention, counted from 1. If there is none, count one more."""
    return types.index(FULL) + 1 if FULL in types else len(types) + 1


def is_regular(types: Sequence[str], interval: int) -> bool:
    """Return whether every `interval`th layer has full attention, and no other layer has."""
    return all((kind == FULL) == (number % interval == 0) for number, kind in enumerate(types, 1))


def loadable_in_mlx(config: Config) -> dict[str, Any]:
    """Return the config in a form from which mlx-lm can build the layers.

    If mlx-lm applies the window, `sliding_window` is written out. If mlx-lm cannot build the sliding layers that
    `layer_types` lists, that key is removed.
    """
    if config.get("model_type") not in _SLIDES_IN_MLX or SLIDING not in layer_types(config):
        return dict(config)
    if _mlx_follows_window(config):
        return {**config, "sliding_window": window_of(config)}
    return {key: value for key, value in config.items() if key != "layer_types"}


def differences(config: Config) -> Iterator[str]:
    """Yield a note if mlx-lm attends to other tokens than transformers does, within the model's context."""
    if not _mlx_follows_window(config):
        yield from ignored_window_notes("mlx-lm", config)


def ignored_window_notes(runtime: str, config: Config) -> Iterator[str]:
    """Yield a note that `runtime` ignores the window, if the model has a window that is shorter than its context."""
    window, context = window_of(config), config.get("max_position_embeddings")
    if not window or (context and window >= scaled_context(config.get("rope_scaling") or {}, context)):
        return
    note = f"{runtime} ignores sliding_window, so beyond {window} tokens it attends to more than the source did."
    yield difference(config, note, "sliding_window")


def _mlx_follows_window(config: Config) -> bool:
    """Return whether mlx-lm applies the window, which requires a sliding layer and a layer with full attention."""
    return (
        config.get("model_type") in _SLIDES_IN_MLX
        and {*layer_types(config)} == {SLIDING, FULL}
        and bool(window_of(config))
    )


def window_of(config: Config) -> int | None:
    """Return the window that transformers applies, or None if no layer slides.

    Gemma 3, Gemma 4, Olmo 3 and gpt-oss have their own rules, and do not use this function.
    """
    family, types = config.get("model_type"), layer_types(config)
    if family in BUILT_IN and family not in (*_OPT_IN, *_ALWAYS_ON):
        return None  # transformers ignores `sliding_window` in these families.
    if not config.get("use_sliding_window", family not in _OPT_IN) and family not in _ALWAYS_ON:
        return None
    if family in _READS_LAYER_TYPES and types and SLIDING not in types:
        return None
    reads_max_window_layers = family in ("qwen2", "qwen3") and not types
    if (
        reads_max_window_layers
        and config.get("max_window_layers", _DEFAULT_MAX_WINDOW_LAYERS) >= config["num_hidden_layers"]
    ):
        return None
    window: int | None = config.get("sliding_window", _DEFAULT_WINDOW if family in ("mistral", *_OPT_IN) else None)
    return window
