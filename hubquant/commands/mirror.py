"""Keeps quantized copies of Hub models up to date."""

import random
import tempfile
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from hubquant.errors import HubquantError, InputError, Outdated, Paused, TooLossy, UnsupportedError
from hubquant.execution.evaluating import requested_evaluation
from hubquant.execution.execute import execute
from hubquant.execution.hub_sink import HubSink
from hubquant.execution.options import check_options
from hubquant.execution.planned import PlannedConversion
from hubquant.execution.preparing import Location, prepare
from hubquant.execution.refresh import refresh
from hubquant.execution.report import model_name
from hubquant.execution.sinks import PassingSink, Sink
from hubquant.formats.base import Format
from hubquant.ladders.making import link_siblings
from hubquant.methods.base import Method
from hubquant.mirroring.config import parse_duration
from hubquant.mirroring.holding_back import explanation, reason_to_hold_back, remember
from hubquant.mirroring.status import Action, Need, check_room, is_private, need_of, open_own, record
from hubquant.mirroring.upstream import NoAccess, Upstream, look_at, not_allowed, objection
from hubquant.mirroring.wanted import Copy, choices_in, load_copies
from hubquant.mirroring.watching import find_copies
from hubquant.planning.choices import Choices, Options
from hubquant.progress import Progress
from hubquant.publishing.account import Account
from hubquant.publishing.side_branch import has_branch, remove_branch
from hubquant.publishing.targets import Destination, make_private
from hubquant.recipes.recipe import Recipe
from hubquant.records.mirror_report import Mirrored, MirrorReport, Status
from hubquant.records.reports import Published
from hubquant.redaction import redact
from hubquant.registry import load_plugins
from hubquant.running.cache import cache_folder
from hubquant.text import format_size, parse_size
from hubquant.writing.resources import Resources, pick_backend, pick_threads

_USES_BUDGET = ("converted", "refreshed", "would-convert", "would-refresh", "paused", "held-back")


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


def mirror(
    config: Location,
    *,
    dry_run: bool = False,
    max_models: int | None = None,
    max_time: str | float | None = None,
    ray: str | None = None,
    backend: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    max_memory: str | int | None = None,
    max_disk: str | int | None = None,
    progress: Progress | None = None,
) -> MirrorReport:
    """Bring the copies that a TOML file asks for up to date. A model that fails is a result, not an exception."""
    started, progress = time.time(), progress or Progress()
    resources = Resources(backend, device, threads, max_memory, max_disk)
    _check_flags(resources, max_models)
    load_plugins(progress)
    settings, wanted = load_copies(Path(config).expanduser(), _settle)
    max_time = settings.max_time if max_time is None else max_time
    deadline = None if max_time is None else started + parse_duration(max_time)

    copies, results = find_copies(wanted, partial(_explain, progress=progress), progress)
    by_source = defaultdict(list)
    for copy in copies:
        by_source[copy.source.lower(), copy.revision, copy.adapter].append(copy)
    account = Account()
    updates = [SourceUpdate(group, resources, deadline, dry_run, account) for group in by_source.values()]
    # With no memory of earlier runs, only chance gets past a model that uses up the time of every run.
    if deadline and not dry_run and random.random() < 0.5:
        random.shuffle(updates)

    budget = max_models or settings.max_models or len(updates)
    results += _within_budget(deque(updates), budget, deadline, None if dry_run else ray, progress)
    order = {(copy.source, copy.repo, copy.variant): number for number, copy in enumerate(copies)}
    results.sort(key=lambda result: order.get((result.source, result.repo or "", result.variant), len(order)))
    return MirrorReport(results, dry_run, time.time() - started)


def mirror_source(update: SourceUpdate, progress: Progress | None = None) -> list[Mirrored]:
    """A result for each copy."""
    progress = progress or Progress()
    upstream, needs, results = _survey(update, progress)
    if not (upstream and needs):
        return results
    try:
        with tempfile.TemporaryDirectory() as folder:
            needs = [(copy.with_files(update.files, Path(folder)), need) for copy, need in needs]
            results += list(_bring_up_to_date(update, upstream, needs, progress))
    except Exception as error:
        return results + _stopped([copy for copy, _ in needs], error, progress)
    _link(update, upstream, results, progress)
    return results


def _link(update: SourceUpdate, upstream: Upstream, results: Sequence[Mirrored], progress: Progress) -> None:
    copies = {copy.repo: copy for copy in update.copies if copy.entry.collection}
    if linked := [each for each in results if each.published and each.repo in copies]:
        name = copies[str(linked[0].repo)].options.get("name") or model_name(upstream.repos[-1].origin)
        link_siblings(name, [], [each.published[-1] for each in linked], True, progress)


