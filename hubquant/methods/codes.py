"""Holds what a calibrated method has rounded until the writer gets to it."""

from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hubquant.model.weights import Piece, Weight
from hubquant.sources.folder import read_range
from hubquant_kernels import Packed

Fields = tuple[tuple[str, str, int], ...]  # Of a record: each array's name, dtype and length.


class CodeStore:
    """One file of fixed-size records, a record for each row. A piece's rows are added in order and without a break."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "codes"
        self._places: dict[tuple[str, Piece], tuple[int, Fields]] = {}
        self._size, self._hash = 0, xxhash.xxh3_128()

    def add(self, weight: Weight, piece: int, packed: Packed) -> None:
        arrays = {name: array for name, array in vars(packed).items() if array is not None}
        fields = tuple((name, array.dtype.name, array.shape[1]) for name, array in arrays.items())
        records = np.empty(len(packed.words), _record(fields))
        for name, array in arrays.items():
            records[name] = array
        data = records.view(np.uint8).data
        with self._path.open("ab") as file:
            file.write(data)
        self._places.setdefault((weight.id, weight.pieces[piece]), (self._size, fields))
        self._size += len(data)
        self._hash.update(data)

    def has(self, weight: Weight, start: int) -> bool:
        """Whether `rows` answers for the piece that holds this row."""
        return (weight.id, weight.locate(start)[0]) in self._places

    def rows(self, weight: Weight, start: int, stop: int) -> Packed | None:
        """The stored codes of these rows, or None if they were left to RTN."""
        if not self.has(weight, start):
            return None
        piece, first = weight.locate(start)
        offset, fields = self._places[weight.id, piece]
        record = _record(fields)
        data = read_range(self._path, offset + first * record.itemsize, (stop - start) * record.itemsize).view(record)
        return Packed(**{name: np.ascontiguousarray(data[name]) for name, _, _ in fields})

    def digest(self) -> str:
        """A hash of all codes."""
        return self._hash.hexdigest()

    def state(self) -> dict[str, Any]:
        """What `restore` needs, in JSON's types."""
        places = [(*key, *place) for key, place in self._places.items()]
        return {"size": self._size, "digest": self.digest(), "places": places}

    @staticmethod
    def restore(folder: Path, state: dict[str, Any]) -> "CodeStore | None":
        """The store as it was then, without what was added later. None if its file is damaged."""
        store = CodeStore(folder)
        with store._path.open("a+b") as file:
            file.truncate(state["size"])
            file.seek(0)
            while block := file.read(1 << 20):
                store._hash.update(block)
        store._size = state["size"]
        for weight, piece, offset, fields in state["places"]:
            store._places[weight, Piece(*piece)] = offset, tuple(map(tuple, fields))
        return store if store.digest() == state["digest"] else None


def _record(fields: Fields) -> np.dtype:
    return np.dtype([(name, dtype, (length,)) for name, dtype, length in fields])
