"""The shards to write, and the order in which their parts are made."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hubquant.calibration.code_store import CodeStore
from hubquant.calibration.findings import Finding
from hubquant.checkpoints.container import PlacedWeight, Shard
from hubquant.checkpoints.read_ahead import Span, byte_spans
from hubquant.checkpoints.source import Source
from hubquant.formats.format import Format
from hubquant.model.entries import Part
from hubquant.model.importances import Importances
from hubquant.model.smoothing import Smoother
from hubquant.model.weights import Weight
from hubquant.pipeline.writing.input_scaling import InputScaling
from hubquant.records.receipt import SUFFIX

_NO_SMOOTHING = Smoother()


@dataclass(frozen=True, eq=False)
class ShardTask:
    """One shard to write into `folder`."""

    shard: Shard
    format: Format
    position: int  # How many values precede the shard in its plan. Unlike bytes, values compare across formats.
    folder: Path
    key: str  # A receipt counts only if it has this key.
    codes: CodeStore | None = None  # The codes that a calibration has chosen.
    repo: str | None = None  # The repo to which the shard is relayed, if any.
    variant: str = ""
    importances: Importances | None = None  # If set, each matrix that has importances is rounded by a search.
    findings: Collection[Finding] = ()  # The calibration's events so far. The shard's own go into its receipt.
    choice: Mapping[str, Any] = field(default_factory=dict)  # See `Receipt.choice`.
    scaling: InputScaling | None = None  # Only in a calibration for rounded activations.

    @property
    def smoother(self) -> Smoother:
        return self.scaling.smoother if self.scaling else _NO_SMOOTHING

    @property
    def weight_bytes(self) -> int:
        """The shard's size without its header and padding."""
        return sum(placed.nbytes for placed in self.shard.contents)

    @property
    def path(self) -> Path:
        return self.folder / self.shard.file

    @property
    def receipt_path(self) -> Path:
        return self.folder / f".{self.shard.file}{SUFFIX}"

    def is_calibrated(self, weight: Weight, row: int) -> bool:
        """Return whether a calibration has already rounded the matrix that holds this row."""
        return bool(self.codes and self.codes.has(weight, row))

    def column_weights(self, weight: Weight, row: int) -> np.ndarray | None:
        """Return what an error costs in each column of the matrix that holds this row, or None if that is unknown."""
        importance = self.importances.get(weight.id) if self.importances and weight.part is Part.TEXT else None
        of_source = importance.column_weights(weight.locate(row)[0]) if importance else None
        return None if of_source is None else self.smoother.column_weights(weight, of_source)


class Slice(NamedTuple):
    """The rows of a placed weight, from `start`, that one piece of the source gives."""

    task: ShardTask
    placed: PlacedWeight
    start: int


# The slices that are written together, from at most one layer. Each inner list has those that read the same rows.
Turn = list[list[Slice]]


def in_reading_order(source: Source, tasks: Sequence[ShardTask], room: int) -> Iterator[Turn]:
    """Yield the tasks' slices turn by turn. The tasks may be of several plans, which then share one reading."""
    return (in_source_order(source, weights) for weights in _weights_by_turn(tasks, room))


def in_source_order(source: Source, weights: Sequence[tuple[ShardTask, PlacedWeight]]) -> Turn:
    """Return the weights' slices in the source's order, grouped by the source rows that they read.

    In the source, the pieces of a stack of experts lie between those of other weights. Read weight by weight, each
    piece would be a separate request.
    """

    def source_span(part: Slice) -> Span:
        return byte_spans(source, part.placed.weight.locate(part.start)[0])[0]

    slices = [
        Slice(task, placed, number * placed.weight.piece_rows)
        for task, placed in weights
        for number in range(len(placed.weight.pieces))
    ]
    return [list(group) for _, group in groupby(sorted(slices, key=source_span), source_span)]


def _weights_by_turn(tasks: Sequence[ShardTask], room: int) -> Iterator[list[tuple[ShardTask, PlacedWeight]]]:
    """Yield the weights in turns. A turn stays within one layer, and its shards fit the `room` together."""
    entries, ends = [], {}
    for task in tasks:
        *starts, ends[task] = accumulate((placed.weight.size for placed in task.shard.contents), initial=task.position)
        entries += [(start, task, placed) for start, placed in zip(starts, task.shard.contents, strict=True)]
    sizes = {task: task.shard.nbytes for task in tasks}
    turn: list[tuple[ShardTask, PlacedWeight]] = []
    open_shards: set[ShardTask] = set()
    layer = None
    for position, group in groupby(sorted(entries, key=lambda entry: entry[0]), lambda entry: entry[0]):
        contents = [(task, placed) for _, task, placed in group]
        module, needed = contents[0][1].weight.module, {task for task, _ in contents}
        if (module and module.layer != layer) or sum(sizes[task] for task in open_shards | needed) > room:
            yield turn
            turn, open_shards = [], {task for task in open_shards if ends[task] > position}
            layer = module.layer if module else layer
        turn += contents
        open_shards |= needed
    yield turn
