"""What a mirror remembers between runs: deleted copies, failures and history, all in its state repo."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hubquant
from hubquant.mirroring.state import RepoRecord, State, merged
from support.mirroring import (
    PRIVATE,
    STATE,
    WATCH,
    A,
    B,
    history,
    mirror,
    model,
    public,
    report_of,
    set_clock,
    statuses,
    version_of,
)

pytestmark = pytest.mark.usefixtures("_two_sources")
DAY = 86400


# Deleted copies and failures.


@pytest.mark.parametrize("how", ["deleted", "emptied"])
def test_a_deleted_copy_stays_deleted_until_its_owner_asks(hub, files, cli, how):
    mirror()
    hub.repos.pop(A) if how == "deleted" else hub.add_repo(A, {})
    assert "skipped: It was deleted" in mirror()[A]
    assert A not in mirror(model("b"))
    hub.add_repo("org/a", files(2))
    assert "skipped: It was deleted" in mirror(WATCH + "group_size = 32")[A]
    assert statuses(only="org/a") == statuses(only="ORG/A") == {A: "skipped"}
    assert statuses(only="org/a", force=True, dry_run=True) == {A: "would-convert"}
    assert statuses(only="org/a") == {A: "skipped"}

    cli("mirror", "mirror.toml", "--force").refused("--only")
    cli("mirror", "mirror.toml", "--only", "org/c").refused("does not take org/c")
    assert cli("mirror", "mirror.toml", "--only", "org/a", "--force", "--json").json["counts"] == {"converted": 1}
    assert version_of(hub.files(A)) == 2


def test_a_source_with_nan_is_read_once_until_it_or_a_setting_changes(hub, files):
    def readings(entries, **flags):
        hub.sent.clear()
        counts = report_of(entries, **flags).counts
        sent = sum(size for path, size in hub.sent.items() if path.startswith("/org/") and "safetensors" in path)
        return counts, round(sent / len(files()["model.safetensors"]))

    entry = model("a", 'presets = ["4bit", "8bit"]')
    hub.add_repo("org/a", files(nan=True))
    once = readings(entry)
    assert once == ({"failed": 2}, 1)
    hub.add_repo("org/a", files(nan=True, text="A new card."))
    assert readings(entry) == ({"skipped": 2}, 0)
    assert "NaN" in mirror(entry)[A]
    assert readings(entry, only="org/a", force=True) == readings(entry + "group_size = 32") == once
    hub.add_repo("org/a", files(2))
    assert readings(entry)[0] == {"converted": 2}


def test_a_failure_that_a_device_may_cause_is_tried_twice_and_then_once_a_month(hub, monkeypatch):
    def fail(*_):
        raise hubquant.VerificationError("A shard differs.")

    with monkeypatch.context() as patch:
        patch.setattr("hubquant.pipeline.execute._verify", fail)
        assert [statuses(model("a"))[A] for _ in range(4)] == ["failed", "failed", "skipped", "skipped"]
    set_clock(monkeypatch, time.time() + 31 * DAY)
    assert statuses(model("a")) == {A: "converted"}


# The state repo.


def test_a_state_repo_that_was_made_public_is_closed_or_not_written_to(hub, files):
    mirror()
    assert hub.repos[STATE].private
    hub.repos[STATE].private, head = False, hub.repos[STATE].head
    hub.add_repo("org/a", files(2))
    assert "A dry run changes nothing" in report_of(WATCH, dry_run=True).notes[0]
    hub.fail("PUT", f"{STATE}/settings", 403, times=99)
    report = report_of(WATCH)
    assert [result.status for result in report.results] == ["converted", "up-to-date", "failed"]
    assert f"{STATE} is public" in report.results[-1].reason
    assert hub.repos[STATE].head == head
    hub._faults.clear()
    assert report_of(WATCH).ok
    assert hub.repos[STATE].private


def test_a_token_that_cannot_create_the_state_repo_still_does_the_work(hub):
    for name in (A, B):
        hub.add_repo(name, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hubquant.mirroring.state_repo.NAME", "refused")
        patch.setattr("support.hub_routes._owns", lambda request, repo: repo in (A, B))
        report = report_of(WATCH)
        assert report.counts == {"converted": 2}
        assert len([note for note in report.notes if "could not be saved" in note]) == 1
        del hub.repos["org/b"]
        assert statuses(PRIVATE + WATCH) == {A: "up-to-date", B: "orphaned"}
    assert public(hub) == [A]


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"{}", b'{"repos": 3}', b"[" * 9999, None], ids=range(6))
def test_a_damaged_state_is_restored_from_its_history(hub, content):
    mirror()
    del hub.repos[A]
    hub.add_repo(STATE, {} if content is None else {"state.json": content}, private=True)
    assert statuses() == {A: "skipped", B: "up-to-date"}
    assert A in json.loads(hub.files(STATE)["state.json"])["repos"]


@pytest.mark.parametrize("fault", ["outage", "no sound version"])
def test_no_new_repo_is_made_while_the_state_cannot_be_read(hub, files, fault):
    mirror()
    del hub.repos[A]
    hub.add_repo("org/b", files(2))
    if fault == "outage":
        hub.fail("GET", STATE, times=99)
    else:
        del hub.repos[STATE]
        hub.add_repo(STATE, {"state.json": b"cut"}, private=True)
    head = hub.repos[STATE].head
    assert statuses() == {A: "failed", B: "converted"}
    assert (A in hub.repos, hub.repos[STATE].head) == (False, head)


def test_an_emptied_copy_stays_empty_while_the_state_cannot_be_read(hub):
    mirror(model("a"))
    hub.add_repo(A, {})
    hub.fail("GET", STATE, times=99)
    assert statuses(model("a")) == {A: "failed"}
    assert hub.files(A) == {}


def test_no_new_repo_is_made_while_the_state_cannot_be_saved(hub, files):
    hub.fail("POST", f"{STATE}/commit", 403, times=99)
    assert statuses(only="org/a", force=True) == {A: "converted"}
    assert statuses(only="org/b", force=True) == {B: "converted"}
    del hub.repos[A]
    hub.add_repo("org/b", files(2))
    hub.add_repo("org/notes", {"README.md": b"No model."})
    results = mirror()
    assert A not in hub.repos
    assert results[A].startswith("failed: It is not made, because it may have been deleted.")
    assert (results[B][:9], results["me/notes-4bit-mlx"][:7]) == ("converted", "skipped")


def test_a_lost_state_converts_nothing_and_closes_or_opens_nothing(hub):
    mirror()
    hub.repos[A].private = True
    del hub.repos[STATE]
    results = mirror(PRIVATE + model("a"))
    assert results[A].startswith("up-to-date")
    assert "`orphans` does not apply" in results[B]
    assert public(hub) == [B]
    del hub.repos[A]  # The new state knows the copies that it has found.
    assert "deleted" in mirror(model("a"))[A]


@pytest.mark.parametrize(
    "mirrors",
    [
        [("", "one.toml"), ("", "two.toml")],
        [("", "one/mirror.toml"), ("", "two/mirror.toml")],
        [('id = "one"\n', "mirror.toml"), ('id = "two"\n', "mirror.toml")],
    ],
)
def test_two_mirrors_in_one_namespace_leave_each_others_copies_alone(hub, monkeypatch, mirrors):
    (one, first), (two, second) = mirrors
    for status in ("converted", "up-to-date"):
        assert statuses(one + PRIVATE + model("a"), first) == {A: status}
        assert statuses(two + PRIVATE + model("b"), second) == {B: status}
    set_clock(monkeypatch, time.time() + 50 * DAY)  # The second mirror has stopped.
    assert statuses(one + PRIVATE + model("a"), first) == {A: "up-to-date", B: "orphaned"}
    assert public(hub) == [A, B]


def test_the_copies_of_another_namespaces_mirror_are_no_orphans(hub):
    hubquant.mirror({"namespace": "team", "model": [{"source": "org/b"}]})
    assert statuses(model("a", 'repo = "team/a"')) == {"team/a": "converted"}
    assert statuses(model("a")) == {A: "converted", "team/a": "orphaned"}


def test_a_config_is_recognised_in_another_folder(hub):
    mirror(WATCH, "monday/mirror.toml")
    assert statuses(PRIVATE + model("a"), "tuesday/mirror.toml") == {A: "up-to-date", B: "orphaned"}
    assert public(hub) == [A]


def test_a_run_that_saves_in_the_middle_of_another_runs_commit_loses_nothing(hub, monkeypatch):
    from huggingface_hub import HfApi

    create_commit, others = HfApi.create_commit, []

    def commit_late(api, repo, operations, **options):
        if repo == STATE and len(operations) == 2 and not others:
            others.append(None)
            others.append(statuses(WATCH, only="org/b"))
        return create_commit(api, repo, operations, **options)

    monkeypatch.setattr(HfApi, "create_commit", commit_late)
    assert (statuses(WATCH, only="org/a"), others[1]) == ({A: "converted"}, {B: "converted"})
    assert sorted(line["repo"] for line in history(hub)) == [A, B]
    del hub.repos[A], hub.repos[B]
    assert statuses() == {A: "skipped", B: "skipped"}


@pytest.mark.parametrize(
    "moment",
    [
        "/repos/create",
        f"{STATE}/commit",
        f"{A}/branch",
        f"{A}/revision/hubquant-partial",
        f"{A}/commit/hubquant-partial",
        f"{A}/commit/hubquant-partial.*{A}/branch",  # The first machine opens the branch again, and leaves it behind.
        f"{A}/resolve/[^ ]*receipt",
        f"{A}/commit/main",
        f"{A}/commit/main.*{STATE}/commit",
    ],
)
def test_two_machines_that_run_one_config_at_once_lose_nothing_and_open_nothing(hub, files, monkeypatch, moment):
    """The second machine makes its whole run as soon as the first machine's requests match `moment`."""

    def overtake(_, path):
        requests.append(path)
        if re.search(moment, " ".join(requests)):
            hub.before = None
            with monkeypatch.context() as patch:
                patch.setenv("HUBQUANT_CACHE", str(Path("second machine").absolute()))
                overtaking.append(hubquant.mirror("mirror.toml", threads=1))

    hub.repos["org/b"].gated = "manual"
    entries, requests, overtaking, hub.before = PRIVATE + WATCH + 'allow = ["gated"]', [], [], overtake
    first = report_of(entries).results
    assert [result.status != "failed" or "no other run pushes" in result.reason for result in first] == [True] * 2
    assert [report.counts for report in overtaking] in ([{"converted": 2}], [{"up-to-date": 1, "converted": 1}])
    assert report_of(entries).counts == {"up-to-date": 2}
    assert public(hub) == [A]
    assert [list(hub.repos[name].branches) for name in (A, B)] == [["main"]] * 2
    hub.log.clear()
    assert report_of(entries).counts == {"up-to-date": 2}
    assert [path for _, path, _ in hub.log if "/org/" in path] == []


