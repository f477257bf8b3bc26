"""The `plugins` commands."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from hubquant.cli import flags
from hubquant.cli.flags import Command, Group
from hubquant.cli.terminal import print_json, print_line, print_table
from hubquant.errors import InputError
from hubquant.terminal_progress import TerminalProgress

app = typer.Typer(cls=Group, invoke_without_command=True)
_CHECK_STYLES = {"passed": "green", "failed": "bold red", "not checked": "yellow"}

Name = Annotated[
    str, typer.Argument(help="The model family's name. The package is written to ./hubquant-NAME.", metavar="NAME")
]
From = Annotated[
    str | None, typer.Option("--from", metavar="SOURCE", help="Draft the table of tensors from this model's headers.")
]
Only = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CHECK",
        help="Run only this check: tensors, presets, conversion, or a runtime such as mlx-lm. Repeatable.",
    ),
]
Shrink = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Set a value in the tiny test model's config. Repeatable.")
]


@app.callback()
def root(context: typer.Context, as_json: flags.Json = False) -> None:
    """List, write and check plugins."""
    if not context.invoked_subcommand:
        list_plugins(as_json)


@app.command("list", cls=Command)
def list_plugins(as_json: flags.Json = False) -> None:
    """Show which plugin provides each model type, format, method, preset and hook."""
    from hubquant.registry import load_plugins

    plugins = load_plugins(TerminalProgress()).describe()
    if as_json:
        print_json({"plugins": plugins})
    else:
        rows = ((plugin["name"], f"{plugin['package']} {plugin['version']}", _provided(plugin)) for plugin in plugins)
        print_table(("plugin", "package", "provides"), rows)


@app.command(cls=Command)
def new(name: Name, source: From = None) -> None:
    """Write an installable package for a new architecture, with its tests."""
    from hubquant.plugin_tools.scaffold import new_plugin

    folder, guesses = new_plugin(name, source, Path())
    print_line(f"Wrote {folder}", "bold green")
    if guesses:
        print_line(f"Its table has {guesses} guesses, each under a comment that begins with GUESS.")
    print_line("\nNext:", "bold")
    print_line(f"  pip install -e ./{folder}")
    print_line(f"  hubquant plugins check {shlex.quote(source or f'{folder}/tests/example')}")


@app.command(cls=Command)
def check(
    source: flags.Source,
    only: Only = None,
    shrink: Shrink = None,
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Check a plugin against a model's headers, then run a tiny random version of the model in the real runtimes."""
    from hubquant.plugin_tools.checks import open_checks

    overrides = dict(map(_parse_shrink, shrink or ()))
    plugin, checks = open_checks(source, revision, only or (), overrides, TerminalProgress())
    results = []
    if not as_json:
        print_line(f"Checking {source} with the plugin {plugin.name} of {plugin.package} {plugin.version}\n", "bold")
    for result in checks:
        results.append(result)
        if not as_json:
            print_line(f"{result.status:<12}{result.name}: {result.detail}", _CHECK_STYLES[result.status])
    counts = {status: sum(result.status == status for result in results) for status in _CHECK_STYLES}
    if as_json:
        details = {"plugin": plugin.name, "package": plugin.package, "checks": [asdict(result) for result in results]}
        print_json({"ok": not counts["failed"], "complete": not counts["not checked"], **details})
    else:
        print_line("\n" + ", ".join(f"{count} {status}" for status, count in counts.items() if count), "bold")
    if counts["failed"]:
        raise typer.Exit(1)


def _parse_shrink(text: str) -> tuple[str, Any]:
    """Return the config key and the value of a `--shrink KEY=VALUE`."""
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except ValueError:
        raise InputError(f"--shrink {text!r} is not KEY=VALUE with a JSON value. For example: head_dim=64.") from None


def _provided(plugin: Mapping[str, Any]) -> str:
    """Return a line for each kind of thing that a plugin provides."""
    lines = [_list_names(plugin["model_types"], plugin["overridden"])]
    if presets := _list_names(plugin["presets"], plugin["overridden_presets"]):
        lines.append(f"presets: {presets}")
    lines += [f"{kind}: {', '.join(plugin[kind])}" for kind in ("formats", "methods") if plugin[kind]]
    hooks = [
        hook.replace("_", " ")
        for hook in plugin["hooks"]
        if hook in ("card_sections", "after_conversion", "after_mirror")
    ]
    lines.append(", ".join(hooks))
    return "\n".join(filter(None, lines))


def _list_names(names: Iterable[str], overridden: Mapping[str, str]) -> str:
    return ", ".join([*names, *(f"{name} (overridden by {winner})" for name, winner in overridden.items())])
