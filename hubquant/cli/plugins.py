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
    """Show which plugin provides each model type, preset and hook."""
    from hubquant.registry import load_plugins

    rows = load_plugins(TerminalProgress()).describe()
    display.as_json({"plugins": rows}) if as_json else _show(rows)


def _show(described: Iterable[Mapping[str, Any]]) -> None:
    def provides(plugin: Mapping[str, Any]) -> str:
        def listed(won: str, lost: str) -> str:
            return ", ".join([*plugin[won], *(f"{name} (overridden by {by})" for name, by in plugin[lost].items())])

        presets = listed("presets", "overridden_presets")
        steps = [hook.replace("_", " ") for hook in plugin["hooks"] if hook not in ("architectures", "presets")]
        lines = (listed("model_types", "overridden"), presets and f"presets: {presets}", ", ".join(steps))
        return "\n".join(filter(None, lines))

    rows = ((plugin["name"], f"{plugin['package']} {plugin['version']}", provides(plugin)) for plugin in described)
    display.table(("plugin", "package", "provides"), rows)
