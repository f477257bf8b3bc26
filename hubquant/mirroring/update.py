"""One source's turn in a mirror's run: find what its copies need, and then refresh or convert them."""

import math
import shutil
import tempfile
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple

from hubquant.cache import cache_folder
from hubquant.checkpoints.adapters.open_adapter import refuse_adapter_beside
from hubquant.checkpoints.hub_calls import StorageFullError
from hubquant.checkpoints.hub_repo import HubRepo, find_repo
from hubquant.checkpoints.side_files import read_side_files
from hubquant.errors import HubquantError, InputError, Outdated, Paused, TooLossy, UnsupportedError, VerificationError
from hubquant.mirroring.copy_repos import (
    Need,
    find_need,
    held_back_reason,
    open_owned_repo,
    reason_to_hold_back,
    record_held_back,
    restrict_visibility,
)
from hubquant.mirroring.faults import fault_of, reason_not_to_retry
from hubquant.mirroring.state import Fault, timestamp
from hubquant.mirroring.upstream import (
    NoAccessError,
    Upstream,
    inspect_upstream,
    names_own_base,
    not_allowed_reason,
    reason_to_skip,
)
from hubquant.mirroring.wanted import Copy, without_eval
from hubquant.output.publishing.side_branch import has_branch, remove_branch
from hubquant.output.publishing.targets import Account, Destination
from hubquant.output.publishing.visibility import Access, access_to, hide_if_empty
from hubquant.output.reconciling.contents import Contents, repo_contents
from hubquant.output.reconciling.permission import Intent
from hubquant.output.reconciling.reconcile import Wanted, reconcile
from hubquant.output.staging import holds_calibration, lock_folder, size_on_disk
from hubquant.pipeline.defaults import with_defaults
from hubquant.pipeline.disk_needs import DiskNeeds
from hubquant.pipeline.execute import execute
from hubquant.pipeline.ladder import link_siblings
from hubquant.pipeline.planned import PlannedConversion, model_name
from hubquant.pipeline.preparing import prepare
from hubquant.pipeline.pushing import push_refreshed
from hubquant.pipeline.restoring import restore_companions
from hubquant.pipeline.reusing import refreshed_artifacts
from hubquant.pipeline.sinks import HubSink, Sink
from hubquant.pipeline.writing.resources import Resources, free_bytes
from hubquant.progress import Progress
from hubquant.records.provenance import Change, Work
from hubquant.records.results import Conversion, Mirrored, Published, Status
from hubquant.redaction import redact
from hubquant.text import format_size, parse_size

_STATUSES_THAT_USE_BUDGET = ("converted", "refreshed", "would-convert", "would-refresh", "paused", "held-back")
_STORAGE_IS_FULL = "The Hub has no storage left for it."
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
        folder = _work_root() / f"{copy.repo} {copy.variant}".strip()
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


class Survey(NamedTuple):
    """The outcome of checking a source: the source if it opened, the copies that need work, and the others' results."""

    upstream: Upstream | None
    needs: list[tuple[Copy, Need]]
    turn: Turn


class _Pending(NamedTuple):
    """A copy that is planned and waits for its conversion."""

    copy: Copy
    planned: PlannedConversion
    reason: str
    need: Need

    @property
    def size(self) -> int:
        """The bytes of the copy's weight files, without those that the presets of a repo share."""
        return sum(sum(artifact.shards.values()) for artifact in self.planned.report.artifacts)

    def growth(self, counts_companions: bool) -> int:
        """Return by how many bytes the conversion makes the weight files of its repos grow."""
        manifests = [repo.manifest for repo in self.need.repos if repo.manifest]
        old = (each.variant_named(self.copy.variant) for each in manifests)
        growth = self.size - sum(sum(each.shards.values()) for each in old if each)
        if counts_companions:
            shared = {part: each.size for manifest in manifests for part, each in manifest.companions.items()}
            growth += sum(each.size - shared.get(part, 0) for part, each in self.planned.report.companions.items())
        return growth


