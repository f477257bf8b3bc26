"""One run of a mirror: which sources get a turn within the budget, here or on a Ray cluster.

Once the time limit has passed, no further source gets a turn. A conversion that is under way raises `Paused` after it
has finished a shard: in `pipeline/lockstep.py` if it runs the model, and otherwise in
`pipeline/writing/shard_writer.py`. The source's other presets then pause with it.
"""

import random
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from hubquant.errors import InputError
from hubquant.mirroring.config import parse_duration
from hubquant.mirroring.update import (
    SourceUpdate,
    Turn,
    describe_error,
    link_copies,
    mirror_source,
    result_for,
    stopped_results,
    survey_source,
)
from hubquant.mirroring.wanted import load_copies
from hubquant.mirroring.watching import find_copies
from hubquant.options import Location
from hubquant.output.publishing.targets import Account
from hubquant.pipeline.entry_point import entry_point, progress_of
from hubquant.pipeline.writing.resources import Resources, pick_backend, pick_threads
from hubquant.progress import Progress
from hubquant.records.results import Mirrored, MirrorReport
from hubquant.registry import load_plugins
from hubquant.text import parse_size


@entry_point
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
    progress: Progress | bool | None = None,
    token: str | bool | None = None,
) -> MirrorReport:
    """Bring the copies that a TOML file asks for up to date. A model that fails is a result, not an exception."""
    started, progress = time.time(), progress_of(progress)
    resources = Resources(backend, device, threads, max_memory, max_disk)
    _check_flags(resources, max_models)
    load_plugins(progress)
    settings, wanted = load_copies(Path(config).expanduser())
    max_time = settings.max_time if max_time is None else max_time
    resources = replace(resources, max_time=None if max_time is None else parse_duration(max_time))
    deadline = None if resources.max_time is None else started + resources.max_time

    copies, results = find_copies(wanted, partial(describe_error, progress=progress), progress)
    by_source = defaultdict(list)
    for copy in copies:
        by_source[copy.source.lower(), copy.revision, copy.adapter].append(copy)
    account = Account()
    updates = [SourceUpdate(group, resources, deadline, dry_run, account) for group in by_source.values()]
    # A run knows nothing of earlier runs, so only a random order gets past a model that uses up every run's time.
    if deadline and not dry_run and random.random() < 0.5:
        random.shuffle(updates)

    budget = max_models or settings.max_models or len(updates)
    results += _take_turns(deque(updates), budget, deadline, None if dry_run else ray, progress)
    order = {(copy.source, copy.repo, copy.variant): number for number, copy in enumerate(copies)}
    results.sort(key=lambda result: order.get((result.source, result.repo or "", result.variant), len(order)))
    return MirrorReport(results, dry_run, time.time() - started)


def _take_turns(
    updates: deque[SourceUpdate], budget: int, deadline: float | None, ray: str | None, progress: Progress
) -> Iterator[Mirrored]:
    """Give the sources their turns until `budget` sources were worked on or the deadline passes. Defer the others.

    The first source always gets its turn, so that every run makes progress. Once the Hub's storage is full, the
    remaining sources are still checked, but none is converted.
    """
    while updates and budget > 0:
        turns = _turns_on_ray(ray, updates, budget, progress) if ray else [mirror_source(updates.popleft(), progress)]
        for turn in turns:
            budget -= turn.uses_budget
            if turn.storage_is_full and updates and not updates[0].storage_is_full:
                updates = deque(replace(update, storage_is_full=True) for update in updates)
            yield from turn.results
        if _is_past(deadline):
            break
    for update in updates:
        yield from _deferred(update, "max_time" if budget > 0 else "max_models")


def _is_past(deadline: float | None) -> bool:
    return deadline is not None and time.time() >= deadline


def _deferred(update: SourceUpdate, key: str) -> list[Mirrored]:
    """Return the results of a source's copies when the limit under this config key is used up."""
    return [result_for(copy, "deferred", f"`{key}` is used up.") for copy in update.copies]


def _mirror_on_worker(update: SourceUpdate) -> Turn:
    """Mirror a source on a Ray worker, unless the deadline passed while the task was queued."""
    return Turn(_deferred(update, "max_time")) if _is_past(update.deadline) else mirror_source(update)


def _turns_on_ray(address: str, waiting: deque[SourceUpdate], budget: int, progress: Progress) -> Iterator[Turn]:
    """Take up to `budget` sources that need work from `waiting`, and mirror them on the cluster.

    Finding those sources may take at most half of the remaining time.
    """
    from hubquant.pipeline.cluster import spread

    deadline = waiting[0].deadline
    halfway = None if deadline is None else (time.time() + deadline) / 2
    updates: list[SourceUpdate] = []
    while waiting and len(updates) < budget:
        update = waiting.popleft()
        upstream, needs, results = survey_source(update, progress)
        if upstream:
            link_copies(update, upstream, results, progress)
        yield Turn(results)
        if needs:
            updates.append(replace(update, copies=[copy for copy, _ in needs]))
        if _is_past(halfway):
            break
    if not updates:
        return

    done: set[tuple[str | None, str]] = set()
    try:
        tasks = [_with_file_contents(update) for update in updates]
        for turn in spread(address, _mirror_on_worker, tasks, progress):
            done |= {(result.repo, result.variant) for result in turn.results}
            yield turn
    except Exception as error:
        unfinished = [copy for update in updates for copy in update.copies if (copy.repo, copy.variant) not in done]
        yield Turn(stopped_results(unfinished, error, progress))


def _with_file_contents(update: SourceUpdate) -> SourceUpdate:
    """Return the update with the contents of its local files, which a worker on another machine cannot read."""
    paths = {path for copy in update.copies for path in copy.local_files.values()}
    return replace(update, files={path: Path(path).read_bytes() for path in paths})


def _check_flags(resources: Resources, max_models: int | None) -> None:
    """Raise an error for a bad flag now, which would otherwise fail every source one by one."""
    if max_models is not None and max_models < 1:
        raise InputError(f"--max-models {max_models} is not possible. Use 1 or more.")
    pick_threads(pick_backend(resources.backend), resources.threads, resources.max_memory, 0)
    if resources.max_disk is not None:
        parse_size(resources.max_disk, "--max-disk")
