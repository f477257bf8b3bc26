"""Progress on standard error: a live bar on a terminal, and plain lines in a log."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from hubquant.progress import Progress
from hubquant.text import format_duration, format_size, printable

_SECONDS_BETWEEN_LINES = 10.0


def make_console(stderr: bool = False) -> Console:
    """Names from a source must not act as markup, and a wrapped command cannot be copied."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _indented(message: str) -> str:
    """Indents later lines, so that a line break in a source's name cannot pass for a line of ours."""
    return re.sub(r"\n(?! )", "\n  ", printable(message))


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self.console = make_console(stderr=True)

    def say(self, message: str) -> None:
        self.console.print(printable(message))

    def warn(self, message: str) -> None:
        self.console.print(Text.assemble(("warning: ", "yellow"), _indented(message)))

    def error(self, message: str) -> None:
        self.console.print(Text.assemble(("error: ", "bold red"), _indented(message)))

    @contextmanager
    def stage(self, title: str, total: int, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
        with (self._bar if sys.stderr.isatty() else self._lines)(printable(title), total, unit) as advance:
            yield advance

    @contextmanager
    def _bar(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        from rich import progress

        in_bytes = (progress.DownloadColumn(), progress.TransferSpeedColumn())
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            *(in_bytes if unit == "bytes" else (progress.MofNCompleteColumn(), progress.TextColumn(unit))),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with progress.Progress(*columns, console=Console(stderr=True), speed_estimate_period=3600) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)

    @contextmanager
    def _lines(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        started = shown = time.monotonic()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done, shown
            done += amount
            if done and (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
                shown, rate = now, done / (now - started)
                state = f"{done / total:.0%}, {format_size(rate)}/s" if unit == "bytes" else f"{done} of {total} {unit}"
                self.say(f"{title}: {state}, {format_duration((total - done) / rate)} left")

        self.say(f"{title}: {format_size(total) if unit == 'bytes' else f'{total} {unit}'} to go")
        yield advance
        self.say(f"{title}: done in {time.monotonic() - started:.1f} s")
