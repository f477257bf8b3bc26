"""Finds a recipe in a file, a folder or a Hub repo, and reads it as people save it."""

import json
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from hubquant.errors import InputError
from hubquant.recipes.dialects import parse_recipe
from hubquant.recipes.recipe import Recipe
from hubquant.sources.store import open_store, read_file
from hubquant.values.files import CONFIG, MANIFEST, SETTINGS_FILES
from hubquant.values.json_text import refuse_lfs_pointer, shallow
from hubquant.values.text import format_size, some

MAX_BYTES = 64_000_000  # Published recipes are under 0.1 MB, and the manifest of the largest MoE is about 30 MB.
# Where a model keeps its recipe, the most telling place first.
_PLACES = (MANIFEST, SETTINGS_FILES[0], CONFIG, SETTINGS_FILES[1], "optiq/metadata.json", "optiq_metadata.json")
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[}}\]])")
_KEYS = '"per_layer" (OptiQ), "extra_config" (AutoRound), "dynamic" (GPTQ), "modules" or "quantization" (MLX)'


def load_recipe(location: str | os.PathLike[str]) -> Recipe:
    path = Path(os.path.expanduser(location))  # noqa: PTH111  (pathlib raises for an unknown user)
    if path.exists() and not path.is_dir():
        with path.open("rb") as stream:
            recipe, keys = _read(stream.read(MAX_BYTES + 1), path.name)
        if not recipe:
            raise InputError(f"{path.name} is in no dialect that hubquant knows: it has {keys}, and none of {_KEYS}.")
        return replace(recipe, title=path.name)
    if not path.is_dir() and path.suffix.startswith(".json"):
        raise InputError(f"The recipe {location} does not exist. Give a file, a model's folder or a Hub id.")

    store = open_store(location)
    for file in (file for file in _PLACES if file in store.files):
        _check_size(store.files[file], file)
        if recipe := _read(read_file(store, file), file)[0]:
            return replace(recipe, title=store.origin.title)
    raise InputError(f"{store.origin.title} holds no recipe in {some(_PLACES, 9)}. Name a quantized model.")


def _read(data: bytes, file: str) -> tuple[Recipe | None, str]:
    """The recipe if there is one, and a description of the file's keys."""
    _check_size(len(data), file)
    refuse_lfs_pointer(data, file)
    repeated: list[str] = []

    def to_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        if len(last) < len(pairs):
            repeated.extend(Counter(key for key, value in pairs if value != last[key]))
        return last

    try:
        text = data.decode(json.detect_encoding(data), errors="replace")
        for pattern in (_COMMENT, _TRAILING_COMMA):  # Line breaks stay, so that an error names the right line.
            text = pattern.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
        content = shallow(json.loads(text, object_pairs_hook=to_object))
        if not isinstance(content, dict):
            return None, "no keys"
        recipe = parse_recipe(content)
    except json.JSONDecodeError as error:
        raise InputError(f"{file} is not valid JSON at line {error.lineno}: {error.msg}. Mend it there.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not a recipe: {error}.") from error
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    if recipe and repeated:
        conflict = f"Rules in conflict: the recipe repeats {some(repeated)} with different values, and the last wins."
        recipe = replace(recipe, notes=(*recipe.notes, conflict))
    return recipe, f"the keys {some(map(json.dumps, content), 5)}" if content else "no keys"


def _check_size(size: int, file: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{file} is larger than a recipe may be ({format_size(MAX_BYTES)}). Check the file's name.")
