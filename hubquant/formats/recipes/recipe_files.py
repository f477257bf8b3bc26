"""Loads a recipe from a file, a folder or a Hub repo. A hubquant.json is a recipe too."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from hubquant.calibration.method import MethodSettings
from hubquant.checkpoints.file_store import open_store, read_file
from hubquant.errors import InputError
from hubquant.formats.recipes.dialect import Dialect, EntryReader, layout_name, method_settings, names_at, object_at
from hubquant.formats.recipes.recipe import Content, Recipe, RecipeMethod, Rule
from hubquant.json_text import check_nesting, decode_text, refuse_lfs_pointer
from hubquant.model.entries import DEFAULT_FORMAT, Part
from hubquant.model.weights import Weight
from hubquant.records.files import CONFIG, MANIFEST, SETTINGS_FILES, is_gguf
from hubquant.records.manifest import FORMAT_VERSION, parse_manifest
from hubquant.text import abbreviate, expand_home, format_size

MAX_BYTES = 64_000_000  # Published recipes are under 0.1 MB, and the manifest of the largest MoE is about 30 MB.
# The files in which a model may keep its recipe. The most detailed comes first.
_RECIPE_FILES = (MANIFEST, SETTINGS_FILES[0], CONFIG, SETTINGS_FILES[1], "optiq/metadata.json", "optiq_metadata.json")
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[}}\]])")
_NESTING_KEYS = ("quantization", "quantization_config", "quantize_config", "text_config")
_METHOD_SETTINGS = [field.name for field in fields(MethodSettings) if field.name not in ("measure", "calibration")]


def load_recipe(location: str | os.PathLike[str], dialects: Sequence[Dialect]) -> Recipe:
    """Load the recipe that `--recipe` names: a JSON file, a GGUF file, a model's folder or a Hub id."""
    path = expand_home(location)
    if is_gguf(path.name):
        return _load_variant_recipe(os.fspath(location), dialects)
    if path.exists() and not path.is_dir():
        with path.open("rb") as stream:
            recipe, keys = _parse_file(stream.read(MAX_BYTES + 1), path.name, dialects)
        if not recipe:
            known = ", ".join(dialect.key for dialect in dialects)
            raise InputError(f"{path.name} is in no dialect that hubquant knows: it has {keys}, and none of {known}.")
        return replace(recipe, title=path.name)
    if not path.is_dir() and path.suffix.startswith(".json"):
        raise InputError(f"The recipe {location} does not exist. Give a file, a model's folder or a Hub id.")

    store = open_store(location)
    for file in (file for file in _RECIPE_FILES if file in store.files):
        _check_size(store.files[file], file)
        if recipe := _parse_file(read_file(store, file), file, dialects)[0]:
            return replace(recipe, title=store.origin.title)
    raise InputError(f"{store.origin.title} holds no recipe in {abbreviate(_RECIPE_FILES, 9)}. Name a quantized model.")


def _load_variant_recipe(location: str, dialects: Sequence[Dialect]) -> Recipe:
    """Load the recipe of one GGUF file from the hubquant.json that it shares with the files beside it."""
    place, _, file = location.rpartition("/")
    store = open_store(place or ".")
    variants = parse_manifest(read_file(store, MANIFEST), MANIFEST).variants if MANIFEST in store.files else []
    for manifest in (variant for variant in variants if file in variant.files):
        if recipe := _parse_file(manifest.with_variants(manifest, []).to_bytes(), MANIFEST, dialects)[0]:
            return replace(recipe, title=file)
    raise InputError(f"No {MANIFEST} beside {location} describes it. Name a GGUF file that hubquant made.")


def read_recipe(dialect: Dialect, content: Content) -> Recipe:
    """Read a JSON object as a recipe in the given dialect."""
    entries = EntryReader()
    return replace(dialect.read(content, entries), content=content, notes=tuple(entries.notes))


