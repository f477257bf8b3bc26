"""One run of a mirror: its steps, and which sources get a turn within the budget, here or on a Ray cluster.

Once the time limit has passed, no further source gets a turn. A conversion that is under way raises `Paused` after it
has finished a shard: in `pipeline/lockstep.py` if it runs the model, and otherwise in
`pipeline/writing/shard_writer.py`. The source's other presets then pause with it.
"""

import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from hubquant.checkpoints.source_hashes import hash_json
from hubquant.errors import HubquantError, InputError
from hubquant.mirroring.catalog import Catalog, author_of, spelled_authors
from hubquant.mirroring.config import MirrorConfig, parse_duration
from hubquant.mirroring.copy_repos import restrict_visibility
from hubquant.mirroring.ledger import Ledger
from hubquant.mirroring.orphans import OrphanCheck, drop_vanished_models
from hubquant.mirroring.stamps import looks_too_open
from hubquant.mirroring.state import Identity, timestamp
from hubquant.mirroring.state_repo import StateRepo
from hubquant.mirroring.stock import take_stock
from hubquant.mirroring.survey import survey_source
from hubquant.mirroring.turn import SourceUpdate, Turn, describe_error, result_for, stopped_results
from hubquant.mirroring.update import end_turn, mirror_source
from hubquant.mirroring.wanted import Copy, hub_id, key_of, load_copies
from hubquant.mirroring.watching import Selection, select_copies
from hubquant.options import Location
from hubquant.output.publishing.targets import Account
from hubquant.pipeline.commands.entry_point import entry_point, notes_so_far, progress_of
from hubquant.pipeline.writing.resources import Resources, pick_backend, pick_threads
from hubquant.progress import Progress
from hubquant.records.results import Mirrored, MirrorReport
from hubquant.registry import after_conversion, after_mirror, load_plugins
from hubquant.text import format_size, parse_size

_rng = random.Random()  # The global generator is the caller's.
_STILL_OPEN = "It is more open than it may be, and could not be made private."
_WORTH_A_LISTING = 3  # An author with this many [[model]] entries is listed, in the place of a request for each.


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
    config = config if isinstance(config, Mapping) else Path(config).expanduser()
    settings, wanted = load_copies(config)
    max_time = settings.max_time if max_time is None else max_time
    resources = replace(resources, max_time=None if max_time is None else parse_duration(max_time))
    deadline = None if resources.max_time is None else started + resources.max_time

    # First find out what there is and what is asked for. This takes listings, and no request for each copy.
    catalog, store = Catalog(), StateRepo(settings.namespace, dry_run, progress)
    stock = store.state.repos
    namespaces = spelled_authors([store.id, *(copy.repo for copy in wanted), *(repo.id for repo in stock.values())])
    knows_all = take_stock(stock, sorted(namespaces.values()), catalog, progress)
    selection = select_copies(wanted, catalog, stock, partial(describe_error, progress=progress), progress)
    _list_frequent_authors(selection.copies, catalog)
    drop_vanished_models(selection, catalog, stock)
    copies = [copy for copy in selection.copies if _is_chosen(only, copy.source, copy.adapter)]
    ledger = Ledger(store, catalog, _identity(config, settings), selection)
    repos = [repo for repo in ledger.repos_in_care(settings.namespace) if _is_chosen(only, *repo.sources)]
    results = [result for result in selection.results if _concerns(only, result)]
    if only and not (copies or repos or results):
        raise InputError(_unknown_source(only, selection))
    ledger.note_what_is_asked(selection.unlisted, dry_run)

    # Then close what is too open, whatever the budget.
    closings = _close_too_open(copies, catalog, dry_run, progress)
    closes_orphans = settings.orphans == "private"
    orphans = OrphanCheck(
        selection, catalog, ledger.ever_asked, ledger.asked_by_others, closes_orphans, dry_run, progress
    )
    results += ledger.record(Turn(list(orphans.account_for(repos))))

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
    if limit and not knows_all:
        progress.warn("It is not known how much of `max_storage` is left, so this run adds nothing to the copies.")
        limit = 0
    turns = _Turns(ledger, settings.namespace, limit, progress)
    budget = max_models or settings.max_models or len(updates)
    results += turns.take(deque(updates), budget, deadline, None if dry_run else ray)
    ledger.save()

    order = {(copy.source, copy.repo, copy.variant): number for number, copy in enumerate(copies)}
    results.sort(key=lambda result: order.get((result.source, result.repo or "", result.variant), len(order)))
    results = [result if result.time else replace(result, time=started_at) for result in results]
    report = MirrorReport(results, dry_run, time.time() - started, started_at, turns.download_bytes, turns.stored_bytes)
    if not dry_run:
        after_mirror(replace(report, notes=notes_so_far(progress)), progress)
    return report


