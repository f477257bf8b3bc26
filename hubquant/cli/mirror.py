"""The `mirror` command."""

from typing import Annotated

import typer

import hubquant
from hubquant.cli import display
from hubquant.cli import options as opt
from hubquant.cli.progress import TerminalProgress, printable
from hubquant.values.mirror_report import MirrorReport
from hubquant.values.text import format_duration

Config = Annotated[str, typer.Argument(help="A TOML file with the models to mirror.", metavar="CONFIG.toml")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and write nothing.")]
MaxModels = Annotated[int | None, opt._option("Budget", "N", "Work on at most this many sources.")]
MaxTime = Annotated[str | None, opt._option("Budget", "TIME", "Pause at the first shard after this, such as 5h.")]


def mirror(
    config: Config,
    dry_run: DryRun = False,
    as_json: opt.Json = False,
    max_models: MaxModels = None,
    max_time: MaxTime = None,
    backend: opt.Backend = "auto",
    device: opt.Device = None,
    threads: opt.Threads = None,
    max_memory: opt.MaxMemory = None,
    max_disk: opt.MaxDisk = None,
    ray: opt.Ray = None,
) -> None:
    """Keep quantized copies of Hub models up to date. Made to run on a schedule."""
    report = hubquant.mirror(
        config,
        dry_run=dry_run,
        max_models=max_models,
        max_time=max_time,
        ray=ray,
        backend=backend,
        device=device,
        threads=threads,
        max_memory=max_memory,
        max_disk=max_disk,
        progress=TerminalProgress(),
    )
    display.as_json(report.to_dict()) if as_json else _show(report)
    if not report.ok:
        raise typer.Exit(1)  # The summary is the output, so `main` must add no JSON of its own to this status.


def _show(report: MirrorReport) -> None:
    rows = [(each.source, each.repo or "", each.status, printable(each.reason)) for each in report.results]
    if rows:
        display.table(("source", "repo", "status", "reason"), rows)
    counts = ", ".join(f"{count} {status}" for status, count in report.counts.items()) or "No models"
    ending = " Nothing was written." * report.dry_run
    display.line(f"\n{counts}, in {format_duration(report.seconds)}.{ending}", "bold" if report.ok else "bold red")
