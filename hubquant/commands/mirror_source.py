"""Brings a mirror's copies of one source up to date."""

import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hubquant.errors import HubquantError, InputError, Outdated, Paused, TooLossy, UnsupportedError
from hubquant.execution.evaluating import requested_evaluation
from hubquant.execution.execute import execute
from hubquant.execution.hub_sink import HubSink
from hubquant.execution.planned import PlannedConversion
from hubquant.execution.preparing import prepare
from hubquant.execution.refresh import refresh
from hubquant.execution.report import model_name
from hubquant.execution.sinks import PassingSink, Sink
from hubquant.ladders.making import link_siblings
from hubquant.mirroring.holding_back import explanation, reason_to_hold_back, remember
from hubquant.mirroring.status import Action, Need, check_room, is_private, need_of, open_own, record
from hubquant.mirroring.upstream import NoAccess, Upstream, look_at, not_allowed, objection
from hubquant.mirroring.wanted import Copy, choices_in
from hubquant.progress import Progress
from hubquant.publishing.account import Account
from hubquant.publishing.side_branch import has_branch, remove_branch
from hubquant.publishing.targets import Destination, make_private
from hubquant.records.mirror_report import Mirrored, Status
from hubquant.records.reports import Published
from hubquant.redaction import redact
from hubquant.registry import load_plugins
from hubquant.running.cache import cache_folder
from hubquant.text import format_size
from hubquant.writing.resources import Resources


@dataclass(frozen=True)
class SourceUpdate:
    """The copies of one source. `files` carries the local files that they name to another machine."""

    copies: Sequence[Copy]
    resources: Resources
    deadline: float | None
    dry_run: bool
    account: Account
    files: Mapping[str, bytes] = field(default_factory=dict)

    def destination(self, upstream: Upstream, copy: Copy) -> Destination:
        return Destination(copy.repo, is_private(upstream, copy) or None, account=self.account)

    def sink(self, upstream: Upstream, copy: Copy) -> Sink:
        """An evaluation reads the whole copy, so that is written to the disk first."""
        # Only this copy works in its folder, so a calibration there for other settings will never be resumed.
        folder = cache_folder() / "work" / f"{copy.repo} {copy.variant}".strip()
        kind = PassingSink if "eval" in copy.settings else HubSink
        return kind(folder, self.destination(upstream, copy), force=kind is PassingSink, spares_calibration=False)


def mirror_source(update: SourceUpdate, progress: Progress | None = None) -> list[Mirrored]:
    """A result for each copy."""
    progress = progress or Progress()
    upstream, needs, results = survey(update, progress)
    if not (upstream and needs):
        return results
    try:
        with tempfile.TemporaryDirectory() as folder:
            needs = [(copy.with_files(update.files, Path(folder)), need) for copy, need in needs]
            results += list(_bring_up_to_date(update, upstream, needs, progress))
    except Exception as error:
        return results + stopped([copy for copy, _ in needs], error, progress)
    _link(update, upstream, results, progress)
    return results


def _link(update: SourceUpdate, upstream: Upstream, results: Sequence[Mirrored], progress: Progress) -> None:
    copies = {copy.repo: copy for copy in update.copies if copy.entry.collection}
    if linked := [each for each in results if each.published and each.repo in copies]:
        name = copies[str(linked[0].repo)].options.get("name") or model_name(upstream.repos[-1].origin)
        link_siblings(name, [], [each.published[-1] for each in linked], progress, is_ladder=True)


def survey(update: SourceUpdate, progress: Progress) -> tuple[Upstream | None, list[tuple[Copy, Need]], list[Mirrored]]:
    """The source, the copies that need work, and the results of the others."""
    copies = update.copies
    progress.say(f"Checking {copies[0].source}")
    try:
        upstream = look_at(copies[0], load_plugins().provider, progress)
    except Exception as error:
        return None, [], stopped(copies, error, progress)
    needs, results = [], []
    for copy in copies:
        try:
            if reason := objection(upstream, copy):
                results.append(result_for(copy, "skipped", reason))
            elif (need := need_of(upstream, copy)).action is Action.NOTHING:
                if not update.dry_run:  # A run may have been killed right after its last commit.
                    for repo in (repo for repo in need.repos if has_branch(repo, copy.variant)):
                        remove_branch(repo, copy.variant)
                results.append(result_for(copy, "up-to-date", need.reason))
            elif need.action is Action.CONVERT and (reason := reason_to_hold_back(copy, record(upstream, copy))):
                for repo in need.repos if is_private(upstream, copy) and not update.dry_run else ():
                    make_private(repo)
                results.append(result_for(copy, "skipped", reason))
            else:
                needs.append((copy, need))
        except Exception as error:
            results += stopped([copy], error, progress)
    return upstream, needs, results


