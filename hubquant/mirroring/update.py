"""One source's turn in a mirror's run: find what its copies need, and then refresh or convert them."""

import math
import shutil
import tempfile
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from hubquant.cache import cache_folder
from hubquant.checkpoints.adapters.open_adapter import refuse_adapter_beside
from hubquant.checkpoints.hub_calls import StorageFullError
from hubquant.checkpoints.hub_repo import HubRepo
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
from hubquant.mirroring.upstream import NoAccessError, Upstream, inspect_upstream, not_allowed_reason, reason_to_skip
from hubquant.mirroring.wanted import Copy, without_eval
from hubquant.output.publishing.side_branch import has_branch, remove_branch
from hubquant.output.publishing.targets import Account, Destination
from hubquant.output.publishing.visibility import Access, hide_if_empty
from hubquant.output.reconciling.contents import repo_contents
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
from hubquant.records.provenance import Work
from hubquant.records.results import Mirrored, Published, Status
from hubquant.redaction import redact
from hubquant.text import format_size, parse_size

_STATUSES_THAT_USE_BUDGET = ("converted", "refreshed", "would-convert", "would-refresh", "paused", "held-back")
_STORAGE_IS_FULL = "The Hub has no storage left for it."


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

    def destination(self, upstream: Upstream, copy: Copy) -> Destination:
        """Return where to push a copy. The copy of a private or gated source is private."""
        is_private = copy.entry.private or upstream.access is not Access.PUBLIC
        return Destination(copy.repo, is_private or None, Intent.MIRROR, self.account)

    def sink(self, upstream: Upstream, copy: Copy) -> Sink:
        """Return the sink that uploads a copy."""
        folder = _work_root() / f"{copy.repo} {copy.variant}".strip()
        # No other copy works in this folder, so a calibration there with other settings will never be resumed.
        return HubSink(folder, self.destination(upstream, copy), spares_calibration=False)


@dataclass
class Turn:
    """What became of one source's copies in this run."""

    results: list[Mirrored] = field(default_factory=list)
    was_stopped: bool = False  # Whether the Hub, the network or the disk ended a conversion.
    storage_is_full: bool = False

    @property
    def uses_budget(self) -> bool:
        """Whether the turn counts towards `max_models`. A faulty source must not use up every run's budget."""
        return self.was_stopped or any(result.status in _STATUSES_THAT_USE_BUDGET for result in self.results)


class Survey(NamedTuple):
    """The outcome of checking a source: the source if it opened, the copies that need work, and the others' results."""

    upstream: Upstream | None
    needs: list[tuple[Copy, Need]]
    results: list[Mirrored]


class _Pending(NamedTuple):
    """A copy that is planned and waits for its conversion."""

    copy: Copy
    planned: PlannedConversion
    reason: str


def mirror_source(update: SourceUpdate, progress: Progress | None = None) -> Turn:
    """Bring the copies of one source up to date. Every failure becomes a result."""
    progress = progress or Progress()
    upstream, needs, results = survey_source(update, progress)
    turn = Turn(results, storage_is_full=update.storage_is_full)
    if upstream and needs:
        try:
            with tempfile.TemporaryDirectory() as folder:
                needs = [(copy.with_files(update.files, Path(folder)), need) for copy, need in needs]
                _bring_up_to_date(update, upstream, needs, turn, progress)
        except Exception as error:
            done = {(result.repo, result.variant) for result in turn.results}
            unfinished = [copy for copy, _ in needs if (copy.repo, copy.variant) not in done]
            turn.results += stopped_results(unfinished, error, progress)
    if upstream:
        link_copies(update, upstream, turn.results, progress)
    return turn


def link_copies(update: SourceUpdate, upstream: Upstream, results: Sequence[Mirrored], progress: Progress) -> None:
    """Link the published copies whose entries set `collection` to each other.

    Up-to-date copies are linked too, because the run that made them may have been killed before it linked them.
    """
    copies = {copy.repo: copy for copy in update.copies if copy.entry.collection and not update.dry_run}
    published = [result.repo for result in results if result.published or result.status == "up-to-date"]
    if linked := [copies[repo] for repo in published if repo in copies]:
        name = linked[0].options.get("name") or model_name(upstream.repos[-1].origin)
        link_siblings(name, [], [copy.repo for copy in linked], progress, is_ladder=True)