def mirror_source(update: SourceUpdate, progress: Progress | None = None) -> Turn:
    """Bring the copies of one source up to date. Every failure becomes a result."""
    progress = progress or Progress()
    upstream, needs, turn = survey_source(update, progress)
    if upstream and needs:
        try:
            with tempfile.TemporaryDirectory() as folder:
                needs = [(copy.with_files(update.files, Path(folder)), need) for copy, need in needs]
                _bring_up_to_date(update, upstream, needs, turn, progress)
        except Exception as error:
            done = {(result.repo, result.variant) for result in turn.results}
            unfinished = [copy for copy, _ in needs if (copy.repo, copy.variant) not in done]
            turn.results += stopped_results(unfinished, error, progress)
    return end_turn(update, upstream, turn, progress)


def end_turn(update: SourceUpdate, upstream: Upstream | None, turn: Turn, progress: Progress) -> Turn:
    """Link the copies, and check those again that the turn has changed, so that the next run need not."""
    if not upstream:
        return turn
    turn.results = [replace(result, commit=upstream.repo.commit) for result in turn.results]
    is_linked = _link_copies(update, upstream, turn.results, progress)
    has_changed = turn.faults or any(result.published or result.status == "held-back" for result in turn.results)
    if has_changed or any(copy.entry.collection for copy in update.copies):  # Linking may commit too.
        after = replace(update, force=False, faults={**update.faults, **turn.faults})
        for copy in update.copies:
            turn.verdicts.pop(copy.key, None)
            with suppress(HubquantError):
                _assess(after, upstream, copy, turn.verdicts)
    # The listings do not show which base an adapter names, nor that a collection is incomplete.
    if not is_linked or (upstream.adapter and not update.copies[0].adapter):
        turn.verdicts.clear()
    return turn


class _WarningCounter(Progress):
    def __init__(self, progress: Progress) -> None:
        self._progress, self.count = progress, 0

    def say(self, message: str) -> None:
        self._progress.say(message)

    def warn(self, message: str) -> None:
        self.count += 1
        self._progress.warn(message)


def _link_copies(update: SourceUpdate, upstream: Upstream, results: Sequence[Mirrored], progress: Progress) -> bool:
    """Link the published copies whose entries set `collection` to each other. Return whether that has worked.

    Up-to-date copies are linked too, because the run that made them may have been killed before it linked them.
    """
    copies = {copy.repo: copy for copy in update.copies if copy.entry.collection and not update.dry_run}
    published = [result.repo for result in results if result.published or result.status == "up-to-date"]
    warnings = _WarningCounter(progress)
    if linked := [copies[repo] for repo in published if repo in copies]:
        name = linked[0].options.get("name") or model_name(upstream.repos[-1].origin)
        link_siblings(name, [], [copy.repo for copy in linked], warnings, is_ladder=True)
    return not warnings.count


def survey_source(update: SourceUpdate, progress: Progress) -> Survey:
    """Compare each copy with its source. A copy that is more public than it may be is made private at once."""
    progress.say(f"{timestamp()} Checking {update.copies[0].source}")
    upstream, source_error = None, None
    try:
        upstream = inspect_upstream(update.copies[0], progress)
    except Exception as error:
        source_error = error
    needs: list[tuple[Copy, Need]] = []
    turn = Turn(storage_is_full=update.storage_is_full)
    results = turn.results
    for copy in update.copies:
        remark, was_too_public = update.closings.get(copy.key, ("", False))
        try:
            if not was_too_public:
                remark, was_too_public = restrict_visibility(copy, upstream, update.dry_run, progress)
        except Exception as error:
            # If the source failed in any other way, that error is the one to report.
            if upstream or isinstance(source_error, UnsupportedError | NoAccessError):
                results += stopped_results([copy], error, progress)
                continue
        try:
            if upstream:
                outcome = _assess(update, upstream, copy, turn.verdicts)
            else:
                outcome = _deleted(update, copy) or stopped_results([copy], source_error, progress)[0]
                if outcome.status == "skipped" and not names_own_base(copy):
                    turn.verdicts[copy.key] = Verdict(outcome.status, outcome.reason, {})
        except Exception as error:
            outcome = stopped_results([copy], error, progress)[0]
            turn.verdicts[copy.key] = Verdict(outcome.status, outcome.reason, {})
        if isinstance(outcome, Need):
            change = outcome.change._replace(reason=f"{outcome.change.reason} {remark}".strip())
            needs.append((copy, replace(outcome, change=change)))
            continue
        if was_too_public and outcome.status == "up-to-date":
            outcome = replace(outcome, status="would-refresh" if update.dry_run else "refreshed")
        results.append(replace(outcome, reason=f"{outcome.reason} {remark}".strip()))
    return Survey(upstream, needs, turn)


