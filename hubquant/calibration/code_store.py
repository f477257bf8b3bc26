"""`CodeStore` keeps the codes of rounded matrices on disk until their shards are finished."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import file_digest
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from hubquant import threads
from hubquant.checkpoints.folder import read_range
from hubquant.model.weights import Key, Piece, Weight
from hubquant_kernels import Packed

Fields = tuple[tuple[str, str, int], ...]  # The name, dtype and length of each array in a row's record.
_MOST_WAITING = 3  # How many additions may wait in memory for a slow disk.


@dataclass
class _CodeFile:
    """A file of fixed-size records, one per row. `offsets` says where each matrix begins, and gives its fields."""

    path: Path
    offsets: dict[Key, tuple[int, Fields]] = field(default_factory=dict)
    size: int = 0
    digest: str = ""


class CodeStore:
    """Keeps calibrated codes on disk until their shards are written, in one file per calibration step."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files, self._hash = folder, list[_CodeFile](), xxhash.xxh3_128()
        self._adding: deque[Future[None]] = deque()

    def begin(self, step: int) -> None:
        """Start the file of this step, and drop whatever an earlier attempt at the step added."""
        self.wait()
        path, self._hash = self._folder / f"{step}.codes", xxhash.xxh3_128()
        path.unlink(missing_ok=True)  # A thread of a run that has failed may still write to the old file.
        path.touch()
        self._files = [*(file for file in self._files if file.path != path), _CodeFile(path)]

    def add(self, weight: Weight, pieces: Sequence[int], fetch: Callable[[], Sequence[Packed]]) -> None:
        """Append rows to some matrices of a weight, in the background. `fetch` returns the rows of each.

        All rows of a matrix must be added in order, before any of the next matrix. They can be read after `wait`.
        """
        self.wait(except_last=_MOST_WAITING - 1)
        file, earlier = self._files[-1], list(self._adding)
        stream = file.path.open("ab")

        def append() -> None:
            with stream:
                matrices = fetch()
                for future in earlier:  # Packing may overlap, but the writes must keep their order.
                    future.result()
                for piece, packed in zip(pieces, matrices, strict=True):
                    self._append(file, stream, (weight.id, weight.pieces[piece]), packed)

        self._adding.append(threads.start(append))

    def wait(self, except_last: int = 0) -> None:
        """Wait until all additions are stored, or all but the `except_last` newest. Raise an error if one failed."""
        while len(self._adding) > except_last:
            threads.result(self._adding.popleft())

    def has(self, weight: Weight, start: int) -> bool:
        """Tell whether the matrix that contains row `start` is stored."""
        return self._file_with((weight.id, weight.locate(start)[0])) is not None

    def rows(self, weight: Weight, start: int, stop: int) -> Packed | None:
        """Return the stored codes of these rows, or None if they were left to RTN."""
        piece, first = weight.locate(start)
        if not (file := self._file_with((weight.id, piece))):
            return None
        offset, fields = file.offsets[weight.id, piece]
        record = _record_dtype(fields)
        data = read_range(file.path, offset + first * record.itemsize, (stop - start) * record.itemsize).view(record)
        return Packed(**{name: np.ascontiguousarray(data[name]) for name, _, _ in fields})

    def keep_only(self, needed: Container[Key]) -> None:
        """Delete the files that hold none of the `needed` matrices."""
        self._files = [file for file in self._files if any(key in needed for key in file.offsets)]
        for path in set(self._folder.glob("*.codes")) - {file.path for file in self._files}:
            path.unlink()

    def state(self) -> list[dict[str, Any]]:
        """Return what `restore` needs, in JSON's types."""
        return [
            {"name": file.path.name, "digest": file.digest, "places": [(*key, *at) for key, at in file.offsets.items()]}
            for file in self._files
        ]

    def restore(self, state: list[dict[str, Any]], needed: Container[Key]) -> bool:
        """Reuse the saved files that have `needed` matrices. If one is damaged, reuse none and return False."""
        files = []
        for saved in state:
            offsets = {
                (id, Piece(*piece)): (offset, tuple(map(tuple, fields)))
                for id, piece, offset, fields in saved["places"]
            }
            if any(key in needed for key in offsets):
                files.append(_CodeFile(self._folder / saved["name"], offsets, digest=saved["digest"]))
        if is_intact := all(file_hash(file.path) == file.digest for file in files):
            self._files = files
        return is_intact

    def _append(self, file: _CodeFile, stream: BinaryIO, key: Key, packed: Packed) -> None:
        arrays = {name: array for name, array in vars(packed).items() if array is not None}
        fields = tuple((name, array.dtype.name, array.shape[1]) for name, array in arrays.items())
        records = np.empty(len(packed.words), _record_dtype(fields))
        for name, array in arrays.items():
            records[name] = array
        data = records.view(np.uint8).data
        stream.write(data)
        self._hash.update(data)
        file.offsets.setdefault(key, (file.size, fields))
        file.size, file.digest = file.size + len(data), self._hash.hexdigest()

    def _file_with(self, key: Key) -> _CodeFile | None:
        return next((file for file in self._files if key in file.offsets), None)


def file_hash(path: Path) -> str:
    """Hash a file's content, to detect damage."""
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()


def _record_dtype(fields: Fields) -> np.dtype:
    return np.dtype([(name, dtype, (length,)) for name, dtype, length in fields])
