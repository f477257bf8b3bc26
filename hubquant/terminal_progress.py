"""Shows a run's messages and stages on standard error, for the command line and for `progress=True`."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from textwrap import TextWrapper
from threading import RLock

from rich.console import Console
from rich.text import Text

from hubquant.progress import Progress
from hubquant.text import format_duration, format_size, printable

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_FRAMES = 10.0, 0.1
_FIGURES_WIDTH = len("100%, 999.99 MB/s, 89 min left")  # Room is kept for the longest, so that the bar stays put.
_SHORTEST_TITLE, _SHORTEST_BAR, _LONGEST_BAR = 12, 8, 40


def make_console(stderr: bool = False) -> Console:
    """Return a console that prints text as it is.

    Markup is off, because names come from untrusted sources. Wrapping is off, so that commands can be copied.
    """
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False)


def wrap(text: str, console: Console, label_length: int = 0) -> str:
    """Break lines between words, leaving room for a label on the first line. Lines for a log stay whole."""
    if not console.is_terminal:
        return text
    wrapper = TextWrapper(console.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    lines = (" " * label_length + text).split("\n")
    return "\n".join(map(wrapper.fill, lines))[label_length:]


@dataclass(eq=False)
class _Stage:
    """A stage that has done `done` of its `total` bytes or layers. The times are those of `time.monotonic`."""

    title: str
    total: int
    unit: str
    started: float
    last_shown: float
    done: int = 0

    @property
    def share(self) -> float:
        return min(self.done / self.total, 1) if self.total else 1

    @property
    def amount(self) -> str:
        return format_size(self.total) if self.unit == "bytes" else f"{self.total} {self.unit}"

    def figures(self) -> str:
        """Return how far the stage is, its rate and the time left."""
        if not self.done:
            return f"{self.amount} to go"
        state = f"{int(100 * self.share)}%" if self.unit == "bytes" else f"{self.done}/{self.total}"
        left = format_duration((self.total - self.done) * self._seconds() / self.done)
        return f"{state}, {self._rate()}, {left} left"

    def outcome(self) -> str:
        """Return what the finished stage took."""
        took = f"{self.amount} in {_format_seconds(self._seconds())}"
        return f"{took}, {self._rate()}" if self.done else took

    def _seconds(self) -> float:
        return max(time.monotonic() - self.started, 1e-6)

    def _rate(self) -> str:
        if self.unit == "bytes":
            return f"{format_size(self.done / self._seconds())}/s"
        seconds = self._seconds() / self.done
        each = f"{1000 * seconds:.0f} ms" if seconds < 0.1 else _format_seconds(seconds)
        return f"{each}/{self.unit.removesuffix('s')}"


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else format_duration(seconds)


class TerminalProgress(Progress):
    """Progress on standard error. A stage is one line that is redrawn, or in a log a line every few seconds.

    rich's live display is not used. It replaces `sys.stderr` while it runs, which two threads cannot both do, and in a
    notebook it needs widgets. `warned` has the warnings that were shown.
    """

    def __init__(self) -> None:
        self.console = make_console(stderr=True)
        self.shows_bars = (sys.stderr.isatty() and not self.console.is_dumb_terminal) or Console().is_jupyter
        self.warned: set[str] = set()
        self._stages: list[_Stage] = []  # The innermost is last, and is the one that is drawn.
        self._drawn_length = 0
        self._lock = RLock()

    def say(self, message: str) -> None:
        self._print(Text(wrap(printable(message), self.console)))

    def warn(self, message: str) -> None:
        self.warned.add(message)
        self._print_labelled("warning: ", "yellow", message)

    def error(self, message: str) -> None:
        self._print_labelled("error: ", "bold red", message)

    @contextmanager
    def stage(self, title: str, total: int, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
        now = time.monotonic()
        stage = _Stage(printable(title).replace("\n", "?"), total, unit, now, now)
        pause = _SECONDS_BETWEEN_FRAMES if self.shows_bars else _SECONDS_BETWEEN_LINES

        def show() -> None:
            if self.shows_bars:
                self._draw()
            else:
                self.say(f"{stage.title}: {stage.figures()}")

        def advance(amount: int) -> None:
            stage.done += amount
            if stage.done and (now := time.monotonic()) - stage.last_shown >= pause:
                stage.last_shown = now
                show()

        self._stages.append(stage)
        ending = None
        try:
            show()
            yield advance
            ending = stage.outcome()
        finally:
            self._stages.remove(stage)
            if self.shows_bars:
                ending = ending or f"stopped at {int(100 * stage.share)}%"
                self._print(self._shortened(stage.title, self.console.width - len(ending) - 3) + f": {ending}")
            elif ending:
                self.say(f"{stage.title}: {ending}")

    def _print_labelled(self, label: str, style: str, message: str) -> None:
        # Later lines are indented, so that a line break in a source's name cannot fake a line of hubquant's.
        text = re.sub(r"\n(?! )", "\n  ", printable(message))
        ends_in_command = re.search(r"\b[Rr]un: ", text)
        if not ends_in_command:  # A wrapped command could not be copied.
            text = wrap(text, self.console, len(label))
        self._print(Text.assemble((label, style), text))

    def _print(self, text: Text) -> None:
        """Print a line that stays, above the line of the running stage."""
        with self._lock:
            if self._drawn_length:
                # A notebook knows no escape that erases a line. The terminal's echo of Ctrl-C takes two more cells.
                self.console.file.write(f"\r{' ' * min(self._drawn_length + 2, self.console.width - 1)}\r")
                self._drawn_length = 0
            self.console.print(text)
            self._draw()

    def _draw(self) -> None:
        with self._lock:
            if self.shows_bars and self._stages:
                line = self._stage_line(self._stages[-1])
                self.console.file.write("\r")
                self.console.print(line, end="")
                self._drawn_length = line.cell_len

    def _stage_line(self, stage: _Stage) -> Text:
        """Return a stage's title, bar and figures. Where room is short, the title is cut and then the bar left out."""
        width = self.console.width - 3  # Some terminals wrap at the last cell, and the echo of Ctrl-C takes two.
        figures = stage.figures().ljust(_FIGURES_WIDTH + 3 * (stage.unit != "bytes"))
        room = width - len(figures) - 2
        has_bar = room >= _SHORTEST_TITLE + _SHORTEST_BAR
        line = self._shortened(stage.title, room - _SHORTEST_BAR if has_bar else room + 1)
        if has_bar:
            cells = min(room - line.cell_len, _LONGEST_BAR)
            filled, (full, empty) = int(cells * stage.share), "#-" if self.console.options.ascii_only else "━─"
            line += Text.assemble(" ", (full * filled, "green"), (empty * (cells - filled), "dim"))
        line.append(f" {figures}")
        line.truncate(max(width, 1), overflow="crop", pad=True)
        return line

    def _shortened(self, title: str, width: int) -> Text:
        text = Text(title)
        text.truncate(max(width, 1), overflow="crop" if self.console.options.ascii_only else "ellipsis")
        return text
