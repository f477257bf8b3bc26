"""The table of GGUF's codebook types, and the layout of their bytes. `codebook_codec.py` encodes any of them.

A block has 256 weights. Each 4 or 8 of them are a codeword from the type's grid, which the `gguf` package provides. A
weight is ± d x (2 x its group's multiple + 1) x a value of that codeword / `divisor`.
"""

from dataclasses import astuple, dataclass
from functools import cache
from threading import Lock
from typing import NamedTuple

import numpy as np

from hubquant.model.dtypes import BLOCKS
from hubquant.quants.scheme import Scheme
from hubquant_kernels import Codebook, Signs

BLOCK_SIZE = 256
# The kinds of numbers in a block. `D` is the bit pattern of a float16, and `SIGNS` are the bits of eight weights.
D, MULTIPLES, INDICES, SIGNS = "d", "multiples", "indices", "signs"
_SHIFT_BIT = 11  # IQ1 adds 1/8 to its 2,048 codewords, or subtracts it. An index with this bit set subtracts.


@dataclass(frozen=True)
class Bits:
    """A bit field that a block repeats for the numbers of one `kind`. Positions count bits from the block's start.

    - `start`: the position of the first number's field.
    - `count`, `low`: the field has `count` bits of the number, from bit `low` up.
    - `run`, `stride`: the fields of `run` numbers lie side by side. The runs' starts are `stride` bits apart.
    - `every`: this many neighbouring numbers share one field.
    """

    kind: str
    start: int
    count: int
    low: int = 0
    run: int = BLOCK_SIZE
    stride: int = 0
    every: int = 1


