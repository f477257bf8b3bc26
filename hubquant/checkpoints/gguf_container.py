"""Lays out GGUF files and parses their headers.

The `gguf` package is not used. Its writer takes only whole tensors, in order. Its reader takes seconds for a large
header, and trusts every count in a damaged header.
"""

import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from hubquant.checkpoints.container import Container, PlacedWeight, Shard
from hubquant.errors import InputError
from hubquant.json_text import refuse_lfs_pointer
from hubquant.model.dtypes import BLOCKS, DTYPES
from hubquant.model.tensors import Tensor
from hubquant.model.weights import Weight
from hubquant.records.chat import ChatRecord

MAGIC, _VERSION, _ALIGNMENT = b"GGUF", 3, 32
_TENSOR_TYPES = {"F32": 0, "F16": 1, "BF16": 30} | {name: block.number for name, block in BLOCKS.items()}
_TENSOR_NAMES = {number: name for name, number in _TENSOR_TYPES.items()}
_BLOCK_SIZES = {
    number: (BLOCKS[name].weights if name in BLOCKS else 1, DTYPES[name].itemsize)
    for name, number in _TENSOR_TYPES.items()
}
# The struct code of each metadata value type, indexed by GGUF's type number. The two gaps are string and array.
_VALUE_TYPES = "BbHhIif?  Qqd"
_UINT32, _STRING, _ARRAY = 4, 8, 9
_ALIGNMENT_KEY, _FILE_TYPE = "general.alignment", "general.file_type"
_SPLIT_COUNT, _SPLIT_TENSORS = "split.count", "split.tensors.count"
_CONSTANT_PREFIX = "rope_"  # Tensors with this prefix are computed from the config, and count as part of the header.
_RECORD_BYTES = 160  # An upper bound on a tensor's record with its padding, and on the `split.*` keys of a file.
_FIRST_READ = 1 << 22
_MAX_HEADER_BYTES = 100_000_000  # The largest vocabularies take about 15 MB. A damaged length must not read gigabytes.
_MAX_NAME_BYTES, _MAX_RANK = 65_535, 4  # The format's own limits.
_MIN_ENTRY_BYTES = 14  # A key of one letter with a value of one byte.


@dataclass(frozen=True)
class TensorRecord:
    """A tensor's entry in a GGUF header. `shape` counts weights, and `offset` counts from the start of the file."""

    name: str
    type_number: int
    shape: tuple[int, ...]
    offset: int
    nbytes: int


@dataclass(frozen=True)
class GgufMetadata:
    """Encoded key-value pairs for a GGUF header."""

    count: int = 0
    data: bytes = field(default=b"", repr=False)

    @staticmethod
    def of(values: Mapping[str, Any]) -> "GgufMetadata":
        """Encode key-value pairs. llama.cpp insists on the exact type of each value.

        An int becomes uint32, or int32 within a list. Pass a numpy scalar to get another type.
        """
        return GgufMetadata(
            len(values), b"".join(_encode_string(key) + _encode_value(value) for key, value in values.items())
        )

    def __add__(self, other: "GgufMetadata") -> "GgufMetadata":
        return GgufMetadata(self.count + other.count, self.data + other.data)


