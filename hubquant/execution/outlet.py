"""Writes a calibration's shards as they become ready, and reads back those that earlier runs have finished."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hubquant.containers.base import PlacedWeight
from hubquant.errors import Paused
from hubquant.execution.shards import ShardMaker
from hubquant.methods.codes import CodeStore
from hubquant.methods.findings import Finding
from hubquant.methods.outlet import Outlet
from hubquant.progress import Progress
from hubquant.records.receipt import Receipt
from hubquant.sources.folder import Folder
from hubquant.sources.store import Store
from hubquant.verification.reading import stored_values
from hubquant.writing.tasks import ShardTask


class ShardOutlet(Outlet):
    """`receipts` has the finished shards by path, and gets those that are finished here."""

    def __init__(
        self, tasks: Sequence[ShardTask], receipts: dict[Path, Receipt], maker: ShardMaker, progress: Progress
    ) -> None:
        self._tasks = {f"{task.folder.name}/{task.shard.file}": task for task in tasks}
        self.shards = {name: task.shard.contents for name, task in self._tasks.items()}
        self._receipts, self._maker, self._progress = receipts, maker, progress
        self._stores: dict[Path, Store] = {}
        self._has_written = False

    @property
    def finished(self) -> list[str]:
        return [name for name, task in self._tasks.items() if task.path in self._receipts]

    def write(self, shards: Sequence[str], codes: CodeStore, findings: Collection[Finding]) -> None:
        if shards:
            tasks = [with_calibration(self._tasks[name], codes, findings) for name in shards]
            made = self._maker.make(tasks, self._progress, lambda _: None)
            self._receipts |= {task.path: receipt for task, receipt in made.items()}
            self._has_written = True
        # The next run may have no disk of this one's, so only a finished shard gets it further.
        if self._has_written and self._maker.deadline and time.time() > self._maker.deadline:
            raise Paused("The time is up. The next run goes on from the shards that are finished.")

    def read(self, shard: str, placed: PlacedWeight, piece: int) -> np.ndarray:
        task, rows = self._tasks[shard], placed.weight.piece_rows
        if task.folder not in self._stores:
            self._stores[task.folder] = _store_of(task)
        return stored_values(self._stores[task.folder], task.format, placed, range(piece * rows, (piece + 1) * rows))


def with_calibration(task: ShardTask, codes: CodeStore, findings: Collection[Finding]) -> ShardTask:
    ids = {placed.weight.id for placed in task.shard.contents}
    return replace(task, codes=codes, findings=sorted(finding for finding in findings if finding[0] in ids))


def _store_of(task: ShardTask) -> Store:
    if not task.repo:
        return Folder(task.folder, listed=False)
    from hubquant.publishing.side_branch import UploadedShards

    return UploadedShards(task.repo, task.variant)
