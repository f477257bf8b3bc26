"""Parses and formats what users type and read: sizes, lists, paths, globs, regexes and shell commands."""

import glob
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from fractions import Fraction
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from hubquant.errors import InputError

if TYPE_CHECKING:
    import regex

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
# Every control character but the line break, the marks that reverse text, and the surrogates for undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_REPEATS = 10_000  # Compiling a regex unrolls its counted repeats, and no timeout applies to that.
_SPACED_REPEAT = re.compile(r"\(\?[\w-]*x.*\{", re.DOTALL)  # In verbose mode, {9 9 9} is {999}.
_RECURSION = re.compile(r"\(\?(?:R|[+-]?\d|&|P[>&])")  # Recursion can take 500 MB before the timeout.


def parse_size(value: str | float, option: str) -> int:
    """Return the number of bytes in a size such as `40GB` (powers of 1000) or `5GiB` (powers of 1024)."""
    if match := _SIZE.fullmatch(f"{value:f}" if isinstance(value, float) else str(value).strip()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(Fraction(number) * (1024 if binary else 1000) ** power):
            return size
    raise InputError(f"{option} {value!r} is not a size. Write a positive number and a unit, such as 40GB or 1.5GiB.")


def whole_number(value: object) -> int | None:
    """Return the integer that a value such as `32`, `32.0` or `"32"` stands for, or None for any other value."""
    match = re.fullmatch(r"(\d{1,18})(?:\.0*)?", str(value).strip(), re.ASCII)
    return int(match[1]) if match else None


def split_list(value: str | Iterable[str] | None) -> list[str]:
    """Return the distinct items of a comma-separated string, or of a list of such strings."""
    strings = [value] if isinstance(value, str) else value or ()
    items = (item.strip() for string in strings for item in str(string).split(","))
    return list(dict.fromkeys(filter(None, items)))


def format_size(size: float) -> str:
    """Format bytes in powers of 1000, such as `75.79 MB`."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    """Format a duration roughly, such as `40 s`, `12 min` or `2.5 h`."""
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{max(seconds, 1):.0f} s"


def matches(name: str, *globs: str) -> bool:
    """Return whether any of the globs matches the whole name. Matching is case-sensitive on every system."""
    return any(fnmatchcase(name, pattern) for pattern in globs)


def abbreviate(names: Iterable[object], limit: int = 3) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    texts = [str(name).replace("\n", "?") for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def listed(items: Iterable[object]) -> str:
    """Join the items as in a sentence: "a, b and c"."""
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def group_notes(parts: Sequence[tuple[str, Sequence[str]]]) -> Iterator[tuple[str, str]]:
    """Merge the notes of several titled parts, such as a ladder's rungs.

    Yield each note once, after the titles of the parts that have it. The titles are empty if all parts have the note.
    """
    for note in dict.fromkeys(note for _, notes in parts for note in notes):
        titles = [title for title, notes in parts if note in notes]
        yield "" if len(titles) == len(parts) else ", ".join(titles), note


def printable(text: str) -> str:
    """Replace control characters with "?", so that a name from an untrusted model cannot steer the terminal."""
    return _CONTROLS.sub("?", text)


def quoted_glob(name: str, suffix: str = "") -> str:
    """Return a shell-quoted glob that matches exactly `name`, followed by the glob `suffix`."""
    quoted = shlex.quote(glob.escape(name) + suffix)
    return quoted if quoted.startswith("'") else f"'{quoted}'"


def flag_of(keyword: str) -> str:
    """Return the command-line flag for a Python keyword: `--max-memory` for `max_memory`."""
    return f"--{keyword.replace('_', '-')}"


def compile_untrusted(pattern: str) -> "regex.Pattern[str]":
    """Compile a regex from an untrusted file. The caller must still match it with a timeout.

    Raises ValueError if the regex is invalid or would take too much memory.
    """
    import regex

    try:
        if prod(int(count) or 1 for count in re.findall(r"\{(\d+)", pattern)) > _MOST_REPEATS:
            raise ValueError(f"it repeats more than {_MOST_REPEATS:,} times")
        if _SPACED_REPEAT.search(pattern) or _RECURSION.search(pattern):
            raise ValueError("recursion, and counted repeats in verbose mode, are not supported")
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from error


def install_command(extra: str) -> str:
    """Return the shell command that installs one of hubquant's extras into the running interpreter.

    The command lists the extra's requirements. hubquant is on no package index, so `hubquant[extra]` would fetch a
    stranger's package.
    """
    from importlib.metadata import distributions

    from packaging.requirements import Requirement

    declared = [Requirement(line) for package in distributions(name="hubquant") for line in package.requires or ()]
    wanted = {
        str(requirement).partition(";")[0]
        for requirement in declared
        if (marker := requirement.marker) and marker.evaluate({"extra": extra}) and f'"{extra}"' in str(marker)
    }
    # uv makes environments without pip.
    pip = [sys.executable, "-m", "pip", "install"]
    install = pip if any(distributions(name="pip")) else ["uv", "pip", "install", "--python", sys.executable]
    # Without metadata, hubquant is being run from its clone.
    return shlex.join([*install, *(sorted(wanted) or [f".[{extra}]"])])


def expand_home(location: str | os.PathLike[str]) -> Path:
    """Expand a leading ~ in a path. Unlike `Path.expanduser`, this does not raise for an unknown user."""
    return Path(os.path.expanduser(location))  # noqa: PTH111
