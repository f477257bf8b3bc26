"""The codecs of GGUF's block types, whose layouts are in `block_types.py`.

The `words` of a `Packed` are the blocks' bytes. Its `scales` repeat each block's `d`, only for the writer's checks.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from hubquant.model.dtypes import BLOCKS
from hubquant.model.tensors import SourceQuantization
from hubquant.quants.block_types import BLOCK_TYPES, CODES, DMIN, MULTIPLES, NIBBLES, BlockType, D
from hubquant.quants.codec import GridArrays, GridCodec, SuperScales, group_peak, group_range
from hubquant.quants.decoding import apply_scales, unpack_unsigned
from hubquant.quants.small_floats import Microscaled
from hubquant_kernels import Backend, Bias, GroupSearch, NotFiniteError, Packed, pack_codes

_SMALLEST_FLOAT16, _LARGEST_FLOAT16 = 2.0**-24, 65504.0


@dataclass(frozen=True)
class _SearchEffort:
    """How thoroughly each group's scale and bias are searched."""

    fits: int  # The number of ranges that are tried for a group.
    multiples: int  # The number of nearest multiples that are tried for its scale and its bias.
    emphasis: float  # How much more the error of a large weight counts. See `GroupSearch`.


# By bits. Without importances, a model loses less if the search favours large weights than if all count equally.
_WITHOUT_IMPORTANCES = {
    2: _SearchEffort(11, 3, 0.5),
    3: _SearchEffort(9, 2, 0.5),
    4: _SearchEffort(7, 2, 0.5),
    5: _SearchEffort(7, 2, 0.5),
    6: _SearchEffort(7, 2, 0.5),
    8: _SearchEffort(0, 0, 0.0),
}
_WITH_IMPORTANCES = _SearchEffort(17, 8, 0.0)
# Least squares shrinks a matrix, by about 7% at 2 bits. If no error feedback follows, the model may then fail to form
# its attention sink. Favouring large weights undoes half of that shrinking.
_TWO_BITS_WITHOUT_FEEDBACK = _SearchEffort(17, 8, 0.3)
HEADROOM = 1.1  # A method moves the weights after the super-scales are fixed, and may then need a larger scale.


