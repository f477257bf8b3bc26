"""Renders the Jinja templates in templates/, and escapes the text that comes from an untrusted source."""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

from hubquant_cards.wording import LOSS_GRADES, QUANTIZING_EXPLAINED, agreement_in_100, loss_grade

if TYPE_CHECKING:
    import jinja2

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # jinja2 is slow to import, and `plan` renders no card.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": escape_markdown, "code": _one_line, "size": format_size, "count": _format_count}
    environment.filters |= {"grade": loss_grade, "agreement": agreement_in_100, "fenced": _fenced}
    environment.globals |= {"loss_grades": LOSS_GRADES, "quantizing_explained": QUANTIZING_EXPLAINED}
    return environment


def render(template: str, **facts: Any) -> str:
    """Render templates/TEMPLATE.md.jinja with these variables."""
    return _environment().get_template(f"{template}.md.jinja").render(facts)


def printable(text: str) -> str:
    """Replace the control characters that could steer the terminal of whoever prints the card."""
    return _CONTROLS.sub("?", text)


def escape_markdown(value: object) -> str:
    """Return a value as one line of text that cannot act as Markdown or HTML."""
    line = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>&|#!~$]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])", lambda mark: f"&#{ord(mark[0])};", line)


def _one_line(value: object) -> str:
    """Join a value's lines, so that the value cannot end the code block around it."""
    return re.sub(r"[\r\n]+", " ", str(value))


def _fenced(text: str) -> str:
    """Return a text as a code block that nothing in the text can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def format_size(size: int) -> str:
    """Format a number of bytes in decimal units, such as "1.25 GB"."""
    return _with_unit(size, ((1e9, " GB"), (1e6, " MB"), (1e3, " kB"))) or f"{size} B"


def _format_count(count: int) -> str:
    """Format a count in billions or millions, such as "8.03 B"."""
    return _with_unit(count, ((1e9, " B"), (1e6, " M"))) or f"{count:,}"


def _with_unit(number: int, units: tuple[tuple[float, str], ...]) -> str | None:
    return next((f"{number / scale:.2f}{unit}" for scale, unit in units if number >= scale), None)
