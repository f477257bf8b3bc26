"""Runs that stop, and shards that go to the Hub while others are made."""

import os
import shutil
import subprocess
import sys
import threading
from collections import namedtuple
from pathlib import Path

import pytest

import hubquant
from support.faults import count_shards
from support.outputs import read_json, weight_files
from support.patches import set_read_ahead
from support.sampling import ROWS_PER_WEIGHT, WEIGHTS_PER_SHARD, most_hashed_rows, request_sizes

REPO = "me/model-4bit-mlx"
SMALL = {"shard_size": "150kB", "threads": 1}


@pytest.fixture
def source(hub, tiny):
    hub.add_repo("org/model", folder := tiny("qwen3_5", shards=2))
    return folder


@pytest.fixture
def expected(source):
    return weight_files(hubquant.convert(source, output="expected", **SMALL).output)


@pytest.fixture
def made(monkeypatch):
    return count_shards(monkeypatch)


def stop_early(made, source, **options):
    """Returns how many shards the stopped run has finished."""
    made.clear()
    made.room = 5
    with pytest.raises(OSError, match="No space"):
        hubquant.convert(source, output="out", **SMALL, **options)
    made.clear()
    made.room = None
    return len(list(Path("out").rglob("*.receipt")))


def published(hub, repo=REPO):
    files = hub.files(repo) | {f"mtp/{name}": data for name, data in hub.files(f"{repo}-mtp").items()}
    return {name: data for name, data in files.items() if name.endswith(".safetensors")}


def test_the_same_command_redoes_only_the_missing_shards(source, expected, made):
    finished = stop_early(made, source)
    assert finished
    assert list(Path("out").glob("[!.]*")) == []
    result = hubquant.convert(source, output="out", **SMALL)
    assert weight_files("out") == expected
    assert len(made) == len(expected) - finished
    assert read_json("out/hubquant.json") == read_json("expected/hubquant.json")
    assert not list(Path("out").glob(".*"))
    assert result.verification == hubquant.verify("out", source=source)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:-2] + b"??", lambda data: b"?" + data[1:]]
)
@pytest.mark.parametrize("pattern", ["*.safetensors", "*.receipt"])
def test_what_was_damaged_between_two_runs_is_made_again(source, expected, made, pattern, damage):
    stop_early(made, source)
    for file in Path("out").rglob(pattern):
        file.write_bytes(damage(file.read_bytes().rstrip(b"\n") if pattern == "*.receipt" else file.read_bytes()))
    assert weight_files(hubquant.convert(source, output="out", **SMALL).output) == expected
    assert len(made) == len(expected)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["commit", "folder", "settings"])
@pytest.mark.parametrize("relayed", [{}, {"push": True, "max_disk": "1MB", "repo": REPO}])
def test_work_from_other_settings_or_another_source_is_never_used(hub, source, tiny, made, change, relayed):
    named = source if change == "folder" else "org/model"
    stop_early(made, named, **relayed)
    options = {"backend": "torch", "device": "cpu"} if change == "settings" else {}
    if change != "settings":
        hub.add_repo("org/model", tiny("qwen3_5", shards=2, seed=1))
    result = hubquant.convert(named, output="out", force=True, **SMALL, **relayed, **options)
    assert len(made) == sum(len(artifact.shards) for artifact in result.plan.artifacts)
    fresh = weight_files(hubquant.convert(source, output="fresh", **SMALL).output)
    assert (published(hub) if relayed else weight_files("out")) == fresh


