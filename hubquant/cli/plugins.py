"""The `plugins` commands."""

from collections.abc import Iterable, Mapping
from typing import Any

import typer

from hubquant.cli import display
from hubquant.cli import options as opt
from hubquant.cli.progress import TerminalProgress

app = typer.Typer(invoke_without_command=True)


@app.callback()
def plugins(context: typer.Context, as_json: opt.Json = False) -> None:
    """Show the installed plugins."""
    if not context.invoked_subcommand:
        list_plugins(as_json)


@app.command("list")
def list_plugins(as_json: opt.Json = False) -> None:
    """Show which plugin provides each model type."""
    from hubquant.registry import load_plugins

    registry = load_plugins()
    for failure in registry.failures:
        TerminalProgress().warn(failure)
    rows = registry.describe()
    display.as_json({"plugins": rows}) if as_json else _show(rows)


def _show(described: Iterable[Mapping[str, Any]]) -> None:
    def types(plugin: Mapping[str, Any]) -> str:
        lost = [f"{kind} (overridden by {winner})" for kind, winner in plugin["overridden"].items()]
        return ", ".join([*plugin["model_types"], *lost])

    rows = ((plugin["name"], f"{plugin['package']} {plugin['version']}", types(plugin)) for plugin in described)
    display.table(("plugin", "package", "model types"), rows)
