"""The table of GGUF's block types: the grid of each, and the layout of its bytes.

The layouts are those of the `block_*` structs in llama.cpp's `ggml/src/ggml-common.h`: the older types with blocks of
32 weights, and the K-quants and IQ4_XS with super-blocks of 256. `block_codecs.py` encodes any type in this table.

To add a GGUF type:

1. Add its number, its weights per block and its bytes per block to `BLOCKS` in `model/dtypes.py`.
2. Add a `BlockType` to `_TYPES` below, with its fields in the order of the struct. `--set` can now name the type.
   A codebook goes into `codebook_types.py` instead. For any other kind, write a `Codec` like `Mxfp4Blocks`, and add it
   to `_SCHEMES_BY_TYPE` and `_make_codec` of `formats/gguf/gguf_format.py`.
3. In `formats/gguf/gguf_format.py`, add the type to `_FALLBACKS` if its blocks have 256 weights. Add it to
   `_MEASURED_TYPES` if `--measure` may choose it, and to `_TYPES_BY_BITS` if a preset such as `4bit` should use it.
4. For a preset of that type, add a `Mix` to `MIXES` in `formats/gguf/mixes.py`, with any rules for extra bits.
   A type without a preset needs its `general.file_type` in `_FILE_TYPES`.
5. Run `tests/quants/test_gguf_codecs.py`, which checks this table against llama.cpp's Python package, and list the
   type in `docs/reference/gguf.md`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hubquant.model.dtypes import BLOCKS
from hubquant.quants.scheme import Scheme
from hubquant_kernels import Bias, GroupGrid, pack_field

# The kinds of numbers in a block. In a super-block, a group's scale is `d` times one of the multiples, and its bias is
# -`dmin` times another. A block without multiples is a single group, with `d` as its scale and `dmin` as its bias.
CODES, MULTIPLES, D, DMIN = "codes", "multiples", "d", "dmin"
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Field:
    """A member of a block's struct. It holds `bits` bits, from bit `low` up, of `count` numbers of one kind.

    The first `run` numbers take the lowest bits of `run` consecutive bytes. The next `run` numbers take the next bits
    of those bytes, and so on until the bytes are full. `d` and `dmin` are plain float16.
    """

    kind: str
    count: int = 1
    bits: int = 16
    run: int = 1
    low: int = 0

    @property
    def nbytes(self) -> int:
        return self.count * self.bits // 8

    def pack(self, numbers: np.ndarray, blocks: np.ndarray, offset: int) -> None:
        """Write this field of `numbers` [blocks, count] into each block's bytes, from `offset` on."""
        if self.bits < 8:
            pack_field(numbers, self.bits, self.low, self.run, blocks, offset)
        else:
            blocks[:, offset : offset + self.nbytes] = numbers.view(np.uint8)

    def unpack(self, data: np.ndarray) -> np.ndarray:
        """Return this field's bits of each number, as uint8 [blocks, count], from the field's bytes."""
        # Up to eight bytes are shifted at once. The mask keeps bits from crossing into the next byte.
        words = data.view(self._word).reshape(-1, self.run // self._word.itemsize)
        places = [(words >> place * self.bits & self._mask) << self.low for place in range(8 // self.bits)]
        return np.stack(places, axis=1).view(np.uint8).reshape(len(data), self.count)

    @cached_property
    def _word(self) -> np.dtype:
        return np.dtype(f"<u{min(self.run, 8)}")

    @cached_property
    def _mask(self) -> int:
        return int.from_bytes(bytes([(1 << self.bits) - 1]) * self._word.itemsize)


class SixBitPairs(Field):
    """The 6-bit multiples of Q4_K and Q5_K, in 12 bytes: eight for scales and eight for biases.

    The first four of each kind have a byte apiece. The last four keep their top two bits in the top bits of those
    bytes, and their low four bits as nibbles in the last four bytes.
    """

    def pack(self, numbers: np.ndarray, blocks: np.ndarray, offset: int) -> None:
        scales, last_scales, biases, last_biases = numbers.view("<u4").T  # Four numbers are shifted at once.
        words = blocks[:, offset : offset + self.nbytes].view("<u4")
        words[:, 0] = scales | (last_scales & 0x30303030) << 2
        words[:, 1] = biases | (last_biases & 0x30303030) << 2
        words[:, 2] = last_scales & 0x0F0F0F0F | (last_biases & 0x0F0F0F0F) << 4

    def unpack(self, data: np.ndarray) -> np.ndarray:
        first_bytes, nibbles = data[:, :8].reshape(-1, 2, 4), data[:, 8:]
        last = np.stack([nibbles & 15, nibbles >> 4], axis=1) | first_bytes >> 6 << 4
        return np.stack([first_bytes & 63, last], axis=2).reshape(-1, 16)


@dataclass(frozen=True)
class BlockType:
    """One GGUF type. Signed codes and multiples of under 8 bits are shifted to start at 0 when they are stored."""

    name: str
    bits: int
    grid: GroupGrid
    fields: tuple[Field, ...]

    @property
    def size(self) -> int:
        """The number of weights in a block."""
        return BLOCKS[self.name].weights

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.grid.size, self.name)

    def pack(self, numbers: dict[str, np.ndarray]) -> np.ndarray:
        """Return the bytes of each block, given uint8 or float16 [blocks, count] for each kind of number."""
        blocks, start = np.empty((len(numbers[CODES]), BLOCKS[self.name].nbytes), np.uint8), 0
        for field in self.fields:
            field.pack(numbers[field.kind], blocks, start)
            start += field.nbytes
        return blocks

    def unpack(self, blocks: np.ndarray) -> dict[str, np.ndarray]:
        """Return the numbers of each kind in these blocks. This is the inverse of `pack`."""
        numbers: dict[str, np.ndarray] = {}
        start = 0
        for field in self.fields:
            data = np.ascontiguousarray(blocks[:, start : start + field.nbytes])
            part = data.view(np.float16) if field.bits == 16 else field.unpack(data)
            numbers[field.kind] = numbers[field.kind] | part if field.kind in numbers else part
            start += field.nbytes
        return numbers


_D, _D_AND_DMIN = Field(D), (Field(D), Field(DMIN))
NIBBLES, _FIFTH_BITS = Field(CODES, 32, 4, run=16), Field(CODES, 32, 1, low=4)
_K_NIBBLES, _K_PAIRS = Field(CODES, 256, 4, run=32), SixBitPairs(MULTIPLES, 16, 6)
_TYPES = (
    BlockType("Q8_0", 8, GroupGrid(32, -127, 127), (_D, Field(CODES, 32, 8))),
    BlockType("Q4_0", 4, GroupGrid(32, -8, 7), (_D, NIBBLES)),
    BlockType("Q4_1", 4, GroupGrid(32, 0, 15, Bias.ANY), (*_D_AND_DMIN, NIBBLES)),
    BlockType("Q5_0", 5, GroupGrid(32, -16, 15), (_D, _FIFTH_BITS, NIBBLES)),
    BlockType("Q5_1", 5, GroupGrid(32, 0, 31, Bias.ANY), (*_D_AND_DMIN, _FIFTH_BITS, NIBBLES)),
    BlockType("IQ4_NL", 4, GroupGrid(32, -127, 113, levels=_IQ4_LEVELS), (_D, NIBBLES)),
    BlockType(
        "IQ4_XS",
        4,
        GroupGrid(32, -127, 113, levels=_IQ4_LEVELS, multiples=(-32, 31)),
        (_D, Field(MULTIPLES, 8, 2, low=4), Field(MULTIPLES, 8, 4), Field(CODES, 256, 4, run=16)),
    ),
    BlockType(
        "Q2_K",
        2,
        GroupGrid(16, 0, 3, Bias.NEGATIVE, multiples=(1, 15)),
        (Field(MULTIPLES, 32, 4, run=16), Field(CODES, 256, 2, run=32), *_D_AND_DMIN),
    ),
    BlockType(
        "Q3_K",
        3,
        GroupGrid(16, -4, 3, multiples=(-32, 31)),
        (
            Field(CODES, 256, 1, run=32, low=2),
            Field(CODES, 256, 2, run=32),
            Field(MULTIPLES, 16, 4, run=8),
            Field(MULTIPLES, 16, 2, run=4, low=4),
            _D,
        ),
    ),
    BlockType("Q4_K", 4, GroupGrid(32, 0, 15, Bias.NEGATIVE, multiples=(1, 63)), (*_D_AND_DMIN, _K_PAIRS, _K_NIBBLES)),
    BlockType(
        "Q5_K",
        5,
        GroupGrid(32, 0, 31, Bias.NEGATIVE, multiples=(1, 63)),
        (*_D_AND_DMIN, _K_PAIRS, Field(CODES, 256, 1, run=32, low=4), _K_NIBBLES),
    ),
    BlockType(
        "Q6_K",
        6,
        GroupGrid(16, -32, 31, multiples=(-128, 127)),
        (Field(CODES, 256, 4, run=64), Field(CODES, 256, 2, run=32, low=4), Field(MULTIPLES, 16, 8), _D),
    ),
)
BLOCK_TYPES = {block_type.name: block_type for block_type in _TYPES}
