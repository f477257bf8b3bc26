"""Gives the sources their turns within a run's budget, on this machine or on a Ray cluster.

Once the time limit has passed, no further source gets a turn. A conversion that is under way raises `Paused` after it
has finished a shard: in `pipeline/lockstep.py` if it runs the model, and otherwise in
`pipeline/writing/shard_writer.py`. The source's other presets then pause with it.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from hubquant.mirroring.closing import Closing
from hubquant.mirroring.ledger import Ledger
from hubquant.mirroring.survey import survey_source
from hubquant.mirroring.turn import SourceUpdate, Turn, result_for, stopped_results, unfinished
from hubquant.mirroring.update import end_turn, mirror_source
from hubquant.mirroring.wanted import Copy, key_of
from hubquant.progress import Progress
from hubquant.records.results import Mirrored
from hubquant.registry import after_conversion
from hubquant.text import format_size


@dataclass
class Scheduler:
    """Runs the sources' turns, and counts the bytes that they download and store."""

    ledger: Ledger
    namespace: str
    max_storage: int | None
    progress: Progress
    download_bytes: int = 0
    _unpublished: dict[str, int] = field(default_factory=dict)  # What paused or planned conversions will add.
    _storage_is_full: bool = False

    @property
    def stored_bytes(self) -> int:
        return self.ledger.stored_bytes(self.namespace) + sum(self._unpublished.values())

    def run(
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
        room = None if self.max_storage is None else self.max_storage - self.stored_bytes
        return replace(self.ledger.with_state(updates.popleft()), room=room, storage_is_full=self._storage_is_full)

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

        results: list[Mirrored] = []
        try:
            tasks = [_with_file_contents(update) for update in updates]
            for turn in spread(address, _mirror_on_worker, tasks, progress):
                results += turn.results
                yield turn
        except Exception as error:
            copies = (copy for update in updates for copy in update.copies)
            yield Turn(stopped_results(unfinished(copies, results), error, progress))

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


def _deferred(update: SourceUpdate, limit: str) -> list[Mirrored]:
    """Return the results of a source's copies once a limit, such as `max_time`, is used up.

    A copy that is still too open has failed, so that the run's exit status alerts its operator.
    """

    def result(copy: Copy) -> Mirrored:
        closing = update.closings.get(copy.key, Closing())
        if closing.has_failed:
            return result_for(copy, "failed", closing.remark)
        return result_for(copy, "deferred", f"`{limit}` is used up. {closing.remark}".strip())

    return list(map(result, update.copies))


def _mirror_on_worker(update: SourceUpdate) -> Turn:
    """Mirror a source on a Ray worker, unless the deadline passed while the task was queued."""
    return Turn(_deferred(update, "max_time")) if _is_past(update.deadline) else mirror_source(update)


def _with_file_contents(update: SourceUpdate) -> SourceUpdate:
    """Return the update with the contents of its local files, which a worker on another machine cannot read."""
    paths = {path for copy in update.copies for path in copy.local_files.values()}
    return replace(update, files={path: Path(path).read_bytes() for path in paths})