def test_a_side_branch_that_cannot_be_removed_is_tried_again(hub):
    hub.fail("DELETE", f"{A}/branch", 403, times=3)
    assert [statuses(model("a")) for _ in range(2)] == [{A: "converted"}, {A: "up-to-date"}]
    assert "hubquant-partial" in hub.repos[A].branches
    mirror(model("a"))
    assert list(hub.repos[A].branches) == ["main"]


@pytest.mark.slow
def test_stamps_are_the_same_in_every_process(hub):
    mirror(WATCH + 'method = "rtn"\neval = false\nallow = ["gated", "private"]')
    hub.log.clear()
    done = subprocess.run([sys.executable, "-m", "hubquant", "mirror", "mirror.toml", "--json"], stdout=subprocess.PIPE)
    assert json.loads(done.stdout)["counts"] == {"up-to-date": 2}
    assert [path for _, path, _ in hub.log if "/org/" in path] == []


RECORDS = st.dictionaries(
    st.sampled_from("abc"),
    st.builds(RepoRecord, id=st.just("x"), commit=st.sampled_from("12"), sources=st.sampled_from([(), ("org/x",)])),
)


@given(RECORDS, RECORDS, RECORDS)
def test_merging_keeps_every_copy_that_either_run_has_newly_recorded(base, ours, theirs):
    result = merged(*(State(repos=repos, mirrors={}, copies={}) for repos in (base, ours, theirs))).repos
    for name in "abc":
        sides = [side.get(name) for side in (ours, theirs)]
        changed = [side for side in sides if side != base.get(name)]
        if any(side and side.sources for side in changed):
            assert result[name].sources
        if len(changed) < 2:
            assert result.get(name) == (changed or sides)[0]


