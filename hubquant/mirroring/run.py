"""`mirror`, with the steps of one run."""

import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hubquant.checkpoints.source_hashes import hash_json
from hubquant.errors import InputError
from hubquant.mirroring.catalog import Catalog, author_of, spelled_authors
from hubquant.mirroring.closing import close_by_listings
from hubquant.mirroring.config import MirrorConfig, parse_duration
from hubquant.mirroring.ledger import Ledger
from hubquant.mirroring.orphans import OrphanCheck, drop_vanished_models
from hubquant.mirroring.scheduler import Scheduler
from hubquant.mirroring.state import Identity, timestamp
from hubquant.mirroring.state_repo import StateRepo
from hubquant.mirroring.stock import take_stock
from hubquant.mirroring.turn import SourceUpdate, Turn
from hubquant.mirroring.wanted import Copy, hub_id, load_copies
from hubquant.mirroring.watching import Selection, select_copies
from hubquant.options import Location
from hubquant.output.publishing.targets import Account
from hubquant.pipeline.commands.entry_point import entry_point, notes_so_far, progress_of
from hubquant.pipeline.writing.resources import Resources, pick_backend, pick_threads
from hubquant.progress import Progress
from hubquant.records.results import Mirrored, MirrorReport
from hubquant.registry import after_mirror, load_plugins
from hubquant.text import expand_home, parse_size

_rng = random.Random()  # The global generator is the caller's.
_MIN_ENTRIES_TO_LIST = 3  # For an author with this many [[model]] entries, one listing saves requests.


