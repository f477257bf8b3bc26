"""Lines, tables and JSON on standard output. Progress goes to standard error, in `hubquant/terminal_progress.py`."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.table import Table

from hubquant.terminal_progress import make_console, wrap
from hubquant.text import printable


def print_line(text: str = "", style: str = "") -> None:
    """Print a line, wrapped between words. An indented line is a command or a row, and is not wrapped."""
    console, safe_text = make_console(), printable(text)
    console.print(safe_text if text.startswith("  ") else wrap(safe_text, console), style=style)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. A column whose heading ends in `>` is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading.rstrip(">"), justify="right" if heading.endswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    make_console().print(table, soft_wrap=False)


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2))