def _survey(
    update: SourceUpdate, progress: Progress
) -> tuple[Upstream | None, list[tuple[Copy, Need]], list[Mirrored]]:
    """The source, the copies that need work, and the results of the others."""
    copies = update.copies
    progress.say(f"Checking {copies[0].source}")
    try:
        upstream = look_at(copies[0], load_plugins().provider, progress)
    except Exception as error:
        return None, [], _stopped(copies, error, progress)
    needs, results = [], []
    for copy in copies:
        try:
            if reason := objection(upstream, copy):
                results.append(_result(copy, "skipped", reason))
            elif (need := need_of(upstream, copy)).action is Action.NOTHING:
                if not update.dry_run:  # A run may have been killed right after its last commit.
                    for repo in (repo for repo in need.repos if has_branch(repo, copy.variant)):
                        remove_branch(repo, copy.variant)
                results.append(_result(copy, "up-to-date", need.reason))
            elif need.action is Action.CONVERT and (reason := reason_to_hold_back(copy, record(upstream, copy))):
                for repo in need.repos if is_private(upstream, copy) and not update.dry_run else ():
                    make_private(repo)
                results.append(_result(copy, "skipped", reason))
            else:
                needs.append((copy, need))
        except Exception as error:
            results += _stopped([copy], error, progress)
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
                yield _result(copy, "would-refresh", reason)
            elif update.dry_run:
                size = format_size(planned.report.weight_bytes)
                yield _result(copy, "would-convert", f"{reason} It would take {size}.")
            elif action is Action.REFRESH:
                published = refresh(planned, update.destination(upstream, copy), progress)
                yield _result(copy, "refreshed", reason, published)
            else:
                conversions.append((copy, planned, reason))
        except Outdated as error:
            conversions.append((copy, planned, f"{reason} {error}"))
        except Exception as error:
            yield from _stopped([copy], error, progress)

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
        return _stopped([copy for copy, _, _ in group], error, progress)
    results = []
    for outcome, (copy, planned, reason) in zip(outcomes, group, strict=True):
        if isinstance(outcome, TooLossy):
            remember(copy, dict(planned.mirror), outcome.kl)
            results.append(_result(copy, "held-back", explanation(copy, outcome.kl)))
        elif isinstance(outcome, Exception):
            results += _stopped([copy], outcome, progress)
        else:
            results.append(_result(copy, "converted", reason, outcome.published))
    return results


def _within_budget(
    updates: deque[SourceUpdate], budget: int, deadline: float | None, ray: str | None, progress: Progress
) -> Iterator[Mirrored]:
    """A source is checked only when its turn comes, and the first always is, so that every run gets further.

    One that is up to date, skipped or failing leaves its share of the budget to the next.
    """
    while updates and budget:
        outcomes = _on_ray(ray, updates, budget, progress) if ray else [mirror_source(updates.popleft(), progress)]
        for results in outcomes:
            if any(result.status in _USES_BUDGET for result in results):
                budget -= 1
            yield from results
        if _is_past(deadline):
            break
    for update in updates:
        yield from _deferred(update, "max_time" if budget else "max_models")


def _is_past(deadline: float | None) -> bool:
    return deadline is not None and time.time() >= deadline


def _deferred(update: SourceUpdate, key: str) -> list[Mirrored]:
    return [_result(copy, "deferred", f"`{key}` is used up.") for copy in update.copies]


def _mirror_in_time(update: SourceUpdate) -> list[Mirrored]:
    """Mirrors a source unless the deadline has passed while it waited on the cluster."""
    return _deferred(update, "max_time") if _is_past(update.deadline) else mirror_source(update)


def _on_ray(address: str, waiting: deque[SourceUpdate], budget: int, progress: Progress) -> Iterator[list[Mirrored]]:
    """Takes up to `budget` sources that need work, and spends at most half of the time that is left on finding them."""
    from hubquant.cluster import spread

    deadline = waiting[0].deadline
    halfway = None if deadline is None else (time.time() + deadline) / 2
    updates: list[SourceUpdate] = []
    while waiting and len(updates) < budget:
        update = waiting.popleft()
        _, needs, results = _survey(update, progress)
        yield results
        if needs:
            updates.append(replace(update, copies=[copy for copy, _ in needs]))
        if _is_past(halfway):
            break
    if not updates:
        return

    done: set[tuple[str | None, str]] = set()
    try:
        packed = [
            replace(update, files={f: Path(f).read_bytes() for c in update.copies for f in c.files})
            for update in updates
        ]
        for results in spread(address, _mirror_in_time, packed, progress):
            done |= {(result.repo, result.variant) for result in results}
            yield results
    except Exception as error:
        unfinished = [copy for update in updates for copy in update.copies if (copy.repo, copy.variant) not in done]
        yield _stopped(unfinished, error, progress)


def _result(copy: Copy, status: Status, reason: str = "", published: Sequence[Published] = ()) -> Mirrored:
    return Mirrored(copy.source, copy.repo, status, reason, list(published), copy.variant)


def _stopped(copies: Sequence[Copy], error: Exception, progress: Progress) -> list[Mirrored]:
    reason = _explain(error, progress)

    def result(copy: Copy) -> Mirrored:
        if isinstance(error, NoAccess) and "gated" not in copy.entry.allow:
            return _result(copy, "skipped", not_allowed("gated"))
        if isinstance(error, UnsupportedError | Paused):
            return _result(copy, "paused" if isinstance(error, Paused) else "skipped", reason)
        progress.warn(f"{copy.title} failed: {reason}")
        return _result(copy, "failed", reason)

    return list(map(result, copies))


def _explain(error: Exception, progress: Progress) -> str:
    if isinstance(error, HubquantError | OSError):
        return redact(str(error))
    # Nobody is there to run it again with --debug.
    progress.warn(redact("".join(traceback.format_exception(error))))
    return redact(f"Unexpected {error!r}. Please report it, with the traceback in the log.")


def _check_flags(resources: Resources, max_models: int | None) -> None:
    if max_models is not None and max_models < 1:
        raise InputError(f"--max-models {max_models} is not possible. Use 1 or more.")
    pick_threads(pick_backend(resources.backend, resources.device), resources.threads, resources.max_memory, 0)
    if resources.max_disk is not None:
        parse_size(resources.max_disk, "--max-disk")


def _settle(options: Options) -> tuple[Recipe | None, Choices, Method, Format, str, dict[str, Any]]:
    checked = check_options(options, load_plugins(), Progress())
    return checked.recipe, checked.choices, checked.method, checked.format, checked.label, checked.card
