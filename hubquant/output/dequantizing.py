"""Reads an output's weights back, with the values that a loader would get."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.file_store import FileStore, read_rows
from hubquant.formats.format import Format
from hubquant.model.tensors import Tensor
from hubquant.model.weights import SCORING_HEAD, ValueReader, Weight, is_recoded, undo_recoding
from hubquant.output.integrity import StoredArtifact, raise_for_faults
from hubquant.quants.codec import Codec
from hubquant.quants.scheme import INPUT_ROUNDINGS, InputRounding
from hubquant_kernels import Packed


def placed_weights(
    output: StoredArtifact, tensors: Mapping[str, Tensor], weights: Iterable[Weight]
) -> list[PlacedWeight]:
    """Find the tensors of each of the source's weights in the output. Fail if any is missing, extra or misshapen."""
    format, schemes = output.format, output.manifest.schemes
    # An older release may have dropped tensors that today's plan would keep.
    dropped = {name for names in output.manifest.plan.dropped.values() for name in names}
    contents = [
        format.place(module, schemes.get(module.name))
        for weight in weights
        if (format.folder(weight.part) == "") != output.manifest.is_drafter and weight.pieces[0].tensor not in dropped
        for module in format.split(weight)
    ]
    # An older release wrote no scoring head, and a renamed folder may no longer show that it holds a reranker.
    if (SCORING_HEAD in tensors) != any(placed.weight.id == SCORING_HEAD for placed in contents):
        contents = [placed for placed in contents if placed.weight.id != SCORING_HEAD]
        tensors = {name: tensor for name, tensor in tensors.items() if name != SCORING_HEAD}
    return located_in(output, tensors, contents)


def located_in(
    output: StoredArtifact, tensors: Mapping[str, Tensor], contents: Sequence[PlacedWeight]
) -> list[PlacedWeight]:
    """Return the `contents` with the output's own `tensors`. Fail if any is missing, extra or misshapen."""
    expected = {(tensor.name, tensor.dtype, tensor.shape) for placed in contents for tensor in placed.tensors}
    differing = expected ^ {(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors.values()}
    names = sorted({name for name, _, _ in differing})
    raise_for_faults(output.folder, (f"{name} is not as the source implies" for name in names))
    return [replace(placed, tensors=tuple(tensors[tensor.name] for tensor in placed.tensors)) for placed in contents]


def read_stored_rows(
    folder: FileStore, format: Format, placed: PlacedWeight, rows: Sequence[int]
) -> Packed | np.ndarray:
    """Read rows of a module as they are stored: packed, or as floats."""
    read = partial(read_rows, folder)

    def read_some_rows(tensor: Tensor, wanted: Sequence[int]) -> np.ndarray:
        if isinstance(wanted, range):
            return read(tensor, wanted.start, wanted.stop)
        return np.concatenate([read(tensor, row, row + 1) for row in wanted])

    if placed.codec:
        return format.read_rows(read_some_rows, placed, rows)
    return format.read_floats(read_some_rows, placed, rows)


def read_values(folder: FileStore, format: Format, placed: PlacedWeight, rows: range) -> np.ndarray:
    """Read rows of a module as floats, and decode them if they are packed."""
    stored = read_stored_rows(folder, format, placed, rows)
    return placed.codec.decode(stored) if placed.codec and isinstance(stored, Packed) else np.asarray(stored)


class StoredMatrix(NamedTuple):
    """One of the modules into which a format splits a weight, and a function that reads its rows as floats.

    A packed module may also have its `codec`, and a function that reads its rows as they are stored.
    """

    weight: Weight
    read: Callable[[range], np.ndarray]
    codec: Codec | None = None
    read_stored: Callable[[range], Packed | np.ndarray] | None = None


def inputs_reader(
    format: Format, contents: Iterable[PlacedWeight], store_of: Callable[[PlacedWeight], FileStore]
) -> Callable[[Weight], InputRounding | None]:
    """Return a function that says how a runtime rounds a weight's inputs. A layer's experts all have one scale."""
    by_id = {placed.weight.id: placed for placed in contents if placed.scheme in INPUT_ROUNDINGS}

    def read(weight: Weight) -> InputRounding | None:
        if not ((placed := by_id.get(weight.id)) and placed.codec):
            return None
        rounding = INPUT_ROUNDINGS[placed.codec.scheme]
        if not placed.codec.needs_input_peak:
            return rounding
        stored = read_stored_rows(store_of(placed), format, placed, range(1))
        assert isinstance(stored, Packed)
        assert stored.input_scales is not None
        return replace(rounding, global_scale=stored.input_scales.item())

    return read


def output_inputs(output: StoredArtifact, weights: Iterable[Weight]) -> Callable[[Weight], InputRounding | None]:
    """Return the `inputs_reader` of a finished output."""
    return inputs_reader(output.format, placed_weights(output, output.read_tensors(), weights), lambda _: output.folder)


def output_reader(output: StoredArtifact, weights: Iterable[Weight]) -> ValueReader:
    """Return a function that reads the source's weights from the output."""
    matrices = defaultdict(list)
    for placed in placed_weights(output, output.read_tensors(), weights):
        read = partial(read_values, output.folder, output.format, placed)
        read_stored = partial(read_stored_rows, output.folder, output.format, placed)
        matrices[placed.weight.id].append(StoredMatrix(placed.weight, read, placed.codec, read_stored))
    return CopyReader(matrices)


@dataclass(frozen=True)
class CopyReader:
    """A `ValueReader` for a copy's stored matrices, which are given by weight id.

    A format may have changed a weight's values or the order of its axes. Reading undoes each change that the requested
    weight does not have.
    """

    matrices: Mapping[str, Sequence[StoredMatrix]]

    def __call__(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        written = self.matrices[weight.id][0].weight
        if written.axes == weight.axes:
            matrix, span = self._locate(weight, start, stop)
            rows = matrix.read(span)
        else:
            piece, first = divmod(start, weight.piece_rows)
            matrix, span = self._locate(weight, piece * written.piece_rows, (piece + 1) * written.piece_rows)
            rows = matrix.read(span).reshape(written.shape[-len(written.axes) :]).transpose(np.argsort(written.axes))
            rows = rows.reshape(-1, weight.columns)[first : first + stop - start]
        if is_recoded(written) and not is_recoded(weight):
            return undo_recoding(rows, written)
        return np.ascontiguousarray(rows)

    def packed(self, weight: Weight, number: int) -> tuple[Codec, Packed] | None:
        """Return a piece of the weight for a device to decode, unless it is float or needs more than decoding."""
        written = self.matrices[weight.id][0].weight
        if written.axes != weight.axes or is_recoded(written):
            return None
        matrix, span = self._locate(weight, number * weight.piece_rows, (number + 1) * weight.piece_rows)
        if matrix.codec and matrix.read_stored and isinstance(stored := matrix.read_stored(span), Packed):
            return matrix.codec, stored
        return None

    def _locate(self, weight: Weight, start: int, stop: int) -> tuple[StoredMatrix, range]:
        """Return the stored matrix that holds these rows of a weight, and the rows' range within that matrix."""
        parts = self.matrices[weight.id]
        # The format may have split a stack into its matrices.
        index, first = divmod(start, parts[0].weight.piece_rows) if len(parts) > 1 else (0, start)
        return parts[index], range(first, first + stop - start)
