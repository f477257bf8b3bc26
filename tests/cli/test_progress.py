"""The line of a stage, on a terminal and in a log."""

import io
import re
import sys
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

import hubquant
from hubquant.terminal_progress import TerminalProgress

LONG = "Quantizing and uploading an-organisation/A-Model-With-A-Very-Long-Name-30B-A3B-Instruct-2507"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;]*m", "", self.getvalue())

    def screen(self):
        """Return the lines as they show, when each carriage return has let text overwrite the text before it."""
        lines = []
        for line in self.text.split("\n"):
            shown = ""
            for part in line.split("\r"):
                shown = part + shown[len(part) :]
            lines.append(shown.rstrip())
        return lines


def open_terminal(patch, columns=80, term="xterm"):
    """Return a terminal that stands for standard error, and a list whose one item is the time."""
    terminal, clock = Terminal(), [0.0]
    patch.setattr(sys, "stderr", terminal)
    patch.setenv("COLUMNS", str(columns))
    patch.setenv("TERM", term)
    patch.setattr("hubquant.terminal_progress.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    return terminal, clock


def test_a_stage_is_one_line_with_its_rate_and_the_time_left(monkeypatch):
    terminal, clock = open_terminal(monkeypatch)
    progress = TerminalProgress()
    with progress.stage(LONG, 10**10) as advance:
        clock[0] = 100
        advance(25 * 10**8)
        progress.warn("Look.")
        warning, line = terminal.screen()
        assert warning == "warning: Look."
        assert re.fullmatch("Quantizing and uploading an-.*… ━━─{6} 25%, 25.00 MB/s, 5 min left", line)
        with progress.stage("Calibrating", 30, "layers") as advance_layers:
            clock[0] = 148
            advance_layers(4)
            assert terminal.screen()[-1].endswith(" 4/30, 12 s/layer, 5 min left")
            advance_layers(26)
        clock[0] = 200
        advance(75 * 10**8)
    _, inner, outer, rest = terminal.screen()
    assert (inner, rest) == ("Calibrating: 30 layers in 48 s, 1.6 s/layer", "")
    assert outer.endswith("…: 10.00 GB in 3 min, 50.00 MB/s")


def test_a_quick_layer_is_timed_in_milliseconds(monkeypatch):
    terminal, clock = open_terminal(monkeypatch)
    with TerminalProgress().stage("Calibrating", 30, "layers") as advance:
        clock[0] = 1.2
        advance(30)
    assert terminal.screen()[0] == "Calibrating: 30 layers in 1.2 s, 40 ms/layer"


@given(st.text(max_size=120), st.integers(40, 200), st.integers(0, 10**13), st.floats(0, 1e6), st.floats(0, 1.1))
def test_no_line_of_a_stage_wraps(title, columns, total, seconds, share):
    with pytest.MonkeyPatch.context() as patch:
        terminal, clock = open_terminal(patch, columns)
        with TerminalProgress().stage(title, total) as advance:
            clock[0] = seconds
            advance(int(total * share))
    assert terminal.text.count("\n") == 1
    assert max(map(cell_len, re.split("[\r\n]", terminal.text))) < columns


def test_a_stage_that_fails_ends_its_line(monkeypatch):
    terminal, _ = open_terminal(monkeypatch)

    def interrupted():
        with TerminalProgress().stage("Verifying", 10) as advance:
            advance(4)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert terminal.screen() == ["Verifying: stopped at 40%", ""]


def test_a_dumb_terminal_gets_the_lines_of_a_log(monkeypatch):
    terminal, clock = open_terminal(monkeypatch, term="dumb")
    with TerminalProgress().stage("Verifying", 4000) as advance:
        for clock[0] in (5, 10, 15, 16):
            advance(1000)
    assert terminal.text.splitlines() == [
        "Verifying: 4.00 kB to go",
        "Verifying: 50%, 200 B/s, 10 s left",
        "Verifying: 4.00 kB in 16 s, 250 B/s",
    ]


def test_downloads_share_a_stage_that_counts_each_byte_once(hub, tiny):
    class Counter(hubquant.Progress):
        def say(self, message):
            assert "Downloading" not in message

        @contextmanager
        def stage(self, title, total, unit="bytes"):
            stages.append((title, total, amounts := []))
            yield amounts.append

    stages, source = [], tiny(shards=3)
    hub.add_repo("org/model", source)
    hubquant.plan("org/model")
    hub.before = lambda method, path: method == "HEAD" and path.endswith("3.safetensors") and hub.cut(path)
    hubquant.convert("org/model", progress=Counter())
    _, (title, total, amounts) = (stage for stage in stages if stage[0].startswith("Downloading"))
    assert title == "Downloading org/model (3 files)"
    assert sum(amounts) == total == sum(path.stat().st_size for path in source.glob("*.safetensors"))
