"""Hashes and writes parts of files without holding the GIL or a file's lock, so that threads can work in parallel."""

import mmap

from . import _native
from .cpu import FASTEST

HASHED_CHUNK = 1 << 16  # As in native/kernels.h.


def sum_of_hashes(data: memoryview, first: int, *, instruction_set: str = FASTEST) -> int:
    """Add up the XXH3 hashes of whole chunks, modulo 2^64. Their seeds count up from `first`."""
    return _native.sum_of_hashes(instruction_set, data, first)


def suits_mapping(descriptor: int) -> bool:
    """Return whether a file lies on a local file system of Linux, on which `write_mapped` is quick."""
    return _native.suits_mapping(descriptor)


def write_mapped(mapping: mmap.mmap, offset: int, data: memoryview) -> bool:
    """Write to a file through its shared mapping, which does not take the file's lock. Return False if that fails.

    The pages do not stay in the process's memory, and a full disk sends no signal.
    """
    return _native.write_mapped(mapping, offset, data)
