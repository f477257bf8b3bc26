"""What people and scripts see: the terminal, the card, plugins and the Python API."""

import json
import os
import pty
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import hubquant
from support.tiny import rewrite


def test_plan_shows_roles_a_bit_map_both_figures_and_the_needs(tiny, cli):
    source = tiny("qwen3_5_moe")
    report, text = hubquant.plan(source, preset="2.5bpw"), cli("plan", source, "--preset", "2.5bpw").out
    assert f"{report.bpw:.3f} bpw, {report.disk_bpw:.3f} on disk" in text
    assert f"{report.weight_bytes:,} bytes" in text
    assert all(word in text for word in ("routed expert", "vision", "Drafter", "Memory", "Disk"))
    row = next(line for line in text.splitlines() if ".mlp.switch_mlp.down_proj" in line).split()[1]
    name = "language_model.model.layers.{}.mlp.switch_mlp.down_proj"
    assert row == "".join(str(report.modules[name.format(layer)]["bits"]) for layer in range(4))


def test_json_is_alone_on_standard_output_and_a_log_gets_plain_lines(tiny, cli):
    outcome = cli("convert", tiny(), "--json")
    assert outcome.json["output"] == "tiny-4bit-mlx"
    assert outcome.json["verification"]["ok"]
    assert "Quantizing tiny: done" in outcome.err
    assert "\x1b" not in outcome.err
    assert "\r" not in outcome.err
    assert json.loads(cli("convert", "./absent", "--json").out)["ok"] is False


def test_a_terminal_gets_a_bar_with_a_rate(tiny):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "hubquant", "convert", tiny()]
    done = subprocess.run(command, stderr=theirs, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 1 << 16).decode()
    assert "━" in shown
    assert "B/s" in shown or "?" in shown
    assert b"mlx_lm.generate --model tiny-4bit-mlx" in done.stdout
    assert b"hubquant push tiny-4bit-mlx" in done.stdout


def test_debug_adds_the_traceback_wherever_it_stands(cli):
    assert "Traceback" in cli("--debug", "plan", "./absent").err
    assert "Traceback" in cli("plan", "./absent", "--debug").err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--backend cuda", "auto, cpu, torch, mlx"),
        ("--device cuda:99", "--device"),
        ("--threads 0", "1 or more"),
        ("--max-memory 10MB", "at least"),
        ("--repo me/x", "--push"),
    ],
)
def test_an_impossible_setting_is_refused(tiny, cli, arguments, words):
    cli("convert", tiny(), *arguments.split()).refused(words)


def test_a_misspelt_keyword_is_not_ignored(tiny):
    with pytest.raises(TypeError, match="groupsize"):
        hubquant.plan(tiny(), groupsize=32)


def test_the_cpu_backend_imports_neither_torch_nor_mlx(tiny):
    script = "import sys, hubquant; hubquant.convert(sys.argv[1], backend='cpu'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, tiny()], capture_output=True, text=True).stdout.split()
    assert "numpy" in modules
    assert not {"torch", "mlx", "transformers", "huggingface_hub"} & set(modules)


def test_text_from_the_source_stays_text_on_the_card(tiny):
    attack = "<img src=x> [a](https://x) {{ 6*7 }}\n```\n# big"
    source = tiny(name="<b>[x](y)")
    (source / "README.md").write_text(
        f"---\nlicense: other\nlicense_name: {json.dumps(attack + chr(10) + '---')}\n---\n"
    )
    rewrite(source, lambda tensors: tensors.update({attack: torch.ones(1)}))
    card = ModelCard.load(hubquant.convert(source, output="out", drop=["<img*"]).output / "README.md")
    html = MarkdownIt().render(card.text)
    assert not any(mark in html for mark in ("<img", "<b>", "<a ", "<h1>big", " 42"))
    assert "&lt;img src=x&gt;" in html
    assert card.data.license_name.startswith(attack)
    assert card.data.base_model is None  # A folder's name is no Hub id.


def test_the_card_says_what_the_copy_can_still_do(tiny):
    source = tiny("qwen3_5")
    whole = ModelCard.load(hubquant.convert(source, output="a").output / "README.md")
    text_only = ModelCard.load(hubquant.convert(source, output="b", drop=["vision", "mtp"]).output / "README.md")
    assert (whole.data.pipeline_tag, text_only.data.pipeline_tag) == ("image-text-to-text", "text-generation")
    assert "--image" in whole.text
    assert "--draft-model" in whole.text
    assert "--image" not in text_only.text
    assert "--draft-model" not in text_only.text


def test_the_version_is_shown_and_the_shell_completes_flags(cli, monkeypatch):
    assert cli("--version").out == f"hubquant {version('hubquant')}\n"
    for name, value in {
        "_HUBQUANT_COMPLETE": "complete_bash",
        "COMP_WORDS": "hubquant convert --max",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert cli().out.split() == ["--max-memory", "--max-disk"]


def test_apple_silicon_gets_the_cpu_backend_too(tiny, monkeypatch):
    source = tiny()
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert json.loads((hubquant.convert(source).output / "hubquant.json").read_text())["settings"]["backend"] == "cpu"


def test_a_device_that_nothing_uses_is_pointed_out(tiny, cli):
    assert "--device has no effect" in cli("convert", tiny(), "--backend", "cpu", "--device", "cuda:0").err
