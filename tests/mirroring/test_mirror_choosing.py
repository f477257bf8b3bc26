"""Which sources a mirror takes, and how much it may store."""

import sys
import time
from types import SimpleNamespace

import pytest

import hubquant
from support.mirroring import PRIVATE, WATCH, A, B, mirror, report_of, statuses

pytestmark = pytest.mark.usefixtures("_two_sources")
DAY = 86400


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