def _bring_up_to_date(
    update: SourceUpdate, upstream: Upstream, needs: list[tuple[Copy, Need]], progress: Progress
) -> Iterator[Mirrored]:
    source = upstream.open()
    conversions: list[tuple[Copy, PlannedConversion, str]] = []
    for copy, (action, reason, _) in needs:
        try:
            evaluation = requested_evaluation(
                copy.options.get("eval", copy.entry.eval), copy.entry.max_kl, copy.options
            )
            planned = prepare(source, None, choices_in(copy.options), progress, evaluation=evaluation)
            planned = replace(planned, mirror=record(upstream, copy))
            if any(artifact.folder for artifact in planned.plan.artifacts):
                open_own(copy.drafter_repo, upstream)
            if planned.variant:
                check_room(copy, upstream, planned.manifests("cpu")[""])
            progress.say(f"{copy.title}: {reason}")
            if evaluation and update.deadline and planned.method.calibrated and action is Action.CONVERT:
                progress.warn("With `eval`, a calibration that `max_time` pauses can go on only on this disk.")
            if update.dry_run and action is Action.REFRESH:
                yield result_for(copy, "would-refresh", reason)
            elif update.dry_run:
                size = format_size(planned.report.weight_bytes)
                yield result_for(copy, "would-convert", f"{reason} It would take {size}.")
            elif action is Action.REFRESH:
                published = refresh(planned, update.destination(upstream, copy), progress)
                yield result_for(copy, "refreshed", reason, published)
            else:
                conversions.append((copy, planned, reason))
        except Outdated as error:
            conversions.append((copy, planned, f"{reason} {error}"))
        except Exception as error:
            yield from stopped([copy], error, progress)

    for is_evaluated in (False, True):  # Their sinks are of two kinds.
        if group := [each for each in conversions if bool(each[1].evaluation) == is_evaluated]:
            yield from _convert(update, upstream, group, progress)


def _convert(
    update: SourceUpdate, upstream: Upstream, group: list[tuple[Copy, PlannedConversion, str]], progress: Progress
) -> list[Mirrored]:
    conversions = [(planned, update.sink(upstream, copy)) for copy, planned, _ in group]
    try:
        outcomes = execute(conversions, replace(update.resources, stream=True), progress, deadline=update.deadline)
    except Exception as error:
        if isinstance(error, InputError) and len(group) > 1:  # One preset that is refused must not hold up the rest.
            progress.warn(f"Taking the presets one at a time, each with a reading of its own. Together: {error}")
            return [result for one in group for result in _convert(update, upstream, [one], progress)]
        return stopped([copy for copy, _, _ in group], error, progress)
    results = []
    for outcome, (copy, planned, reason) in zip(outcomes, group, strict=True):
        if isinstance(outcome, TooLossy):
            remember(copy, dict(planned.mirror), outcome.kl)
            results.append(result_for(copy, "held-back", explanation(copy, outcome.kl)))
        elif isinstance(outcome, Exception):
            results += stopped([copy], outcome, progress)
        else:
            results.append(result_for(copy, "converted", reason, outcome.published))
    return results


def result_for(copy: Copy, status: Status, reason: str = "", published: Sequence[Published] = ()) -> Mirrored:
    return Mirrored(copy.source, copy.repo, status, reason, list(published), copy.variant)


def stopped(copies: Sequence[Copy], error: Exception, progress: Progress) -> list[Mirrored]:
    reason = explain(error, progress)

    def result(copy: Copy) -> Mirrored:
        if isinstance(error, NoAccess) and "gated" not in copy.entry.allow:
            return result_for(copy, "skipped", not_allowed("gated"))
        if isinstance(error, UnsupportedError | Paused):
            return result_for(copy, "paused" if isinstance(error, Paused) else "skipped", reason)
        progress.warn(f"{copy.title} failed: {reason}")
        return result_for(copy, "failed", reason)

    return list(map(result, copies))


def explain(error: Exception, progress: Progress) -> str:
    if isinstance(error, HubquantError | OSError):
        return redact(str(error))
    # Nobody is there to run it again with --debug.
    progress.warn(redact("".join(traceback.format_exception(error))))
    return redact(f"Unexpected {error!r}. Please report it, with the traceback in the log.")
