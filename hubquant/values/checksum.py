"""The checksum of a tensor. It guards against accidents; SHA-256 would take longer than the conversion."""

import xxhash

from hubquant.values.plan import Tensor


def start_checksum(tensor: Tensor) -> xxhash.xxh3_64:
    """Feed it the tensor's bytes. It already covers the dtype and the shape, written as in `BF16[4, 64]`."""
    return xxhash.xxh3_64(f"{tensor.dtype}{list(tensor.shape)}".encode())
