"""Safetensors headers. The library reads whole local tensors only, and cannot write one in parts."""

import json
from collections.abc import Callable, Iterable
from functools import cache
from json.encoder import encode_basestring_ascii as quoted
from typing import Annotated

import msgspec

from hubquant.errors import InputError
from hubquant.values.dtypes import DTYPES
from hubquant.values.entries import Shape
from hubquant.values.json_text import refuse_lfs_pointer
from hubquant.values.plan import Tensor

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_FIRST_READ = 1 << 17  # Holds most headers whole, which saves a request to the Hub.
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Count, _Count]


_decode_header = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(_Entry).decode


def read_header(file: str, size: int, read: Callable[[int, int], bytes]) -> list[Tensor]:
    """The tensors of a file of `size` bytes, in file order. `read` takes an offset and a length."""

    def broken(fault: str) -> InputError:
        return InputError(f"{file} {fault}. Download or save it again.")

    if size < 8:
        raise broken(f"is truncated: it has only {size} bytes")
    start = read(0, min(size, _FIRST_READ))
    refuse_lfs_pointer(start, file)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise broken(f"is not a safetensors file: it claims a header of {length:,} bytes, and the limit is 100 MB")
    end = 8 + length
    if end > size:
        raise broken(f"is truncated: it has {size:,} bytes, and its header alone needs {end:,}")
    try:
        header = _decode_header(start[8:end] if end <= len(start) else read(8, length))
        header.pop("__metadata__", None)
        tensors = [_tensor(name, entry, file, end) for name, entry in header.items()]
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise broken(f"has a broken header: {error}") from error

    previous = "the header"
    tensors.sort(key=lambda placed: placed[:2])
    for first, last, tensor in tensors:
        if first < end:
            raise broken(f"has a broken header: the bytes of {tensor.name} overlap those of {previous}")
        end, previous = last, tensor.name
        if end > size:
            raise broken(f"is truncated: it has {size:,} bytes, and {tensor.name} ends at byte {end:,}")
    return [tensor for _, _, tensor in tensors]


def _tensor(name: str, text: msgspec.Raw, file: str, data_start: int) -> tuple[int, int, Tensor]:
    """A tensor, behind the offsets in the file at which it starts and stops."""
    try:
        entry = _decode_entry(text)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} has an impossible dtype, shape or offset ({error})") from None
    start, stop = entry.data_offsets
    tensor = Tensor(name, entry.dtype, entry.shape, file, data_start + start)
    if entry.dtype in DTYPES and stop - start != tensor.nbytes:
        raise ValueError(f"{name} has {stop - start:,} bytes, which is not what its shape {list(entry.shape)} takes")
    return tensor.offset, data_start + stop, tensor


def lay_out(file: str, tensors: Iterable[Tensor], metadata: dict[str, str]) -> tuple[bytes, dict[str, Tensor]]:
    """The header of a new file, and its tensors with their places."""

    @cache  # A shard may hold 20,000 tensors of a dozen kinds.
    def kind(dtype: str, shape: Shape) -> tuple[str, int]:
        return f'"dtype":"{dtype}","shape":[{",".join(map(str, shape))}]', Tensor("", dtype, shape).nbytes

    # The format allows no padding, so only this order keeps every tensor aligned.
    ordered = sorted(tensors, key=lambda tensor: -DTYPES[tensor.dtype].itemsize)
    entries, offsets = [f'"__metadata__":{json.dumps(metadata, separators=(",", ":"))}'], [0]
    for tensor in ordered:
        described, size = kind(tensor.dtype, tensor.shape)
        start = offsets[-1]
        entries.append(f'{quoted(tensor.name)}:{{{described},"data_offsets":[{start},{start + size}]}}')
        offsets.append(start + size)
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {
        t.name: Tensor(t.name, t.dtype, t.shape, file, len(header) + offset)
        for t, offset in zip(ordered, offsets[:-1], strict=True)
    }
