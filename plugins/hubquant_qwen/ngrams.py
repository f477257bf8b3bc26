"""Qwen4's n-gram embedding: a table of hundreds of millions of rows, in which hashes of the last tokens are looked up.

Each head hashes into its own range of rows. The sizes of these ranges are successive primes.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from math import isqrt

from hubquant.plugin import Entry, InputError, Kept, Linear, Role, Stored
from hubquant_llama import Config

_UNEVEN_SHARDS_FORMAT = "auto-round"  # Only this format's loader joins shards of different sizes.
# The loaders of the other formats need one tensor. transformers fails on shards in compressed-tensors.
_FORMATS_WITH_SHARDS = ("mlx", _UNEVEN_SHARDS_FORMAT)
_MOST_ROWS = 1 << 40  # The search for primes would hang on a config that asks for far more.


def head_count(config: Config) -> int:
    """Return how many rows a token looks up: `heads_per_ngram` for each length of n-gram from 2 on."""
    return int((config["ngram_size"] - 1) * config["heads_per_ngram"])


def head_sizes(config: Config, layer: int) -> list[int]:
    """Return the number of rows of each head in this layer's table. The next table goes on with the next primes."""
    heads, least = head_count(config), config["ngram_vocab_size_base"]
    if not (0 < heads <= config["ple_embed_dim"] and 0 < least * heads <= _MOST_ROWS):
        raise InputError("config.json gives the n-gram table an impossible size. Restore it from the model's repo.")
    primes = (number for number in count(max(least, 2)) if all(number % n for n in range(2, isqrt(number) + 1)))
    first = heads * config["ple_layer_ids"].index(layer + 1)
    return list(islice(primes, first, first + heads))


def ngram_embedding(config: Config, name: str, layer: int) -> Iterator[Entry]:
    """Yield the constants of the hashes, and the table as one matrix. `as_stored` says how the table is read."""
    heads, multiple = head_count(config), config["make_ngram_vocab_size_divisible_by"]
    rows = -(-sum(head_sizes(config, layer)) // multiple) * multiple
    yield Kept(f"{name}.layer_multipliers", (config["ngram_size"],), precise=True)
    yield Kept(f"{name}.ngram_heads_vocab_sizes", (heads,), precise=True)
    yield Kept(f"{name}.ngram_heads_offsets", (heads,), precise=True)
    yield Linear(f"{name}.ngram_embedding", Role.TABLE, (rows, config["ple_embed_dim"] // heads))


def as_stored(table: Linear, parts: int, format: str) -> Iterator[Linear]:
    """Yield the modules of a table that the source has in this many shards, or as one tensor.

    Where the format's runtimes take shards, each is a module, so that no file has to hold the whole table.
    """
    rows, columns = table.shape
    step = -(-rows // parts)
    if rows % parts and format != _UNEVEN_SHARDS_FORMAT:
        raise InputError(
            f"The n-gram table's {parts} shards differ in size, which the {format} format cannot take. Use --format "
            f"{_UNEVEN_SHARDS_FORMAT}, or save the model with a split_ngram_parts that divides {rows}."
        )
    whole = Stored(f"{table.name}.weight", table.shape)
    if format not in _FORMATS_WITH_SHARDS:
        shards = Stored(f"{table.name}.shard_{{expert}}.weight", (step, columns))
        yield replace(table, shape=(parts, step, columns), stored=(shards, whole))
        return
    for number, first in enumerate(range(0, rows, step)):
        shard, shape = f"{table.name}.shard_{number}", (min(step, rows - first), columns)
        yield Linear(shard, Role.TABLE, shape, (Stored(f"{shard}.weight", shape), replace(whole, first_row=first)))
