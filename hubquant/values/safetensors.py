"""Safetensors headers. The library reads whole local tensors only, and cannot write one in parts."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from hubquant.errors import InputError
from hubquant.values.dtypes import DTYPES
from hubquant.values.json_text import refuse_lfs_pointer
from hubquant.values.plan import Tensor

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_FIRST_READ = 1 << 17  # Holds most headers whole, which saves a request to the Hub.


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
        header = json.loads(start[8:end] if end <= len(start) else read(8, length))
        header.pop("__metadata__", None)
        tensors = [_tensor(name, entry, file, end) for name, entry in header.items()]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise broken(f"has a broken header: {error}") from error

    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    previous = "the header"
    for tensor in tensors:
        if tensor.offset < end:
            raise broken(f"has a broken header: the bytes of {tensor.name} overlap those of {previous}")
        end, previous = tensor.offset + tensor.nbytes, tensor.name
        if end > size:
            raise broken(f"is truncated: it has {size:,} bytes, and {tensor.name} ends at byte {end:,}")
    return tensors


def _tensor(name: str, entry: Any, file: str, data_start: int) -> Tensor:
    try:
        dtype, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{name} lacks a dtype, a shape or offsets") from None
    if dtype not in DTYPES:
        raise InputError(f"{name} in {file} is stored as {dtype}, which hubquant cannot read. Use a bf16 release.")
    if len(shape) > 16 or not all(type(number) is int and number >= 0 for number in (*shape, start, stop)):
        raise ValueError(f"{name} has an impossible shape or offset")
    tensor = Tensor(name, dtype, shape, file, data_start + start)
    if stop - start != tensor.nbytes:
        raise ValueError(f"{name} has {stop - start:,} bytes, which is not what its shape {list(shape)} takes")
    return tensor


def lay_out(file: str, tensors: Iterable[Tensor], metadata: dict[str, str]) -> tuple[bytes, dict[str, Tensor]]:
    """The header of a new file, and its tensors with their places."""
    # The format allows no padding, so only this order keeps every tensor aligned.
    ordered = sorted(tensors, key=lambda tensor: -DTYPES[tensor.dtype].itemsize)
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for tensor in ordered:
        start, end = end, end + tensor.nbytes
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {
        t.name: Tensor(t.name, t.dtype, t.shape, file, len(header) + entries[t.name]["data_offsets"][0])
        for t in ordered
    }
