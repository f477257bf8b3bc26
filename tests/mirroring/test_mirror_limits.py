"""A mirror under faults: it keeps to its limits, finishes what a killed run began, and remembers no passing fault."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import HfApi

import hubquant
from hubquant.output.publishing.visibility import hide_if_empty
from hubquant.pipeline.evaluator import Evaluator
from support.tiny import write_tiny

WATCH = '[[watch]]\nauthor = "org"\n'
MODEL = '[[model]]\nsource = "org/a"\n'
LIMIT = "max_kl = {}\nsamples = 2\nseq_len = 32\n"


@pytest.fixture(autouse=True)
def source(hub, tmp_path):
    (folder := write_tiny(tmp_path / "source", "llama")).joinpath("LICENSE").write_text("Free.")
    for name in "dcba":
        hub.add_repo(f"org/{name}", folder)
    return folder


def mirror(entries, **flags):
    Path("mirror.toml").write_text(f'namespace = "me"\n{entries}')
    return [result.status for result in hubquant.mirror("mirror.toml", **flags).results]


def copies(hub):
    repos = [repo for repo in hub.repos.values() if repo.id.startswith("me/") and repo.kind == "model"]
    return {repo.id: "private" if repo.private else "public" for repo in repos}


def waiting_bytes():
    total = 0
    for folder, _, files in os.walk(Path(os.environ["HUBQUANT_CACHE"], "work")):
        for file in (file for file in files if file.endswith(".safetensors")):
            try:
                total += Path(folder, file).stat().st_size
            except FileNotFoundError:  # It was uploaded this very moment.
                continue
    return total


@pytest.mark.slow
@pytest.mark.parametrize("presets", [["4bit"], ["3bit", "4bit", "5bit"]])
def test_failing_uploads_never_take_more_than_max_disk(hub, source, presets):
    plans = hubquant.plan(source, preset=presets).plans
    limit, used = sum(plan.min_disk_bytes for plan in plans) + 50_000, []
    hub.fail("POST", "/info/lfs/objects/batch", 400, times=999)
    hub.before = lambda *_: used.append(waiting_bytes())
    assert set(mirror(f"{WATCH}presets = {presets}", max_disk=limit)) == {"failed"}
    assert 0 < max(used) <= limit


def test_failing_uploads_use_up_max_models(hub):
    hub.fail("POST", "/info/lfs/objects/batch", 400, times=999)
    assert mirror(WATCH, max_models=1) == ["failed", "deferred", "deferred", "deferred"]


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"max_models": 1}, {}])
def test_a_full_storage_stops_all_converting_and_leaves_no_empty_public_repo(hub, budget):
    hub.storage_is_full = True
    assert mirror(WATCH, **budget) == ["failed", "deferred", "deferred", "deferred"]
    assert copies(hub) == {"me/a-4bit-mlx": "private"}
    hub.storage_is_full = False
    assert mirror(WATCH) == ["converted"] * 4
    assert set(copies(hub).values()) == {"public"}
    assert list(hub.repos["me/a-4bit-mlx"].branches) == ["main"]


def test_a_full_storage_does_not_keep_the_copy_of_a_closed_source_public(hub):
    assert mirror('[[model]]\nsource = "org/d"') == ["converted"]
    hub.storage_is_full, hub.repos["org/d"].gated = True, "manual"
    mirror(WATCH)
    assert copies(hub)["me/d-4bit-mlx"] == "private"


def test_a_repo_that_was_hidden_stays_private_if_its_source_was_closed_meanwhile(hub):
    hub.storage_is_full = True
    mirror(MODEL)
    hub.storage_is_full, hub.repos["org/a"].gated = False, "manual"
    assert mirror(MODEL + 'allow = ["gated"]') == ["converted"]
    assert copies(hub) == {"me/a-4bit-mlx": "private"}


@pytest.mark.parametrize(("gated", "expected"), [(False, "public"), ("manual", "private")])
def test_a_repo_that_another_run_hides_mid_upload_ends_as_open_as_its_source(hub, monkeypatch, gated, expected):
    create_commit = HfApi.create_commit

    def hide_first(api, repo, *arguments, **keywords):
        if repo == "me/a-4bit-mlx" and not keywords.get("revision"):
            hide_if_empty(repo)
            hub.repos["org/a"].gated = gated
        return create_commit(api, repo, *arguments, **keywords)

    monkeypatch.setattr(HfApi, "create_commit", hide_first)
    assert mirror(MODEL) == ["converted"]
    assert copies(hub) == {"me/a-4bit-mlx": expected}
    assert list(hub.repos["me/a-4bit-mlx"].branches) == ["main"]


def test_an_empty_repo_that_its_owner_made_private_is_never_opened(hub):
    hub.add_repo("me/a-4bit-mlx", {}, private=True)
    hub.storage_is_full = True
    mirror(MODEL)
    hub.storage_is_full = False
    assert mirror(MODEL) == ["converted"]
    assert copies(hub) == {"me/a-4bit-mlx": "private"}


def test_the_collection_and_the_tables_of_a_killed_run_are_completed(hub, monkeypatch):
    def kill(*_, **__):
        raise KeyboardInterrupt

    entry = MODEL + 'presets = ["4bit", "8bit"]\ncollection = true'
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("huggingface_hub.HfApi.list_collections", kill)
        mirror(entry)
    assert mirror(entry) == ["up-to-date"] * 2
    (collection,) = hub.collections.values()
    assert collection["items"] == ["me/a-4bit-mlx", "me/a-8bit-mlx"]
    assert b"[8bit]" in hub.files("me/a-4bit-mlx")["README.md"]
    hub.log.clear()
    mirror(entry)
    assert {method for method, _, _ in hub.log} == {"GET"}


@pytest.mark.parametrize(("method", "path"), [("POST", "/api/collections$"), ("POST", "4bit-mlx/commit/main")])
def test_a_collection_or_a_table_that_the_hub_refused_is_completed_by_the_next_run(hub, method, path):
    def refuse_once_published(_, requested):
        if requested == "/api/collections":
            hub.before = None
            hub.fail(method, path, 400)

    entry, hub.before = MODEL + 'presets = ["4bit", "8bit"]\ncollection = true', refuse_once_published
    assert mirror(entry) == ["converted"] * 2
    assert not (hub.collections and b"[8bit]" in hub.files("me/a-4bit-mlx")["README.md"])
    assert mirror(entry) == ["up-to-date"] * 2
    assert len(hub.collections) == 1
    assert b"[8bit]" in hub.files("me/a-4bit-mlx")["README.md"]


def test_a_paused_calibration_gives_way_only_to_a_copy_that_needs_its_room(hub):
    paused = Path(os.environ["HUBQUANT_CACHE"], "work/me/other/.hubquant-partial/key/.scratch/calibration/states")
    paused.parent.mkdir(parents=True)
    paused.write_bytes(bytes(8192))
    one_copy = hubquant.plan("org/a", preset="8bit").min_disk_bytes
    assert mirror(MODEL, max_disk=1000) == ["failed"]
    assert mirror(MODEL + 'presets = ["6bit", "8bit"]', max_disk=one_copy + 20_000) == ["converted"] * 2
    assert paused.exists()
    assert mirror('[[model]]\nsource = "org/b"\npresets = ["8bit"]', max_disk=one_copy)[0] == "converted"
    assert not paused.exists()


@pytest.mark.slow
def test_a_figure_that_is_not_finite_is_no_verdict(hub, monkeypatch):
    finish = Evaluator.finish
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "finish", lambda *given: replace(finish(*given), kl=float("nan")))
        assert mirror(WATCH + LIMIT.format(100), max_models=1) == ["failed"] * 4
    assert mirror(MODEL + LIMIT.format(100)) == ["converted"]
    assert copies(hub)["me/a-4bit-mlx"] == "public"


def test_a_mended_tokenizer_gives_a_copy_that_was_held_back_a_new_chance(hub):
    entry = MODEL + LIMIT.format(1e-9)
    assert mirror(entry) + mirror(entry) == ["held-back", "skipped"]
    hub.add_repo("org/a", hub.files("org/a") | {"chat_template.jinja": b"{{ messages[0].content }}"})
    assert mirror(entry) + mirror(entry) == ["held-back", "skipped"]


def test_a_source_with_an_adapter_beside_its_weights_is_skipped_until_the_config_chooses(hub):
    hub.add_repo("org/a", hub.files("org/a") | {"adapter_config.json": b"{}", "adapter_model.safetensors": b"0"})
    assert mirror(MODEL) == ["skipped"]
    assert mirror(MODEL + "no_adapter = true") == ["converted"]


def test_a_copy_that_cannot_be_made_private_fails_although_the_budget_is_used_up(hub):
    assert mirror(WATCH, only="org/d") == ["converted"]
    hub.repos["org/d"].gated = "manual"
    hub.fail("PUT", "settings", status=403, times=99)
    assert mirror(WATCH, max_models=1) == ["converted", "deferred", "deferred", "failed"]
    assert mirror(WATCH, max_models=1) == ["up-to-date", "converted", "deferred", "failed"]