# Telling what happened.


def test_the_log_the_report_the_commit_and_the_history_tell_what_happened(hub, cli, files):
    mirror(model("a"), dry_run=True)
    Path("mirror.toml").write_text('namespace = "me"\n' + model("a", "eval = true\nsamples = 2\nseq_len = 16"))
    outcome, commit = cli("mirror", "mirror.toml", "--json"), hub.repos["org/a"].head
    (result,) = outcome.json["results"]
    size, kl = len(hub.files(A)["model.safetensors"]), result["kl"]
    assert (result["commit"], result["size"], kl > 0) == (commit, size, True)
    assert (
        f"{result['time']} Converted {A}: from org/a at {commit[:7]}, {size / 1000:.2f} kB, KL {kl:.4f}" in outcome.err
    )
    assert (
        hub.repos[A].commits[-1].message
        == f"Quantize 4bit of org/a at {commit[:7]} with hubquant. There is no copy yet."
    )
    assert history(hub) == [result]
    (again,) = cli("mirror", "mirror.toml", "--json").json["results"]
    assert (again["status"], again["commit"], again["size"], again["kl"]) == ("up-to-date", commit, size, kl)
    assert history(hub) == [result]


def test_the_summary_fits_80_columns_and_gives_a_sources_reason_once(hub, cli, files):
    long = "Mixture-3.5-122B-A10B-Instruct-2611"
    hub.add_repo(f"org/{long}", files(), gated=True)
    Path("mirror.toml").write_text(f'namespace = "me"\n{WATCH}presets = ["3bit", "4bit", "8bit"]')
    out = cli("mirror", "mirror.toml", "--dry-run").out
    assert max(map(len, out.splitlines())) <= 80
    assert (out.count("It is gated"), out.count("There is no copy yet")) == (1, 2)
    assert f"me/{long}-8bit-mlx" in out
    assert "to download" in out
