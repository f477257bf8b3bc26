"""Progress on standard error: a live bar on a terminal, and plain lines in a log."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from hubquant.progress import Progress
from hubquant.values.text import format_size

_SECONDS_BETWEEN_LINES = 10.0


def make_console(stderr: bool = False) -> Console:
    """Names from a source must not act as markup, and a wrapped command cannot be copied."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Without the control characters by which a name from a source could steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self.console = make_console(stderr=True)

    def say(self, message: str) -> None:
        self.console.print(printable(message))

    def warn(self, message: str) -> None:
        self.console.print(Text.assemble(("warning: ", "yellow"), printable(message)))

    def error(self, message: str) -> None:
        self.console.print(Text.assemble(("error: ", "bold red"), printable(message)))

    @contextmanager
    def stage(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        with (self._bar if sys.stderr.isatty() else self._lines)(printable(title), total) as advance:
            yield advance

    @contextmanager
    def _bar(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        from rich import progress

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with progress.Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)

    @contextmanager
    def _lines(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        started = shown = time.monotonic()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done, shown
            done += amount
            if done and (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
                shown, rate = now, done / (now - started)
                minutes, seconds = divmod(round((total - done) / rate), 60)
                self.say(f"{title}: {done / total:.0%}, {format_size(rate)}/s, {minutes} min {seconds} s left")

        self.say(f"{title}: {format_size(total)} to go")
        yield advance
        elapsed = time.monotonic() - started
        self.say(f"{title}: done in {elapsed:.1f} s, {format_size(total / max(elapsed, 1e-6))}/s")
