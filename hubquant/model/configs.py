"""Mends what a source's config says that is not true of the output, or says where a loader does not look."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hubquant.model.dtypes import CONFIG_NAMES
from hubquant.model.entries import Part, Role
from hubquant.model.weights import Weight

_SOURCE_ONLY_KEYS = ("quantization", "quantization_config", "_name_or_path")
_LAYER_LISTS = ("layer_types", "mlp_layer_types", "no_rope_layers")
_DRAFTER_DEPTHS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")
_DRAFTER_NAME = re.compile(r"mtp|nextn|eh_proj")  # A plugin may keep the drafter among the text model's entries.
_MOST_LAYERS = 10_000  # A config that claims more is refused for its tensors.


def with_fitted_lists(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gives per-layer lists one entry for each layer. Tools that remove or add layers leave them stale."""
    fitted = dict(config)
    for key, entries in _stale_lists(config).items():
        period = next(step for step in range(1, len(entries) + 1) if entries[step:] == entries[:-step])
        fitted[key] = [entries[layer % period] for layer in range(config["num_hidden_layers"])]
    return fitted


def stale_list_notes(config: Mapping[str, Any]) -> Iterator[str]:
    """A note for each list whose fitting is a guess, because it matters which layers were removed or added."""
    config = config.get("text_config") or config
    for key, entries in _stale_lists(config).items():
        if any(entry != entries[0] for entry in entries):
            yield (
                f"config.json has {len(entries)} {key} for {config['num_hidden_layers']} layers. The output takes the "
                "layers to have been removed or added at the end. If they were not, mend the list and convert again."
            )


def without_absent_drafter(config: Mapping[str, Any], weights: Sequence[Weight]) -> dict[str, Any]:
    """Declares no MTP layers if there are none, so that a server does not look for them."""
    if any(weight.part is Part.MTP or _DRAFTER_NAME.search(weight.name) for weight in weights):
        return dict(config)
    mended = {key: 0 if key in _DRAFTER_DEPTHS else value for key, value in config.items()}
    if config.get("text_config"):
        mended["text_config"] = without_absent_drafter(config["text_config"], weights)
    return mended


def has_own_head(weights: Sequence[Weight]) -> bool:
    """Whether the head is untied. A `Kept` has no role, so such a head is known by its name or its shape."""
    text = [weight for weight in weights if weight.part is Part.TEXT]
    roles = {weight.module.role: weight for weight in text if weight.module}
    table = roles[Role.EMBEDDING].shape if Role.EMBEDDING in roles else None
    kept = [weight for weight in text if not weight.module and not re.search(r"\.\d+\.", weight.name)]
    return Role.HEAD in roles or any(w.name.endswith("lm_head.weight") or w.shape == table for w in kept)


def _stale_lists(config: Mapping[str, Any]) -> dict[str, list[Any]]:
    count = config.get("num_hidden_layers")
    if not isinstance(count, int) or count > _MOST_LAYERS:
        return {}
    lists = {key: config[key] for key in _LAYER_LISTS if isinstance(config.get(key), list)}
    return {key: entries for key, entries in lists.items() if entries and len(entries) != count}


def without_code(config: Mapping[str, Any]) -> dict[str, Any]:
    """Removes keys that name code: the repo's own, or a Hub kernel that transformers would fetch and run."""

    def is_code(key: str, value: Any) -> bool:
        return key in ("auto_map", "model_file") or ("_implementation" in key and "/" in str(value))

    kept = {key: value for key, value in config.items() if not is_code(key, value)}
    return {key: without_code(value) if isinstance(value, Mapping) else value for key, value in kept.items()}


def cleaned_config(config: Mapping[str, Any], weights: Sequence[Weight]) -> dict[str, Any]:
    """Removes the keys that describe only the source, and mends the dtype and the per-layer lists."""
    dtype = next(weight.dtype for weight in weights if weight.module)
    cleaned = {key: value for key, value in without_code(config).items() if key not in _SOURCE_ONLY_KEYS}
    cleaned |= {key: CONFIG_NAMES[dtype] for key in ("dtype", "torch_dtype") if key in cleaned}
    nested = [key for key, value in cleaned.items() if key.endswith("_config") and isinstance(value, Mapping)]
    return with_fitted_lists(cleaned) | {key: cleaned_config(cleaned[key], weights) for key in nested}


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """The config of a model that is to be run in this dtype, whatever its tensors have."""
    nested = {key: with_dtype(config[key], dtype) for key in ("text_config", "vision_config") if config.get(key)}
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    return {**config, **nested, **dict.fromkeys(keys, CONFIG_NAMES[dtype])}