def _assess(update: SourceUpdate, upstream: Upstream, copy: Copy, verdicts: dict[str, Verdict]) -> Need | Mirrored:
    """Return the work that a copy needs, or else its result. If that result will last, add it to `verdicts`."""

    def settled(status: Status, reason: str, repos: Sequence[Contents] = ()) -> Mirrored:
        verdicts[copy.key] = Verdict(status, reason, {r.title: str(r.store.origin.commit) for r in repos})
        return result_for(copy, status, reason)

    if reason := reason_to_skip(upstream, copy):
        return settled("skipped", reason)
    need = find_need(upstream, copy)
    if not need.repos and (deleted := _deleted(update, copy)):
        return settled(deleted.status, deleted.reason)
    if update.force and need.change.work is not Work.CONVERT:
        need = replace(need, change=Change(Work.CONVERT, "--force asks for it."))
    if need.change.work is Work.KEEP:
        # A run that was killed right after its commit has left its side branch.
        untidy = [repo for repo in need.repos if not update.dry_run and has_branch(repo.title, copy.variant)]
        for repo in untidy:
            remove_branch(repo.title, copy.variant)
        # The next run sees whether those branches are gone.
        return (
            result_for(copy, "up-to-date", need.change.reason)
            if untidy
            else settled("up-to-date", need.change.reason, need.repos)
        )
    if not (upstream.adapter or copy.options["no_adapter"]):
        refuse_adapter_beside(upstream.repo)
    if need.change.work is Work.CONVERT and (reason := _reason_not_to_convert(update, upstream, copy)):
        return settled("skipped", reason, need.repos)
    return need


def _deleted(update: SourceUpdate, copy: Copy) -> Mirrored | None:
    """Return the result of a copy whose repo its owner has deleted or emptied."""
    if update.force or copy.repo.lower() not in update.once_made or ((repo := find_repo(copy.repo)) and repo.files):
        return None
    reason = f"It was deleted. To make it again, run with --only {copy.source} --force."
    if not copy.is_drafter and access_to(copy.drafter_repo) is Access.PUBLIC:
        reason += f" {copy.drafter_repo} is still public."
    return result_for(copy, "skipped", reason)


def _refuse_if_perhaps_deleted(update: SourceUpdate, copy: Copy) -> None:
    """Raise an error for a copy whose repo is missing or empty, unless the state can show that it was never made.

    A token that is limited to some repos can never save the state. It may still fill the empty ones that it was given.
    """
    fault = update.state_fault or update.save_fault
    if fault and not update.force and (update.state_fault or not find_repo(copy.repo)):
        raise HubquantError(f"It is not made, because it may have been deleted. {fault}")


def _reason_not_to_convert(update: SourceUpdate, upstream: Upstream, copy: Copy) -> str | None:
    """Return why an earlier conversion shows that this one would be in vain."""
    if update.force:
        return None
    return reason_not_to_retry(update.faults.get(copy.key), copy, upstream) or reason_to_hold_back(copy, upstream)


