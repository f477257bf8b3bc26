"""Mends what a source's config says that is not true of the output, or says where a loader does not look."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hubquant.values.entries import Part, Role
from hubquant.values.plan import Weight

_LAYER_LISTS = ("layer_types", "mlp_layer_types", "no_rope_layers")
_DRAFTER_DEPTHS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")
_DRAFTER_NAME = re.compile(r"mtp|nextn|eh_proj")  # A plugin may keep the drafter among the text model's entries.
_MOST_LAYERS = 10_000  # A config that claims more is refused for its tensors.


def with_fitted_lists(config: Mapping[str, Any]) -> dict[str, Any]:
    """With one entry for each layer in the per-layer lists. Tools that remove or add layers leave them as they were."""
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


def with_stop_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the text model's `eos_token_id` on top, unless one is there. mlx-lm does not look into `text_config`."""
    nested = (config.get("text_config") or {}).get("eos_token_id")
    if nested is None or config.get("eos_token_id") is not None:
        return dict(config)
    return {**config, "eos_token_id": nested}


def without_absent_drafter(config: Mapping[str, Any], weights: Sequence[Weight]) -> dict[str, Any]:
    """With no MTP layers declared if there are none, so that a server does not look for them."""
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
