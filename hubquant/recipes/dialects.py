"""Recognises a recipe's dialect from its content, and reads it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hubquant.errors import InputError
from hubquant.recipes.methods import read_auto_round_method, read_gptq_method, read_our_method
from hubquant.recipes.recipe import Match, Recipe, Rule, widest
from hubquant.values.choices import GROUP_SIZES
from hubquant.values.manifest import FORMAT_VERSION
from hubquant.values.plan import Scheme

Object = Mapping[str, Any]
_WIDTHS = (2, 3, 4, 5, 6, 8)
_NEAREST_GROUP = {-1: 128, 16: 32, 256: 128, 512: 128, 1024: 128}  # Valid elsewhere. -1 is one group for a row.
_WRAPPERS = ("quantization", "quantization_config", "quantize_config", "text_config")


def parse_recipe(content: Object) -> Recipe | None:
    """The recipe in an object, which may be a whole config. None if it holds none."""
    reader = _Reader()
    method = str(content.get("quant_method") or content.get("method") or "").lower().replace("_", "-")
    if "format_version" in content and "plan" in content:
        recipe = reader.hubquant(content)
    elif "per_layer" in content:
        recipe = reader.optiq(content)
    elif method in ("auto-round", "intel/auto-round") or (
        not method and {"extra_config", "packing_format"} & {*content}
    ):
        recipe = reader.auto_round(content)
    elif method == "gptq" or (not method and {"dynamic", "desc_act"} & {*content}):
        recipe = reader.gptq(content)
    elif "quant_method" in content:
        raise InputError(f'"quant_method" is {method!r}, a dialect that hubquant does not read.')
    elif "modules" in content:
        recipe = reader.modules(content)
    elif "bits" in content and "group_size" in content:
        recipe = reader.mlx(content)
    else:
        inner = (parse_recipe(content[key]) for key in _WRAPPERS if isinstance(content.get(key), dict))
        return next(filter(None, inner), None)
    return replace(recipe, content=content, notes=tuple(reader.notes))


class _Reader:
    """A method for each dialect. `notes` collects, once each, what was asked for and cannot be had."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}

    def optiq(self, content: Object) -> Recipe:
        rules = self._exact(_object(content, "per_layer"), {"group_size": 64})
        return Recipe("optiq", "mlx", rules, widest(rule.scheme for rule in rules))

    def modules(self, content: Object) -> Recipe:
        return Recipe("modules", "mlx", self._exact(_object(content, "modules"), _defaults(content, 64)))

    def mlx(self, content: Object) -> Recipe:
        entries = {key: value for key, value in content.items() if isinstance(value, dict | bool)}
        base = self._scheme("the top level", content, {})
        # An entry without a mode is affine, whatever the top level says.
        rules = self._exact({k: content if v is True else v for k, v in entries.items()}, _defaults(content, 64))
        return Recipe("mlx", "mlx", rules, base)

    def hubquant(self, content: Object) -> Recipe:
        if content["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise InputError(f'"format_version" is {content["format_version"]!r}. Update hubquant to read it.')
        plan, settings = _object(content, "plan"), _object(content, "settings")
        rules = self._exact(_object(plan, "modules"), {})
        format = str(settings.get("format", "mlx"))
        options = {"drop": _names(settings, "drop"), "shard_size": settings.get("shard_size")}
        label = re.search(rf"-([\w.]+)-{re.escape(format)}$", str(content.get("name")))
        artifacts = plan.get("artifacts")
        if not isinstance(artifacts, list) or not all(isinstance(artifact, dict) for artifact in artifacts):
            raise InputError('"artifacts" must be a list of objects.')
        return Recipe(
            "hubquant",
            format,
            rules,
            method=read_our_method(settings),
            options=options,
            label=label[1] if label else None,
        )

    def gptq(self, content: Object) -> Recipe:
        defaults = {"bits": 4} | _defaults(content, 128)
        rules = [
            Rule(
                key,
                re.sub(r"^[+-]:", "", key),
                Match.START,
                None if key[:2] == "-:" else self._scheme(key, entry, defaults),
            )
            for key, entry in _object(content, "dynamic").items()
        ]
        rules.sort(key=lambda rule: rule.scheme is not None)  # In GPTQModel, any `-:` rule wins.
        method = read_gptq_method(content, _object(content, "meta"))
        base, only = self._scheme("the top level", content, defaults), _names(content, "modules_in_block_to_quantize")
        return Recipe("gptq", "gptq", tuple(rules), base, method=method, only=only)

    def auto_round(self, content: Object) -> Recipe:
        defaults = {"bits": 4} | _defaults(content, 128)
        rules = [
            Rule(key, key, Match.ANYWHERE, self._scheme(key, entry, defaults))
            for key, entry in _object(content, "extra_config").items()
        ]
        rules += [
            Rule(name, re.escape(name), Match.ANYWHERE, None) for name in _names(content, "modules_to_not_convert")
        ]
        blocks = _names(content, "block_name_to_quantize") or _names(content, "to_quant_block_names")
        method = read_auto_round_method(content, _object(content, "meta"))
        base = self._scheme("the top level", content, defaults)
        return Recipe("auto-round", "auto-round", tuple(rules), base, blocks, method)

    def _exact(self, entries: Object, defaults: Object) -> tuple[Rule, ...]:
        return tuple(
            Rule(k, k.strip().removesuffix(".weight"), Match.EXACT, self._scheme(k, entry, defaults))
            for k, entry in entries.items()
        )

    def _scheme(self, key: str, entry: object, defaults: Object) -> Scheme | None:
        if entry is False:
            return None
        if not isinstance(entry, Mapping):
            entry = {"bits": entry}
        settings = {**defaults, **{name: value for name, value in entry.items() if value is not None}}
        bits, group = (_integer(settings.get(name)) for name in ("bits", "group_size"))
        if bits in (16, 32):
            return None
        if bits is None or bits not in _WIDTHS:
            raise InputError(f'"bits" is {settings.get("bits")!r} in {key}. Use 2, 3, 4, 5, 6 or 8, or 16 for float.')
        mode = str(settings.get("mode") or settings.get("data_type") or "affine")
        if mode == f"mxfp{bits}" or (mode == "mx_fp" and bits in (4, 8)):
            return Scheme.microscaled(bits)
        if mode != "affine" and not mode.startswith("int"):
            raise InputError(f"{key} asks for {bits}-bit {mode!r} codes. Use integer codes, mxfp4 or mxfp8.")
        if group in _NEAREST_GROUP:
            self.notes[f"No format here has a group size of {group}; {_NEAREST_GROUP[group]} is used."] = None
            group = _NEAREST_GROUP[group]
        if group is None or group not in GROUP_SIZES:
            raise InputError(f'"group_size" is {settings.get("group_size")!r} in {key}. Use 32, 64 or 128.')
        if str(settings.get("sym")).lower() == "false":
            self.notes["The recipe is asymmetric. MLX output is too, but GPTQ and AutoRound output is symmetric."] = (
                None
            )
        if str(settings.get("desc_act")).lower() == "true":
            self.notes["The recipe's desc_act is not applied: groups stay in the order of their columns."] = None
        return Scheme(bits, group)


def _defaults(content: Object, group_size: int) -> dict[str, Any]:
    return {"group_size": group_size} | {key: content[key] for key in ("bits", "group_size") if key in content}


def _object(content: Object, key: str) -> Object:
    value = content.get(key) or {}
    if not isinstance(value, Mapping):
        raise InputError(f'"{key}" must be an object, not {type(value).__name__}.')
    return value


def _names(content: Object, key: str) -> tuple[str, ...]:
    """Names given as a list, a list of lists, or text with commas."""
    value = content.get(key) or []
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
    flat = [name for item in items for name in (item if isinstance(item, list) else [item])]
    if not all(isinstance(name, str) for name in flat):
        raise InputError(f'"{key}" must be a list of names.')
    return tuple(name.strip() for name in flat if name.strip())


def _integer(value: object) -> int | None:
    """4, 4.0 and "4" are all 4."""
    match = re.fullmatch(r"\s*(-?\d{1,6})(\.0*)?\s*", str(value), re.ASCII)
    return int(match[1]) if match else None
