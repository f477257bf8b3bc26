"""What the commands print: the plan, JSON, progress, tracebacks, the version and the help."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest

import hubquant


def test_plan_shows_roles_a_bit_map_both_figures_and_the_needs(tiny, cli):
    source = tiny("qwen3_5_moe")
    report, text = hubquant.plan(source, preset="2.5bpw"), cli("plan", source, "--preset", "2.5bpw").out
    assert f"{report.bpw:.3f} bits per weight ({report.disk_bpw:.3f} on disk)" in text
    assert f"{report.weight_bytes:,} bytes" in text
    assert all(word in text for word in ("routed expert", "vision", "Drafter", "Memory", "Disk"))
    row = next(line for line in text.splitlines() if ".mlp.switch_mlp.down_proj" in line).split()[1]
    name = "language_model.model.layers.{}.mlp.switch_mlp.down_proj"
    assert row == "".join(str(report.modules[name.format(layer)]["bits"]) for layer in range(4))


def test_json_is_alone_on_standard_output_and_a_log_gets_plain_lines(tiny, cli):
    outcome = cli("convert", tiny(), "--json")
    assert outcome.json["output"] == "tiny-4bit-mlx"
    assert outcome.json["verification"]["ok"]
    assert re.search(r"^Quantizing tiny: [\d.]+ kB in [\d.]+ s", outcome.err, re.MULTILINE)
    assert "\x1b" not in outcome.err
    assert "\r" not in outcome.err
    assert json.loads(cli("convert", "./absent", "--json").out)["ok"] is False


def read_until_closed(terminal):
    shown = b""
    with suppress(OSError):  # Linux reports a closed terminal as an error, and macOS as an empty read.
        while chunk := os.read(terminal, 1 << 16):
            shown += chunk
    os.close(terminal)
    return shown.decode()


def test_a_terminal_gets_a_bar_with_a_rate(tiny):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "hubquant", "convert", tiny(), "--method", "rtn"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.PIPE, env=environment) as process:
        os.close(theirs)
        shown, printed = read_until_closed(ours), process.stdout.read()
    assert "─" * 8 in shown
    assert shown.count("\n") == 1
    assert re.search(r"[1-9][\d.]* [kMG]?B/s", shown.splitlines()[-1]), shown
    assert b"mlx_lm.generate --model tiny-4bit-mlx" in printed
    assert b"hubquant push tiny-4bit-mlx" in printed


def test_debug_adds_the_traceback_wherever_it_stands(cli):
    assert "Traceback" in cli("--debug", "plan", "./absent").err
    assert "Traceback" in cli("plan", "./absent", "--debug").err


def test_the_version_is_shown_and_the_shell_completes_flags(cli, monkeypatch):
    assert cli("--version").out == f"hubquant {version('hubquant')}\n"
    for name, value in {
        "_HUBQUANT_COMPLETE": "complete_bash",
        "COMP_WORDS": "hubquant convert --max",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert cli().out.split() == ["--max-kl", "--max-memory", "--max-disk"]


@pytest.mark.parametrize("command", ["convert", "plan", "verify", "eval", "compare", "push", "mirror"])
def test_help_has_examples_and_whole_words_at_80_columns(command):
    def help_at(columns):
        words, settings = [sys.executable, "-m", "hubquant", command, "--help"], {"COLUMNS": str(columns)}
        return subprocess.run(words, env=os.environ | settings, capture_output=True, text=True).stdout

    narrow = help_at(80)
    assert f"hubquant {command} " in narrow.partition("Examples:")[2]
    assert "<" not in narrow
    assert {word for word in narrow.split() if "─" not in word} <= set(help_at(500).split())
