"""What one source's turn in a mirror's run is given, and the results that it reports."""

import traceback
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple

from hubquant.cache import cache_folder
from hubquant.errors import HubquantError, Paused, UnsupportedError
from hubquant.mirroring.state import Fault, timestamp
from hubquant.mirroring.upstream import (
    NoAccessError,
    Upstream,
    not_allowed_reason,
)
from hubquant.mirroring.wanted import Copy
from hubquant.output.publishing.targets import Account, Destination
from hubquant.output.publishing.visibility import Access
from hubquant.output.reconciling.permission import Intent
from hubquant.pipeline.sinks import HubSink, Sink
from hubquant.pipeline.writing.resources import Resources
from hubquant.progress import Progress
from hubquant.records.results import Conversion, Mirrored, Published, Status
from hubquant.redaction import redact

_STATUSES_THAT_USE_BUDGET = ("converted", "refreshed", "would-convert", "would-refresh", "paused", "held-back")
_LONGEST_MESSAGE = 200


@dataclass(frozen=True)
class SourceUpdate:
    """The copies of one source, with all that is needed to update them on this machine or on a Ray worker."""

    copies: Sequence[Copy]
    resources: Resources
    deadline: float | None
    dry_run: bool
    account: Account
    files: Mapping[str, bytes] = field(default_factory=dict)  # The copies' local files by path, for a worker.
    storage_is_full: bool = False
    room: int | None = None  # The bytes that are left of `max_storage`.
    force: bool = False
    # The rest is what the run knows of these copies. The mappings are by the copies' keys.
    once_made: Collection[str] = ()  # The repos that have held a copy, in lower case.
    state_fault: str = ""  # Why `once_made` is not known.
    save_fault: str = ""  # Why `once_made` may be incomplete.
    faults: Mapping[str, Fault] = field(default_factory=dict)
    closings: Mapping[str, tuple[str, bool]] = field(default_factory=dict)  # What `restrict_visibility` has returned.

    def sink(self, upstream: Upstream, copy: Copy, verb: str, reason: str) -> Sink:
        """Return the sink that uploads a copy. The copy of a private or gated source is private."""
        is_private = copy.entry.private or upstream.access is not Access.PUBLIC
        message = f"{verb} {copy.label} of {copy.source} at {upstream.repo.commit[:7]} with hubquant. {reason}"
        message = shorten(message, _LONGEST_MESSAGE, placeholder=" ...")
        destination = Destination(copy.repo, is_private or None, Intent.MIRROR, self.account, message)
        folder = work_root() / f"{copy.repo} {copy.variant}".strip()
        # No other copy works in this folder, so a calibration there with other settings will never be resumed.
        return HubSink(folder, destination, spares_calibration=False)


class Verdict(NamedTuple):
    """What the next check of a copy will find, unless something changes. `commits` are those of its repos."""

    status: Status
    reason: str
    commits: Mapping[str, str]


@dataclass
class Turn:
    """What became of one source's copies in this run."""

    results: list[Mirrored] = field(default_factory=list)
    was_stopped: bool = False  # Whether the Hub, the network or the disk ended a conversion.
    storage_is_full: bool = False
    conversions: list[Conversion] = field(default_factory=list)
    download_bytes: int = 0
    growth: dict[str, int] = field(default_factory=dict)  # The bytes that each conversion adds, by the copy's key.
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    faults: dict[str, Fault] = field(default_factory=dict)

    @property
    def uses_budget(self) -> bool:
        """Whether the turn counts towards `max_models`. A faulty source must not use up every run's budget."""
        return self.was_stopped or any(result.status in _STATUSES_THAT_USE_BUDGET for result in self.results)


def work_root() -> Path:
    """Return the folder in which copies are made, and in which unfinished work waits for the next run."""
    return cache_folder() / "work"


def result_for(copy: Copy, status: Status, reason: str = "", published: Sequence[Published] = ()) -> Mirrored:
    return Mirrored(copy.source, copy.repo, status, reason, list(published), copy.variant, time=timestamp())


def stopped_results(copies: Sequence[Copy], error: Exception | None, progress: Progress) -> list[Mirrored]:
    """Return the results of copies that an error has ended: skipped, paused or failed."""
    assert error
    reason = describe_error(error, progress)

    def result(copy: Copy) -> Mirrored:
        if isinstance(error, NoAccessError) and "gated" not in copy.entry.allow:
            return result_for(copy, "skipped", not_allowed_reason("gated"))
        if isinstance(error, UnsupportedError | Paused):
            return result_for(copy, "paused" if isinstance(error, Paused) else "skipped", reason)
        progress.warn(f"{copy.title} failed: {reason}")
        return result_for(copy, "failed", reason)

    return list(map(result, copies))


def describe_error(error: Exception, progress: Progress) -> str:
    """Return an error's message without credentials. Log the traceback of an unexpected error."""
    if isinstance(error, HubquantError | OSError):
        return redact(str(error))
    # A mirror runs unattended, so nobody will run it again with --debug.
    progress.warn(redact("".join(traceback.format_exception(error))))
    return redact(f"Unexpected {error!r}. Please report it, with the traceback in the log.")
