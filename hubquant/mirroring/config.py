"""A mirror's TOML file: its keys, their types, and the errors for wrong ones.

The keys that are options of `convert` come from the table in `hubquant/options.py`. The others are declared here.
"""

import json
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from datetime import date
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from hubquant.errors import InputError
from hubquant.json_text import decode_text
from hubquant.options import COUNT, OPTIONS, SIZE, SWITCH, TEXT, Count, MachineOptions, options_of
from hubquant.text import flag_of

_MAX_BYTES = 10_000_000
_Line = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f]+\Z")]
_Positive = Annotated[int, Meta(ge=1)]
# The limits that msgspec checks for an option's `toml_type`. A type that is not listed has none.
_CONSTRAINED_TYPES: dict[Any, Any] = {
    str: _Line,
    Count: _Positive,
    float: Annotated[float, Meta(gt=0, le=1e6)],
    list[str]: tuple[_Line, ...],
    str | Count: _Line | _Positive,
    bool | str: bool | _Line,
}
_Lines = Annotated[tuple[_Line, ...], Meta(min_length=1)]
_FLAGS_ONLY = (*options_of(MachineOptions), "dry_run", "only", "force")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What a [[model]] and a [[watch]] have in common. Each field but `options` is a key.

    A field's `expected` completes the error "`key` must be ...". Without it, a line of text is expected.
    """

    options: Mapping[str, Any]  # The options of `convert` that the entry sets, by keyword.
    presets: _Lines = field(default=(), metadata={"expected": 'a list such as ["2.5bpw", "4bit"]'})
    format: _Line | _Lines | None = field(
        default=None, metadata={"expected": 'a format, or a list such as ["mlx", "gguf"]'}
    )
    collection: bool = field(default=False, metadata={"expected": SWITCH.expected})
    repo: _Line | None = None
    private: bool = field(default=False, metadata={"expected": SWITCH.expected})
    allow: tuple[Literal["gated", "private", "unlicensed", "quantized"], ...] = field(
        default=(), metadata={"expected": 'a list of any of "gated", "private", "unlicensed" and "quantized"'}
    )
    max_source_size: _Line | None = field(default=None, metadata={"expected": SIZE.expected})

    @property
    def eval(self) -> bool | str | None:
        """Whether to evaluate the copies in full, or the text to evaluate them on. None asks for the default."""
        return self.options.get("eval")

    @property
    def max_kl(self) -> float | None:
        return self.options.get("max_kl")


@dataclass(frozen=True, kw_only=True)
class ModelEntry(Entry):
    """A [[model]], which names one source."""

    source: _Line


@dataclass(frozen=True, kw_only=True)
class WatchEntry(Entry):
    """A [[watch]], which takes each model of its authors that matches a glob and meets its conditions."""

    author: _Line | _Lines = field(metadata={"expected": 'a name, or a list such as ["Qwen", "google"]'})
    match: _Line = "*"
    exclude: tuple[_Line, ...] = field(default=(), metadata={"expected": 'a list such as ["*-Base"]'})
    since: date | None = field(default=None, metadata={"expected": "a date, such as 2026-01-31"})
    min_age: _Line | None = field(default=None, metadata={"expected": 'a time in quotes, such as "3d"'})
    min_downloads: Annotated[int, Meta(ge=0)] = field(default=0, metadata={"expected": "a whole number"})
    pipeline_tags: _Lines = field(default=(), metadata={"expected": 'a list such as ["text-generation"]'})
    licenses: _Lines = field(default=(), metadata={"expected": 'a list such as ["apache-2.0", "mit"]'})
    limit: _Positive | None = field(default=None, metadata={"expected": COUNT.expected})

    @property
    def min_age_seconds(self) -> float:
        return parse_duration(self.min_age, "`min_age`", "12h or 3d") if self.min_age else 0


@dataclass(frozen=True, kw_only=True)
class MirrorConfig:
    """The whole file. Each field is a top-level key."""

    namespace: _Line
    id: _Line | None = None
    max_models: _Positive | None = field(default=None, metadata={"expected": COUNT.expected})
    max_time: _Line | None = field(default=None, metadata={"expected": 'a time in quotes, such as "5h"'})
    max_storage: _Line | None = field(default=None, metadata={"expected": SIZE.expected})
    orphans: Literal["report", "private"] = field(default="report", metadata={"expected": '"report" or "private"'})
    model: tuple[ModelEntry, ...] = ()
    watch: tuple[WatchEntry, ...] = ()


E = TypeVar("E", bound=Entry)
_ENTRY_CLASSES: dict[str, type[Entry]] = {"model": ModelEntry, "watch": WatchEntry}


class Key(NamedTuple):
    """What a key in the TOML file accepts."""

    type: Any
    expected: str
    is_required: bool = False


def keys_of(table_class: type[Entry | MirrorConfig]) -> dict[str, Key]:
    """Return the keys of a [[model]], of a [[watch]] or of the file's top level."""
    keys = {
        declared.name: Key(declared.type, declared.metadata.get("expected", TEXT.expected), declared.default is MISSING)
        for declared in fields(table_class)
        if declared.name != "options"
    }
    return keys | _option_keys(table_class)


def _option_keys(table_class: type[Entry | MirrorConfig]) -> dict[str, Key]:
    """Return a table's keys that are options of `convert`."""
    scopes = {MirrorConfig: (), WatchEntry: ("all",), ModelEntry: ("all", "model")}[table_class]
    keys = {}
    for keyword, option in OPTIONS.items():
        if option.mirror in scopes and keyword != "format":  # An entry has its own `format`, which may be a list.
            toml_type = option.value_type.toml_type
            keys[keyword] = Key(_CONSTRAINED_TYPES.get(toml_type, toml_type), option.value_type.expected)
    return keys


