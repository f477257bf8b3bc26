"""What a mirror chooses, and what it remembers between runs: orphans, deleted copies, failures and history."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hubquant
from hubquant.mirroring.state import RepoRecord, State, merged
from support.mirroring import STATE, Sources, set_clock, version_of, wipe_disk

WATCH = '[[watch]]\nauthor = "org"\n'
PRIVATE = 'orphans = "private"\n'
A, B = "me/a-4bit-mlx", "me/b-4bit-mlx"
DAY = 86400


def model(name, keys=""):
    return f'[[model]]\nsource = "org/{name}"\n{keys}\n'


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("source"))


@pytest.fixture(autouse=True)
def _sources(hub, files):
    for name in "ba":
        hub.add_repo(f"org/{name}", files())


def report_of(entries, path="mirror.toml", **flags):
    wipe_disk()
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f'namespace = "me"\n{entries}')
    return hubquant.mirror(path, threads=1, **flags)


def mirror(entries=WATCH, path="mirror.toml", **flags):
    """Return each copy's status and reason as one text."""
    return {result.title: f"{result.status}: {result.reason}" for result in report_of(entries, path, **flags).results}


def statuses(entries=WATCH, path="mirror.toml", **flags):
    return {title: text.partition(":")[0] for title, text in mirror(entries, path, **flags).items()}


def public(hub):
    return sorted(name for name, repo in hub.repos.items() if name.startswith("me/") and not repo.private)


def history(hub):
    days = (data for name, data in sorted(hub.files(STATE).items()) if name.startswith("history/"))
    return [json.loads(line) for data in days for line in data.splitlines()]


# Choosing.


@pytest.mark.parametrize(
    ("keys", "taken"),
    [
        ("since = 2021-01-01", "ca"),
        ('since = "2021-01-01"', "ca"),
        ('min_age = "3d"', "ab"),
        ("min_downloads = 100", "b"),
        ('pipeline_tags = ["text-generation"]', "ab"),
        ('licenses = ["Apache-2.0"]', "c"),
        ("limit = 2", "ca"),
        ('limit = 1\nlicenses = ["mit"]', "a"),
    ],
)
def test_a_watch_takes_only_what_meets_its_conditions(hub, files, keys, taken):
    hub.add_repo("org/c", files(license="apache-2.0", task="translation"))
    hub.repos["org/a"].created = time.time() - 4 * DAY
    hub.repos["org/b"].created, hub.repos["org/b"].downloads = 1.6e9, 100
    assert list(mirror(WATCH + keys, dry_run=True)) == [f"me/{name}-4bit-mlx" for name in taken]


def test_authors_and_formats_may_be_lists_and_a_source_keeps_its_repo(hub, files):
    hub.add_repo("team/c", files())
    config = '[[watch]]\nauthor = ["org", "team"]\nmatch = "c"\nformat = ["mlx", "gptq"]'
    assert statuses(config) == {"me/c-4bit-mlx": "converted", "me/c-4bit-gptq": "converted"}
    hub.add_repo("org/c", files(2))
    results = [(result.source, result.status) for result in report_of(config).results]
    assert results == [("team/c", "up-to-date")] * 2 + [("org/c", "skipped")] * 2


def test_a_copy_stays_when_its_sources_downloads_fall(hub):
    hub.repos["org/a"].downloads = 9
    mirror(PRIVATE + WATCH + "min_downloads = 9")
    hub.repos["org/a"].downloads = 0
    assert statuses(PRIVATE + WATCH + "min_downloads = 9") == {A: "up-to-date"}


@pytest.mark.parametrize("keys", ["", 'format = "gguf"\npresets = ["Q8_0", "Q4_0"]'])
def test_the_dry_run_gives_the_totals_and_max_storage_holds_them(hub, files, keys):
    def stored():
        heads = (repo.at("main").files for name, repo in hub.repos.items() if name.startswith("me/"))
        return sum(blob.size for head in heads for file, blob in head.items() if file.endswith(("safetensors", "gguf")))

    planned = report_of(WATCH + keys, dry_run=True)
    assert planned.stored_bytes == sum(result.size for result in planned.results)
    assert planned.download_bytes == pytest.approx(2 * sum(map(len, files().values())), rel=0.05)
    tight = f'max_storage = "{planned.stored_bytes - 1}B"\n{WATCH}{keys}'
    assert "`max_storage`" in list(mirror(tight, dry_run=True).values())[-1]
    report = report_of(tight)
    assert report.counts == {"converted": len(planned.results) - 1, "deferred": 1}
    assert stored() == report.stored_bytes < planned.stored_bytes

    exact = f'max_storage = "{planned.stored_bytes}B"\n{WATCH}{keys}'
    assert report_of(exact).stored_bytes == stored() == planned.stored_bytes
    hub.add_repo("org/a", files(2))  # New weights take the room of the old ones.
    assert "deferred" not in report_of(exact).counts