@dataclass(frozen=True)
class CodebookType:
    """One codebook type. `bits` is the number in its name, and `length` the number of weights in a codeword."""

    name: str
    bits: int
    length: int
    group_size: int
    divisor: int
    signs: Signs
    layout: tuple[Bits, ...]
    needs_importances: bool = True

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group_size, self.name)

    @property
    def bpw(self) -> float:
        """What the type counts as in a plan's bpw: its bits on disk, less the half bit that a K type's scales take."""
        return BLOCKS[self.name].bits_per_weight - 0.5

    @property
    def most_multiple(self) -> int:
        """The largest multiple that a group can store."""
        return next((1 << bits.count) - 1 for bits in self.layout if bits.kind == MULTIPLES)

    @property
    def codebook(self) -> Codebook:
        """The codewords and their shortlists, which are built on first use."""
        with _CODEBOOK_LOCK:  # The writer's threads all ask at once.
            return _codebook(self)

    def pack(self, numbers: dict[str, np.ndarray]) -> np.ndarray:
        """Return the bytes of each block, given unsigned integers [blocks, count] for each kind of number."""
        by_number = {kind: array.T.astype(np.uint16, order="C") for kind, array in numbers.items()}
        by_byte = np.zeros((BLOCKS[self.name].nbytes, len(numbers[D])), np.uint8)
        for kind, places, low, mask, offsets, shift in _bit_copies(self):
            by_byte[offsets] |= ((by_number[kind][places] >> low & mask) << shift).astype(np.uint8)
        return by_byte.T.copy()

    def unpack(self, blocks: np.ndarray) -> dict[str, np.ndarray]:
        """Return the numbers of each kind in these blocks, as uint16. This is the inverse of `pack`."""
        by_byte = blocks.T.astype(np.uint16, order="C")
        by_number: dict[str, np.ndarray] = {
            kind: np.zeros((count, len(blocks)), np.uint16) for kind, count in self.counts.items()
        }
        for kind, places, low, mask, offsets, shift in _bit_copies(self):
            by_number[kind][places] |= (by_byte[offsets] >> shift & mask) << low
        if self.signs is Signs.EVEN:
            by_number[SIGNS] |= (np.bitwise_count(by_number[SIGNS]) & 1) << 7
        for bits in self.layout:
            if bits.every > 1:  # Copy the shared bits to the numbers that have no field of their own.
                shared = by_number[bits.kind][:: bits.every] & (((1 << bits.count) - 1) << bits.low)
                by_number[bits.kind] |= shared.repeat(bits.every, axis=0)
        return {kind: array.T.copy() for kind, array in by_number.items()}

    @property
    def counts(self) -> dict[str, int]:
        """How many numbers of each kind a block has."""
        return {D: 1, MULTIPLES: BLOCK_SIZE // self.group_size, INDICES: BLOCK_SIZE // self.length, SIGNS: 32}


class _BitCopy(NamedTuple):
    """A copy that numpy can do at once. `(numbers[places] >> low) & mask` goes to bit `shift` of `block[offsets]`."""

    kind: str
    places: np.ndarray
    low: int
    mask: int
    offsets: np.ndarray
    shift: int


@cache
def _bit_copies(type: CodebookType) -> list[_BitCopy]:
    """Cut a type's layout at byte boundaries, and gather the parts that need the same shifts and mask."""
    pairs: dict[tuple[str, int, int, int], list[tuple[int, int]]] = {}
    for kind, start, count, low, run, stride, every in map(astuple, type.layout):
        for number, place in enumerate(range(0, type.counts[kind], every)):
            first, done = start + number // run * stride + number % run * count, 0
            while done < count:
                byte, shift = divmod(first + done, 8)
                taken = min(count - done, 8 - shift)
                pairs.setdefault((kind, low + done, (1 << taken) - 1, shift), []).append((place, byte))
                done += taken
    return [
        _BitCopy(kind, np.array(copied)[:, 0], low, mask, np.array(copied)[:, 1], shift)
        for (kind, low, mask, shift), copied in pairs.items()
    ]


_CODEBOOK_LOCK = Lock()


@cache
def _codebook(type: CodebookType) -> Codebook:
    from gguf import quants  # Imported here, because that takes 0.15 s.

    decoder = getattr(quants, type.name)
    decoder.init_grid()
    grid = decoder.grid.reshape(-1, type.length).astype(np.int8)
    if type.signs is not Signs.NONE:
        return Codebook.of(grid, np.unique(grid).tolist(), type.signs, shortlist=16)
    shifted = np.concatenate([8 * grid + 1, 8 * grid - 1])
    if any(bits.every > 1 for bits in type.layout):  # A whole group has one shift.
        return Codebook.of(shifted, (-8, 0, 8), type.signs, shortlist=16, books=2)
    return Codebook.of(shifted, (-8, 0, 8), type.signs, shortlist=32)


def _at(byte: int, bit: int = 0) -> int:
    """Return a position in a block, counted in bits."""
    return 8 * byte + bit


_D, _LOW_BYTES = Bits(D, 0, 16), Bits(INDICES, _at(2), 8)
_TYPES = (
    CodebookType(
        "IQ3_S", 3, 4, 32, 1, Signs.ANY,
        (_D, _LOW_BYTES, Bits(INDICES, _at(66), 1, low=8), Bits(SIGNS, _at(74), 8), Bits(MULTIPLES, _at(106), 4)),
        needs_importances=False,
    ),
    CodebookType(
        "IQ3_XXS", 3, 4, 32, 4, Signs.EVEN,
        (_D, _LOW_BYTES, Bits(SIGNS, _at(66), 7, run=4, stride=32), Bits(MULTIPLES, _at(66, 28), 4, run=1, stride=32)),
    ),
    CodebookType(
        "IQ2_S", 2, 8, 16, 8, Signs.ANY,
        (_D, _LOW_BYTES, Bits(SIGNS, _at(34), 8), Bits(INDICES, _at(66), 2, low=8), Bits(MULTIPLES, _at(74), 4)),
    ),
    CodebookType(
        "IQ2_XS", 2, 8, 16, 8, Signs.EVEN,
        (
            _D,
            Bits(INDICES, _at(2), 9, run=1, stride=16),
            Bits(SIGNS, _at(2, 9), 7, run=1, stride=16),
            Bits(MULTIPLES, _at(66), 4),
        ),
    ),
    CodebookType(
        "IQ2_XXS", 2, 8, 32, 8, Signs.EVEN,
        (
            _D,
            Bits(INDICES, _at(2), 8, run=4, stride=64),
            Bits(SIGNS, _at(6), 7, run=4, stride=64),
            Bits(MULTIPLES, _at(6, 28), 4, run=1, stride=64),
        ),
    ),
    CodebookType(
        "IQ1_M", 1, 8, 16, 8, Signs.NONE,
        (
            Bits(INDICES, 0, 8),
            Bits(INDICES, _at(32), 4, low=8),
            Bits(MULTIPLES, _at(48), 3, run=4, stride=16),
            *(Bits(D, _at(48 + 2 * nibble, 12), 4, low=4 * nibble) for nibble in range(4)),
        ),
    ),
    CodebookType(
        "IQ1_S", 1, 8, 32, 8, Signs.NONE,
        (
            _D,
            _LOW_BYTES,
            Bits(INDICES, _at(34), 3, low=8, run=4, stride=16),
            Bits(MULTIPLES, _at(34, 12), 3, run=1, stride=16),
            Bits(INDICES, _at(34, 15), 1, low=_SHIFT_BIT, run=1, stride=16, every=4),
        ),
    ),
)  # fmt: skip
CODEBOOK_TYPES = {type.name: type for type in _TYPES}
