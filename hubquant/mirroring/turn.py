"""What one source's turn in a mirror's run is given, and the results that it reports."""

import traceback
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import shorten
from typing import NamedTuple

from hubquant.errors import HubquantError, Paused, UnsupportedError
from hubquant.mirroring.closing import Closing
from hubquant.mirroring.state import Fault, timestamp
from hubquant.mirroring.upstream import NoAccessError, Upstream, not_allowed_reason
from hubquant.mirroring.wanted import Copy
from hubquant.mirroring.work_folders import work_folder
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
    # The rest is what the run knows of these copies. The mappings use the copies' keys.
    previously_made: Collection[str] = ()  # The repos that have held a copy, in lower case.
    read_error: str = ""  # Why `previously_made` is not known.
    save_error: str = ""  # Why `previously_made` may be incomplete.
    faults: Mapping[str, Fault] = field(default_factory=dict)
    closings: Mapping[str, Closing] = field(default_factory=dict)

    def sink(self, upstream: Upstream, copy: Copy, verb: str, reason: str) -> Sink:
        """Return the sink that uploads a copy. The copy of a private or gated source is private."""
        is_private = copy.entry.private or upstream.access is not Access.PUBLIC
        message = f"{verb} {copy.label} of {copy.source} at {upstream.repo.commit[:7]} with hubquant. {reason}"
        message = shorten(message, _LONGEST_MESSAGE, placeholder=" ...")
        destination = Destination(copy.repo, is_private or None, Intent.MIRROR, self.account, message)
        # No other copy works in this folder, so a calibration there with other settings will never be resumed.
        return HubSink(work_folder(copy), destination, spares_calibration=False)


class Verdict(NamedTuple):
    """What the next check of a copy will find, unless something changes. `commits` has its repos' heads."""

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


def result_for(copy: Copy, status: Status, reason: str = "", published: Sequence[Published] = ()) -> Mirrored:
    """Return a copy's result, with the current time."""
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


def unfinished(copies: Iterable[Copy], results: Iterable[Mirrored]) -> list[Copy]:
    """Return the copies that have no result yet."""
    done = {(result.repo, result.variant) for result in results}
    return [copy for copy in copies if (copy.repo, copy.variant) not in done]


def describe_error(error: Exception, progress: Progress) -> str:
    """Return an error's message without credentials. Log the traceback of an unexpected error."""
    if isinstance(error, HubquantError | OSError):
        return redact(str(error))
    # A mirror runs unattended, so nobody will run it again with --debug.
    progress.warn(redact("".join(traceback.format_exception(error))))
    return redact(f"Unexpected {error!r}. Please report it, with the traceback in the log.")