def test_max_storage_holds_for_workers_that_run_side_by_side(monkeypatch):
    cluster = SimpleNamespace(spread=lambda address, function, items, progress: list(map(function, items)))
    monkeypatch.setitem(sys.modules, "hubquant.pipeline.cluster", cluster)
    limit = report_of(WATCH, dry_run=True).stored_bytes - 1
    assert statuses(f'max_storage = "{limit}B"\n{WATCH}', ray="127.0.0.1:0") == {A: "converted", B: "deferred"}


def test_a_watch_fails_if_its_author_does_not_exist(hub):
    hub.authors = ["new"]
    assert report_of('[[watch]]\nauthor = "new"').ok
    (result,) = report_of('[[watch]]\nauthor = "ogr"').results
    assert (result.status, result.source) == ("failed", "ogr/*")
    assert "no user or organisation ogr" in result.reason


def test_authors_with_capitals_are_listed_under_their_own_spelling(hub, files, monkeypatch):
    """The Hub finds no model of `Team` under `team`."""
    monkeypatch.setattr("support.hub_routes.ORG", "Team")
    for source in ("Team/a", "Org/b", "Org/c", "Org/d"):
        hub.add_repo(source, files())
    models = [{"source": f"Org/{name}"} for name in "bcd"]
    config = {"namespace": "Team", "model": models, "watch": [{"author": "Team", "match": "?"}]}
    assert hubquant.mirror(config, threads=1).counts == {"converted": 4}
    hub.log.clear()
    assert hubquant.mirror(config).counts == {"up-to-date": 4}
    assert [path for _, path, _ in hub.log if "/models/" in path] == []


def test_a_config_may_be_a_dict():
    config = {"namespace": "me", "max_time": None, "model": [{"source": "org/a", "presets": ("4bit",)}]}
    assert [hubquant.mirror(config).counts for _ in range(2)] == [{"converted": 1}, {"up-to-date": 1}]
    with pytest.raises(hubquant.InputError, match="`watches` is not a key"):
        hubquant.mirror(config | {"watches": []})


# Orphans.


@pytest.mark.parametrize("policy", ["", PRIVATE])
@pytest.mark.parametrize(
    ("before", "change", "after", "words"),
    [
        (WATCH, "delete", WATCH, "can no longer be found"),
        (model("a") + model("b"), "delete", model("a") + model("b"), "can no longer be found"),
        (WATCH, "relicense", WATCH + 'licenses = ["mit"]', "licence, gemma, is not in `licenses`"),
        (WATCH, "", WATCH + "limit = 1", "`limit`"),
        (WATCH, "", model("a"), "no longer asks"),
    ],
)
def test_an_orphan_is_reported_in_every_run_and_never_deleted(hub, files, policy, before, change, after, words):
    mirror(before)
    if change == "delete":
        del hub.repos["org/b"]
    elif change:
        hub.add_repo("org/b", files(license="gemma"))
    head = hub.repos[B].head
    assert ("would be made private" in mirror(policy + after, dry_run=True)[B]) == bool(policy)
    assert public(hub) == [A, B]
    for _ in range(2):
        report = report_of(policy + after)
        assert (report.ok, report.counts) == (True, {"up-to-date": 1, "orphaned": 1})
        assert words in report.results[1].reason
        assert public(hub) == ([A] if policy else [A, B])
    assert hub.repos[B].head == head
    assert "orphaned" in [line["status"] for line in history(hub)]


@pytest.mark.parametrize("entries", [model("a"), "max_models = 1\n" + WATCH])
def test_a_closed_source_closes_its_copy_although_that_gets_no_turn(hub, files, entries):
    mirror()
    hub.add_repo("org/a", files(2))
    hub.repos["org/b"].gated = "manual"
    result = mirror(entries)[B]
    assert result.startswith(("orphaned", "deferred"))
    assert "was made private" in result
    assert public(hub) == [A]


