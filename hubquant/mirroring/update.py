"""One source's turn in a mirror's run: refresh or convert the copies that `survey.py` finds out of date."""

import math
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hubquant.checkpoints.hub_calls import StorageFullError
from hubquant.checkpoints.hub_repo import HubRepo, find_repo
from hubquant.checkpoints.side_files import read_side_files
from hubquant.errors import HubquantError, InputError, Outdated, Paused, TooLossy, UnsupportedError, VerificationError
from hubquant.mirroring.copy_repos import Need, open_owned_repo
from hubquant.mirroring.faults import fault_of
from hubquant.mirroring.held_back import held_back_reason, record_held_back
from hubquant.mirroring.survey import assess, reason_not_to_convert, survey_source
from hubquant.mirroring.turn import SourceUpdate, Turn, Verdict, result_for, stopped_results, unfinished
from hubquant.mirroring.upstream import Upstream
from hubquant.mirroring.wanted import Copy, without_eval
from hubquant.mirroring.work_folders import make_room
from hubquant.output.publishing.collection import link_published
from hubquant.output.publishing.visibility import hide_if_empty
from hubquant.output.reconciling.contents import repo_contents
from hubquant.output.reconciling.permission import Intent
from hubquant.output.reconciling.reconcile import Wanted, reconcile
from hubquant.pipeline.defaults import with_defaults
from hubquant.pipeline.disk_needs import DiskNeeds
from hubquant.pipeline.execute import execute
from hubquant.pipeline.planned import PlannedConversion, model_name
from hubquant.pipeline.preparing import prepare
from hubquant.pipeline.pushing import push_refreshed
from hubquant.pipeline.refreshing import refreshed_artifacts, restore_companions
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.resources import Resources
from hubquant.progress import Progress
from hubquant.records.provenance import Work
from hubquant.records.results import Mirrored, Published
from hubquant.text import format_size

_STORAGE_IS_FULL = "The Hub has no storage left for it."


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
            turn.results += stopped_results(unfinished(update.copies, turn.results), error, progress)
    return end_turn(update, upstream, turn, progress)


def end_turn(update: SourceUpdate, upstream: Upstream | None, turn: Turn, progress: Progress) -> Turn:
    """Link the copies to each other. If the turn has changed any, check them again, so that they get their stamps."""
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
                assess(after, upstream, copy, turn.verdicts)
    # The listings do not show which base an adapter names, nor that a collection is incomplete.
    if not is_linked or (upstream.adapter and not update.copies[0].adapter):
        turn.verdicts.clear()
    return turn


def _link_copies(update: SourceUpdate, upstream: Upstream, results: Sequence[Mirrored], progress: Progress) -> bool:
    """Link the published copies whose entries set `collection` to each other. Return whether that has worked.

    Up-to-date copies are linked too, because the run that made them may have been killed before it linked them.
    """
    copies = {copy.repo: copy for copy in update.copies if copy.entry.collection and not update.dry_run}
    published = [result.repo for result in results if result.published or result.status == "up-to-date"]
    if not (linked := [copies[repo] for repo in published if repo in copies]):
        return True
    name = linked[0].options.get("name") or model_name(upstream.repos[-1].origin)
    return link_published(name, [copy.repo for copy in linked], True, progress).is_complete


def _refuse_if_perhaps_deleted(update: SourceUpdate, copy: Copy) -> None:
    """Raise an error for a copy whose repo is missing or empty, unless the state can show that it was never made.

    A token that is limited to some repos can never save the state. It may still fill the empty repos that it was given.
    """
    state_error = update.read_error or update.save_error
    if state_error and not update.force and (update.read_error or not find_repo(copy.repo)):
        raise HubquantError(f"It is not made, because it may have been deleted. {state_error}")


def _bring_up_to_date(
    update: SourceUpdate, upstream: Upstream, needs: list[tuple[Copy, Need]], turn: Turn, progress: Progress
) -> None:
    """Plan each copy, refresh the copies whose weights are still good, and convert the others together."""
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
            if obstacle := reason_not_to_convert(update, upstream, copy):
                turn.results.append(result_for(copy, "skipped", obstacle))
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
        max_disk = make_room([sink.folder], needed_bytes, [needed_bytes], max_disk, progress)
    return push_refreshed(artifacts, repos[0], sink, max_disk, progress)


def _as_it_would_run(planned: PlannedConversion, resources: Resources) -> PlannedConversion:
    """Return the plan with the default method and evaluation, which change how much disk it needs."""
    try:
        return with_defaults(planned, resources)
    except InputError:  # `execute` refuses this copy again, and makes the others.
        return planned


def _convert(update: SourceUpdate, upstream: Upstream, group: list[_Pending], turn: Turn, progress: Progress) -> None:
    """Convert and publish the copies over one reading of their source, and add their results to the turn."""
    conversions = [(job.planned, update.sink(upstream, job.copy, "Quantize", job.reason)) for job in group]
    try:
        resources = replace(update.resources, stream=True)
        plans = [_as_it_would_run(job.planned, resources) for job in group]
        together, alone = DiskNeeds.of(plans).when_relayed, [DiskNeeds.of([plan]).when_relayed for plan in plans]
        max_disk = make_room([sink.folder for _, sink in conversions], together, alone, resources.max_disk, progress)
        outcomes = execute(conversions, replace(resources, max_disk=max_disk), progress, deadline=update.deadline)
    except Exception as error:
        outcomes = [error] * len(group)

    for outcome, (copy, _, reason, _) in zip(outcomes, group, strict=True):
        if isinstance(outcome, Exception):
            _record_error(outcome, update, upstream, copy, turn, progress)
        else:
            turn.results.append(result_for(copy, "converted", reason, outcome.published))
            turn.conversions.append(outcome)
    for outcome, (copy, *_) in zip(outcomes, group, strict=True):
        if isinstance(outcome, Exception) and not isinstance(outcome, Paused):
            with suppress(HubquantError):  # Empty repos were created only to check the write access.
                hide_if_empty(copy.repo)
                hide_if_empty(copy.drafter_repo)


def _record_error(
    error: Exception, update: SourceUpdate, upstream: Upstream, copy: Copy, turn: Turn, progress: Progress
) -> None:
    """Add a conversion that was paused, was held back or has failed to the turn."""
    if not isinstance(error, Paused):
        del turn.growth[copy.key]
    if fault := fault_of(error, copy, upstream, update.faults.get(copy.key)):
        turn.faults[copy.key] = fault
    if isinstance(error, TooLossy) and not math.isfinite(error.kl):
        # NaN or infinity may come from a failing device, so the copy is not held back.
        turn.results += stopped_results([copy], HubquantError(turn.faults[copy.key].reason), progress)
    elif isinstance(error, TooLossy):
        record_held_back(copy, upstream, error.kl)
        held_back = result_for(copy, "held-back", held_back_reason(copy, error.kl))
        turn.results.append(replace(held_back, kl=error.kl))
    else:
        is_copy_at_fault = isinstance(error, InputError | VerificationError)
        turn.was_stopped |= isinstance(error, HubquantError | OSError) and not is_copy_at_fault
        turn.storage_is_full |= isinstance(error, StorageFullError)
        turn.results += stopped_results([copy], error, progress)