@dataclass(frozen=True)
class BlockCodec(GridCodec):
    """The base class of GGUF's codecs, for both scalar grids and codebooks.

    If llama.cpp reorders the matrix's columns, `columns` has the source's column for each column in the file. The
    order must move whole groups.
    """

    columns: tuple[int, ...] = field(default=(), repr=False)
    super_scales: SuperScales | None = field(default=None, repr=False, compare=False)

    smallest_step = _SMALLEST_FLOAT16
    bounds_mean_error = True

    def slice_super_scales(self, rows: slice | np.ndarray, groups: slice) -> Self:
        if not self.super_scales:
            return self
        d, dmin = self.super_scales
        return replace(self, super_scales=(d[rows, groups], dmin[rows, groups]))

    def _in_file_order(self, array: np.ndarray) -> np.ndarray:
        """Put an array's columns in the file's order."""
        return array.take(self._file_order(array), axis=-1) if self.columns else array

    def _from_file_order(self, array: np.ndarray) -> np.ndarray:
        """Put an array's columns back in the source's order."""
        return array.take(self._file_order(array).argsort(), axis=-1) if self.columns else array

    def _file_order(self, array: np.ndarray) -> np.ndarray:
        """Return the order for an array that has a column for each weight or for each group."""
        step = len(self.columns) // array.shape[-1]
        return np.array([column // step for column in self.columns[::step]])


@dataclass(frozen=True)
class Blocks(BlockCodec):
    """The codec of any type in `BLOCK_TYPES`."""

    @cached_property
    def type(self) -> BlockType:
        return BLOCK_TYPES[self.scheme.mode]

    @property
    def top(self) -> int:
        return self.type.grid.most - self.type.grid.least

    @property
    def zero(self) -> int:
        return -self.type.grid.least

    @property
    def is_symmetric(self) -> bool:  # type: ignore[override]
        return self.type.grid.bias is Bias.NONE

    @property
    def has_super_scales(self) -> bool:  # type: ignore[override]
        return self.type.grid.multiples is not None

    @property
    def levels(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(level + self.zero for level in self.type.grid.levels)

    @property
    def multiples(self) -> tuple[SuperScales, tuple[int, int]] | None:
        limits = self.type.grid.multiples
        return (self.super_scales, limits) if self.super_scales and limits else None

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        return self._pack(*self._round(rows, None, self._effort(None)))

    def search(self, rows: np.ndarray, importance: np.ndarray) -> Packed:
        effort = _TWO_BITS_WITHOUT_FEEDBACK if self.type.bits == 2 else _WITH_IMPORTANCES
        return self._pack(*self._round(rows, importance, effort))

    def search_grid(self, rows: np.ndarray, importance: np.ndarray) -> GridArrays:
        return self._round(rows, importance, _WITH_IMPORTANCES)[0]

    def fit_super_scales(self, rows: np.ndarray, importance: np.ndarray | None) -> Self:
        if not self.has_super_scales:
            return self
        effort = self._effort(importance)
        scales, biases = GroupSearch(self.type.grid, rows, importance, effort.emphasis).fit(effort.fits)
        if importance is None:
            return replace(self, super_scales=self._choose_super_scales(scales, biases))
        return self.fix_super_scales(scales, biases)

    def fix_super_scales(self, scales: np.ndarray, biases: np.ndarray) -> Self:
        return replace(self, super_scales=self._choose_super_scales(HEADROOM * scales, HEADROOM * biases))

    def from_grid(self, codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> Packed:
        return self._pack((codes, scales, biases), self.super_scales)

    def to_grid(self, packed: Packed) -> GridArrays:
        block_type, rows = self.type, len(packed.words)
        numbers = block_type.unpack(packed.words.reshape(-1, BLOCKS[block_type.name].nbytes))
        codes, scales = numbers[CODES], numbers[D].astype(np.float32)
        if self.levels:
            codes = np.array(self.levels, np.uint8)[codes]
        elif block_type.bits == 8:
            codes = codes + np.uint8(self.zero)
        biases = numbers[DMIN].astype(np.float32) if DMIN in numbers else None
        if limits := block_type.grid.multiples:
            multiples = numbers[MULTIPLES].view(np.int8) - _multiple_offset(limits)
            groups = block_type.size // block_type.grid.size
            scales = scales * multiples[:, :groups]
            biases = None if biases is None else -biases * multiples[:, groups:]
        if biases is None:
            biases = -self.zero * scales
        codes, scales, biases = (self._from_file_order(array.reshape(rows, -1)) for array in (codes, scales, biases))
        return codes, scales, biases

    def decode(self, packed: Packed) -> np.ndarray:
        codes, scales, biases = self.to_grid(packed)
        return apply_scales(codes, scales, self.type.grid.size, biases=biases)

    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        # Round-to-nearest is off by half a step at most. `rounding` allows for the rounding of scales and biases.
        grid, rows = self.type.grid, self._in_file_order(rows)
        low, high = group_range(rows, grid.size)
        span = 2 * np.maximum(-low, high) if self.is_symmetric else high - np.minimum(low, 0)
        rounding = group_peak(rows, self.type.size) / (2 * grid.multiples[1] if grid.multiples else 1000)
        return np.asarray(self._from_file_order(0.55 * span / ((1 << self.type.bits) - 1) + rounding))

    def holds(self, quantization: SourceQuantization) -> bool:
        has_grid = self.type.name == "Q4_0" and quantization.bits == 4 and quantization.tile[1] % self.type.size == 0
        return has_grid and quantization.integer_scales in ("F16", "BF16")

    def repack(self, codes: np.ndarray, scales: np.ndarray, quantization: SourceQuantization) -> Packed:
        scales = scales.astype(np.float32).repeat(quantization.tile[1] // self.type.size, axis=1)
        return self._pack((unpack_unsigned(codes, 4), scales, scales), None)

    def _effort(self, importance: np.ndarray | None) -> _SearchEffort:
        return _WITHOUT_IMPORTANCES[self.type.bits] if importance is None else _WITH_IMPORTANCES

    def _round(
        self, rows: np.ndarray, importance: np.ndarray | None, effort: _SearchEffort
    ) -> tuple[GridArrays, SuperScales | None]:
        """Search the codes, scales and biases of the rows. Also return the super-scales, if the type has them."""
        search = GroupSearch(self.type.grid, rows, importance, effort.emphasis)
        scales, biases = search.fit(effort.fits)
        super_scales = None
        if self.type.grid.multiples:
            super_scales = self.super_scales or self._choose_super_scales(scales, biases)
            codes, scales, biases = search.on_multiples(scales, biases, *super_scales, effort.multiples)
        else:
            scales, biases = to_nonzero_float16(scales), _to_float16(biases).astype(np.float32)
            codes = search.codes(scales, biases)
        return (codes, scales, -self.zero * scales if self.is_symmetric else biases), super_scales

    def _choose_super_scales(self, scales: np.ndarray, biases: np.ndarray) -> SuperScales:
        """Return the `d` and `dmin` that make each super-block's largest scale and bias the largest multiples."""
        assert self.type.grid.multiples
        least, most = self.type.grid.multiples
        groups = self.type.size // self.type.grid.size

        def by_block(of_groups: np.ndarray) -> np.ndarray:
            return self._in_file_order(of_groups).reshape(-1, groups).T.copy()  # [groups, blocks] reduces faster.

        def for_each_group(of_blocks: np.ndarray) -> np.ndarray:
            repeated = np.broadcast_to(to_nonzero_float16(of_blocks)[:, None], (len(of_blocks), groups))
            return self._from_file_order(repeated.copy().reshape(scales.shape))  # `repeat` would hold the GIL.

        block_scales = by_block(scales)
        low, high = block_scales.min(axis=0), block_scales.max(axis=0)
        d = np.where(-low > high, low, high) / least if least < 0 else high / most
        dmin = np.maximum(-by_block(biases).min(axis=0), 0) / most
        return for_each_group(d), for_each_group(dmin)

    def _pack(self, arrays: GridArrays, super_scales: SuperScales | None) -> Packed:
        """Lay codes, scales and biases out as the bytes of blocks."""
        block_type, rows = self.type, len(arrays[0])
        groups = block_type.size // block_type.grid.size
        codes: np.ndarray = self._in_file_order(arrays[0]).reshape(-1, block_type.size)
        scales: np.ndarray = self._in_file_order(arrays[1]).reshape(-1, groups)
        biases: np.ndarray = self._in_file_order(arrays[2]).reshape(-1, groups)
        if self.levels:
            table = bytes.maketrans(bytes(self.levels), bytes(range(len(self.levels))))  # numpy's lookup is far slower.
            codes = np.frombuffer(codes.tobytes().translate(table), np.uint8).reshape(codes.shape)
        elif block_type.bits == 8:
            codes = codes - np.uint8(self.zero)
        numbers = {CODES: np.ascontiguousarray(codes)}
        if limits := block_type.grid.multiples:
            if not super_scales or super_scales[0].shape != arrays[1].shape:
                raise ValueError(
                    f"the scales of {block_type.name} must come from the grid that was fitted to these rows"
                )
            d, dmin = (self._in_file_order(array).reshape(-1, groups)[:, :1] for array in super_scales)
            multiples = scales / d if self.is_symmetric else np.hstack([scales / d, -biases / dmin])
            stored = np.rint(multiples) + _multiple_offset(limits)
            numbers[MULTIPLES] = stored.astype(np.int8, order="C").view(np.uint8)
            scales, biases = d, dmin
        numbers[D] = _to_float16(scales)
        if not self.is_symmetric:
            numbers[DMIN] = _to_float16(biases)
        return Packed(block_type.pack(numbers).reshape(rows, -1), numbers[D].reshape(rows, -1))


class Mxfp4Blocks(Microscaled):
    """MXFP4 as GGUF lays it out: each block has its exponent, and then its codes."""

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        return self._as_blocks(super().encode(rows, backend))

    def repack(self, codes: np.ndarray, scales: np.ndarray, quantization: SourceQuantization) -> Packed:
        return self._as_blocks(super().repack(codes, scales, quantization))

    def decode(self, packed: Packed) -> np.ndarray:
        blocks, rows = packed.words.reshape(-1, BLOCKS[self.scheme.mode].nbytes), len(packed.words)
        codes = NIBBLES.unpack(blocks[:, 1:].copy()).reshape(rows, -1)
        return super().decode(Packed(pack_codes(codes, 4), blocks[:, 0].reshape(rows, -1).copy()))

    def _as_blocks(self, packed: Packed) -> Packed:
        blocks = np.empty((packed.scales.size, BLOCKS[self.scheme.mode].nbytes), np.uint8)
        blocks[:, 0] = packed.scales.view(np.uint8).ravel()
        NIBBLES.pack(unpack_unsigned(packed.words, 4).reshape(-1, NIBBLES.count), blocks, 1)
        return Packed(blocks.reshape(len(packed.words), -1), packed.scales)


def _multiple_offset(limits: tuple[int, int]) -> int:
    """Return the offset with which multiples are stored. Signed multiples of under 8 bits are shifted to start at 0."""
    return -limits[0] if -128 < limits[0] < 0 else 0


def _to_float16(numbers: np.ndarray) -> np.ndarray:
    """Round to float16, and raise NotFiniteError for a number that float16 cannot hold."""
    if not np.abs(numbers).max(initial=0) <= _LARGEST_FLOAT16:
        raise NotFiniteError
    return numbers.astype(np.float16, order="C")


def to_nonzero_float16(numbers: np.ndarray) -> np.ndarray:
    """Round to nonzero float16 numbers, and return them as float32.

    Subnormal float16 numbers are coarse. So tiny values are rounded away from zero, because a smaller scale would clip.
    """
    steps = np.maximum(np.ceil(np.abs(numbers) / _SMALLEST_FLOAT16), 1)
    return np.asarray(_to_float16(np.copysign(steps * _SMALLEST_FLOAT16, numbers)), np.float32)