def test_a_copy_is_closed_although_an_entry_wants_its_repo_for_another_source(hub):
    mirror(model("a"))
    hub.repos["org/a"].gated = "manual"
    assert statuses(model("b", f'repo = "{A}"')) == {A: "failed"}
    assert public(hub) == []


def test_a_dropped_preset_does_not_close_the_repo_that_it_shares(hub):
    mirror(model("a", 'format = "gguf"\npresets = ["Q8_0", "Q4_0"]'))
    results = statuses(PRIVATE + model("a", 'format = "gguf"\npresets = ["Q8_0"]'))
    assert results == {"me/a-GGUF:Q8_0": "up-to-date", "me/a-GGUF:Q4_0": "orphaned"}
    assert public(hub) == ["me/a-GGUF"]


def test_a_drafter_shares_the_fate_of_its_model(hub, tiny):
    (folder := tiny("qwen3_5")).joinpath("LICENSE").write_text("Free.")
    hub.add_repo("org/b", folder)
    assert [statuses(PRIVATE + WATCH) for _ in range(2)][1] == {A: "up-to-date", B: "up-to-date"}
    main = hub.repos.pop(B)
    assert f"{B}-mtp is still public" in mirror()[B]
    hub.repos[B] = main
    assert statuses(PRIVATE + model("a")) == {A: "up-to-date", B: "orphaned", f"{B}-mtp": "orphaned"}
    assert public(hub) == [A]


def test_the_shards_of_an_unfinished_copy_are_hidden_when_its_source_vanishes(hub, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hubquant.pipeline.pushing.publish_relayed", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        mirror()
    assert public(hub) == [A]
    del hub.repos["org/a"]
    mirror()
    assert public(hub) == [B]


@pytest.mark.parametrize("author", ["org", "me"])
@pytest.mark.parametrize("fault", ["fails", "is empty", "is incomplete"])
def test_a_faulty_listing_makes_no_orphan_and_no_conversion(hub, monkeypatch, author, fault):
    from huggingface_hub import HfApi

    mirror()
    list_models = HfApi.list_models

    def faulty(api, **query):
        if query["author"] == author and fault == "fails":
            hub.fail("GET", "^/api/models$", 500)
            raise ConnectionError
        return list(list_models(api, **query))[: None if query["author"] != author else fault == "is incomplete"]

    with monkeypatch.context() as patch:
        patch.setattr(HfApi, "list_models", faulty)
        expected = {"failed": 1} if fault == "fails" else {}
        expected |= {} if (author, fault) == ("org", "fails") else {"up-to-date": 2}
        assert report_of(PRIVATE + WATCH).counts == expected
    assert public(hub) == [A, B]
    assert report_of(PRIVATE + WATCH).counts == {"up-to-date": 2}


@pytest.mark.parametrize(("request_path", "name"), [("^/api/models$", "me/*"), (f"/{B}/resolve/", B)])
def test_a_run_that_may_have_missed_an_orphan_fails(hub, request_path, name):
    mirror()
    del hub.repos[STATE]
    hub.repos["org/b"].gated = "manual"
    hub.fail("GET", request_path, 400)
    failures = [result for result in report_of(model("a")).results if result.status == "failed"]
    assert [(result.source, "orphan" in result.reason) for result in failures] == [(name, True)]
    assert statuses(model("a")) == {A: "up-to-date", B: "orphaned"}
    assert public(hub) == [A]


def test_a_model_that_a_listing_lacks_keeps_its_place_within_the_limit(hub, monkeypatch):
    from huggingface_hub import HfApi

    hub.repos["org/b"].created -= DAY
    entries, list_models = PRIVATE + WATCH + "limit = 1", HfApi.list_models
    assert statuses(entries) == {A: "converted"}
    monkeypatch.setattr(HfApi, "list_models", lambda *a, **k: [m for m in list_models(*a, **k) if m.id != "org/a"])
    assert statuses(entries) == {A: "up-to-date"}
    assert public(hub) == [A]


def test_an_empty_listing_fails_its_copies_and_does_not_close_them(hub):
    mirror()
    del hub.repos["org/a"], hub.repos["org/b"]
    assert report_of(PRIVATE + WATCH).counts == {"failed": 2}
    assert public(hub) == [A, B]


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
