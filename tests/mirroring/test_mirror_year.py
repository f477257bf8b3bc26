"""A mirror that is left alone: weekly runs on fresh disks, while its sources and the Hub do what they like.

HUBQUANT_WHOLE_YEAR=1 runs 52 weeks over 200 sources, and counts the requests for 1,000 copies.
HUBQUANT_SEED gives another year.
"""

import os
import random
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

import hubquant
from support.faults import run_until_killed
from support.hub_store import Repo
from support.mirroring import STATE, Sources, set_clock, version_of, wipe_disk

IS_WHOLE = bool(os.environ.get("HUBQUANT_WHOLE_YEAR"))
WEEKS, SOURCES, COPIES = (52, 200, 1000) if IS_WHOLE else (12, 20, 24)
CONFIG = """namespace = "me"
orphans = "private"
[[watch]]
author = ["org", "team"]
licenses = ["mit", "apache-2.0"]
method = "rtn"
eval = false
"""
TROUBLES = ("kill", "rate limit", None, "full quota", "kill", "outage", None)
CHANGES = ("weights", "gated", "vanish", "relicense", "private", "takedown", "card", "relicense within", "weights")


@dataclass
class Source:
    id: str
    version: int = 1
    license: str = "mit"
    nan: bool = False
    text: str = ""
    gated: bool = False
    private: bool = False
    is_gone: bool = False
    is_taken_down: bool = False

    @property
    def copy(self):
        return f"me/{self.id.partition('/')[2]}-4bit-mlx"

    @property
    def is_hidden(self):
        """The token is a member of `team`, so it sees that organisation's private models and no others."""
        return self.is_gone or (self.private and not self.id.startswith("team/"))


class Year:
    def __init__(self, hub, files, seed):
        self.hub, self.files, self.rng = hub, files, random.Random(seed)
        self.sources, self.changes, self.seen = [], 0, Counter()
        self.conversions, self.failures, self.closed = Counter(), Counter(), set()

    def release(self, source):
        files = self.files(source.version, source.license, nan=source.nan, text=source.text)
        self.hub.add_repo(source.id, files, source.private, source.gated)

    def let_a_week_pass(self, week):
        living = [source for source in self.sources if not source.is_gone]
        for source in self.rng.sample(living, min(len(living), 3)):
            self.change(source, CHANGES[self.changes % len(CHANGES)])
            self.changes += 1
        while len(self.sources) < SOURCES * min((week + 4) / WEEKS, 1):
            number = len(self.sources)
            self.sources.append(Source(f"{('org', 'team')[number % 2]}/m{number}", nan=number % 13 == 5))
            self.release(self.sources[-1])

    def change(self, source, change):
        if change == "vanish":
            source.is_gone = bool(self.hub.repos.pop(source.id))
        elif change == "takedown":
            if source.copy in self.published:  # A run has reported it, so the mirror knows of it.
                source.is_taken_down |= bool(self.hub.repos.pop(source.copy, None))
        elif change in ("gated", "private"):
            setattr(source, change, not getattr(source, change))
            vars(self.hub.repos[source.id]).update(private=source.private, gated=source.gated and "manual")
        else:
            source.version += change == "weights"
            source.nan &= change != "weights"
            source.text += "More. " * (change == "card")
            source.license = {"relicense": "cc-by-nc-4.0", "relicense within": "apache-2.0"}.get(change, source.license)
            self.release(source)

    def run(self, trouble):
        """Return the report of a run that was not killed."""
        wipe_disk()
        hub, rng = self.hub, self.rng
        hub.storage_is_full = trouble == "full quota"
        if trouble == "kill":
            self.seen["killed"] += run_until_killed(
                "mirror", ["mirror.toml"], {"threads": 1}, rng.randrange(150), "work"
            )
            return None
        strikes = {10 * rng.randrange(20) for _ in range(8)} if trouble in ("rate limit", "outage") else ()
        hub.log.clear()

        def strike(method, path):
            if len(hub.log) in strikes:  # An outage lasts longer than the retries.
                hub.fail(method, f"^{path}$", *((429, 2) if trouble == "rate limit" else (503, 4)))

        hub.before = strike
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01)))
            report = hubquant.mirror("mirror.toml", threads=1, max_models=rng.choice([None, None, 3]))
        hub.before = None
        hub._faults.clear()
        return report

    @property
    def published(self):
        return {name for name in self.seen if name.startswith("me/")}

    def check_always(self):
        """What holds after any run, however it has ended."""
        hub = self.hub
        assert hub.repos[STATE].private if STATE in hub.repos else True
        assert [source.copy for source in self.sources if source.is_taken_down and source.copy in hub.repos] == []
        assert [name for name in self.closed if name in hub.repos and not hub.repos[name].private] == []
        self.closed |= {
            name for name, repo in hub.repos.items() if name.startswith("me/") and repo.private and self.has(name)
        }
        assert [key for key, count in self.conversions.items() if count > 1] == []

    def has(self, copy):
        return copy in self.hub.repos and "hubquant.json" in self.hub.repos[copy].at("main").files

    def check_clean(self, report):
        hub, results = self.hub, {result.repo: result for result in report.results}
        for source in self.sources:
            result, has_copy = results.pop(source.copy, None), self.has(source.copy)
            is_public = source.copy in hub.repos and not hub.repos[source.copy].private
            if (source.gated or source.private) and not source.is_hidden:
                assert not is_public, source
            if source.is_hidden or source.license == "cc-by-nc-4.0":
                assert (result and result.status) == ("orphaned" if has_copy else None), (source, result)
                assert not result or ("no longer be found" if source.is_hidden else "cc-by-nc-4.0") in result.reason
                assert not is_public, source
            elif result.status in ("converted", "refreshed", "up-to-date"):
                files = hub.files(source.copy)
                assert version_of(files) == source.version, source
                assert f"license: {source.license}" in files["README.md"].decode()
                assert (source.nan, source.gated, source.private) == (False, False, False), source
            elif result.status != "deferred":
                causes = {
                    "gated": source.gated,
                    "private": source.private,
                    "deleted": source.is_taken_down,
                    "NaN": source.nan,
                }
                assert any(applies and word in result.reason for word, applies in causes.items()), (source, result)
                self.failures[source.id] += result.status == "failed"
                assert self.failures[source.id] <= source.nan or not source.nan, source
            if result:
                self.seen.update([result.status, *[source.copy] * has_copy])
        assert results == {}


