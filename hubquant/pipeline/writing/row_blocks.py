"""The unit of work: a block of rows, which is read from the source, quantized, and checked for range."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from math import lcm
from typing import NamedTuple

import numpy as np

from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.peaks import Peaks
from hubquant.checkpoints.read_ahead import read_ahead
from hubquant.checkpoints.source import Source
from hubquant.errors import SourceValueError, not_finite
from hubquant.model.dtypes import DTYPES, FLOATS
from hubquant.model.entries import Role
from hubquant.model.tensors import Tensor
from hubquant.model.weights import Piece, ValueReader, Weight
from hubquant.pipeline.writing.tasks import ShardTask, Slice, Turn
from hubquant.planning.take_inventory import untied_head_error
from hubquant.quants.codec import Codec, SearchingCodec
from hubquant.text import quoted_glob
from hubquant_kernels import Backend, NotFiniteError, Packed, all_finite, largest_magnitudes, magnitude_range

BLOCK_WEIGHTS = 1 << 20  # Small enough to stay in the processor's cache between reading and rounding.
# Each block holds the GIL for about the same time, whatever its size. With small blocks, that would keep the quick
# kernels from using more than about five cores. A large block is this many small ones of a 16-bit source.
_LARGE_BLOCK = 8
# These two limits apply to a largest weight's magnitude, in units of the smallest step that the scales can express.
_FEWEST_STEPS = 4  # With fewer steps, a module has lost its values.
_ENOUGH_STEPS = 16  # With fewer steps, more bits do no better than fewer bits.
_SCANNED_WEIGHTS = 1 << 20


class RowBlock(NamedTuple):
    """Rows `start` to `stop` of a weight in a shard. `codec` is ready to encode, or None for floats."""

    task: ShardTask
    placed: PlacedWeight
    codec: Codec | None
    start: int
    stop: int

    def source_pieces(self) -> list[Piece]:
        """Return the source's rows that this block reads. A calibrated block has its codes, and reads none."""
        weight = self.placed.weight
        return [] if self.task.is_calibrated(weight, self.start) else [weight.source_rows(self.start, self.stop)]


class SharedRows:
    """A reader that keeps its last rows, so that the blocks of several plans share one reading of them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._last: dict[object, np.ndarray] = {}

    def __call__(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        changes = weight.shift, weight.axes, weight.arrangement, weight.row_stride, weight.column_stride
        key = weight.id, weight.source_rows(start, stop), start % weight.piece_rows, stop - start, changes
        if key not in self._last:
            self._last = {key: self._source.weight_rows(weight, start, stop)}
        return self._last[key]


def pieces_read_by(blocks: Iterable[RowBlock]) -> list[Piece]:
    """Return the source's rows that these blocks read."""
    return [piece for block in blocks for piece in block.source_pieces()]


def cut_into_blocks(turns: Iterable[Turn], source: Source, are_large: bool) -> Iterator[list[RowBlock]]:
    """Cut the slices into blocks. Each list that is yielded holds all plans' blocks of the same source rows."""
    peaks = Peaks(source)
    for turn in turns:
        slices = (part for group in turn for part in group)
        uncalibrated = (part for part in slices if not part.task.is_calibrated(part.placed.weight, part.start))
        peaks.scan(piece for part in uncalibrated for piece in part.placed.peak_of)
        for group in turn:
            yield from _blocks_of_group(group, peaks, _large_block(group, source) if are_large else 1)


def _large_block(group: Sequence[Slice], source: Source) -> int:
    """Return how many small blocks make a large one for these slices. A search is slow enough with small ones."""
    if any(task.importances or (placed.codec and placed.codec.is_codebook) for task, placed, _ in group):
        return 1
    stored = source.tensors[group[0].placed.weight.locate(group[0].start)[0].tensor]
    is_16_bit = isinstance(stored, Tensor) and DTYPES[stored.dtype].itemsize == 2  # All else is read as float32.
    return _LARGE_BLOCK if is_16_bit else _LARGE_BLOCK // 2


def _blocks_of_group(group: Sequence[Slice], peaks: Peaks, small_blocks: int) -> Iterator[list[RowBlock]]:
    weight = group[0].placed.weight
    codecs = [
        placed.codec if task.is_calibrated(placed.weight, start) else peaks.codec_for(placed)
        for task, placed, start in group
    ]
    tile_rows = lcm(*(codec.block_rows for codec in codecs if codec))
    # Reading any row of a transposed weight means reading the whole piece.
    step = weight.piece_rows if weight.axes else small_blocks * _small_block_rows(weight, tile_rows)
    for first in range(0, max(part.placed.weight.piece_rows for part in group), step):
        yield [
            RowBlock(task, placed, codec, start + first, start + min(first + step, placed.weight.piece_rows))
            for (task, placed, start), codec in zip(group, codecs, strict=True)
            if first < placed.weight.piece_rows
        ]


