"""The `mirror` command."""

from typing import Annotated, Any

import typer

import hubquant
from hubquant.cli import display
from hubquant.cli import options as opt
from hubquant.cli.progress import TerminalProgress
from hubquant.records.mirror_report import MirrorReport
from hubquant.text import format_duration

Config = Annotated[str, typer.Argument(help="A TOML file with the models to mirror.", metavar="CONFIG.toml")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and write nothing.")]
MaxModels = Annotated[int | None, opt.option("Budget", "N", "Work on at most this many sources.")]
MaxTime = Annotated[str | None, opt.option("Budget", "TIME", "Pause at the first shard after this, such as 5h.")]

_STYLES = {
    "status": "bold",
    "converted": "green",
    "refreshed": "green",
    "skipped": "dim",
    "held-back": "yellow",
    "failed": "red",
}


@opt.passing(opt.MIRROR)
def mirror(
    config: Config,
    dry_run: DryRun = False,
    as_json: opt.Json = False,
    max_models: MaxModels = None,
    max_time: MaxTime = None,
    **resources: Any,
) -> None:
    """Keep quantized copies of Hub models up to date. Made to run on a schedule."""
    given = {key: value for key, value in resources.items() if value is not None}
    given |= {"max_models": max_models, "max_time": max_time}
    report = hubquant.mirror(config, dry_run=dry_run, progress=TerminalProgress(), **given)
    display.as_json(report.to_dict()) if as_json else _show(report)
    if not report.ok:
        raise typer.Exit(1)  # The summary is the output, so `main` must add no JSON of its own to this status.


def _show(report: MirrorReport) -> None:
    """Rows are never wrapped: the summary is mostly read in a log, where a folded name cannot be searched for."""
    rows = [("status", "source", "repo", "reason")]
    for each in report.results:
        repo = f"{each.repo}:{each.variant}" if each.variant else each.repo or ""
        rows.append((each.status, each.source, repo, " ".join(each.reason.split())))
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    for row in rows:
        display.line("   ".join(map(str.ljust, row, widths)).rstrip(), _STYLES.get(row[0], ""))
    counts = ", ".join(f"{count} {status}" for status, count in report.counts.items()) or "No models"
    ending = " Nothing was written." * report.dry_run
    display.line(f"\n{counts}, in {format_duration(report.seconds)}.{ending}", "bold" if report.ok else "bold red")
