"""Reorders a weight's rows and columns as a runtime expects them, and restores their order on reading.

Each row is packed independently. So rows can be moved after packing, and a method sees them in the source's order.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from hubquant.checkpoints.container import PlacedWeight
from hubquant.model.dtypes import BLOCKS, DTYPES
from hubquant.model.tensors import Tensor
from hubquant.model.weights import Arrangement, Weight

Write = tuple[Tensor, int, np.ndarray]  # A tensor, the first row that is written, and the rows.
RowReader = Callable[[Tensor, Sequence[int]], np.ndarray]  # Reads these rows of a stored tensor.


def stored_tensors(weight: Weight, dtype: str) -> tuple[Tensor, ...]:
    """Return the tensors that hold a weight in a GGUF file, given its float dtype or block type."""
    arrangement, suffix = weight.arrangement or Arrangement(), ".weight" if weight.module else ""
    *outer, columns = arrangement.shape or weight.shape
    columns //= BLOCKS[dtype].weights if dtype in BLOCKS else 1
    if arrangement.parts:
        block = weight.name.rpartition(".")[0]
        return tuple(
            Tensor(f"{block}.{name}{suffix}", dtype, (*outer, columns) if arrangement.shape else (rows, columns))
            for name, rows in arrangement.parts
        )
    if not weight.module and outer[1:] == [1]:  # llama.cpp stores a depthwise convolution without its input axis.
        outer.pop()
    return (Tensor(weight.name + suffix, dtype, (*outer, columns)),)


def row_writes(placed: PlacedWeight, start: int, rows: np.ndarray) -> list[Write]:
    """Return the writes for a weight's rows from `start` on. Rows that are neighbours in the file share a write."""
    if not _moves_rows(placed):
        return [(placed.tensors[0], start, np.ascontiguousarray(rows))]
    parts, file_rows = _locate_rows(placed, range(start, start + len(rows)))
    order = np.lexsort((file_rows, parts))
    parts, file_rows, rows = parts[order], file_rows[order], rows[order]
    breaks = np.flatnonzero((np.diff(file_rows) != 1) | (np.diff(parts) != 0)) + 1
    return [
        (placed.tensors[parts[first]], int(file_rows[first]), rows[first:last])
        for first, last in pairwise([0, *breaks, len(rows)])
    ]


def read_stored(read_rows: RowReader, placed: PlacedWeight, rows: Sequence[int]) -> np.ndarray:
    """Read these rows of a weight from wherever the file has them. Their columns stay in the file's order."""
    first = placed.tensors[0]
    if len(placed.weight.shape) == 1:
        return read_rows(first, range(first.rows)).reshape(1, -1)
    if not _moves_rows(placed):
        return read_rows(first, rows)
    parts, file_rows = _locate_rows(placed, rows)
    stored = np.empty((len(rows), first.columns), DTYPES[first.dtype])
    for part, tensor in enumerate(placed.tensors):
        if len(wanted := file_rows[parts == part]):
            if np.ptp(wanted) < 4 * len(wanted):  # The rows lie so close together that one read is cheaper.
                span = range(wanted.min(), wanted.max() + 1)
                stored[parts == part] = read_rows(tensor, span)[wanted - span[0]]
            else:
                stored[parts == part] = read_rows(tensor, wanted.tolist())
    return stored


def column_order(weight: Weight) -> tuple[int, ...]:
    """Return the source's column for each column of the file. It is empty if the columns keep their order."""
    return weight.arrangement.columns if weight.arrangement else ()


def in_file_order(weight: Weight, rows: np.ndarray) -> np.ndarray:
    """Reorder the columns of float rows from the source's order to the file's."""
    columns = column_order(weight)
    return rows.take(columns, axis=1) if columns else rows


def in_source_order(weight: Weight, rows: np.ndarray) -> np.ndarray:
    """Reorder the columns of float rows from the file's order to the source's."""
    columns = column_order(weight)
    return rows.take(np.argsort(columns), axis=1) if columns else rows


def _moves_rows(placed: PlacedWeight) -> bool:
    arrangement = placed.weight.arrangement
    return bool(arrangement and (arrangement.rows or arrangement.parts))


def _locate_rows(placed: PlacedWeight, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of these rows of the weight, the index of the tensor that holds it and its row there."""
    order = placed.weight.arrangement.rows if placed.weight.arrangement else ()
    moved = np.argsort(order)[np.asarray(rows)] if order else np.asarray(rows)
    starts = np.array([0, *accumulate(tensor.rows for tensor in placed.tensors)])
    parts = np.searchsorted(starts, moved, side="right") - 1
    return parts, moved - starts[parts]
