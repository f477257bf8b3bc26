"""Writes the tables of flags in docs/reference/commands.md, from the Typer app and the table of options.

Run it with `make reference`. The page's text above `MARK` is written by hand, and is kept.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import hubquant
from hubquant.cli.app import app
from hubquant.options import OPTIONS

PAGE = Path(__file__).parents[1] / "docs/reference/commands.md"
MARK = "<!-- `make reference` generates the rest of this page from the commands' help texts. -->"
PYTHON_SPELLINGS = {"no_eval": "eval=False", "public": "private=False", "as_json": ".to_dict()"}
MIRROR_SPELLINGS = {"preset": "presets", "no_eval": "eval = false", "repo": "repo", "private": "private"}
# The parts of a help text that Markdown would misread, or that a reader would type.
CODE = re.compile(r"`[^`]+`|'\*\S+'|\{\{ \w+ \}\}|--\w[\w-]*")


def generate(page: str) -> str:
    """Return the page with everything below `MARK` generated again."""
    blocks = describe_command(typer.main.get_command(app), "hubquant", {})
    return "\n\n".join([page.partition(MARK)[0].rstrip(), MARK, *blocks]) + "\n"


def describe_command(command: Any, name: str, flags_of_convert: dict[str, str]) -> Iterator[str]:
    """Yield the Markdown blocks of a command, and then those of its subcommands."""
    function = getattr(hubquant, command.callback.__name__, None)
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    flags = [parameter for parameter in command.params if parameter.param_type_name == "option"]

    yield f"## {name}"
    yield as_markdown(command.help) + (f" In Python, call `hubquant.{function.__name__}`." if function else "")
    usage = " ".join([name, *(argument.metavar for argument in arguments), "[FLAGS]"])
    yield f"```text\n{usage}\n```"
    yield from (f"`{argument.metavar}`: {as_markdown(argument.help)}" for argument in arguments)

    if name == "hubquant plan":  # Nearly all of its flags are those of `convert`.
        shared = [flag for flag in flags if flags_of_convert.get(flag.name) == flag.help]
        flags = [flag for flag in flags if flag not in shared]
        yield f"It takes these flags of [`convert`](#hubquant-convert): {', '.join(f'`{f.opts[0]}`' for f in shared)}."
    elif name == "hubquant convert":
        flags_of_convert.update({flag.name: flag.help for flag in flags})

    panels = defaultdict(list)
    for flag in flags:
        panels[flag.rich_help_panel or "Options" if name == "hubquant convert" else None].append(flag)
    for panel, members in panels.items():
        if panel:
            yield f"### {panel}"
        yield flag_table(members, function)
    if command.epilog:
        yield "\n".join(["```text", *command.epilog.split("\n\n")[1:], "```"])

    for word, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(subcommand, f"{name} {word}", flags_of_convert)


def flag_table(flags: list[Any], function: Any) -> str:
    """Return a table of flags, without the columns that are empty for all of them."""
    keywords = inspect.signature(function).parameters if function else {}
    columns = defaultdict(list)
    for flag in flags:
        default = f" Default: {flag.default}." if flag.show_default and flag.default else ""
        keyword = flag.name if flag.name in keywords else function and PYTHON_SPELLINGS[flag.name]
        columns["Flag"].append(f"`{' '.join(filter(None, [', '.join(flag.opts), flag.metavar]))}`")
        columns["Meaning"].append(as_markdown(flag.help) + default)
        columns["Python"].append(f"`{keyword}`" if keyword else "")
        columns["Mirror key"].append(mirror_key(flag.name) if function is hubquant.convert else "")
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    rows = [filled.keys(), ["---"] * len(filled), *zip(*filled.values(), strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def mirror_key(keyword: str) -> str:
    """Return how a mirror's config spells a flag of `convert`, or "" if it has no such key."""
    if keyword in MIRROR_SPELLINGS:
        return f"`{MIRROR_SPELLINGS[keyword]}`"
    scope = OPTIONS[keyword].mirror if keyword in OPTIONS else None
    return {"all": f"`{keyword}`", "model": f"`{keyword}`, in `[[model]]` only", None: ""}[scope]


def as_markdown(text: str) -> str:
    return CODE.sub(lambda match: f"`{match[0].strip('`')}`", text)


if __name__ == "__main__":
    PAGE.write_text(generate(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
