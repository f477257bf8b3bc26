"""Renders templates, in which words from a source stay words."""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # It is slow to import, and `plan` renders no card.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": as_text, "code": _code, "size": as_size, "count": _count}
    return environment


def render(template: str, **facts: Any) -> str:
    return _environment().get_template(f"{template}.md.jinja").render(facts)


def printable(text: str) -> str:
    """The text without the control characters that would steer the terminal of whoever prints the card."""
    return _CONTROLS.sub("?", text)


def as_text(value: object) -> str:
    """Words from the source, made unable to act as Markdown or HTML."""
    line = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>&|#!~$]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])", lambda mark: f"&#{ord(mark[0])};", line)


def _code(value: object) -> str:
    """A line that cannot end the code block around it."""
    return re.sub(r"[\r\n]+", " ", str(value))


def as_size(size: int) -> str:
    return _scaled(size, ((1e9, " GB"), (1e6, " MB"), (1e3, " kB"))) or f"{size} B"


def _count(count: int) -> str:
    return _scaled(count, ((1e9, " B"), (1e6, " M"))) or f"{count:,}"


def _scaled(number: int, units: tuple[tuple[float, str], ...]) -> str | None:
    return next((f"{number / scale:.2f}{unit}" for scale, unit in units if number >= scale), None)