def _small_block_rows(weight: Weight, tile_rows: int) -> int:
    return max(1, BLOCK_WEIGHTS // weight.columns // tile_rows) * tile_rows


def encode_block(
    block: RowBlock, source: Source, read: ValueReader, backend: Backend, warn: Callable[[str], None]
) -> Packed | np.ndarray:
    """Return the block as its shard stores it: repacked, calibrated, searched, rounded to nearest, or as floats."""
    task, placed, codec, start, stop = block
    weight = placed.weight

    def values() -> np.ndarray:
        return task.smoother.apply(weight, start, read(weight, start, stop))

    try:
        if codec and weight.source_quantization and placed.repacked:
            return codec.repack(*source.weight_codes(weight, start, stop), weight.source_quantization)
        if codec:
            packed = task.codes.rows(weight, start, stop) if task.codes else None
            if not packed and task.importances and isinstance(codec, SearchingCodec):
                column_weights = task.column_weights(weight, start)
                packed = None if column_weights is None else codec.search(values(), column_weights)
            packed = packed or codec.encode(values(), backend)
            if note := _check_range(packed, codec, weight, start, source):
                warn(note)
            if codec.needs_input_peak:
                assert task.scaling
                return task.scaling.with_input_scale(weight, packed)
            return packed
        rows = values()
        with np.errstate(over="ignore"):
            rows = rows.astype(DTYPES[weight.dtype], copy=False)
        if weight.dtype in FLOATS and not all_finite(rows):
            raise NotFiniteError
        return rows
    except NotFiniteError as error:
        tensor = weight.locate(start)[0].tensor
        if not all_finite(source.weight_rows(weight, start, stop)):
            raise not_finite(tensor) from error
        remedy = "Give --dtype bfloat16 (for f16, --preset bf16), or the source's own dtype."
        if codec:
            unpacked = quoted_glob(weight.label, "=float")
            remedy = f"Leave it unquantized with --set {unpacked}, or use --format mlx with --dtype bfloat16."
        raise SourceValueError(
            f"{tensor} has a value that is too large for this output's 16-bit floats. {remedy}"
        ) from error


def check_tied_copies(source: Source, copies: Mapping[str, str]) -> None:
    """Refuse a source in which a tied tensor differs from its original. `copies` maps each copy to its original.

    A fine-tune may have trained its head apart from the embedding while its config still says that they are tied.
    """
    for copy, original in copies.items():
        tensor = source.tensors[copy]
        step = max(1, BLOCK_WEIGHTS // max(1, tensor.columns))
        pairs = (
            [Piece(name, start, min(start + step, tensor.rows)) for name in (copy, original)]
            for start in range(0, tensor.rows, step)
        )
        if any(
            (buffered.rows(*of_copy).astype(np.float32) != buffered.rows(*of_original).astype(np.float32)).any()
            for (of_copy, of_original), buffered in read_ahead(source, pairs, lambda pair: pair)
        ):
            raise untied_head_error(copy, original)


def _check_range(packed: Packed, codec: Codec, weight: Weight, start: int, source: Source) -> str | None:
    """Refuse weights that are too large or too small for the float type of the format's scales.

    `packed` holds the weight's rows from `start` on. Return a warning if most of these rows are rounded coarsely.
    """
    if codec.overflows(packed):
        raise NotFiniteError
    if not codec.smallest_step:
        return None
    floor = _floor(codec.smallest_step, packed.scales.dtype)
    if magnitude_range(packed.scales)[0] > floor:
        return None
    at_floor = np.abs(packed.scales.astype(np.float32)) <= floor
    rows = _small_block_rows(weight, codec.block_rows)  # So that the size of the blocks changes no warning.
    notes = (
        _check_small_values(at_floor[first : first + rows], codec, weight, start + first, source)
        for first in range(0, len(at_floor), rows)
    )
    return next(filter(None, notes), None)


@cache
def _floor(step: float, dtype: np.dtype) -> float:
    """Return the largest scale of this dtype that still counts as the smallest step."""
    return float(dtype.type(1.01 * step))


def _check_small_values(at_floor: np.ndarray, codec: Codec, weight: Weight, start: int, source: Source) -> str | None:
    """Refuse or warn if most scales of the rows from `start` on are `at_floor`, and the rows lose much by that."""
    step, bits = codec.smallest_step, codec.scheme.bits
    is_table = weight.role in (Role.EMBEDDING, Role.HEAD, Role.TABLE)  # Tables have unused rows.
    if (is_table and start) or 2 * np.count_nonzero(at_floor) <= at_floor.size:
        return None
    fault = f"{weight.locate(start)[0].tensor} has values that are too small for this output's scales"
    remedy = f"--set {quoted_glob(weight.label, '=float')}"
    is_expert = weight.role is Role.ROUTED_EXPERT  # Real releases have dead experts.
    if not (start or is_expert) and _is_under(weight, source, step * min(_FEWEST_STEPS, 2 ** (bits - 1))):
        raise SourceValueError(f"{fault}, and would be rounded to about zero. Leave it unquantized with {remedy}.")
    peaks = largest_magnitudes(source.weight_rows(weight, start, start + len(at_floor)), weight.columns)
    coarse = (peaks > 0) & (peaks < step * min(_ENOUGH_STEPS, 2 ** (bits - 2)))
    if is_table or 2 * np.count_nonzero(coarse) <= coarse.size:
        return None
    return f"{fault}, so many of its rows are rounded coarsely or to zero. Unless they are unused, give {remedy}."


def _is_under(weight: Weight, source: Source, limit: float) -> bool:
    """Return whether the weight's first matrix is not all zero, and yet has no magnitude that reaches `limit`."""
    largest, step = 0.0, max(1, _SCANNED_WEIGHTS // weight.columns)
    for start in range(0, weight.piece_rows, step):
        rows = source.weight_rows(weight, start, min(start + step, weight.piece_rows))
        largest = max(largest, float(np.abs(rows).max()))
        if largest >= limit:
            return False
    return largest > 0