def _find_recipe(content: Content, dialects: Sequence[Dialect]) -> Recipe | None:
    """Find and read the recipe in a JSON object, which may be a whole config. Return None if there is no recipe."""
    for dialect in sorted((ManifestDialect(), *dialects), key=lambda dialect: dialect.is_loose):
        if dialect.recognises(content) and not (dialect.is_loose and "quant_method" in content):
            return read_recipe(dialect, content)
    if "quant_method" in content:
        raise InputError(f'"quant_method" is {layout_name(content)!r}, a dialect that hubquant does not read.')
    nested = (_find_recipe(content[key], dialects) for key in _NESTING_KEYS if isinstance(content.get(key), dict))
    return next(filter(None, nested), None)


def _parse_file(data: bytes, file: str, dialects: Sequence[Dialect]) -> tuple[Recipe | None, str]:
    """Parse JSON that may have comments and trailing commas.

    Return the recipe or None, and a description of the file's keys for an error message.
    """
    _check_size(len(data), file)
    refuse_lfs_pointer(data, file)
    repeated: list[str] = []

    def to_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        if len(last) < len(pairs):
            repeated.extend(Counter(key for key, value in pairs if value != last[key]))
        return last

    try:
        text = decode_text(data, errors="replace")
        for pattern in (_COMMENT, _TRAILING_COMMA):  # Line breaks stay, so that an error names the right line.
            text = pattern.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
        content = check_nesting(json.loads(text, object_pairs_hook=to_object))
        if not isinstance(content, dict):
            return None, "no keys"
        recipe = _find_recipe(content, dialects)
    except json.JSONDecodeError as error:
        raise InputError(f"{file} is not valid JSON at line {error.lineno}: {error.msg}. Mend it there.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not a recipe: {error}.") from error
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    if recipe and repeated:
        conflict = (
            f"Rules in conflict: the recipe repeats {abbreviate(repeated)} with different values, and the last wins."
        )
        recipe = replace(recipe, notes=(*recipe.notes, conflict))
    return recipe, f"the keys {abbreviate(map(json.dumps, content), 5)}" if content else "no keys"


def _check_size(size: int, file: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{file} is larger than a recipe may be ({format_size(MAX_BYTES)}). Check the file's name.")


class ManifestDialect(Dialect):
    """The dialect of hubquant.json, which lets an earlier conversion serve as a recipe."""

    name = "hubquant"
    format = DEFAULT_FORMAT
    key = '"plan" (hubquant)'
    names_experts = True
    is_exported = False

    def recognises(self, content: Content) -> bool:
        return "format_version" in content and "plan" in content

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        if content["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise InputError(f'"format_version" is {content["format_version"]!r}. Update hubquant to read it.')
        plan, settings = object_at(content, "plan"), object_at(content, "settings")
        rules = entries.exact_rules(object_at(plan, "modules"), {}, is_manifest=True)
        format = str(settings.get("format", self.format))
        options = {"drop": names_at(settings, "drop"), **{key: settings.get(key) for key in ("shard_size", "dtype")}}
        label = re.search(rf"-(fp8-block|[\w.]+)-{re.escape(format)}$", str(content.get("name")))
        variant = re.sub(r"[^\w.]+", "-", str(content.get("variant") or settings.get("label", "")), flags=re.ASCII)
        if content.get("siblings"):
            entries.note(
                f"The recipe has several files, and {variant} is taken. For another, give its .gguf file as --recipe."
            )
        artifacts = plan.get("artifacts")
        if not isinstance(artifacts, list) or not all(isinstance(artifact, dict) for artifact in artifacts):
            raise InputError('"artifacts" must be a list of objects.')
        calibration = str(settings["calibration"]) if settings.get("calibration") else None
        values = MethodSettings(
            calibration=calibration, **method_settings(settings, {key: key for key in _METHOD_SETTINGS})
        )
        method = RecipeMethod(settings.get("method"), settings=values)
        return Recipe(
            self, format, rules, method=method, options=options, label=variant or (label[1] if label else None)
        )

    def parts(self, recipe: Recipe, matched: Sequence[tuple[Rule, Weight]]) -> set[Part]:
        return {Part.MTP if artifact.get("folder") else Part.TEXT for artifact in recipe.content["plan"]["artifacts"]}
