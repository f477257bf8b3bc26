"""Reads and writes llama.cpp's importance matrices. `imatrix_names.py` matches their entries to a model's weights.

A GGUF matrix has two float32 tensors for each weight: `NAME.in_sum2` with the sums of the squared inputs, and
`NAME.counts` with the number of tokens. The older `.dat` layout is only read. It has a count of entries, and for each
a name, a number of calls and the mean squared inputs times that number. A count of chunks and a file name may follow.
"""

import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hubquant.checkpoints.gguf_container import MAGIC, encode_float_file, read_metadata, read_records
from hubquant.errors import InputError
from hubquant.json_text import refuse_lfs_pointer
from hubquant.text import printable

Read = Callable[[int, int], bytes]  # Returns a file's bytes, by offset and length.

_TYPE, _DATASETS, _CHUNKS, _CHUNK_SIZE = "general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size"
_SUMS, _COUNTS = ".in_sum2", ".counts"
_ONLY_FLOAT32 = {0: (1, 4)}
_DAT_CHUNK_SIZE = 512  # A `.dat` file does not say how many tokens a call had. This is llama-imatrix's default.
_DAT_START = re.compile(rb"(?s)....(?:[^\0]\0\0\0)[\w.]+\.(?:weight|bias)")
_FIRST_READ = 512
_REMEDY = "Give the .gguf or .dat file that llama-imatrix or hubquant wrote."


class Entry(NamedTuple):
    """One weight's sums, expert after expert. `counts` has each expert's tokens, or one number for all."""

    sums: np.ndarray
    counts: np.ndarray


class ImatrixText(NamedTuple):
    """The text from which a matrix was collected."""

    datasets: tuple[str, ...] = ()
    chunks: int = 0
    chunk_size: int = _DAT_CHUNK_SIZE


@dataclass(frozen=True)
class ImatrixFile:
    """A matrix, by llama.cpp's names for the weights. Columns are in the order of the model's GGUF file."""

    entries: Mapping[str, Entry]
    text: ImatrixText
    is_dat: bool = False


def encode_imatrix(entries: Mapping[str, Entry], text: ImatrixText) -> bytes:
    """Return a GGUF file. Each entry's `sums` must be (matrices, columns), with a count for each matrix."""
    # llama-imatrix records the path of its text, and llama-quantize copies that into each model.
    datasets = [printable(re.split(r"[/\\]", dataset)[-1]) for dataset in text.datasets or ["unknown"]]
    keys = {_TYPE: "imatrix", _DATASETS: datasets, _CHUNKS: text.chunks, _CHUNK_SIZE: text.chunk_size}
    tensors: dict[str, np.ndarray] = {}
    for name, (sums, counts) in sorted(entries.items()):
        tensors |= {name + _SUMS: sums, name + _COUNTS: counts.reshape(-1, 1)}
    return encode_float_file(keys, tensors)


def check_is_imatrix(file: str, size: int, read: Read) -> None:
    """Refuse any other kind of file by its first bytes or its header, since it may be a model of many gigabytes."""
    start = read(0, min(size, _FIRST_READ))
    refuse_lfs_pointer(start, file)
    if not start.startswith(MAGIC):
        if not _DAT_START.match(start):
            raise InputError(f"{file} is {'no importance matrix' if start else 'empty'}. {_REMEDY}")
    elif read_metadata(file, size, read, [_TYPE]).get(_TYPE) != "imatrix":
        raise InputError(f"{file} is a GGUF model or a part of one, and no importance matrix. {_REMEDY}")


def parse_imatrix(file: str, data: bytes) -> ImatrixFile:
    """Parse a matrix in either layout, or refuse it. The sums are not judged, and may be NaN or negative."""

    def read(offset: int, length: int) -> bytes:
        return data[offset : offset + length]

    check_is_imatrix(file, len(data), read)
    try:
        return _parse_gguf(file, data, read) if data.startswith(MAGIC) else _parse_dat(data)
    except ValueError as error:
        raise InputError(f"{file} is damaged ({printable(str(error))}). Download it again.") from error


def _parse_gguf(file: str, data: bytes, read: Read) -> ImatrixFile:
    tensors = {
        record.name: np.frombuffer(data, "<f4", record.nbytes // 4, record.offset)
        for record in read_records(file, len(data), read, _ONLY_FLOAT32)
    }
    entries = {}
    for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors if name.endswith((_SUMS, _COUNTS))):
        sums, counts = (tensors.get(name + suffix, np.empty(0)) for suffix in (_SUMS, _COUNTS))
        if not (sums.size and counts.size) or sums.size % counts.size:
            raise ValueError(f"{name} has {sums.size:,} sums and {counts.size:,} counts")
        entries[name] = Entry(sums, counts)
    keys = read_metadata(file, len(data), read, [_DATASETS, _CHUNKS, _CHUNK_SIZE])
    datasets = keys.get(_DATASETS)
    names = tuple(datasets) if isinstance(datasets, list) else ()
    return ImatrixFile(entries, ImatrixText(names, _as_count(keys.get(_CHUNKS)), _as_count(keys.get(_CHUNK_SIZE))))


def _parse_dat(data: bytes) -> ImatrixFile:
    position = 0

    def take(length: int) -> memoryview:
        nonlocal position
        if not 0 <= length <= len(data) - position:
            raise ValueError(f"it is truncated, or has a wrong length before byte {position:,}")
        position += length
        return memoryview(data)[position - length : position]

    def number() -> int:
        return int(struct.unpack("<i", take(4))[0])

    entries = {}
    for _ in range(number()):
        name, calls = str(take(number()), "utf-8"), number()
        if not (name and (values := np.frombuffer(take(4 * number()), "<f4")).size):
            raise ValueError(f"the entry before byte {position:,} is empty")
        with np.errstate(all="ignore"):
            entries[name] = Entry(values * np.float32(_DAT_CHUNK_SIZE), np.array([max(calls, 1) * _DAT_CHUNK_SIZE]))
    if not entries:
        raise ValueError("it has no entries")
    chunks = _as_count(number()) if position < len(data) else 0
    dataset = str(take(number()), "utf-8", "replace") if position < len(data) else ""
    return ImatrixFile(entries, ImatrixText((dataset,) if dataset else (), chunks), is_dat=True)


def _as_count(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 2**32 else 0
