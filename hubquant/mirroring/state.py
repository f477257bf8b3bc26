"""What must outlive a copy: which copies there were, which mirror asks for them, and which sources have failed.

All mirrors of a namespace share one `State`. The state also caches what the copies' manifests say, to save requests.
Repos and copies are keyed by their names in lower case.
"""

import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from hubquant.checkpoints.source_hashes import hash_json
from hubquant.records.results import Status

T = TypeVar("T")
Time = Annotated[datetime, Meta(tz=True)]
_HEARTBEAT = timedelta(days=7)  # A run with nothing to do makes no commit, except to show that it still runs.
_RETIRED_AFTER = timedelta(days=45)  # Longer than a monthly schedule and `_HEARTBEAT` together.


class _Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass


class Variant(_Record, frozen=True, kw_only=True):
    """One preset in a repo. `size` counts the bytes of its weight files."""

    size: int
    kl: float | None = None


class RepoRecord(_Record, frozen=True, kw_only=True):
    """What a repo held at `commit`. Only a mirror's repo has `sources`, which stay after the repo is deleted."""

    id: str
    commit: str | None = None
    sources: tuple[str, ...] = ()  # The model, and the adapter if there is one.
    variants: dict[str, Variant] = {}  # The presets that a mirror has made and that are still there.
    shared_size: int = 0  # The bytes of the weight files that the presets share.

    @property
    def size(self) -> int:
        return self.shared_size + sum(variant.size for variant in self.variants.values())


class Fault(_Record, frozen=True, kw_only=True):
    """Why a conversion failed. The conversion is tried again when `key` changes, or from `retry_at` on."""

    key: str
    reason: str
    retry_at: Time | None = None


class CopyRecord(_Record, frozen=True, kw_only=True):
    """One mirror's latest result for a copy that it asks for or has reported. `stamps.py` explains `stamp`."""

    source: str
    is_asked: bool = True
    was_ever_asked: bool = True  # Otherwise this mirror has only reported the copy as an orphan.
    status: Status | None = None
    reason: str = ""
    stamp: str = ""
    fault: Fault | None = None


@dataclass(frozen=True)
class Identity:
    """What tells a mirror from the others in its namespace.

    `name` is the config's `id`, or else the name of its file. `place` is a hash of that file's folder.
    """

    name: str
    place: str = ""


class MirrorInfo(_Record, frozen=True, kw_only=True):
    name: str
    place: str = ""
    last_run: Time


class State(Struct, kw_only=True):
    """The content of state.json. `copies` has a table for each of the `mirrors`."""

    repos: dict[str, RepoRecord]
    mirrors: dict[str, MirrorInfo]
    copies: dict[str, dict[str, CopyRecord]]

    @staticmethod
    def empty() -> "State":
        return State(repos={}, mirrors={}, copies={})

    def snapshot(self) -> "State":
        copies = {mirror: dict(records) for mirror, records in self.copies.items()}
        return State(repos=dict(self.repos), mirrors=dict(self.mirrors), copies=copies)

    def check_in(self, identity: Identity, asked: Collection[str]) -> str:
        """Record that this mirror runs, and return its key in `mirrors`.

        A config without an `id` is recognised by its file's name, and by either its folder or a copy that it asks for.
        So the config may be edited, or be checked out into a new folder for each run. In a new folder, it must still
        ask for one of its earlier copies.
        """

        def similarity(mirror: str) -> tuple[bool, int]:
            records = self.copies.get(mirror, {})
            in_common = sum(copy in records and records[copy].is_asked for copy in asked)
            return self.mirrors[mirror].place == identity.place, in_common

        same_name = (mirror for mirror, info in self.mirrors.items() if info.name == identity.name)
        key = max((mirror for mirror in same_name if any(similarity(mirror))), key=similarity, default=None)
        key = key or f"{identity.name}-{hash_json(identity.place)[:8]}"
        if key not in self.mirrors or now() - self.mirrors[key].last_run >= _HEARTBEAT:
            self.mirrors[key] = MirrorInfo(name=identity.name, place=identity.place, last_run=now())
        self.copies.setdefault(key, {})
        return key

    def asked_by_others(self, mirror: str) -> Iterator[str]:
        """Yield the keys of the copies that other mirrors ask for, unless those mirrors have stopped running."""
        for key, info in self.mirrors.items():
            if key != mirror and now() - info.last_run < _RETIRED_AFTER:
                yield from (copy for copy, record in self.copies.get(key, {}).items() if record.is_asked)


def merged(base: State, ours: State, theirs: State) -> State:
    """Merge three ways: start from `theirs`, which another run may have saved, and add our changes since `base`."""
    repos = _merged_table(base.repos, ours.repos, theirs.repos)
    # This run may have seen a repo before the other run filled it. That must not erase the record that it was made.
    for name, record in theirs.repos.items():
        if record.sources and record != base.repos.get(name) and not (name in repos and repos[name].sources):
            repos[name] = record
    copies = {
        mirror: _merged_table(*(state.copies.get(mirror, {}) for state in (base, ours, theirs)))
        for mirror in {*ours.copies, *theirs.copies}
    }
    return State(repos=repos, mirrors=_merged_table(base.mirrors, ours.mirrors, theirs.mirrors), copies=copies)


def _merged_table(base: Mapping[str, T], ours: Mapping[str, T], theirs: Mapping[str, T]) -> dict[str, T]:
    kept = {key: value for key, value in theirs.items() if key in ours or key not in base}
    return kept | {key: value for key, value in ours.items() if value != base.get(key)}


def now() -> datetime:
    return datetime.fromtimestamp(int(time.time()), UTC)


def timestamp() -> str:
    """Return the time as logs and reports give it, such as 2027-01-05T03:17:00Z."""
    return f"{now():%Y-%m-%dT%H:%M:%SZ}"