def survey_source(update: SourceUpdate, progress: Progress) -> Survey:
    """Compare each copy with its source. A copy that is more public than it may be is made private at once."""
    progress.say(f"Checking {update.copies[0].source}")
    upstream, source_error = None, None
    try:
        upstream = inspect_upstream(update.copies[0], progress)
    except Exception as error:
        source_error = error
    needs: list[tuple[Copy, Need]] = []
    results: list[Mirrored] = []
    for copy in update.copies:
        remark, was_too_public = "", False
        try:
            remark, was_too_public = restrict_visibility(copy, upstream, update.dry_run, progress)
        except Exception as error:
            # If the source failed in any other way, that error is the one to report.
            if upstream or isinstance(source_error, UnsupportedError | NoAccessError):
                results += stopped_results([copy], error, progress)
                continue
        try:
            outcome = (
                _assess(update, upstream, copy) if upstream else stopped_results([copy], source_error, progress)[0]
            )
        except Exception as error:
            outcome = stopped_results([copy], error, progress)[0]
        if isinstance(outcome, Need):
            change = outcome.change._replace(reason=f"{outcome.change.reason} {remark}".strip())
            needs.append((copy, replace(outcome, change=change)))
            continue
        if was_too_public and outcome.status == "up-to-date":
            outcome = replace(outcome, status="would-refresh" if update.dry_run else "refreshed")
        results.append(replace(outcome, reason=f"{outcome.reason} {remark}".strip()))
    return Survey(upstream, needs, results)


def _assess(update: SourceUpdate, upstream: Upstream, copy: Copy) -> Need | Mirrored:
    """Return the work that a copy needs, or its result if it is up to date or must be skipped."""
    if reason := reason_to_skip(upstream, copy):
        return result_for(copy, "skipped", reason)
    need = find_need(upstream, copy)
    if need.change.work is Work.KEEP:
        for repo in need.repos:  # A run that was killed right after its commit has left its side branch.
            if not update.dry_run and has_branch(repo.title, copy.variant):
                remove_branch(repo.title, copy.variant)
        return result_for(copy, "up-to-date", need.change.reason)
    if not (upstream.adapter or copy.options["no_adapter"]):
        refuse_adapter_beside(upstream.repo)
    if need.change.work is Work.CONVERT and (reason := reason_to_hold_back(copy, upstream)):
        return result_for(copy, "skipped", reason)
    return need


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
            progress.say(f"{copy.title}: {reason}")
            if update.dry_run and work is Work.REFRESH:
                turn.results.append(result_for(copy, "would-refresh", reason))
            elif update.dry_run:
                size = format_size(planned.report.weight_bytes)
                turn.results.append(result_for(copy, "would-convert", f"{reason} It would take {size}."))
            elif work is Work.REFRESH:
                coming = [other.variant for other, _ in needs if other.repo == copy.repo]
                published = refresh_copy(planned, need, update.sink(upstream, copy), coming, update.resources, progress)
                turn.results.append(result_for(copy, "refreshed", reason, published))
            else:
                pending.append(_Pending(copy, planned, reason))
        except Outdated as error:
            if held_back := reason_to_hold_back(copy, upstream):
                turn.results.append(result_for(copy, "skipped", held_back))
            else:
                pending.append(_Pending(copy, planned, f"{reason} {error}"))
        except Exception as error:
            turn.results += stopped_results([copy], error, progress)
    if pending:
        _convert(update, upstream, pending, turn, progress)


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
    if turn.storage_is_full:
        turn.results += [result_for(job.copy, "deferred", _STORAGE_IS_FULL) for job in group]
        return
    conversions = [(job.planned, update.sink(upstream, job.copy)) for job in group]
    try:
        resources = replace(update.resources, stream=True)
        needs = DiskNeeds.of([_as_it_would_run(job.planned, resources) for job in group])
        max_disk = _make_room([sink.folder for _, sink in conversions], needs.when_relayed, resources.max_disk)
        outcomes = execute(conversions, replace(resources, max_disk=max_disk), progress, deadline=update.deadline)
    except Exception as error:
        outcomes = [error] * len(group)

    for outcome, (copy, _, reason) in zip(outcomes, group, strict=True):
        if not isinstance(outcome, Exception):
            turn.results.append(result_for(copy, "converted", reason, outcome.published))
        elif isinstance(outcome, TooLossy) and not math.isfinite(outcome.kl):
            # A failing device gives NaN or infinity as readily as a bad copy does, so the copy is not held back.
            fault = HubquantError(f"Its KL divergence measured as {outcome.kl}. The next run tries again.")
            turn.results += stopped_results([copy], fault, progress)
        elif isinstance(outcome, TooLossy):
            record_held_back(copy, upstream, outcome.kl)
            turn.results.append(result_for(copy, "held-back", held_back_reason(copy, outcome.kl)))
        else:
            is_copy_at_fault = isinstance(outcome, InputError | VerificationError)
            turn.was_stopped |= isinstance(outcome, HubquantError | OSError) and not is_copy_at_fault
            turn.storage_is_full |= isinstance(outcome, StorageFullError)
            turn.results += stopped_results([copy], outcome, progress)
    for outcome, (copy, _, _) in zip(outcomes, group, strict=True):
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
    return Mirrored(copy.source, copy.repo, status, reason, list(published), copy.variant)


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
