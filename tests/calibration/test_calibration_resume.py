"""Calibration that was stopped, and calibration of a source that stays on the Hub."""

import json
import os
import shutil
from pathlib import Path

import pytest

import hubquant
from hubquant import Progress
from hubquant.calibration.loop import Calibration
from hubquant.calibration.outlet import Outlet
from hubquant.calibration.runner import Runner
from hubquant.pipeline.calibrating import (
    measure_costs,
    open_session,
    read_calibration_text,
    start_calibration,
    with_findings,
)
from hubquant.pipeline.evaluator import Evaluator
from hubquant.pipeline.preparing import prepare
from support.outputs import weight_files
from support.tiny import rewrite

METHODS = ["gptq", "autoround"]


class Listener(Progress):
    said = ""

    def say(self, message):
        self.said += message + "\n"


class OneShard(Outlet):
    """An output that is written only when all is calibrated."""

    finished = ()

    def __init__(self, planned):
        self.shards = {"all": list(planned.plan.contents)}

    def read(self, shard, placed, piece):
        raise AssertionError("nothing is finished")


class Run:
    """A calibration, with all that it gives as plain values."""

    def __init__(self, source, method="gptq", **options):
        self.progress = Listener()
        options = {"method": method, "preset": "3bit", "samples": 2, "seq_len": 32, "iters": 2, **options}
        planned = prepare(source, None, options, self.progress)
        self.session = open_session(planned.source, planned.inventory, "cpu", 1, self.progress)
        self.planned, self.windows = read_calibration_text(self.session, planned)

    def __call__(self, folder):
        self.progress.said = ""
        Path(folder).mkdir(exist_ok=True)
        session, outlet = self.session, OneShard(self.planned)
        state, steps = start_calibration(
            session, session.source, self.windows, self.planned, outlet, Path(folder), True
        )
        for _ in range(len(session.runner.layers) + 2):
            next(steps)
        store, planned = state.store, with_findings(self.planned, state.findings)
        codes = {
            (weight.id, start): [array.tobytes() for array in vars(packed).values() if array is not None]
            for weight in planned.inventory.weights
            for start in range(0, len(weight.pieces) * weight.piece_rows, weight.piece_rows)
            if store.has(weight, start) and (packed := store.rows(weight, start, start + weight.piece_rows))
        }
        return codes, hash(repr(codes)), planned.notes


@pytest.fixture
def loaded(monkeypatch):
    """The layers that have been run."""
    indices, layer = [], Runner.layer
    monkeypatch.setattr(
        Runner, "layer", lambda self, index, *a, **k: indices.append(index) or layer(self, index, *a, **k)
    )
    return indices


def stopped_at_second_layer(run, folder, monkeypatch):
    layer = Runner.layer
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Runner, "layer", lambda self, index, *a, **k: 1 / (index - 1) and layer(self, index, *a, **k))
        run(folder)
    return Path(folder) / "calibration"


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_run_killed_anywhere_redoes_only_the_missing_layers_and_gives_the_same(tiny, monkeypatch, loaded, method):
    def starve(tensors):
        """Give each method something to note: gptq cannot factor zeros, and autoround rounds idle experts plainly."""
        tensors["model.layers.0.input_layernorm.weight"].zero_()
        tensors["model.layers.0.block_sparse_moe.gate.weight"].zero_()

    source, remains = tiny("mixtral"), []
    rewrite(source, starve)
    run = Run(source, method)

    def copying_first(function):
        """A kill leaves the files as they are at that moment."""

        def call(*arguments, **keywords):
            remains.append(shutil.copytree("whole", f"killed-{len(remains)}"))
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        whole = run("whole")
    assert whole[0]
    assert any("Rounded plainly" in note for note in whole[2])

    redone = []
    for folder in [*remains, "whole"]:
        loaded.clear()
        assert run(folder) == whole
        assert ("resuming at layer 2 of 2" in run.progress.said) == (loaded == [1])
        redone.append(len(loaded))
    assert redone == sorted(redone, reverse=True)
    assert set(redone) == {2, 1, 0}
    assert "finished calibration" in run.progress.said
    assert "Calibrating" not in run.progress.said
    assert sorted(file.name for file in Path("whole/calibration").iterdir()) == [
        "0.codes",
        "1.codes",
        "2.codes",
        "record",
    ]