def read_config(source: Path | Mapping[str, Any]) -> MirrorConfig:
    """Read and check a mirror's TOML file, or a dict with its keys. Errors do not name the file."""
    content = _as_toml(source) if isinstance(source, Mapping) else _read_toml(source)
    _refuse_unknown_keys(content, MirrorConfig, "")
    models = _read_entries(content.pop("model", []), "model", ModelEntry)
    watches = _read_entries(content.pop("watch", []), "watch", WatchEntry)
    config = MirrorConfig(**_checked_values(content, MirrorConfig, ""), model=models, watch=watches)
    if not (models or watches):
        raise InputError("There is nothing to mirror. Add a [[model]] or a [[watch]].")
    return config


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return _parse_toml(file.read(_MAX_BYTES + 1))
    except OSError as error:
        raise InputError(f"{error.strerror}. Give the path of a mirror's TOML file.") from error


def _as_toml(value: Any) -> Any:
    """Return a copy of a Python value in the types that TOML has. A key whose value is None is left out."""
    if isinstance(value, Mapping):
        return {str(key): _as_toml(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_as_toml, value))
    return str(value) if isinstance(value, Path) else value


def _parse_toml(data: bytes) -> dict[str, Any]:
    if len(data) > _MAX_BYTES:
        raise InputError("It is too large to be a mirror's config. Check the file's name.")
    # Undecodable bytes are replaced. In a comment they do no harm, and in a value the user sees the damage.
    text = re.sub("\r\n?", "\n", decode_text(data, errors="replace")).lstrip("\ufeff")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Before Python 3.14, tomllib gives the line number only in its message, and none at the end of the file.
        position = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(position[1]) - 1] if position else text.strip().rpartition("\n")[2]
        raise InputError(
            f'It is not valid TOML: {error}, near {line.strip()[:80]!r}. Give each key once, as key = "value".'
        ) from error


def _read_entries(tables: object, heading: str, entry_class: type[E]) -> tuple[E, ...]:
    """Check the [[model]] or the [[watch]] tables, and return them as entries."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"`{heading}` must be a list of tables. Start each with [[{heading}]], in double brackets.")
    entries = []
    for number, table in enumerate(tables, 1):
        prefix = f"[[{heading}]] {number}: "
        _refuse_unknown_keys(table, entry_class, prefix)
        values = _checked_values(table, entry_class, prefix)
        options = {keyword: values.pop(keyword) for keyword in _option_keys(entry_class) if keyword in values}
        entries.append(entry_class(options=options, **values))
    return tuple(entries)


def _refuse_unknown_keys(table: dict[str, Any], table_class: type[Entry | MirrorConfig], prefix: str) -> None:
    known = keys_of(table_class)
    for name in table:
        if name not in known:
            advice = _advice_for_unknown_key(name.lower().replace("-", "_"), known)
            raise InputError(f"{prefix}`{name}` is not a key here. {advice}")


def _advice_for_unknown_key(name: str, known: Collection[str]) -> str:
    if name in _FLAGS_ONLY:
        return f"Give it as the flag {flag_of(name)}."
    if name not in known:
        if name in keys_of(MirrorConfig) and name not in _ENTRY_CLASSES:
            return "Move it above the first [[model]] or [[watch]]."
        headings = [f"[[{heading}]]" for heading, entry_class in _ENTRY_CLASSES.items() if name in keys_of(entry_class)]
        if headings:
            return f"It belongs in a {' or '.join(headings)}."
    similar = get_close_matches(name, known, 1)
    return f"Did you mean `{similar[0]}`?" if similar else f"The keys are {', '.join(sorted(known))}."


def _checked_values(table: dict[str, Any], table_class: type[Entry | MirrorConfig], prefix: str) -> dict[str, Any]:
    """Return a table's values in their declared types. Raise an error for a missing key or a wrong value."""
    keys = keys_of(table_class)
    for name, key in keys.items():
        if key.is_required and name not in table:
            where = " above the first [[model]] or [[watch]]" if table_class is MirrorConfig else ""
            raise InputError(f'{prefix}`{name}` is missing. Add {name} = "..."{where}.')
    values = {}
    for name, value in table.items():
        try:
            values[name] = msgspec.convert(value, keys[name].type)
        except msgspec.ValidationError as error:
            raise InputError(
                f"{prefix}`{name}` must be {keys[name].expected}. It is {json.dumps(value, default=str):.80}."
            ) from error
    return values


def parse_duration(value: str | float, option: str = "--max-time", examples: str = "5h, 90min or 1h30m") -> float:
    """Return the seconds in a time such as `5h`, `90min` or `1h30m`. A number counts as seconds. Text needs a unit."""
    part = r"(\d{1,9}(?:\.\d{1,9})?)\s*(?:(d)(?:ays?)?|(h)(?:ours?|rs?)?|(m)(?:in(?:ute)?s?)?|(s)(?:ec(?:ond)?s?)?)\s*"
    text = str(value).strip().lower()
    seconds = 0.0 if isinstance(value, str) else value
    if re.fullmatch(f"(?:{part})+", text):
        units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
        seconds = sum(float(number) * units["".join(unit)] for number, *unit in re.findall(part, text))
    if not seconds > 0:
        raise InputError(f"{option} {value!r} is not a time. Write a positive number and a unit: {examples}.")
    return seconds
