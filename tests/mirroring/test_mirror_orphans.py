"""Copies whose source has gone or closed, or which the config no longer asks for."""

import pytest

from support.mirroring import PRIVATE, STATE, WATCH, A, B, history, mirror, model, public, report_of, statuses

pytestmark = pytest.mark.usefixtures("_two_sources")
DAY = 86400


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