def test_a_full_disk_costs_one_layer(tiny, monkeypatch, loaded):
    run, write = Run(tiny("mixtral"), "gptq"), os.pwrite

    def filling(file, data, offset):
        if loaded[-1:] == [1] and offset:
            raise OSError(28, "No space left on device")
        return write(file, data[:1000], offset)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "pwrite", filling)
        run("full")
    assert run("full") == run("whole")
    assert loaded == [0, 1, 1, 0, 1]


@pytest.mark.parametrize("file", ["record", "0.codes", "rounded-0.states"])
def test_damaged_state_is_discarded(tiny, monkeypatch, file):
    run = Run(tiny())
    whole = run("whole")
    for damage in (Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9] + b"123456789")):
        damage(stopped_at_second_layer(run, "work", monkeypatch) / file)
        assert run("work") == whole
        assert "resuming" not in run.progress.said
        shutil.rmtree("work")


def test_the_state_of_other_settings_text_or_weights_is_discarded(tiny):
    source = tiny()
    run = Run(source)
    digests = [run("work")[1]]
    run.windows = run.windows.flip(1)
    digests.append(run("work")[1])
    digests += [
        Run(source, *choice[:1], **choice[1])("work")[1] for choice in (("autoround", {}), ("gptq", {"preset": "4bit"}))
    ]
    rewrite(source, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].neg_())
    digests.append(Run(source, "gptq", preset="4bit")("work")[1])
    assert len(set(digests)) == 5


def test_a_streamed_source_is_read_once_in_a_pass_and_gives_the_same(tiny, hub, tmp_path):
    folder = tiny("mixtral")
    hub.add_repo("org/tiny", folder)
    size = (folder / "model.safetensors").stat().st_size
    local, streamed = (Run(source, "gptq", preset="3bpw", measure=True) for source in (folder, "org/tiny"))

    def evaluate(run):
        values = local.planned.source.weight_rows
        evaluator = Evaluator(run.session, run.windows, [], "text", {}, is_default=False)
        return evaluator.evaluate(lambda *rows: values(*rows) * 0.9, tmp_path)

    def measure(run):
        return measure_costs(run.session, run.windows, run.planned, tmp_path)

    for task, passes in ((lambda run: run("work"), 1), (measure, 2), (evaluate, 1)):
        hub.log.clear()
        assert task(streamed) == task(local)
        spans = [span.removeprefix("bytes=").split("-") for _, path, span in hub.log if "/resolve/" in path]
        assert 0 < len(spans) <= passes * 6  # The embedding, two layers, the head, and the norm at either end.
        assert sum(int(last) + 1 - int(first) for first, last in spans) <= passes * size


def test_a_streamed_conversion_has_the_weights_and_figures_of_a_local_one(tiny, hub):
    folder = tiny("granitemoe")
    hub.add_repo("org/tiny", folder)
    Path("text.txt").write_text("Something else to read, and to be judged on. " * 30)
    options = {"method": "imatrix", "samples": 2, "seq_len": 32, "eval": "text.txt"}
    streamed = hubquant.convert("org/tiny", output="streamed", stream=True, **options)
    local = hubquant.convert(folder, output="local", **options)
    assert weight_files("streamed") == weight_files("local")
    assert streamed.evaluation.kl == local.evaluation.kl
    assert not list(Path(os.environ["HF_HUB_CACHE"]).rglob("*.safetensors"))
    sampled = len(json.loads(Path("streamed/hubquant.json").read_text())["source_hashes"]["rows"])
    assert sum(path.endswith(".safetensors") for _, path, _ in hub.log) < 25 + sampled


def test_best_goes_on_after_a_stop_and_gives_the_same(tiny, monkeypatch):
    run, step = Run(tiny("mixtral"), "best", samples=4), Calibration.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Calibration, "step", lambda self, states: 1 / (self.state.done - 1) and step(self, states))
        run("stopped")
    resumed = run("stopped")
    assert "resuming at layer 2 of 2" in run.progress.said
    assert resumed == run("whole")
