"""Checksums. They guard against accidents; SHA-256 would take longer than the conversion."""

import json
from contextlib import suppress

import xxhash

from hubquant.errors import InputError
from hubquant.json_text import parse_object
from hubquant.model.tensors import Tensor
from hubquant.records.files import CARD, CONFIG
from hubquant_cards import without_sizes


def start_checksum(tensor: Tensor) -> xxhash.xxh3_64:
    """Feed it the tensor's bytes. It already covers the dtype and the shape, written as in `BF16[4, 64]`."""
    return xxhash.xxh3_64(f"{tensor.dtype}{list(tensor.shape)}".encode())


def file_checksum(name: str, data: bytes) -> str:
    """The config's is of its content, however it is laid out. The card's leaves out the table of its siblings."""
    if name == CARD:
        data = card_proper(data)
    if name == CONFIG:
        with suppress(InputError):  # A broken one is hashed as it is, and so differs from what was written.
            data = json.dumps(parse_object(data, name), sort_keys=True).encode()
    return xxhash.xxh3_64_hexdigest(data)


def card_proper(card: bytes) -> bytes:
    """The card without the table of its siblings, which changes as they come."""
    return without_sizes(card.decode("latin-1")).encode("latin-1")