def _bring_up_to_date(
    update: SourceUpdate, upstream: Upstream, needs: list[tuple[Copy, Need]], turn: Turn, progress: Progress
) -> None:
    """Plan each copy, refresh those whose weights are still good, and convert the others together."""
    source, pending = upstream.open(), []
    for copy, need in needs:
        work, reason = need.change
        try:
            planned = prepare(source, None, without_eval(copy.options), progress, evaluation=copy.evaluation)
            planned = replace(planned, mirror=copy.record)
            if any(artifact.folder for artifact in planned.plan.artifacts):
                open_owned_repo(copy.drafter_repo, upstream, copy)
            if need.repos:  # Refuse to overwrite another tool's file, in a dry run too.
                manifest = next(iter(planned.manifests("cpu").values()))
                reconcile(Wanted(manifest, {}), need.repos[0], Intent.MIRROR)
            else:
                _refuse_if_perhaps_deleted(update, copy)
            progress.say(f"{copy.title}: {reason}")
            if update.dry_run and work is Work.REFRESH:
                turn.results.append(result_for(copy, "would-refresh", reason))
            elif work is Work.REFRESH:
                coming = [other.variant for other, _ in needs if other.repo == copy.repo]
                sink = update.sink(upstream, copy, "Refresh", reason)
                published = refresh_copy(planned, need, sink, coming, update.resources, progress)
                turn.results.append(result_for(copy, "refreshed", reason, published))
            else:
                pending.append(_Pending(copy, planned, reason, need))
        except Outdated as error:
            if held_back := _reason_not_to_convert(update, upstream, copy):
                turn.results.append(result_for(copy, "skipped", held_back))
            else:
                pending.append(_Pending(copy, planned, f"{reason} {error}", need))
        except Exception as error:
            turn.results += stopped_results([copy], error, progress)
            if isinstance(error, UnsupportedError):
                turn.verdicts[copy.key] = Verdict("skipped", turn.results[-1].reason, {})
    if not (pending := _within_storage(update, pending, turn)):
        return
    turn.download_bytes = max(job.planned.report.download_bytes for job in pending)
    if update.dry_run:
        turn.results += [replace(result_for(job.copy, "would-convert", job.reason), size=job.size) for job in pending]
    else:
        _convert(update, upstream, pending, turn, progress)


def _within_storage(update: SourceUpdate, pending: list[_Pending], turn: Turn) -> list[_Pending]:
    """Return the conversions that the Hub and `max_storage` have room for. Defer the others."""
    admitted: list[_Pending] = []
    for job in pending:
        growth = job.growth(counts_companions=all(other.copy.repo != job.copy.repo for other in admitted))
        room = None if update.room is None else max(update.room - sum(turn.growth.values()), 0)
        if turn.storage_is_full:
            turn.results.append(result_for(job.copy, "deferred", _STORAGE_IS_FULL))
        elif room is not None and growth > room:
            reason = f"It would add {format_size(growth)}, and {format_size(room)} of `max_storage` is left."
            turn.results.append(result_for(job.copy, "deferred", reason))
        else:
            admitted.append(job)
            turn.growth[job.copy.key] = growth
    return admitted


def refresh_copy(
    planned: PlannedConversion,
    need: Need,
    sink: Sink,
    coming: Collection[str],
    resources: Resources,
    progress: Progress,
) -> list[Published]:
    """Publish a copy's small files and headers again. Raise `Outdated` if its tensors must be converted."""
    side_files = read_side_files(planned.source.store, planned.report.source)
    # Another preset's refresh may have changed the files that a repo's presets share.
    repos = [repo_contents(HubRepo(need.repos[0].title, None))] if planned.variant else need.repos
    if restore_companions(planned, repos[0], sink, resources, progress):
        repos = [repo_contents(HubRepo(repos[0].title, None))]
    artifacts = refreshed_artifacts(planned.with_side_files(side_files), side_files, repos)
    artifacts = [replace(artifact, coming=coming) for artifact in artifacts]
    if planned.evaluation and not (planned.evaluation.is_default or artifacts[0].manifest.evaluation):
        raise Outdated("Its figures no longer hold.")
    max_disk = resources.max_disk
    if needed_bytes := artifacts[0].rewritten_bytes:
        max_disk = _make_room([sink.folder], needed_bytes, max_disk)
    return push_refreshed(artifacts, repos[0], sink, max_disk, progress)