@pytest.mark.slow
def test_a_push_that_failed_is_not_converted_again_and_needs_no_more_disk(hub, expected, made, monkeypatch):
    hub.fail("POST", "/commit/", status=400)
    with pytest.raises(hubquant.HubquantError, match="400"):
        hubquant.convert("org/model", push=True, **SMALL)
    made.clear()
    free = hubquant.plan("org/model", shard_size="150kB").disk_bytes - sum(map(len, expected.values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(free))
    hubquant.convert("org/model", push=True, **SMALL)
    assert made == []
    assert published(hub) == expected


@pytest.mark.slow
def test_shards_go_up_as_they_finish_and_main_changes_in_one_commit(hub, expected, cli):
    floor, used = hubquant.plan("org/model", shard_size="150kB").min_disk_bytes, []
    assert floor == max(map(len, expected.values())) < sum(map(len, expected.values())) / 3
    hub.before = lambda *_: used.append(sum(len(data) for data in snapshot("out")))
    outcome = cli("convert", "org/model", "-o", "out", "--shard-size", "150kB", "--push", "--max-disk", floor)
    assert outcome.status == 0, outcome.err
    assert f"--model {REPO} --draft-model {REPO}-mtp" in outcome.out, outcome.err
    assert published(hub) == expected
    assert max(used) == floor
    assert not Path("out").exists()
    assert all(
        len(repo.commits) == 2 and list(repo.branches) == ["main"] for repo in map(hub.repos.get, (REPO, REPO + "-mtp"))
    )

    hubquant.convert("org/model", shard_size="150kB", push=True, repo="team/whole")
    whole = hub.files("team/whole")
    card = whole["README.md"].replace(b"team/whole", REPO.encode()).replace(b"# whole", b"# model-4bit-mlx")
    assert hub.files(REPO) == whole | {"README.md": card}


def snapshot(folder):
    for file in Path(folder).rglob("*.safetensors"):
        try:
            yield file.read_bytes()
        except FileNotFoundError:
            continue


@pytest.mark.slow
def test_another_machine_goes_on_from_the_side_branch_a_day_later(hub, expected, made):
    relayed = {"push": True, "max_disk": "1MB"}
    stop_early(made, "org/model", **relayed)
    there = [name for name in hub.files(REPO, "hubquant-partial") if name.endswith(".safetensors")]
    assert there
    assert list(hub.files(REPO)) == [".gitattributes"]
    hub.forget_uploads()
    assert not hubquant.convert("org/model", output="elsewhere", **SMALL, **relayed).kept
    assert published(hub) == expected
    assert len(made) == len(expected) - len(there)


@pytest.mark.slow
def test_a_shard_that_was_replaced_on_the_side_branch_is_not_published(hub, expected):
    def meddle(method, path):
        if "-mtp/commit/hubquant-partial" in path:
            hub.before, repo = None, hub.repos[REPO]
            files = repo.at("hubquant-partial").files
            first, second, *_ = (name for name in files if name.endswith(".safetensors"))
            repo.commit(files | {first: files[second]}, "Meddle", "hubquant-partial")

    hub.before = meddle
    with pytest.raises(hubquant.HubquantError, match="changed by someone else"):
        hubquant.convert("org/model", push=True, max_disk="1MB", **SMALL)
    assert published(hub) == {}
    hubquant.convert("org/model", push=True, max_disk="1MB", **SMALL)
    assert published(hub) == expected


def test_too_little_max_disk_is_refused_before_any_work(hub, source, cli):
    floor = cli("plan", "org/model", "--json").json["min_disk_bytes"]
    assert "Least --max-disk" in cli("plan", "org/model").out
    cli("convert", "org/model", "--push", "--max-disk", floor - 1).refused(
        "too little", f"{floor} bytes", "--shard-size"
    )
    cli("convert", "org/model", "--max-disk", floor).refused("too little", "--push")
    cli("convert", "org/model", "--push", "--max-disk", "plenty").refused("not a size")
    assert list(hub.repos) == ["org/model"]
    assert list(Path().glob("*-mlx")) == []


def test_a_disk_that_returns_other_bytes_is_noticed(source, monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: write(file, bytes(len(data)) if at > 9000 else data, at))
    with pytest.raises(hubquant.VerificationError, match="does not hold what was written"):
        hubquant.convert(source, output="out")
    assert not Path("out").exists()


def test_a_missing_token_loses_no_work(source, made, cli, monkeypatch):
    finished = stop_early(made, source)
    monkeypatch.delenv("HF_TOKEN")
    outcome = cli("convert", source, "-o", "out", "--shard-size", "150kB", "--push")
    outcome.refused("needs a token")
    assert len(list(Path("out").rglob("*.receipt"))) == finished
    assert "kept in out/.hubquant-partial" in outcome.err


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_uploads(hub, source):
    uploading, over = threading.Event(), threading.Event()
    hub.before = lambda method, _: method == "PUT" and (uploading.set(), over.wait(200))
    command = [sys.executable, "-m", "hubquant", "convert", source, "--shard-size", "150kB", "--push"]
    command += ["--method", "rtn", "--no-eval"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            assert uploading.wait(100)
            process.terminate()
            assert process.wait(60) == 130
            assert b"Run the same command again" in process.stderr.read()
        finally:
            over.set()


def test_plans_in_two_formats_share_one_reading_and_fail_apart(hub, tiny):
    source = tiny("qwen3_moe")
    (source / "LICENSE").write_text("Free.")
    modules = hubquant.plan(source).modules
    hub.add_repo("org/model", source)
    entry = '[[model]]\nsource = "org/model"\nformat = "{}"\n'
    Path("mirror.toml").write_text('namespace = "me"\n' + entry.format("mlx") + entry.format("auto-round"))
    hub.fail("POST", "mlx/commit/main", status=403)
    with pytest.MonkeyPatch.context() as patch:
        set_read_ahead(patch, 50_000)
        patch.setattr("hubquant.checkpoints.read_ahead._GAP", 0)
        assert [result.status for result in hubquant.mirror("mirror.toml").results] == ["failed", "converted"]
    sent = sum(size for path, size in hub.sent.items() if path.endswith(".safetensors"))
    samples = [size for size in request_sizes(hub) if size <= 512]  # No row is longer.
    assert len(samples) <= 2 * (WEIGHTS_PER_SHARD * ROWS_PER_WEIGHT + most_hashed_rows(modules))
    assert sent - sum(samples) <= (source / "model.safetensors").stat().st_size + (1 << 17)  # The header's first read.
    assert len([path for _, path, _ in hub.log if "/commit/hubquant-partial" in path]) == 2