@dataclass(frozen=True)
class GgufFiles(Container):
    """The GGUF container: `<stem>.gguf`, or `<stem>-00001-of-00002.gguf` and so on with the metadata in the first.

    `constants` are small float tensors that follow from the config. `file_type` is llama.cpp's number for the mix of
    tensor types. If `file_type` is None, the commonest tensor type is looked up in `file_types`.
    """

    stem: str = ""
    keys: GgufMetadata = field(default_factory=GgufMetadata)
    constants: Mapping[str, Sequence[float]] = field(default_factory=dict)
    file_type: int | None = None
    file_types: Mapping[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    record_chat: Callable[[], ChatRecord] | None = field(default=None, compare=False)

    holds_config = True

    @property
    def shared_bytes(self) -> int:
        return len(self.keys.data) + _RECORD_BYTES + sum(_RECORD_BYTES + 4 * len(v) for v in self.constants.values())

    def header_bound(self, weight: Weight) -> int:
        return 3 * _RECORD_BYTES  # A weight may become two tensors, and may begin a new file.

    def lay_out(self, contents: Sequence[PlacedWeight], limit: int) -> tuple[Shard, ...]:
        batches: list[list[PlacedWeight]] = [[]]
        used = self.shared_bytes
        for placed in contents:
            size = placed.nbytes + _RECORD_BYTES * len(placed.tensors)
            if batches[-1] and used + size > limit:
                batches.append([])
                used = _RECORD_BYTES
            batches[-1].append(placed)
            used += size
        sizes: Counter[str] = Counter()
        for placed in contents:
            sizes[placed.tensors[0].dtype] += placed.weight.size
        file_type = GgufMetadata.of({_FILE_TYPE: self.file_type or self.file_types[sizes.most_common(1)[0][0]]})
        if len(batches) == 1:
            return (_lay_out_shard(f"{self.stem}.gguf", self.keys + file_type, self.constants, contents),)

        tensor_count, shards = len(self.constants) + sum(len(placed.tensors) for placed in contents), []
        for number, batch in enumerate(batches):
            keys = _split_keys(number, len(batches), tensor_count)
            file = f"{self.stem}-{number + 1:05}-of-{len(batches):05}.gguf"
            if number == 0:
                shards.append(_lay_out_shard(file, self.keys + file_type + keys, self.constants, batch))
            else:
                shards.append(_lay_out_shard(file, keys, {}, batch))
        return tuple(shards)

    def read_header(self, file: str, size: int, read: Callable[[int, int], bytes]) -> list[Tensor]:
        tensors = []
        for record in read_records(file, size, read, _BLOCK_SIZES):
            shape = (*record.shape[:-1], record.shape[-1] // _BLOCK_SIZES[record.type_number][0])
            tensors.append(Tensor(record.name, _TENSOR_NAMES[record.type_number], shape, file, record.offset))
        return [tensor for tensor in tensors if not tensor.name.startswith(_CONSTANT_PREFIX)]

    def renewed_header(self, file: str, size: int, header: bytes) -> bytes:
        def read(offset: int, length: int) -> bytes:
            return header[offset : offset + length]

        tensors = self.read_header(file, size, read)
        old = read_metadata(file, size, read, (_FILE_TYPE, _SPLIT_COUNT, _SPLIT_TENSORS))
        keys = self.keys + GgufMetadata.of({_FILE_TYPE: old[_FILE_TYPE]})
        if _SPLIT_COUNT in old:
            in_other_files = old[_SPLIT_TENSORS] - len(read_records(file, size, read, _BLOCK_SIZES))
            keys += _split_keys(0, old[_SPLIT_COUNT], len(self.constants) + len(tensors) + in_other_files)
        records, _ = _encode_header(keys, [*_constant_tensors(self.constants), *tensors])
        return records + _encode_constants(self.constants)


def _split_keys(number: int, count: int, tensor_count: int) -> GgufMetadata:
    return GgufMetadata.of(
        {"split.no": np.uint16(number), _SPLIT_COUNT: np.uint16(count), _SPLIT_TENSORS: np.int32(tensor_count)}
    )


def _constant_tensors(constants: Mapping[str, Sequence[float]]) -> list[Tensor]:
    return [Tensor(name, "F32", (len(values),)) for name, values in constants.items()]


def _encode_constants(constants: Mapping[str, Sequence[float]]) -> bytes:
    return b"".join(_padded(np.array(values, "<f4").tobytes()) for values in constants.values())


def _lay_out_shard(
    file: str, keys: GgufMetadata, constants: Mapping[str, Sequence[float]], contents: Sequence[PlacedWeight]
) -> Shard:
    """Build one file's header, and give each tensor its offset. The constants come first, as part of the header."""
    leading = _constant_tensors(constants)
    header, offsets = _encode_header(keys, [*leading, *(tensor for placed in contents for tensor in placed.tensors)])

    def located(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(replace(tensor, file=file, offset=len(header) + offsets[tensor.name]) for tensor in tensors)

    moved = tuple(replace(placed, tensors=located(placed.tensors)) for placed in contents)
    paddings = (
        (tensor.offset + tensor.nbytes, -tensor.nbytes % _ALIGNMENT) for placed in moved for tensor in placed.tensors
    )
    return Shard(file, header + _encode_constants(constants), moved, tuple(gap for gap in paddings if gap[1]))


def encode_float_file(keys: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> bytes:
    """Return a whole GGUF file that holds these arrays as float32 tensors."""
    header, _ = _encode_header(GgufMetadata.of(keys), [Tensor(name, "F32", a.shape) for name, a in arrays.items()])
    parts: list[bytes | memoryview] = [header]
    for array in arrays.values():
        parts += np.ascontiguousarray(array, "<f4").data, bytes(-4 * array.size % _ALIGNMENT)
    return b"".join(parts)


def _encode_header(keys: GgufMetadata, tensors: Sequence[Tensor]) -> tuple[bytes, dict[str, int]]:
    """Return a header, and each tensor's offset from the header's end."""
    offsets, end = {}, 0
    for tensor in tensors:
        offsets[tensor.name], end = end, end + tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    start = MAGIC + struct.pack("<IQQ", _VERSION, len(tensors), keys.count)
    records = b"".join(_encode_record(tensor, offsets[tensor.name]) for tensor in tensors)
    return _padded(start + keys.data + records), offsets


def _encode_record(tensor: Tensor, offset: int) -> bytes:
    """Encode a tensor's header entry. GGUF lists the innermost dimension first, and counts weights, not blocks."""
    columns = tensor.columns * (BLOCKS[tensor.dtype].weights if tensor.dtype in BLOCKS else 1)
    dimensions = (columns, *reversed(tensor.shape[:-1]))
    return _encode_string(tensor.name) + struct.pack(
        f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, _TENSOR_TYPES[tensor.dtype], offset
    )


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % _ALIGNMENT)


def _encode_string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return len(data).to_bytes(8, "little") + data


def _encode_value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _encode_string(value)
    if not isinstance(value, list | tuple):
        kind = value.dtype.char if isinstance(value, np.generic) else {bool: "?", int: "I", float: "f"}[type(value)]
        return struct.pack(f"<I{kind}", _VALUE_TYPES.index(kind), value)
    if not value or isinstance(value[0], str):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_encode_string, value))
    kind = {bool: "?", int: "i", float: "f", np.ulonglong: "Q"}[type(value[0])]
    return struct.pack(f"<IIQ{len(value)}{kind}", _ARRAY, _VALUE_TYPES.index(kind), len(value), *value)


def read_records(
    file: str, size: int, read: Callable[[int, int], bytes], types: Mapping[int, tuple[int, int]]
) -> list[TensorRecord]:
    """Return the tensors in a GGUF file of `size` bytes. `read(offset, length)` returns bytes of the file.

    `types` maps the number of each tensor type that the caller can read to the weights and the bytes in one block.
    """
    with _parsing(file):
        records = _HeaderParser(size, read, file).records(types)
    if beyond := [record.name for record in records if record.offset + record.nbytes > size]:
        raise InputError(f"{file} is truncated: it ends before {beyond[0]} does. Download or convert it again.")
    return records


def read_metadata(file: str, size: int, read: Callable[[int, int], bytes], keys: Collection[str]) -> dict[str, Any]:
    """Return a GGUF file's values for these keys. Missing keys and arrays of numbers are left out."""
    with _parsing(file):
        return _HeaderParser(size, read, file).metadata(keys)[0]


@contextmanager
def _parsing(file: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{file} has a broken header ({error}). Download or convert it again.") from error


class _HeaderParser:
    """Parses a GGUF header, reading more of the file as needed.

    Any count or length may be damaged, so each is checked against the remaining bytes before it is used.
    """

    def __init__(self, size: int, read: Callable[[int, int], bytes], file: str) -> None:
        self._read, self._limit = read, min(size, _MAX_HEADER_BYTES)
        self._data, self._position = read(0, min(size, _FIRST_READ)), 0
        refuse_lfs_pointer(self._data, file)

    def records(self, types: Mapping[int, tuple[int, int]]) -> list[TensorRecord]:
        """Parse the whole header, and return its tensors. Raises ValueError if the header is broken."""
        values, tensor_count = self.metadata([_ALIGNMENT_KEY])
        alignment = values.get(_ALIGNMENT_KEY, _ALIGNMENT)
        records: dict[str, TensorRecord] = {}
        end = 0
        for _ in range(tensor_count):
            record = self._record(types)
            # llama.cpp also requires contiguous tensors. The check exposes a damaged shape, type or offset.
            if record.offset != end:
                raise ValueError(f"{record.name} does not begin where the tensor before it ends")
            if records.setdefault(record.name, record) is not record:
                raise ValueError(f"it lists {record.name} twice")
            end += record.nbytes + -record.nbytes % alignment
        start = self._position + -self._position % alignment
        return [replace(record, offset=start + record.offset) for record in records.values()]

    def metadata(self, keys: Collection[str]) -> tuple[dict[str, Any], int]:
        """Parse the header up to its tensors. Return the values of these keys, and the number of tensors."""
        magic, version, tensor_count, key_count = self._unpack("4sIQQ")
        if magic != MAGIC or version not in (2, _VERSION):  # Version 3 only added big-endian files.
            raise ValueError(f"it is no GGUF file of version 2 or {_VERSION}")
        self._require_bytes(_MIN_ENTRY_BYTES * (key_count + tensor_count))
        values: dict[str, Any] = {}
        for _ in range(key_count):
            key, (kind,) = self._name(), self._unpack("I")
            item_kind, count = self._unpack("IQ") if kind == _ARRAY else (kind, 1)
            start = self._position
            self._skip(item_kind, count)
            if key in keys and (kind != _ARRAY or item_kind == _STRING):
                self._position = start  # Skipping has checked the type and the lengths.
                items = [self._value(item_kind) for _ in range(count)]
                values[key] = items if kind == _ARRAY else items[0]
            if key == _ALIGNMENT_KEY and key in keys and (kind != _UINT32 or values[key].bit_count() != 1):
                raise ValueError(f"{key} is no power of two")
        return values, tensor_count

    def _value(self, kind: int) -> Any:
        if kind != _STRING:
            return self._unpack(_VALUE_TYPES[kind])[0]
        (length,) = self._unpack("Q")
        return self._unpack(f"{length}s")[0].decode(errors="replace")

    def _record(self, types: Mapping[int, tuple[int, int]]) -> TensorRecord:
        name, (rank,) = self._name(), self._unpack("I")
        if not 1 <= rank <= _MAX_RANK:
            raise ValueError(f"{name} has {rank:,} dimensions")
        *dimensions, number, offset = self._unpack(f"{rank}QIQ")
        if number not in types:
            raise ValueError(f"{name} has the unknown type {number}")
        block_weights, block_bytes = types[number]
        if dimensions[0] % block_weights:
            raise ValueError(f"the rows of {name} are no whole number of blocks")
        return TensorRecord(
            name, number, tuple(reversed(dimensions)), offset, prod(dimensions) // block_weights * block_bytes
        )

    def _name(self) -> str:
        (length,) = self._unpack("Q")
        if not 0 < length <= _MAX_NAME_BYTES:
            raise ValueError(f"a name at byte {self._position:,} has {length:,} bytes")
        name = self._unpack(f"{length}s")[0].decode()
        if not name.isprintable():
            raise ValueError(f"the name that ends at byte {self._position:,} is not text")
        return str(name)

    def _skip(self, kind: int, count: int) -> None:
        """Skip `count` metadata values of the type `kind`."""
        if kind == _STRING:
            self._require_bytes(8 * count)
            for _ in range(count):
                (length,) = self._unpack("Q")
                self._position += length
        elif kind < len(_VALUE_TYPES) and kind != _ARRAY:
            self._position += count * struct.calcsize(f"<{_VALUE_TYPES[kind]}")
        else:
            raise ValueError(f"a value before byte {self._position:,} has the unknown type {kind}")
        self._require_bytes(0)

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        """Unpack the next values by a little-endian struct layout, and advance past them."""
        start, length = self._position, struct.calcsize(f"<{layout}")
        self._position = end = start + length
        if end > len(self._data):
            self._require_bytes(0)
            self._data += self._read(len(self._data), min(2 * end, self._limit) - len(self._data))
        return struct.unpack_from(f"<{layout}", self._data, start)

    def _require_bytes(self, nbytes: int) -> None:
        """Raise ValueError unless the header can have `nbytes` more bytes."""
        if self._position + nbytes > self._limit:
            is_capped = self._limit == _MAX_HEADER_BYTES
            raise ValueError("it claims to be over 100 MB" if is_capped else "it runs past the end of the file")
