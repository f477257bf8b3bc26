"""`--method auto`: what it chooses, that it gives way to plain rounding, and that a resumed run keeps its choice."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hubquant
from hubquant.calibration import short_texts
from hubquant.calibration.memory_estimates import Workload
from hubquant.calibration.runner import Runner
from hubquant.pipeline import defaults
from hubquant.pipeline.preparing import prepare
from support.calibrating import prose
from support.outputs import read_json, weight_files
from support.tiny import rewrite

pytestmark = [pytest.mark.defaults, pytest.mark.slow]


class Listener(hubquant.Progress):
    def __init__(self):
        self.said, self.warned = [], []

    def say(self, message):
        self.said.append(message)

    def warn(self, message):
        self.warned.append(message)


def without_the_extra(patch):
    patch.setattr(defaults, "find_spec", lambda name: None)


def failing_at_layer(patch, number, error):
    layer = Runner.layer

    def load(runner, index, *arguments, **keywords):
        if index == number:
            raise error
        return layer(runner, index, *arguments, **keywords)

    patch.setattr(Runner, "layer", load)


def assert_rounded_plainly(source, reason, **options):
    progress = Listener()
    result = hubquant.convert(source, output="auto", progress=progress, **options)
    (line,) = [warning for warning in progress.warned if "Using plain rounding" in warning]
    assert reason in line
    assert "twice as much" in line
    assert "\n" not in line
    manifest = read_json("auto/hubquant.json")
    assert (result.plan.method, manifest["settings"]["method"], manifest["settings"]["asked_method"]) == (
        "rtn",
        "rtn",
        "auto",
    )
    assert "calibration" not in manifest["measurements"]
    assert (
        "Using plain rounding" not in Path("auto/hubquant.json").read_text()
    )  # The manifest is the same on any machine.
    assert weight_files("auto") == weight_files(hubquant.convert(source, method="rtn", output="plain").output)


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"preset": "2.5bpw"}, "gptq"),
        ({"preset": "4bit"}, "imatrix"),
        ({"preset": "6bit"}, "imatrix"),
        ({"format": "auto-round"}, "imatrix"),
        ({"preset": "Q4_K_M", "format": "gguf"}, "imatrix"),
        ({"preset": "8bit"}, "rtn"),
        ({"preset": "fp8", "format": "compressed-tensors"}, "rtn"),
    ],
)
def test_plan_names_the_method_that_convert_uses_and_the_widths_are_those_of_rtn(tiny, options, method):
    source, progress = tiny(), Listener()
    plan, result = hubquant.plan(source, **options), hubquant.convert(source, progress=progress, **options)
    assert (
        plan.method == result.plan.method == read_json(result.output / "hubquant.json")["settings"]["method"] == method
    )
    plain = hubquant.plan(source, method="rtn", **options)
    assert (result.plan.modules, result.plan.weight_bytes) == (plain.modules, plain.weight_bytes)
    assert not [warning for warning in progress.warned if "Using plain rounding" in warning]


@pytest.mark.parametrize(("kind", "preset"), [("llama", "4bit"), ("granitemoe", "4bit"), ("llama", "3bit")])
def test_the_default_loses_less_than_plain_rounding_and_the_cards_command_repeats_it(tiny, cli, kind, preset):
    source = tiny(kind)
    for name in ("input_layernorm", "post_attention_layernorm"):  # As in real models, some channels are far larger.
        rewrite(source, lambda tensors, name=name: tensors[f"model.layers.0.{name}.weight"][::16].mul_(6))
    auto, plain = (hubquant.convert(source, preset=preset, method=method, output=method) for method in ("auto", "rtn"))
    kl = [hubquant.evaluate(each.output, source=source, samples=4, seq_len=128).kl for each in (auto, plain)]
    assert kl[0] < 0.8 * kl[1]

    (command,) = [
        line for line in Path("auto/README.md").read_text().splitlines() if line.startswith("hubquant convert")
    ]
    assert f"--method {auto.plan.method}" in command
    shutil.rmtree(os.environ["HUBQUANT_CACHE"])
    assert cli("convert", source, *shlex.split(command)[3:], "-o", "again").status == 0
    assert weight_files("again") == weight_files("auto")


def test_the_light_install_rounds_plainly_and_imports_no_torch(tiny):
    script = "import sys; sys.modules.update(torch=None, transformers=None); from hubquant.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "convert", tiny(), "-o", "light"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Using plain rounding" in done.stderr
    assert "torch is not installed. Run: " in done.stderr
    assert "Method: rtn" in done.stdout


def test_planning_the_default_imports_no_torch(tiny):
    script = "import sys, hubquant; print(hubquant.plan(sys.argv[1]).method, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, tiny()], text=True).split() == ["imatrix", "False"]


def test_without_a_tokenizer_or_with_a_broken_one(tiny):
    source = tiny()
    for file in source.glob("*token*"):
        file.unlink()
    assert_rounded_plainly(source, "no tokenizer")
    (source / "tokenizer.json").write_text("{}")
    shutil.rmtree("auto")
    shutil.rmtree("plain")
    assert_rounded_plainly(source, "tokenizer did not load")


def test_with_too_little_memory(tiny):
    assert_rounded_plainly(tiny(), "--max-memory", max_memory="300MB")


def test_with_too_little_free_memory(tiny, monkeypatch):
    monkeypatch.setattr(defaults, "free_host_memory", lambda: 10**8)
    assert_rounded_plainly(tiny(), "is free")


def test_with_too_little_disk(tiny):
    source = tiny()
    assert_rounded_plainly(source, "of disk", max_disk=hubquant.plan(source, method="rtn").disk_bytes)


def test_a_disk_that_is_too_small_for_gptq_gets_imatrix(tiny):
    source = tiny()
    least = hubquant.plan(source, preset="3bit").disk_bytes
    assert hubquant.convert(source, preset="3bit", max_disk=least - 1).plan.method == "imatrix"


def test_a_chat_template_that_refuses_the_bundled_chats_is_no_obstacle(tiny):
    source = tiny()
    (source / "chat_template.jinja").write_text("{{ raise_exception('Content must be a list of parts') }}")
    assert hubquant.convert(source).plan.method == "imatrix"


def test_the_default_keeps_the_matrix_and_the_copy_that_the_user_asked_for(tiny, hub):
    source, options = tiny(), {"format": "gguf", "output": "out", "push": True, "repo": "me/out", "eval": False}
    Path("mine.txt").write_text(prose(0))
    hubquant.convert(source, method="imatrix", calibration="mine.txt", samples=2, seq_len=64, **options)
    matrix = Path(shutil.copy("out/imatrix.gguf", "mine.gguf")).read_bytes()
    hubquant.convert(source, preset="Q5_K_M", **options)
    assert Path("out/imatrix.gguf").read_bytes() == hub.files("me/out")["imatrix.gguf"] == matrix
    assert not [note for note in hubquant.verify("out").notes if "imatrix" in note]

    given = weight_files(hubquant.convert(source, imatrix="mine.gguf", output="mlx").output)
    hubquant.convert(source, output="mlx")
    assert weight_files("mlx.old") == given


def test_on_a_cpu_that_would_take_too_long(tiny, monkeypatch):
    monkeypatch.setattr(short_texts, "_SECONDS_ALWAYS_ALLOWED", 0)
    monkeypatch.setattr(short_texts, "_BYTES_PER_SECOND", 1e12)
    assert_rounded_plainly(tiny(), "longer than the source's download")


@pytest.mark.parametrize("error", [RuntimeError("no kernel for this"), ImportError("\nno such library"), MemoryError()])
def test_when_the_model_fails_midway(tiny, monkeypatch, error):
    source = tiny(num_hidden_layers=4, seed=len(str(error)) + 100)
    failing_at_layer(monkeypatch, 3, error)
    assert_rounded_plainly(source, str(error).strip() or "out of memory")


def test_one_failing_rung_of_a_ladder_falls_back_alone(tiny, monkeypatch):
    monkeypatch.setattr("hubquant.methods.gptq_solver.sweep", lambda *_, **__: 1 / 0)
    ladder = hubquant.convert(tiny(), preset="3bit,4bit")
    assert [rung.plan.method for rung in ladder.conversions] == ["imatrix", "imatrix"]
    assert "division by zero" in ladder.conversions[0].plan.notes[-1]


def test_what_the_user_asks_for_is_never_given_up(tiny, monkeypatch):
    source = tiny(seed=7)
    Path("mine.txt").write_text(prose(0))
    failing_at_layer(monkeypatch, 1, RuntimeError("no kernel for this"))
    for options in ({"method": "imatrix"}, {"calibration": "mine.txt"}, {"measure": True}):
        with pytest.raises(RuntimeError, match="no kernel"):
            hubquant.convert(source, samples=2, seq_len=32, **options)


def test_a_damaged_source_is_refused_without_a_second_try(tiny):
    source, progress = tiny(), Listener()
    rewrite(source, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][0].fill_(np.nan))
    with pytest.raises(hubquant.InputError, match="NaN"):
        hubquant.convert(source, progress=progress)
    assert not progress.warned


def test_the_default_takes_no_other_device_than_the_cpu_or_cuda_unless_asked(tiny, monkeypatch):
    import torch

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    progress = Listener()
    assert hubquant.convert(tiny(seed=11), progress=progress).plan.method == "imatrix"
    assert [line for line in progress.said if line.endswith("on cpu")]


@pytest.mark.parametrize("relayed", [False, True])
def test_a_resumed_run_keeps_its_calibration_or_stops_and_keeps_its_shards(tiny, hub, monkeypatch, relayed):
    source = tiny(num_hidden_layers=4, tied=False, seed=20 + relayed)
    options = {"shard_size": "120kB", "output": "out", "eval": False}
    options |= {"push": True, "repo": "me/out", "max_disk": "1GB"} if relayed else {}

    def finished_shards():
        files = hub.files("me/out", "hubquant-partial") if relayed else map(str, Path("out").rglob("*"))
        return sorted(file for file in files if file.endswith(".receipt"))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="unplugged"):
        failing_at_layer(patch, 3, OSError("unplugged"))
        hubquant.convert(source, **options)
    if relayed:
        shutil.rmtree("out", ignore_errors=True)
    shards = finished_shards()
    assert shards

    with monkeypatch.context() as patch, pytest.raises(hubquant.InputError, match=r"imatrix, and they are kept.*torch"):
        without_the_extra(patch)
        hubquant.convert(source, **options)
    assert finished_shards() == shards

    progress = Listener()
    assert hubquant.convert(source, progress=progress, **options).plan.method == "imatrix"
    assert [line for line in progress.said if line.startswith(f"Resuming: {len(shards)} of")]
    unbroken = weight_files(hubquant.convert(source, shard_size="120kB", output="unbroken").output)
    assert ({name: hub.files("me/out")[name] for name in unbroken} if relayed else weight_files("out")) == unbroken


def test_a_resumed_run_keeps_plain_rounding_although_it_could_calibrate_now(tiny, monkeypatch):
    source, options = tiny(), {"shard_size": "120kB", "output": "out"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        without_the_extra(patch)
        patch.setattr("hubquant.pipeline.execute.write_files", lambda *_: 1 / 0)
        hubquant.convert(source, **options)
    progress = Listener()
    assert hubquant.convert(source, progress=progress, **options).plan.method == "rtn"
    assert [line for line in progress.said if line.startswith("Resuming")]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    from support.tiny import write_tiny

    source = write_tiny(tmp_path_factory.mktemp("mixture"), "mixtral")
    return Workload(prepare(source, None, {}, hubquant.Progress()).inventory)


@given(seconds=st.lists(st.floats(0, 1), min_size=2, max_size=2))
@pytest.mark.parametrize(
    "rule", [short_texts.text_for_importances, short_texts.text_for_gptq, short_texts.text_for_measuring]
)
def test_more_time_never_gives_less_text(mixture, rule, seconds):
    less, more = (np.prod(rule(mixture, limit) or 0) for limit in sorted(seconds))
    assert less <= more <= np.prod(rule(mixture, float("inf")))
    assert rule(mixture, 0) is None
