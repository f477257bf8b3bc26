"""Compares a source's copies with the source, and finds the work that each copy needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hubquant.checkpoints.adapters.open_adapter import refuse_adapter_beside
from hubquant.checkpoints.hub_repo import find_repo
from hubquant.errors import UnsupportedError
from hubquant.mirroring.closing import Closing, close_if_too_open
from hubquant.mirroring.copy_repos import Need, find_need
from hubquant.mirroring.faults import reason_not_to_retry
from hubquant.mirroring.held_back import reason_to_hold_back
from hubquant.mirroring.state import timestamp
from hubquant.mirroring.turn import SourceUpdate, Turn, Verdict, result_for, stopped_results
from hubquant.mirroring.upstream import NoAccessError, Upstream, inspect_upstream, names_own_base, reason_to_skip
from hubquant.mirroring.wanted import Copy
from hubquant.output.publishing.side_branch import has_branch, remove_branch
from hubquant.output.publishing.visibility import Access, access_to
from hubquant.output.reconciling.contents import Contents
from hubquant.progress import Progress
from hubquant.records.provenance import Change, Work
from hubquant.records.results import Mirrored, Status


class Survey(NamedTuple):
    """The outcome of checking a source. `turn` has the results of the copies that need no work."""

    upstream: Upstream | None  # None if the source did not open.
    needs: list[tuple[Copy, Need]]
    turn: Turn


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
        closing = update.closings.get(copy.key, Closing())
        try:
            if not closing.was_closed:
                closing = close_if_too_open(copy, upstream, update.dry_run, progress)
        except Exception as error:
            # If the source failed in any other way, that error is the one to report.
            if upstream or isinstance(source_error, UnsupportedError | NoAccessError):
                results += stopped_results([copy], error, progress)
                continue
        try:
            if upstream:
                outcome = assess(update, upstream, copy, turn.verdicts)
            else:
                outcome = _result_if_deleted(update, copy) or stopped_results([copy], source_error, progress)[0]
                if outcome.status == "skipped" and not names_own_base(copy):
                    turn.verdicts[copy.key] = Verdict(outcome.status, outcome.reason, {})
        except Exception as error:
            outcome = stopped_results([copy], error, progress)[0]
            turn.verdicts[copy.key] = Verdict(outcome.status, outcome.reason, {})
        if isinstance(outcome, Need):
            change = outcome.change._replace(reason=f"{outcome.change.reason} {closing.remark}".strip())
            needs.append((copy, replace(outcome, change=change)))
            continue
        if closing.was_closed and outcome.status == "up-to-date":
            outcome = replace(outcome, status="would-refresh" if update.dry_run else "refreshed")
        results.append(replace(outcome, reason=f"{outcome.reason} {closing.remark}".strip()))
    return Survey(upstream, needs, turn)


def assess(update: SourceUpdate, upstream: Upstream, copy: Copy, verdicts: dict[str, Verdict]) -> Need | Mirrored:
    """Return the work that a copy needs, or else its result. If that result will last, add it to `verdicts`."""

    def settled(status: Status, reason: str, repos: Sequence[Contents] = ()) -> Mirrored:
        verdicts[copy.key] = Verdict(status, reason, {repo.title: str(repo.store.origin.commit) for repo in repos})
        return result_for(copy, status, reason)

    if reason := reason_to_skip(upstream, copy):
        return settled("skipped", reason)
    need = find_need(upstream, copy)
    if not need.repos and (deleted := _result_if_deleted(update, copy)):
        return settled(deleted.status, deleted.reason)
    if update.force and need.change.work is not Work.CONVERT:
        need = replace(need, change=Change(Work.CONVERT, "--force asks for it."))
    if need.change.work is Work.KEEP:
        # A run leaves its side branch behind if it is killed after its commit, or if another run publishes first.
        untidy = [repo.title for repo in need.repos if not update.dry_run and has_branch(repo.title, copy.variant)]
        if [repo for repo in untidy if not remove_branch(repo, copy.variant)]:
            return result_for(copy, "up-to-date", need.change.reason)  # Without a verdict, the next run tries again.
        return settled("up-to-date", need.change.reason, need.repos)
    if not (upstream.adapter or copy.options["no_adapter"]):
        refuse_adapter_beside(upstream.repo)
    if need.change.work is Work.CONVERT and (reason := reason_not_to_convert(update, upstream, copy)):
        return settled("skipped", reason, need.repos)
    return need


def _result_if_deleted(update: SourceUpdate, copy: Copy) -> Mirrored | None:
    """Return the result of a copy whose repo its owner has deleted or emptied."""
    if update.force or copy.repo.lower() not in update.previously_made:
        return None
    if (repo := find_repo(copy.repo)) and repo.files:
        return None
    reason = f"It was deleted. To make it again, run with --only {copy.source} --force."
    if not copy.is_drafter and access_to(copy.drafter_repo) is Access.PUBLIC:
        reason += f" {copy.drafter_repo} is still public."
    return result_for(copy, "skipped", reason)


def reason_not_to_convert(update: SourceUpdate, upstream: Upstream, copy: Copy) -> str | None:
    """Return why converting the copy is pointless after an earlier attempt, or None if it is worth trying."""
    if update.force:
        return None
    return reason_not_to_retry(update.faults.get(copy.key), copy, upstream) or reason_to_hold_back(copy, upstream)