def _as_it_would_run(planned: PlannedConversion, resources: Resources) -> PlannedConversion:
    try:
        return with_defaults(planned, resources)
    except InputError:  # `execute` refuses this copy again, and makes the others.
        return planned


def _convert(update: SourceUpdate, upstream: Upstream, group: list[_Pending], turn: Turn, progress: Progress) -> None:
    """Convert and publish the copies over one reading of their source, and add their results to the turn."""
    conversions = [(job.planned, update.sink(upstream, job.copy, "Quantize", job.reason)) for job in group]
    try:
        resources = replace(update.resources, stream=True)
        needs = DiskNeeds.of([_as_it_would_run(job.planned, resources) for job in group])
        max_disk = _make_room([sink.folder for _, sink in conversions], needs.when_relayed, resources.max_disk)
        outcomes = execute(conversions, replace(resources, max_disk=max_disk), progress, deadline=update.deadline)
    except Exception as error:
        outcomes = [error] * len(group)

    for outcome, (copy, _, reason, _) in zip(outcomes, group, strict=True):
        if not isinstance(outcome, Exception):
            turn.results.append(result_for(copy, "converted", reason, outcome.published))
            turn.conversions.append(outcome)
            continue
        if not isinstance(outcome, Paused):
            del turn.growth[copy.key]
        if fault := fault_of(outcome, copy, upstream, update.faults.get(copy.key)):
            turn.faults[copy.key] = fault
        if isinstance(outcome, TooLossy) and not math.isfinite(outcome.kl):
            # A failing device gives NaN or infinity as readily as a bad copy does, so the copy is not held back.
            turn.results += stopped_results([copy], HubquantError(turn.faults[copy.key].reason), progress)
        elif isinstance(outcome, TooLossy):
            record_held_back(copy, upstream, outcome.kl)
            held_back = result_for(copy, "held-back", held_back_reason(copy, outcome.kl))
            turn.results.append(replace(held_back, kl=outcome.kl))
        else:
            is_copy_at_fault = isinstance(outcome, InputError | VerificationError)
            turn.was_stopped |= isinstance(outcome, HubquantError | OSError) and not is_copy_at_fault
            turn.storage_is_full |= isinstance(outcome, StorageFullError)
            turn.results += stopped_results([copy], outcome, progress)
    for outcome, (copy, *_) in zip(outcomes, group, strict=True):
        if isinstance(outcome, Exception) and not isinstance(outcome, Paused):
            with suppress(HubquantError):  # Empty repos were created only to check the write access.
                hide_if_empty(copy.repo)
                hide_if_empty(copy.drafter_repo)


def _work_root() -> Path:
    """Return the folder in which copies are made, and in which unfinished work waits for the next run."""
    return cache_folder() / "work"


def _make_room(in_use: Collection[Path], needed_bytes: int, max_disk: str | int | None) -> str | int | None:
    """Delete other copies' unfinished work until `needed_bytes` fit. Return `max_disk` less the work that is kept.

    Folders without a calibration go first, because a calibration takes far longer to repeat than rounding does.
    """
    root, idle_sizes = _work_root(), {}
    for folder in root.glob("*/*"):
        if folder not in in_use:
            # A locked folder belongs to another run on this machine, which has a limit of its own.
            with suppress(InputError, OSError), lock_folder(folder):
                idle_sizes[folder] = size_on_disk(folder)
    limit = free_bytes(root) + sum(idle_sizes.values()) + sum(map(size_on_disk, in_use))
    if max_disk is not None:
        limit = min(limit, parse_size(max_disk, "--max-disk"))
    for folder in sorted(idle_sizes, key=holds_calibration):
        if needed_bytes + sum(idle_sizes.values()) > limit:
            with suppress(InputError, OSError), lock_folder(folder):
                shutil.rmtree(folder)
            del idle_sizes[folder]
    kept_bytes = sum(idle_sizes.values())
    return parse_size(max_disk, "--max-disk") - kept_bytes if max_disk is not None and kept_bytes else max_disk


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
