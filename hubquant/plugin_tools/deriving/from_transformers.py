"""Describes a source from transformers' model class, built on the meta device, and from its rules for renaming."""

import glob
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from hubquant.calibration.experts import PROJECTION_BY_NUMBER
from hubquant.model.configs import BIDIRECTIONAL
from hubquant.model.entries import Dropped, Entry, Kept, Linear, Role, Shape, Stored, is_in_tower
from hubquant.plugin_tools.deriving.description import (
    LAYER_NUMBER,
    Description,
    Underivable,
    build_description,
    with_roles,
)
from hubquant.plugin_tools.loading import TRANSFORMERS, transformers_class
from hubquant.plugin_tools.outcomes import summarize, with_wildcards

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_ROPE_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor")
# Keys that mlx-lm still reads, and that transformers has renamed and no longer saves.
_OLDER_KEYS = {"n_ctx": "n_positions", "rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}
_PACKS_ONLY_LAYERS = "auto-round"  # The format whose config has rules only for the layers and the head.


def fill_defaults(config: Mapping[str, Any], wanted: Collection[str], with_towers: bool = False) -> dict[str, Any]:
    """Return the config with the missing `wanted` keys added, at the values that transformers assumes.

    mlx-lm needs these keys written out, because mlx-lm has other defaults and reads older keys for RoPE. The text
    model's section is filled completely. With `with_towers`, so are the other sections.
    """
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return dict(config)
    parsed = _read_config(config)
    result = _fill_section(config, parsed, [key for key in wanted if key != "text_config"])
    if text := getattr(parsed, "text_config", None):
        is_tied = getattr(parsed, "tie_word_embeddings", None)  # transformers ties by the outer config.
        keys = [*text.to_diff_dict(), *text.attribute_map, *_ROPE_KEYS, "tie_word_embeddings"]
        if any(isinstance(rope, dict) for rope in (getattr(text, "rope_parameters", None) or {}).values()):
            keys.remove("rope_scaling")  # A null there would erase the settings by layer type for transformers.
        if isinstance(config.get("text_config"), dict):
            result["text_config"] = _fill_section(config["text_config"], text, keys, tie_word_embeddings=is_tied)
        else:  # Older releases have the text model's settings at the top.
            result = _fill_section(result, text, keys, tie_word_embeddings=is_tied)
    for key in parsed.sub_configs.keys() - {"text_config"} if with_towers else ():
        if isinstance(config.get(key), dict) and (tower := getattr(parsed, key, None)):
            result[key] = _fill_section(config[key], tower, (*tower.to_diff_dict(), *tower.attribute_map, "rope_theta"))
    _read_config(result)  # transformers parses the config to load the tokenizer, so the result must be valid there.
    return result


def text_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text model's settings as transformers reads them, with transformers' defaults."""
    return dict(_read_config(config).get_text_config().to_dict())


def reads_bidirectional(model_type: str) -> bool:
    """Return whether transformers reads `use_bidirectional_attention` for the family or for its text model."""
    if model_type not in transformers.CONFIG_MAPPING:
        return True  # Only mlx-lm knows this family, so the config needs no `is_causal` for transformers.
    family = transformers.CONFIG_MAPPING[model_type]
    return hasattr(family, BIDIRECTIONAL) or hasattr(family.sub_configs.get("text_config"), BIDIRECTIONAL)


def _read_config(config: Mapping[str, Any]) -> Any:
    """Parse a config into transformers' config object."""
    try:
        # transformers saves infinity and NaN as JSON objects, which it decodes only when it reads a file.
        decoded = transformers.PreTrainedConfig._decode_special_floats(deepcopy(dict(config)))
        return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(decoded)
    except Exception as error:
        raise Underivable(f"transformers does not accept its config ({summarize(error)})") from error


def _fill_section(config: Mapping[str, Any], parsed: Any, wanted: Iterable[str], **shared: Any) -> dict[str, Any]:
    """Add the missing `wanted` keys to one level of a config, from transformers' config object `parsed`."""
    values, added = parsed.to_dict() | shared, {}
    values |= {alias: values.get(key) for alias, key in parsed.attribute_map.items()}
    rope = values.get("rope_parameters") or {}
    kind = rope.get("rope_type", "default")
    is_plain = kind == "default" and "mrope_section" not in rope
    values |= {**rope, "rope_scaling": None if is_plain else {**rope, "type": kind}}
    if isinstance(heads := values.get("num_attention_heads"), int) and heads and not values.get("head_dim"):
        values["head_dim"] = values.get("hidden_size", 0) // heads or None
    for key in (key for key in wanted if config.get(key) is None):
        value = values.get(_OLDER_KEYS.get(key, key))
        if isinstance(value, int | float | str | list | tuple | dict) or key == "rope_scaling":
            added[key] = json.loads(json.dumps(value))
    return {**config, **added}


def is_language_model(config: Mapping[str, Any]) -> bool:
    """Return whether transformers has a decoder-only class that generates text for this config."""
    if config["model_type"] not in transformers.CONFIG_MAPPING or (parsed := _read_config(config)).is_encoder_decoder:
        return False
    is_encoder = type(parsed) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(parsed, "is_decoder", False)
    return not is_encoder and type(parsed) in transformers_class(dict(config))._model_mapping


class TorchModel:
    """transformers' model for a config. It is on the meta device, so the parameters have shapes and take no memory."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if not is_language_model(config):
            raise Underivable("the installed transformers lacks this family")
        self.config = dict(config)
        try:
            with torch.device("meta"):
                self.model = transformers_class(self.config).from_config(_read_config(config))
        except Exception as error:
            raise Underivable(f"transformers cannot build it from this config ({summarize(error)})") from error
        self.tensors = self.model.state_dict()
        rules = get_model_conversion_mapping(self.model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def live_name(self, stored: str) -> str:
        """Return the name of the loaded model's tensor that the tensor `stored` becomes, or becomes a part of."""
        prefix = self.model.base_model_prefix
        renamed = rename_source_key(stored, self._renamings, self._converters, prefix, self.tensors)[0]
        return stored if renamed not in self.tensors and stored in self.tensors else renamed

    def _stored_and_live_name(self, entry: Linear | Kept) -> tuple[str, str]:
        """Return the name of an entry's source tensor, and the name of that tensor in the loaded model."""
        stored = entry.stored[0].name if entry.stored else entry.name
        return stored, self.live_name(stored.replace("{expert}", "0"))

    def live_names(self, entries: Iterable[Linear | Kept]) -> dict[str, str]:
        """Map the names of the entries, of their experts and of their source tensors to transformers' names."""
        names = {}
        for entry in entries:
            stored, live = self._stored_and_live_name(entry)
            if isinstance(entry, Linear) and entry.role is Role.ROUTED_EXPERT:
                leaf = entry.name.rpartition(".")[2]
                block, leaf = live.removesuffix(".weight").rpartition(".")[0], PROJECTION_BY_NUMBER.get(leaf, leaf)
                names[entry.name] = f"{block}.{leaf}"
                names[entry.stored[-1].name.removesuffix(".weight")] = f"{block}.{{expert}}.{leaf}"
            else:
                names[stored] = live
                if entry.name == stored.removesuffix(".weight"):
                    names[entry.name] = live.removesuffix(".weight")
        return {name: live for name, live in names.items() if name != live}

    def shape_of(self, entry: Linear | Kept, description: Description) -> Shape:
        """Return the shape that an entry of `description` has in this model, which was built from a shrunken config."""
        _, live = self._stored_and_live_name(entry)
        shape = tuple(self.tensors[live].shape)
        if isinstance(entry, Linear) and live.endswith("experts.gate_up_proj"):  # The entry is one of the two halves.
            return shape[0], shape[1] // 2, shape[2]
        return shape

    def describe(self, format: str, shapes: Mapping[str, Shape]) -> Description:
        """Describe how source tensors of these names and shapes become the model's parameters."""
        position = {name: number for number, name in enumerate(self.tensors)}
        live = {name: self.live_name(name) for name in shapes}
        tied = self.model.all_tied_weights_keys
        entries: list[Entry] = []
        for name in sorted(shapes, key=lambda name: (position.get(live[name], -1), name)):
            if live[name] not in self.tensors or (live[name] in tied and tied[live[name]] in live.values()):
                entries.append(Dropped(glob.escape(name), "transformers does not use them"))
            else:
                entries += self._entries(name, shapes[name], live[name])
        entries = with_roles(entries)
        if format == _PACKS_ONLY_LAYERS:
            entries = [_kept_unless_in_a_layer(entry) for entry in entries]
        names = self.live_names(entry for entry in entries if not isinstance(entry, Dropped))
        tower: tuple[Kept, ...] = ()
        if format != _PACKS_ONLY_LAYERS and self._text_prefixes:  # The config must exempt the tower as a whole.
            kept = (entry for entry in entries if isinstance(entry, Kept))
            tower = tuple(entry for entry in kept if not self._is_in_text_model(live[entry.name]))
        text = [entry for entry in entries if entry not in tower]
        return replace(build_description(format, TRANSFORMERS, self.config, text, names), tower=tower)

    def _is_in_text_model(self, live: str) -> bool:
        """Return whether a tensor of the loaded model lies outside the towers and their projectors."""
        if is_in_tower(live) or "audio" in live:
            return False
        return not self._text_prefixes or live.startswith(self._text_prefixes)

    @cached_property
    def _text_prefixes(self) -> tuple[str, ...]:
        """The names of the decoder and the head, if the model has a tower. Projectors have many names."""
        if not self.config.get("vision_config"):
            return ()
        parts = self.model.get_decoder(), self.model.get_output_embeddings()
        return tuple(name and f"{name}." for name, module in self.model.named_modules() if module in parts)

    def _entries(self, name: str, shape: Shape, live: str) -> Iterator[Linear | Kept]:
        """Yield the entries for the source tensor `name`, which transformers calls `live`."""
        live_shape, is_text = tuple(self.tensors[live].shape), self._is_in_text_model(live)
        # hubquant would not rearrange such a tensor, and the check would miss that, because it runs no image here.
        if not is_text and rename_source_key(name, self._renamings, self._converters)[1]:
            raise Underivable(f"transformers rearranges {with_wildcards(name)} as it loads the tower")
        if (expert := _EXPERT.fullmatch(name)) and len(live_shape) == 3:
            if expert[2] == "0":
                layout = Stored(f"{expert[1]}.{{expert}}.{expert[3]}.weight", shape)
                yield Linear(f"{expert[1]}.{expert[3]}", Role.ROUTED_EXPERT, (live_shape[0], *shape), (layout,))
            return
        if shape != live_shape:
            raise Underivable(f"{name} has the shape {list(shape)}, and config.json implies {list(live_shape)}")
        block, _, leaf = live.rpartition(".")
        module = self.model.get_submodule(block)
        if block.endswith(".experts") and len(shape) == 3:
            leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for number, part in enumerate(leaves):
                rows = shape[1] // len(leaves)
                layouts = (
                    Stored(name, shape, number * rows),
                    Stored(f"{block}.{{expert}}.{part}.weight", (rows, shape[2])),
                )
                yield Linear(f"{block}.{part}", Role.ROUTED_EXPERT, (shape[0], rows, shape[2]), layouts)
        elif leaf == "weight" and isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            role = Role.TABLE if isinstance(module, torch.nn.Embedding) else Role.PROJECTION
            if is_text:
                yield Linear(name.removesuffix(".weight"), role, shape, (Stored(name, shape),))
            else:
                yield Kept(name, shape)
        else:
            is_special_vector = len(shape) < 2 and not name.endswith((".weight", ".bias"))
            yield Kept(name, shape, precise=is_special_vector or not self.tensors[live].is_floating_point())


def _kept_unless_in_a_layer(entry: Entry) -> Entry:
    """Turn a projection that lies outside the layers into an entry that stays float."""
    if isinstance(entry, Linear) and entry.role is Role.PROJECTION and not LAYER_NUMBER.search(entry.name):
        return Kept(entry.stored[0].name, entry.shape)
    return entry