@pytest.mark.slow
def test_a_year_of_weekly_runs(hub, tmp_path, monkeypatch):
    year, commit = Year(hub, Sources(tmp_path / "source"), int(os.environ.get("HUBQUANT_SEED", "1"))), Repo.commit

    def count_conversions(repo, files, message, branch="main"):
        """A conversion commits its shard to the side branch, and then to main."""
        if message.startswith(("Quantize", "Add model.safetensors")):
            path = "model.safetensors" if branch == "main" else "partial/model.safetensors"
            version = version_of({"model.safetensors": files[path].path.read_bytes()})
            year.conversions[repo.id, version, branch] += 1
        return commit(repo, files, message, branch)

    monkeypatch.setattr(Repo, "commit", count_conversions)
    Path("mirror.toml").write_text(CONFIG)
    start = 1.8e9  # A fixed date, because the day decides which history file a run reads.
    for week in range(WEEKS):
        set_clock(monkeypatch, start + week * 7 * 86400)
        year.let_a_week_pass(week)
        trouble = TROUBLES[week % len(TROUBLES)] if 0 < week < WEEKS - 1 else None
        report = year.run(trouble)
        year.check_always()
        if trouble in (None, "rate limit"):
            year.check_clean(report)
    counts = {name: count for name, count in year.seen.items() if not name.startswith("me/")}
    print(counts, f"{len(year.published)} copies, {sum(source.is_taken_down for source in year.sources)} taken down")
    assert all(counts.get(name) for name in ("killed", "converted", "up-to-date", "orphaned", "skipped"))
    assert any(source.is_taken_down for source in year.sources)
    assert len({branch for _, _, branch in year.conversions}) == 2  # The count goes by the wording of two commits.


@pytest.mark.slow
def test_a_run_with_nothing_to_do_takes_no_request_for_a_copy(hub, tmp_path):
    """Half of the sources are named, and half are watched. Most copies are clones, which the mirror has to find."""
    files, ids = Sources(tmp_path / "source")(), [f"{('org', 'team')[n % 2]}/m{n}" for n in range(COPIES // 2)]
    for source in ids:
        hub.add_repo(source, files)
    presets = 'presets = ["4bit", "8bit"]\n'
    named = "".join(f'[[model]]\nsource = "{source}"\n{presets}' for source in ids[1::2])
    Path("mirror.toml").write_text(f'namespace = "me"\n{named}[[watch]]\nauthor = "org"\n{presets}')
    hubquant.mirror("mirror.toml", only=ids[0], threads=1)
    for preset in ("4bit", "8bit"):
        made = hub.files(f"me/m0-{preset}-mlx")
        for number, source in list(enumerate(ids))[3:]:
            manifest = made["hubquant.json"].replace(b'"org/m0"', f'"{source}"'.encode())
            hub.add_repo(f"me/m{number}-{preset}-mlx", made | {"hubquant.json": manifest})
    hub.log.clear()
    assert hubquant.mirror("mirror.toml", threads=1).counts == {"converted": 4, "up-to-date": COPIES - 4}
    print(f"The first run took {len(hub.log)} requests")
    wipe_disk()
    hub.log.clear()
    report = hubquant.mirror("mirror.toml")
    assert report.counts == {"up-to-date": COPIES}
    reads = sum("/resolve/" in path for _, path, _ in hub.log)
    print(f"{len(hub.log) - reads} API requests and {reads} file reads, in {report.seconds:.1f} s")
    assert {method for method, _, _ in hub.log} == {"GET"}
    assert len(hub.log) <= 6 + COPIES // 50  # A free account has 1,000 in five minutes. A listing's page has 100 repos.
