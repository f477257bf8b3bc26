"""Holds what a calibrated method has rounded until the writer gets to it."""

from pathlib import Path

import numpy as np

from hubquant.sources.folder import read_range
from hubquant.values.plan import Piece, Weight
from hubquant_kernels import Packed


class CodeStore:
    """One file of fixed-size records, a record for each row. A piece's rows are added in order and without a break."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "codes"
        self._places: dict[tuple[str, Piece], tuple[int, np.dtype]] = {}

    def add(self, weight: Weight, piece: int, packed: Packed) -> None:
        arrays = {name: array for name, array in vars(packed).items() if array is not None}
        records = np.empty(len(packed.words), [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()])
        for name, array in arrays.items():
            records[name] = array
        with self._path.open("ab") as file:
            self._places.setdefault((weight.id, weight.pieces[piece]), (file.tell(), records.dtype))
            file.write(records.view(np.uint8).data)

    def rows(self, weight: Weight, start: int, stop: int) -> Packed | None:
        """None for what was left to plain rounding."""
        piece, first = weight.locate(start)
        if (weight.id, piece) not in self._places:
            return None
        offset, record = self._places[weight.id, piece]
        data = read_range(self._path, offset + first * record.itemsize, (stop - start) * record.itemsize).view(record)
        return Packed(**{name: np.ascontiguousarray(data[name]) for name in record.names or ()})
