"""Finds each entry of an architecture's table among a source's tensors."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from math import prod

from hubquant.errors import InputError, TableMismatchError
from hubquant.model.binding import Binding
from hubquant.model.dtypes import DTYPES, FLOATS
from hubquant.model.entries import Checkpoint, Dropped, Entry, Kept, Linear, Module, Part, Role, Shape, Stored
from hubquant.model.tensors import Scaled, SourceQuantization, SourceTensor
from hubquant.model.weights import Arrangement, Piece, Stride, Weight

_DECODABLE = (*FLOATS, "FP8", "FP4", "INT8", "INT4")
_MOST_COMPARED = 2000  # The most names that are searched for one that resembles a missing name.


class MissingTensor(Exception):
    """A tensor was not found. The arguments are the names under which it was looked for."""


class WeightFinder:
    """Looks an architecture's entries up in a source, and builds their weights for the output's `binding`.

    The source normally has the names of the family's release. If it has the names of one of the `others`, as a float
    MLX folder does, that binding is the `source_binding`.
    """

    def __init__(
        self,
        binding: Binding,
        others: Iterable[Binding],
        checkpoint: Checkpoint,
        tensors: Mapping[str, SourceTensor],
        entries: Sequence[Entry],
        dtype: str | None = None,
    ) -> None:
        self.binding, self.checkpoint, self.tensors, self.entries = binding, checkpoint, tensors, entries
        # Names alone decide the layout, once for the whole source, so that no norm is shifted on a guess from shapes.
        self.source_binding = next(
            (other for other in others if other.source_layout and self._has_names_of(other)), None
        )
        weights_by_dtype: Counter[str] = Counter()
        for entry in entries:
            has_model_dtype = isinstance(entry, Linear) or (isinstance(entry, Kept) and not entry.precise)
            if has_model_dtype and (name := next(filter(tensors.__contains__, self.names(entry)), None)):
                weights_by_dtype[tensors[name].dtype] += prod(tensors[name].shape)
        # All floats get the commonest dtype, because a single wider norm or scale would turn MLX's activations
        # into float32.
        self.dtype = dtype or max(FLOATS, key=weights_by_dtype.__getitem__)

    def names(self, entry: Entry) -> Iterator[str]:
        """Yield the name of every tensor that might hold the entry."""
        if not isinstance(entry, Dropped):
            for stored in self._stored_forms(entry):
                yield from _tensor_names(stored, entry.shape)

    def modules(self) -> set[str]:
        """Return every name that the source may use for a linear module."""
        linears = (entry for entry in self.entries if isinstance(entry, Linear))
        return {name.removesuffix(".weight") for entry in linears for name in self.names(entry)}

    def find(self, entry: Linear | Kept, part: Part) -> Weight:
        """Return the entry's weight, read from the first of its stored forms that the source has."""
        forms = self._stored_forms(entry)
        for stored in forms:
            names = list(_tensor_names(stored, entry.shape))
            if any(name in self.tensors for name in names):
                break
        else:
            raise MissingTensor(*(form.name.replace("{expert}", "0") for form in forms))
        may_be_integers = isinstance(entry, Kept) and entry.precise
        tensors = [self._tensor(name, stored.shape, may_be_integers) for name in names]
        stride = Stride(stored.first_row, stored.step) if stored.step > 1 else Stride()
        if isinstance(entry, Kept):
            return self._kept_weight(entry, part, tensors[0], stride)
        return self._linear_weight(entry, part, stored, tensors, stride)

    def _kept_weight(self, entry: Kept, part: Part, tensor: SourceTensor, stride: Stride) -> Weight:
        dtype = tensor.dtype if entry.precise and tensor.dtype in DTYPES else self.dtype
        pieces, shape = (Piece(tensor.name, 0, tensor.rows),), _shape_in(self.binding, entry)
        # A source in the format's layout has already been shifted and transposed.
        shift, axes = (0.0, ()) if self.source_binding else self.binding.transform(entry)
        weight = Weight(
            entry.name, entry.name, part, shape, dtype, pieces, shift=shift, axes=axes, column_stride=stride
        )
        if entry.rows and not self.source_binding:
            return replace(weight, arrangement=Arrangement(rows=entry.rows))
        return weight

    def _linear_weight(
        self, entry: Linear, part: Part, stored: Stored, tensors: Sequence[SourceTensor], stride: Stride
    ) -> Weight:
        """Return a linear module's weight, with one piece of the source's rows for each matrix of its stack."""
        outputs, columns = entry.shape[-2:]
        if stored.transposed and stored.step == 1 and stored.shape[-1] > outputs:
            stride = Stride(stored.first_row, stop=stored.first_row + outputs)
        rows_per_matrix = tensors[0].rows * len(tensors) // prod(entry.shape[:-2])
        rows_to_read = columns if stored.transposed else outputs * stored.step
        pieces = tuple(
            Piece(tensor.name, start, start + rows_to_read)
            for tensor in tensors
            for start in range(stored.first_row - stride.first, tensor.rows, rows_per_matrix)
        )
        layer = next((int(word) for word in entry.name.split(".") if word.isdigit()), None)
        module = Module(entry.name, entry.role, part, layer, prod(entry.shape))
        expert_name = next((form.name.removesuffix(".weight") for form in entry.stored if "{expert}" in form.name), "")
        weight = Weight(entry.name, entry.name, part, entry.shape, self.dtype, pieces, module, expert_name=expert_name)
        if entry.role is Role.TABLE:  # The matrices of a stack are the shards of one table.
            weight = replace(weight, shape=(prod(entry.shape[:-1]), columns), expert_name="")
        if stored.transposed:
            return replace(weight, axes=(1, 0), column_stride=stride)
        return replace(weight, source_quantization=self._quantization(pieces, stride), row_stride=stride)

    def _has_names_of(self, binding: Binding) -> bool:
        """Return whether the source has a name that the binding uses and the family's release does not."""
        for entry in self.entries:
            if isinstance(entry, Linear):
                name = binding.name(self.checkpoint, entry.name)
                if name != entry.name and f"{name}.weight" in self.tensors:
                    return True
        return False

    def _quantization(self, pieces: Sequence[Piece], stride: Stride) -> SourceQuantization | None:
        """Return how the source has quantized the pieces. None unless all are quantized in one way."""
        tensors = [self.tensors[piece.tensor] for piece in pieces]
        scaled = [tensor for tensor in tensors if isinstance(tensor, Scaled)]
        kinds = {(tensor.bits, tensor.tile, tensor.scale.dtype, tensor.is_integer) for tensor in scaled}
        if len(scaled) < len(pieces) or len(kinds) > 1:
            return None
        tensor, starts = scaled[0], {piece.start for piece in pieces}
        is_aligned = stride.step == 1 and not any(start % tensor.shape[-2] % tensor.tile[0] for start in starts)
        integer_scales = tensor.scale.dtype if tensor.is_integer else ""
        spans_rows = tensor.tile[1] >= tensor.columns
        return SourceQuantization(tensor.bits, tensor.tile, tensor.exact, spans_rows, integer_scales, is_aligned)

    def _stored_forms(self, entry: Linear | Kept) -> tuple[Stored, ...]:
        """Return the forms in which the source may store the entry, in the order in which they are tried."""
        suffix = ".weight" if isinstance(entry, Linear) else ""
        if layout := self.source_binding:
            return (Stored(layout.name(self.checkpoint, entry.name) + suffix, _shape_in(layout, entry)),)
        return entry.stored or (Stored(entry.name + suffix, entry.shape),)

    def _tensor(self, name: str, shape: Shape, may_be_integers: bool) -> SourceTensor:
        """Return a source's tensor after checking its dtype and its shape."""
        if not (tensor := self.tensors.get(name)):
            raise MissingTensor(name)
        if tensor.dtype not in (*_DECODABLE, *(("I32", "I64") if may_be_integers else ())):
            raise _undecodable(tensor)
        if tensor.shape != shape or not all(shape):
            found = f"{name} in {tensor.file} has the shape {list(tensor.shape)}"
            raise TableMismatchError(
                f"{found}, and config.json implies {list(shape)}. Check that both are of one model.",
                f"{found}, and the table says {list(shape)}. Correct the entry's shape.",
            )
        return tensor


