"""Lets a calibration or an evaluation read back the shards that its conversion has written so far."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from hubquant import pipeline
from hubquant.calibration.findings import Finding
from hubquant.calibration.outlet import Outlet
from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.file_store import FileStore
from hubquant.checkpoints.folder import Folder
from hubquant.model.weights import ValueReader
from hubquant.output.dequantizing import (
    CopyReader,
    StoredMatrix,
    inputs_reader,
    read_stored_rows,
    read_values,
)
from hubquant.pipeline.active_conversion import ActiveConversion
from hubquant_kernels import Packed

if TYPE_CHECKING:
    from hubquant.calibration.input_rounding import InputsReader


class ShardOutlet(Outlet):
    """Reads the main model's shards back, from this disk or from the side branch that they were relayed to."""

    def __init__(self, run: ActiveConversion, has_deadline: bool) -> None:
        self._run, self.has_deadline = run, has_deadline
        self._tasks = {task.shard.file: task for task in run.main_tasks()}
        self.shards = {name: task.shard.contents for name, task in self._tasks.items()}
        self._branch: FileStore | None = None
        self._on_branch: Collection[str] = ()

    @property
    def finished(self) -> list[str]:
        return [name for name, task in self._tasks.items() if task.path in self._run.receipts]

    @property
    def findings(self) -> set[Finding]:
        """The calibration's events for each weight in the finished shards, as recorded in the shards' receipts."""
        receipts = (self._run.receipts[self._tasks[name].path] for name in self.finished)
        return {(id, event, name) for receipt in receipts for id, event, name in receipt.findings}

    def read(self, shard: str, placed: PlacedWeight, piece: int) -> Packed:
        rows = range(piece * placed.weight.piece_rows, (piece + 1) * placed.weight.piece_rows)
        packed = read_stored_rows(self._store_of(shard), self._run.planned.format, placed, rows)
        assert isinstance(packed, Packed)
        return packed

    def values(self, remembered: Collection[str]) -> ValueReader:
        """Return a function that reads the copy's weights as a loader would get them.

        The weights with the `remembered` ids are kept in memory, because they are read again after their shards left.
        """

        def read(shard: str, placed: PlacedWeight, rows: range) -> np.ndarray:
            return read_values(self._store_of(shard), self._run.planned.format, placed, rows)

        def read_stored(shard: str, placed: PlacedWeight, rows: range) -> Packed | np.ndarray:
            return read_stored_rows(self._store_of(shard), self._run.planned.format, placed, rows)

        matrices = defaultdict(list)
        for shard, contents in self.shards.items():
            for placed in contents:
                matrix = StoredMatrix(placed.weight, partial(read, shard, placed))
                if placed.weight.id in remembered:
                    matrix = matrix._replace(read=cache(matrix.read))
                else:
                    matrix = matrix._replace(codec=placed.codec, read_stored=partial(read_stored, shard, placed))
                matrices[placed.weight.id].append(matrix)
        return CopyReader(matrices)

    def inputs(self) -> "InputsReader":
        """Return a function that says how a runtime rounds each weight's inputs. The weight must be written by then."""
        shard_of = {id(placed): shard for shard, contents in self.shards.items() for placed in contents}
        contents = (placed for contents in self.shards.values() for placed in contents)
        return inputs_reader(self._run.planned.format, contents, lambda placed: self._store_of(shard_of[id(placed)]))

    def _store_of(self, shard: str) -> FileStore:
        task = self._tasks[shard]
        if not (task.repo and task.path in self._run.receipts):
            return Folder(task.folder, listed=False)  # A `Folder` that is kept would refuse a file that has grown.
        if not self._branch or shard not in self._on_branch:  # A branch is read at the commit where it was opened.
            self._on_branch = self.finished
            self._branch = pipeline.pushing.open_uploaded(task)
        return self._branch
