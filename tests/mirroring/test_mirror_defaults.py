"""A mirror whose config names no method and no evaluation."""

import json
import os
import pickle
import sys
import types
from dataclasses import replace
from pathlib import Path

import pytest

import hubquant
from hubquant.mirroring import update
from hubquant.pipeline.evaluator import Evaluator
from support.calibrating import prose

pytestmark = [pytest.mark.defaults, pytest.mark.slow]

REPO = "me/a-4bit-mlx"
SHORT = "samples = 2\nseq_len = 32\n"


@pytest.fixture(autouse=True)
def source(hub, tiny):
    (folder := tiny(num_hidden_layers=1)).joinpath("LICENSE").write_text("Free.")
    hub.add_repo("org/a", folder)
    return folder


def results(keys="", **flags):
    Path("mirror.toml").write_text(f'namespace = "me"\n[[model]]\nsource = "org/a"\n{keys}')
    return hubquant.mirror("mirror.toml", **flags).results


def mirror(keys="", **flags):
    (result,) = results(keys, **flags)
    return result.status


def manifest(hub, repo=REPO):
    return json.loads(hub.files(repo)["hubquant.json"])


def change_source(hub, files=None, **config):
    old = hub.files("org/a")
    config = json.dumps(json.loads(old["config.json"]) | config).encode()
    hub.add_repo("org/a", old | {"config.json": config} | (files or {}))


def test_it_calibrates_and_measures_and_a_config_that_names_the_same_converts_nothing(hub):
    assert mirror() == "converted"
    made = manifest(hub)
    assert (made["settings"]["method"], made["measurements"]["evaluation"]["is_default"]) == ("imatrix", True)
    same = 'method = "imatrix"\nsamples = {samples}\nseq_len = {seq_len}'.format(**made["settings"])
    assert [mirror(keys) for keys in ("", "eval = false", 'method = "auto"', same)] == ["up-to-date"] * 4
    others = ('method = "rtn"', 'method = "imatrix"', "samples = 3", "measure = true", "eval = true")
    assert [mirror(keys, dry_run=True) for keys in others] == ["would-convert"] * 5
    assert mirror('method = "rtn"') == "converted"
    assert hub.repos[REPO].tags == {}


def test_a_copy_from_a_machine_without_the_extra_stays_on_every_machine(hub, monkeypatch, without_the_model):
    with monkeypatch.context() as patch:
        patch.setattr("hubquant.pipeline.defaults.find_spec", lambda _: None)
        assert mirror("samples = 3") == "converted"
    assert (manifest(hub)["settings"]["method"], manifest(hub)["measurements"]) == ("rtn", {})
    assert [mirror(keys) for keys in ("", "samples = 4", 'method = "rtn"')] == ["up-to-date"] * 3


def test_a_named_method_satisfies_auto_and_is_remembered_through_a_refresh(hub):
    Path("text.txt").write_text(prose(0))
    named = f'method = "gptq"\ncalibration = "text.txt"\neval = true\n{SHORT}'
    assert [mirror(named), mirror(), mirror("samples = 3")] == ["converted", "up-to-date", "up-to-date"]
    change_source(hub, {"NOTICE": b"New."})
    assert [mirror(), mirror(named), mirror('calibration = "text.txt"')] == ["refreshed", "up-to-date", "up-to-date"]
    Path("text.txt").write_text(prose(1))
    assert mirror('calibration = "text.txt"', dry_run=True) == "would-convert"


def test_a_calibration_text_outdates_a_copy_that_was_rounded_plainly_on_request():
    Path("text.txt").write_text(prose(0))
    assert mirror('method = "rtn"\neval = false') == "converted"
    assert [mirror(f'calibration = "text.txt"\n{SHORT}') for _ in range(2)] == ["converted", "up-to-date"]


def test_a_new_template_or_rope_base_only_refreshes_a_default_copy(hub):
    mirror()
    before = manifest(hub)
    change_source(hub, {"chat_template.jinja": b"{{ messages[0].content }}"})
    assert mirror() == "refreshed"
    assert manifest(hub)["measurements"] == before["measurements"]
    change_source(hub, rms_norm_eps=1e-4)
    assert [mirror(), mirror()] == ["refreshed", "up-to-date"]
    assert (manifest(hub)["settings"], manifest(hub)["tensors"]) == (before["settings"], before["tensors"])
    assert b"| Not measured |" in hub.files(REPO)["README.md"]


@pytest.mark.parametrize("remedy", ["eval = false", f"max_kl = 3\n{SHORT}"])
def test_a_ruined_copy_is_held_back_once_and_leaves_no_shard(hub, monkeypatch, remedy):
    finish, shards = Evaluator.finish, 'shard_size = "20kB"\n'
    monkeypatch.setattr(Evaluator, "finish", lambda *given: replace(finish(*given), kl=2.5))
    (result,) = results(shards)
    assert (result.status, "2.5000" in result.reason, "`eval = false`" in result.reason) == ("held-back", True, True)
    files = [file for branch in hub.repos[REPO].branches for file in hub.files(REPO, branch)]
    assert [file for file in files if "safetensors" in file] == []
    assert [mirror(shards), mirror(shards + remedy), mirror(shards)] == ["skipped", "converted", "up-to-date"]


def test_evaluated_and_other_copies_share_one_reading(hub, source):
    entries = f'eval = true\n{SHORT}[[model]]\nsource = "org/a"\npresets = ["8bit"]\neval = false'
    assert [result.status for result in results(entries)] == ["converted"] * 2
    read = sum(size for path, size in hub.sent.items() if path.startswith("/org/") and path.endswith(".safetensors"))
    assert read < 1.5 * (source / "model.safetensors").stat().st_size
    assert manifest(hub)["measurements"]["evaluation"]["windows"] == 2
    assert "evaluation" not in manifest(hub, "me/a-8bit-mlx")["measurements"]


def test_other_copies_leftovers_make_room_for_the_defaults(hub):
    limit = hubquant.plan("org/a").min_disk_bytes
    leftover = Path(os.environ["HUBQUANT_CACHE"], "work/me/other/.hubquant-partial/key/model.safetensors")
    leftover.parent.mkdir(parents=True)
    leftover.write_bytes(bytes(8192))
    assert mirror(max_disk=limit) == "converted"
    assert not leftover.exists()
    assert list(manifest(hub)["measurements"]) == ["calibration", "evaluation"]


def test_a_ray_worker_calibrates_and_knows_the_time_limit(hub, monkeypatch):
    def spread(address, function, items, progress):
        return (function(pickle.loads(pickle.dumps(item))) for item in items)

    limits, execute = [], update.execute
    monkeypatch.setitem(sys.modules, "hubquant.pipeline.cluster", types.SimpleNamespace(spread=spread))
    monkeypatch.setattr(
        update, "execute", lambda *given, **more: limits.append(given[1].max_time) or execute(*given, **more)
    )
    assert mirror(ray="127.0.0.1:0", max_time="1h") == "converted"
    assert (limits, list(manifest(hub)["measurements"])) == ([3600], ["calibration", "evaluation"])