@entry_point
def mirror(
    config: Location | Mapping[str, Any],
    *,
    dry_run: bool = False,
    only: str | None = None,
    force: bool = False,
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
    """Bring the copies that a config asks for up to date. A model that fails is a result, not an exception.

    `config` is a TOML file, or a dict with the same keys. `only` names the one source to work on. With it, `force`
    converts that source's copies again, even if they are current, were deleted or have failed.
    """
    started, started_at, progress = time.time(), timestamp(), progress_of(progress)
    resources = Resources(backend, device, threads, max_memory, max_disk)
    _check_flags(resources, max_models, only, force)
    only = None if only is None else hub_id(str(only), "--only")
    load_plugins(progress)
    config = config if isinstance(config, Mapping) else expand_home(config)
    settings, wanted = load_copies(config)
    max_time = settings.max_time if max_time is None else max_time
    resources = replace(resources, max_time=None if max_time is None else parse_duration(max_time))
    deadline = None if resources.max_time is None else started + resources.max_time

    # Find the existing copies and the wanted copies. This takes listings, and no request for each copy.
    catalog, state_repo = Catalog(), StateRepo(settings.namespace, dry_run, progress)
    stock = state_repo.state.repos
    known_repos = [state_repo.id, *(copy.repo for copy in wanted), *(repo.id for repo in stock.values())]
    stock_failures = take_stock(stock, sorted(spelled_authors(known_repos).values()), catalog, progress)
    selection = select_copies(wanted, catalog, stock, progress)
    _list_frequent_authors(selection.copies, catalog)
    drop_vanished_models(selection, catalog, stock)
    copies = [copy for copy in selection.copies if _is_chosen(only, copy.source, copy.adapter)]
    ledger = Ledger(state_repo, catalog, _identity(config, settings), selection)
    repos = [repo for repo in ledger.managed_repos(settings.namespace) if _is_chosen(only, *repo.sources)]
    results = [result for result in selection.results if _concerns(only, result)]
    if only and not (copies or repos or results):
        raise InputError(_unknown_source(only, selection))
    ledger.record_asked_copies(selection.unlisted_authors, dry_run)

    # Make the copies private that are too open, whatever the budget.
    closings = close_by_listings(copies, catalog, dry_run, progress)
    closes_orphans = settings.orphans == "private"
    orphans = OrphanCheck(
        selection, catalog, ledger.ever_asked, ledger.asked_by_others, closes_orphans, dry_run, progress
    )
    results += ledger.record(Turn(list(orphans.account_for(repos))))

    # A source gets a turn unless the stamps of all its copies show that nothing has changed.
    if force:
        ledger.forget(copies)
    updates, account = [], Account()
    for group in _by_source(copies):
        own_closings = {copy.key: closings[copy.key] for copy in group if copy.key in closings}
        if not own_closings and (known := ledger.known_results(group)):
            results += known
        else:
            updates.append(
                SourceUpdate(group, resources, deadline, dry_run, account, force=force, closings=own_closings)
            )
    # A model may use up every run's time, or kill the process before anything is recorded. A random order gets past it.
    if deadline and not dry_run and _rng.random() < 0.5:
        _rng.shuffle(updates)
    if updates:
        ledger.save()  # A run that is killed has still recorded what it has found.

    limit = None if settings.max_storage is None else parse_size(settings.max_storage, "`max_storage`")
    if limit and stock_failures:
        progress.warn("It is not known how much of `max_storage` is left, so this run adds nothing to the copies.")
        limit = 0
    scheduler = Scheduler(ledger, settings.namespace, limit, progress)
    budget = max_models or settings.max_models or len(updates)
    results += scheduler.run(deque(updates), budget, deadline, None if dry_run else ray)
    ledger.save()

    # A wanted copy is no orphan, and its own result says whether its repo could be read.
    claimed = {repo for copy in selection.copies for repo in copy.claimed_repos}
    results += [failure for failure in stock_failures if not only and failure.source.lower() not in claimed]
    if state_repo.privacy_error:
        results.append(Mirrored(state_repo.id, None, "failed", state_repo.privacy_error))
    order = {(copy.source, copy.repo, copy.variant): number for number, copy in enumerate(copies)}
    results.sort(key=lambda result: order.get((result.source, result.repo or "", result.variant), len(order)))
    results = [result if result.time else replace(result, time=started_at) for result in results]
    report = MirrorReport(
        results, dry_run, time.time() - started, started_at, scheduler.download_bytes, scheduler.stored_bytes
    )
    if not dry_run:
        after_mirror(replace(report, notes=notes_so_far(progress)), progress)
    return report


def _identity(config: Path | Mapping[str, Any], settings: MirrorConfig) -> Identity:
    """Return what tells this mirror from the others in its namespace."""
    if settings.id:
        return Identity(settings.id)
    if isinstance(config, Path):
        return Identity(config.name, hash_json(str(config.absolute().parent)))
    return Identity("dict", hash_json(repr(settings)))


def _is_chosen(only: str | None, *sources: str | None) -> bool:
    return only is None or only.lower() in (source.lower() for source in sources if source)


def _concerns(only: str | None, result: Mirrored) -> bool:
    """Return whether a result is for the source that `only` names, or for a watch of its author."""
    return (
        only is None
        or _is_chosen(only, result.source)
        or (not result.repo and author_of(result.source) == author_of(only))
    )


def _unknown_source(only: str, selection: Selection) -> str:
    reason = next((reason for copy, reason in selection.dropped if _is_chosen(only, copy.source)), None)
    return f"The config does not take {only}. {reason or 'Check the name, or add a [[model]] for it.'}"


def _list_frequent_authors(copies: Sequence[Copy], catalog: Catalog) -> None:
    """List the models of each author who has several sources, so that no source needs a request of its own."""
    sources = {copy.source.lower(): copy.source for copy in copies if not copy.revision}
    counts = Counter(map(author_of, sources))
    for author, spelling in spelled_authors(sources.values()).items():
        if counts[author] >= _MIN_ENTRIES_TO_LIST:
            catalog.list_if_possible(spelling)


def _by_source(copies: Sequence[Copy]) -> list[list[Copy]]:
    """Group the copies that can share one reading of a source."""
    groups = defaultdict(list)
    for copy in copies:
        groups[copy.source.lower(), copy.revision, copy.adapter].append(copy)
    return list(groups.values())


def _check_flags(resources: Resources, max_models: int | None, only: str | None, force: bool) -> None:
    """Raise an error for a bad flag, which would otherwise fail every source one by one."""
    if force and not only:
        raise InputError("--force would convert every copy again, also the deleted ones. Name one source with --only.")
    if max_models is not None and max_models < 1:
        raise InputError(f"--max-models {max_models} is not possible. Use 1 or more.")
    pick_threads(pick_backend(resources.backend), resources.threads, resources.max_memory, 0)
    if resources.max_disk is not None:
        parse_size(resources.max_disk, "--max-disk")
