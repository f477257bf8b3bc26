"""A calibration whose shards leave as its layers are done, and which goes on from them on another machine."""

import os
import shutil
from pathlib import Path

import pytest

import hubquant
from hubquant.calibration import session
from hubquant.calibration.loop import Calibration
from hubquant.calibration.rounder import Rounder
from support.outputs import read_json, weight_files
from support.tiny import rewrite

pytestmark = pytest.mark.slow

LAYERS, REPO = 4, "me/out"
QUICK = {"samples": 4, "seq_len": 32, "shard_size": "120kB"}


@pytest.fixture
def solved(monkeypatch):
    """Each matrix that is rounded: its layer, its weight's id and its piece."""
    seen, keep = [], Rounder.keep

    def keeping(rounder, chosen, *more):
        weight = chosen.matrices.weight
        seen.extend((weight.layer, weight.id, piece) for piece in chosen.pieces)
        keep(rounder, chosen, *more)

    monkeypatch.setattr(Rounder, "keep", keeping)
    return seen


def on_a_fresh_machine(options, **limits):
    for folder in (os.environ["HF_HUB_CACHE"], os.environ["HUBQUANT_CACHE"]):
        shutil.rmtree(folder, ignore_errors=True)
    entry = {"source": "org/model", "repo": "out", "allow": ["unlicensed"], **options}
    entry["presets"] = [entry.pop("preset", "4bit")]
    lines = (
        f"{key} = {str(value).lower() if isinstance(value, bool) else repr(value)}" for key, value in entry.items()
    )
    Path("mirror.toml").write_text("\n".join(['namespace = "me"', "[[model]]", *lines]))
    (result,) = hubquant.mirror("mirror.toml", **limits).results
    assert result.status in ("paused", "converted"), result.reason
    return result.status


def stop_at_layer(index, monkeypatch, action):
    step = Calibration.step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Calibration, "step", lambda self, states: step(self, states) if self.state.done < index else interrupt()
        )
        action()


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"method": "gptq", "measure": True, "preset": "3bpw"}),
        ("mixtral", {"method": "gptq", "format": "gptq", "shard_size": "300kB"}),
        ("llama", {"method": "best", "measure": True, "preset": "3bpw"}),
        ("mixtral", {"method": "gptq", "format": "compressed-tensors", "preset": "nvfp4", "shard_size": "300kB"}),
        ("llama", {"method": "gptq", "format": "gguf", "preset": "Q4_0", "shard_size": "200kB"}),
    ],
)
def test_a_mirror_that_always_runs_out_of_time_and_loses_its_disk_gives_the_unbroken_result(
    tiny, hub, solved, monkeypatch, kind, options
):
    source, options = tiny(kind, num_hidden_layers=LAYERS), QUICK | options
    rewrite(source, lambda tensors: tensors["model.layers.0.input_layernorm.weight"][:9].zero_())
    hub.add_repo("org/model", source)
    unbroken = hubquant.convert("org/model", output="unbroken", **options)
    everything, first_layers = set(solved), []
    measure, measured = session.measure_costs, []
    monkeypatch.setattr(session, "measure_costs", lambda *given: measured.append(1) or measure(*given))
    while True:
        solved.clear()
        status = on_a_fresh_machine(options, max_time=1e-6)
        first_layers += [layer for layer, _, _ in solved[:1]]
        assert set(solved) <= everything
        if status == "converted":
            break
    assert len(measured) == ("measure" in options)
    assert len(set(first_layers)) >= 3
    files = hub.files(REPO)
    assert {name: files[name] for name in weight_files("unbroken")} == weight_files("unbroken")
    assert [note for note in unbroken.plan.notes if "dead" in note and note.encode() in files["hubquant.json"]]


@pytest.mark.defaults
@pytest.mark.parametrize("preset", ["3bit", "4bit"])
def test_so_does_a_mirror_with_the_defaults_and_its_card_has_the_figures(tiny, hub, preset):
    hub.add_repo("org/model", tiny(num_hidden_layers=LAYERS, tied=False))
    options, runs = {"shard_size": "200kB", "preset": preset}, 1
    unbroken = hubquant.convert("org/model", output="unbroken", push=True, repo="me/unbroken", **options)
    while on_a_fresh_machine(options, max_time=1e-6) == "paused":
        runs += 1
    assert runs >= 3
    files = hub.files(REPO)
    assert {name: files[name] for name in weight_files("unbroken")} == weight_files("unbroken")
    assert f"{unbroken.evaluation.kl:.4f}".encode() in files["README.md"]