def _identity(config: Path | Mapping[str, Any], settings: MirrorConfig) -> Identity:
    if settings.id:
        return Identity(settings.id)
    if isinstance(config, Path):
        return Identity(config.name, hash_json(str(config.absolute().parent)))
    return Identity("dict", hash_json(repr(settings)))


def _is_chosen(only: str | None, *sources: str | None) -> bool:
    return only is None or only.lower() in (source.lower() for source in sources if source)


def _concerns(only: str | None, result: Mirrored) -> bool:
    """Whether a result is of the chosen source, or of a watch of its author."""
    return (
        only is None
        or _is_chosen(only, result.source)
        or (not result.repo and author_of(result.source) == author_of(only))
    )


def _unknown_source(only: str, selection: Selection) -> str:
    reason = next((reason for copy, reason in selection.dropped if _is_chosen(only, copy.source)), None)
    return f"The config does not take {only}. {reason or 'Check the name, or add a [[model]] for it.'}"


def _list_frequent_authors(copies: Sequence[Copy], catalog: Catalog) -> None:
    sources = {copy.source.lower(): copy.source for copy in copies if not copy.revision}
    counts = Counter(map(author_of, sources))
    for author, spelling in spelled_authors(sources.values()).items():
        if counts[author] >= _WORTH_A_LISTING:
            catalog.list_if_possible(spelling)


def _by_source(copies: Sequence[Copy]) -> list[list[Copy]]:
    groups = defaultdict(list)
    for copy in copies:
        groups[copy.source.lower(), copy.revision, copy.adapter].append(copy)
    return list(groups.values())


def _close_too_open(
    copies: Sequence[Copy], catalog: Catalog, dry_run: bool, progress: Progress
) -> dict[str, tuple[str, bool]]:
    """Make those copies private that the listings show to be too open. Return the remarks for their results."""
    closings = {}
    for copy in copies:
        if looks_too_open(copy, catalog):
            try:
                closings[copy.key] = restrict_visibility(copy, None, dry_run, progress)
            except HubquantError as error:  # The source's turn tries again.
                closings[copy.key] = f"{_STILL_OPEN} {error}", False
                progress.warn(f"{copy.title}: {closings[copy.key][0]}")
    return closings