def _tensor_names(stored: Stored, shape: Shape) -> Iterable[str]:
    """Return the names of a stored form's tensors: one for each expert, or a single one."""
    before, placeholder, after = stored.name.partition("{expert}")
    return (f"{before}{expert}{after}" for expert in range(shape[0])) if placeholder else (stored.name,)


def _shape_in(binding: Binding, entry: Linear | Kept) -> Shape:
    """Return the entry's shape after the binding has reordered its axes."""
    axes = binding.transform(entry)[1] if isinstance(entry, Kept) else ()
    return tuple(entry.shape[axis] for axis in axes) or entry.shape


def missing_tensor_error(spellings: Sequence[str], stored: Collection[str]) -> InputError:
    """Build the error for a tensor that the source has under none of its `spellings`."""
    tensor = f"The tensor {' or '.join(spellings)}"
    return TableMismatchError(
        f"{tensor} is missing. The nearest stored name is {_nearest_name(spellings[0], stored) or 'none'}. "
        "Check that config.json and all shards are of one model.",
        f"{tensor} is in the table and not in the source. Rename or remove it.",
    )


def _undecodable(tensor: SourceTensor) -> InputError:
    stored = f"{tensor.name} in {tensor.file} is stored as {tensor.dtype}"
    if tensor.dtype in ("F8_E4M3", "I8") or tensor.name.endswith("_blocks"):
        return InputError(f"{stored}, and its scale is missing. Download the model again.")
    return InputError(f"{stored}, a type that hubquant does not know. Use the model's bf16, FP8 or MXFP4 release.")


def _nearest_name(wanted: str, names: Collection[str]) -> str | None:
    """Return the most similar name. Search only the same layer and expert if possible, to save a minute."""
    numbers = re.findall(r"\.\d+\.", wanted)
    candidates = sorted([name for name in names if re.findall(r"\.\d+\.", name) == numbers] or names)
    return next(iter(get_close_matches(wanted, candidates[:_MOST_COMPARED], 1, cutoff=0)), None)
