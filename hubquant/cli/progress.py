"""Progress on standard error: a live bar on a terminal, and plain lines in a log."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from textwrap import TextWrapper

from rich.console import Console
from rich.text import Text

from hubquant.progress import Progress
from hubquant.text import format_duration, format_size, printable

_SECONDS_BETWEEN_LINES = 10.0


def make_console(stderr: bool = False) -> Console:
    """Names from a source must not act as markup, and a wrapped command cannot be copied."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def wrapped(text: str, console: Console, taken: int = 0) -> str:
    """Breaks lines between words, where a terminal would break them anywhere. A log keeps its lines whole.

    So many columns of the first line are `taken`.
    """
    if not console.is_terminal:
        return text
    wrapper = TextWrapper(console.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, (" " * taken + text).split("\n")))[taken:]


def _indented(message: str) -> str:
    """Indents later lines, so that a line break in a source's name cannot pass for a line of ours."""
    return re.sub(r"\n(?! )", "\n  ", printable(message))


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self.console = make_console(stderr=True)

    def say(self, message: str) -> None:
        self.console.print(wrapped(printable(message), self.console))

    def warn(self, message: str) -> None:
        self._labelled("warning: ", "yellow", message)

    def error(self, message: str) -> None:
        self._labelled("error: ", "bold red", message)

    def _labelled(self, label: str, style: str, message: str) -> None:
        """A message that ends in a command to copy is not wrapped."""
        text = _indented(message)
        is_prose = not re.search(r"\b[Rr]un: ", text)
        self.console.print(Text.assemble((label, style), wrapped(text, self.console, len(label)) if is_prose else text))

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