@dataclass
class _Turns:
    """Gives the sources their turns, and keeps count of the bytes. `limit` is that of `max_storage`."""

    ledger: Ledger
    namespace: str
    limit: int | None
    progress: Progress
    download_bytes: int = 0
    _unpublished: dict[str, int] = field(default_factory=dict)  # The growth by paused or planned conversions.
    _storage_is_full: bool = False

    @property
    def stored_bytes(self) -> int:
        return self.ledger.stored_bytes(self.namespace) + sum(self._unpublished.values())

    def take(
        self, updates: deque[SourceUpdate], budget: int, deadline: float | None, ray: str | None
    ) -> Iterator[Mirrored]:
        """Give turns until `budget` sources were worked on or the deadline passes. Defer the other sources.

        The first source always gets its turn, so that every run makes progress. Once the Hub's storage is full, the
        remaining sources are still checked, but none is converted.
        """
        while updates and budget > 0:
            turns = self._on_ray(ray, updates, budget) if ray else [mirror_source(self._next(updates), self.progress)]
            for turn in turns:
                budget -= turn.uses_budget
                yield from self._record(turn)
            if _is_past(deadline):
                break
        for update in updates:
            yield from _deferred(update, "max_time" if budget > 0 else "max_models")

    def _next(self, updates: deque[SourceUpdate]) -> SourceUpdate:
        room = None if self.limit is None else self.limit - self.stored_bytes
        return replace(self.ledger.briefed(updates.popleft()), room=room, storage_is_full=self._storage_is_full)

    def _record(self, turn: Turn) -> list[Mirrored]:
        self._storage_is_full |= turn.storage_is_full
        self.download_bytes += turn.download_bytes
        results = self.ledger.record(turn)
        for result in results:
            key = key_of(result.repo or "", result.variant)
            self._unpublished.pop(key, None)
            if key in turn.growth and not result.published:
                self._unpublished[key] = turn.growth[key]
            if result.published or result.status == "held-back":
                self.progress.say(_log_line(result))
        for conversion in turn.conversions:
            after_conversion(conversion, self.progress)
        return results

    def _on_ray(self, address: str, waiting: deque[SourceUpdate], budget: int) -> Iterator[Turn]:
        """Take up to `budget` sources that need work from `waiting`, and mirror them on the cluster.

        Finding those sources may take at most half of the remaining time.
        """
        from hubquant.pipeline.cluster import spread

        deadline, progress = waiting[0].deadline, self.progress
        halfway = None if deadline is None else (time.time() + deadline) / 2
        updates: list[SourceUpdate] = []
        while waiting and len(updates) < budget:
            update = self._next(waiting)
            upstream, needs, turn = survey_source(update, progress)
            yield end_turn(update, upstream, turn, progress)
            if needs:
                updates.append(self._with_reserved_room(replace(update, copies=[copy for copy, _ in needs])))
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
            unfinished = [copy for each in updates for copy in each.copies if (copy.repo, copy.variant) not in done]
            yield Turn(stopped_results(unfinished, error, progress))

    def _with_reserved_room(self, update: SourceUpdate) -> SourceUpdate:
        """Plan a source here and set its share of `max_storage` aside, because the workers run side by side."""
        if update.room is None:
            return update
        growth = mirror_source(replace(update, dry_run=True)).growth
        self._unpublished |= {key: max(size, 0) for key, size in growth.items()}
        return update


def _log_line(result: Mirrored) -> str:
    facts = [f"from {result.source} at {(result.commit or '')[:7]}"]
    facts += [format_size(result.size)] if result.size else []
    facts += [f"KL {result.kl:.4f}"] if result.kl is not None else []
    return f"{result.time} {result.status.capitalize()} {result.title}: {', '.join(facts)}"


def _is_past(deadline: float | None) -> bool:
    return deadline is not None and time.time() >= deadline


def _deferred(update: SourceUpdate, key: str) -> list[Mirrored]:
    """Return the results of a source's copies when the limit under this config key is used up.

    A copy that is still too open has failed, so that the run's exit status alerts its operator.
    """

    def result(copy: Copy) -> Mirrored:
        remark, _ = update.closings.get(copy.key, ("", False))
        if remark.startswith(_STILL_OPEN):
            return result_for(copy, "failed", remark)
        return result_for(copy, "deferred", f"`{key}` is used up. {remark}".strip())

    return list(map(result, update.copies))


def _mirror_on_worker(update: SourceUpdate) -> Turn:
    """Mirror a source on a Ray worker, unless the deadline passed while the task was queued."""
    return Turn(_deferred(update, "max_time")) if _is_past(update.deadline) else mirror_source(update)


def _with_file_contents(update: SourceUpdate) -> SourceUpdate:
    """Return the update with the contents of its local files, which a worker on another machine cannot read."""
    paths = {path for copy in update.copies for path in copy.local_files.values()}
    return replace(update, files={path: Path(path).read_bytes() for path in paths})


def _check_flags(resources: Resources, max_models: int | None, only: str | None, force: bool) -> None:
    """Raise an error for a bad flag now, which would otherwise fail every source one by one."""
    if force and not only:
        raise InputError("--force would convert every copy again, also the deleted ones. Name one source with --only.")
    if max_models is not None and max_models < 1:
        raise InputError(f"--max-models {max_models} is not possible. Use 1 or more.")
    pick_threads(pick_backend(resources.backend), resources.threads, resources.max_memory, 0)
    if resources.max_disk is not None:
        parse_size(resources.max_disk, "--max-disk")