def test_no_uploaded_matrix_is_solved_again_and_tuning_goes_on_as_well(tiny, hub, solved, monkeypatch):
    hub.add_repo("org/model", source := tiny("mixtral", num_hidden_layers=LAYERS))
    options = QUICK | {"method": "autoround", "iters": 4, "format": "gptq", "shard_size": "300kB"}
    unbroken = hubquant.convert(source, output="unbroken", **options).output
    everything = set(solved)
    stop_at_layer(3, monkeypatch, lambda: on_a_fresh_machine(options))
    uploaded = hub.files(REPO, "hubquant-partial")
    index = read_json(unbroken / "model.safetensors.index.json")["weight_map"]
    waiting = [name for name, file in index.items() if name.endswith(".qweight") and f"partial/{file}" not in uploaded]

    solved.clear()
    assert on_a_fresh_machine(options) == "converted"
    assert 0 < len(solved) == len(waiting) < len(everything) / 2
    Path("continued").mkdir()
    for name, data in hub.files(REPO).items():
        Path("continued", name).write_bytes(data)
    kl = [hubquant.evaluate(each, source=source, samples=4, seq_len=64).kl for each in ("unbroken", "continued")]
    assert kl[1] == pytest.approx(kl[0], rel=0.03)


def test_of_two_copies_the_first_is_finished_for_good_before_the_second_pauses(tiny, hub, solved, cli):
    hub.add_repo("org/model", tiny(tied=True))
    entry = {"source": "org/model", "allow": ["unlicensed"], "presets": ["3bit", "4bit"], "method": "gptq", **QUICK}
    lines = (f"{key} = {value!r}" for key, value in (entry | {"shard_size": "5GB"}).items())
    Path("mirror.toml").write_text("\n".join(['namespace = "me"', "[[model]]", *lines]))
    counts = []
    for other in ("paused", "up-to-date"):
        shutil.rmtree(os.environ["HUBQUANT_CACHE"], ignore_errors=True)
        outcome = cli("mirror", "mirror.toml", "--max-time", "0.001s", "--json")
        assert outcome.json["counts"] == {"converted": 1, other: 1}
        assert "cannot pause" in outcome.err
        counts.append(len(solved))
    assert counts[1] == 2 * counts[0] > 0


def test_an_output_of_five_times_the_disk_stays_within_it(tiny, hub):
    hub.add_repo("org/model", tiny(num_hidden_layers=26))
    options, used = {"method": "gptq", "samples": 1, "seq_len": 32, "shard_size": "100kB", "preset": "8bit"}, [0]
    plan = hubquant.plan("org/model", **options)
    hub.before = lambda *_: used.append(sum(file.stat().st_size for file in Path("out").rglob("*") if file.is_file()))
    hubquant.convert("org/model", output="out", push=True, repo=REPO, max_disk=plan.min_disk_bytes, **options)
    assert plan.min_disk_bytes / 3 < max(used) <= plan.min_disk_bytes <= plan.weight_bytes / 5
    assert plan.artifacts[0].shards.keys() < hub.files(REPO).keys()


@pytest.mark.parametrize("lost", ["", "a shard", "the hidden states"])
def test_a_stopped_run_in_a_folder_gives_the_same_whatever_it_has_lost(tiny, solved, monkeypatch, lost):
    source, options = tiny("granitemoe", num_hidden_layers=LAYERS), QUICK | {"method": "gptq"}
    unbroken = weight_files(hubquant.convert(source, output="unbroken", **options).output)
    stop_at_layer(3, monkeypatch, lambda: hubquant.convert(source, output="out", **options))
    if lost:
        sorted(Path("out").rglob(".*.receipt" if lost == "a shard" else "*.states"))[0].unlink()
    solved.clear()
    assert weight_files(hubquant.convert(source, output="out", **options).output) == unbroken
    assert ({layer for layer, _, _ in solved} == {3, None}) == (not lost)
    assert 1 not in {layer for layer, _, _ in solved}
