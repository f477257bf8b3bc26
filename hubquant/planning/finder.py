"""Finds each entry of an architecture's table among a source's tensors."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from hubquant.errors import InputError
from hubquant.model.binding import Binding
from hubquant.model.dtypes import DTYPES, FLOATS
from hubquant.model.entries import Checkpoint, Dropped, Entry, Kept, Linear, Module, Part, Shape, Stored
from hubquant.model.tensors import Scaled, SourceTensor, Storage
from hubquant.model.weights import Piece, Stride, Weight
from hubquant.planning.diagnosis import nearest_name

_DECODABLE = (*FLOATS, "FP8", "FP4", "INT8", "INT4")


class MissingTensor(Exception):
    """A tensor was not found. The arguments are the names under which it was looked for."""


class Finder:
    """Makes weights for a `binding`. The source has the release's layout, or else that of one of the `others`."""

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
        # Names decide this once for the whole source. Shapes then only confirm it, so no norm is shifted on a guess.
        self.layout = next((other for other in others if other.source_layout and self._has_names_of(other)), None)
        sizes: Counter[str] = Counter()
        for entry in entries:
            ordinary = isinstance(entry, Linear) or (isinstance(entry, Kept) and not entry.precise)
            if ordinary and (name := next(filter(tensors.__contains__, self.names(entry)), None)):
                sizes[tensors[name].dtype] += prod(tensors[name].shape)
        # One dtype for all: a single wider norm or scale would turn MLX's activations into float32.
        self.dtype = dtype or max(FLOATS, key=sizes.__getitem__)

    def names(self, entry: Entry) -> Iterator[str]:
        """Every tensor that might hold the entry."""
        if not isinstance(entry, Dropped):
            for stored in self._ways(entry):
                yield from _expanded(stored, entry.shape)

    def modules(self) -> set[str]:
        """What the source may call each linear module."""
        linears = (entry for entry in self.entries if isinstance(entry, Linear))
        return {name.removesuffix(".weight") for entry in linears for name in self.names(entry)}

    def find(self, entry: Linear | Kept, part: Part) -> Weight:
        ways = self._ways(entry)
        stored = next((way for way in ways if any(n in self.tensors for n in _expanded(way, entry.shape))), None)
        if not stored:
            raise MissingTensor(*(way.name.replace("{expert}", "0") for way in ways))
        precise = isinstance(entry, Kept) and entry.precise
        found = [self._tensor(name, stored.shape, precise) for name in _expanded(stored, entry.shape)]
        stride = Stride(stored.first_row, stored.step) if stored.step > 1 else Stride()
        if isinstance(entry, Kept):
            tensor = found[0]
            dtype = tensor.dtype if entry.precise and tensor.dtype in DTYPES else self.dtype
            whole, shape = (Piece(tensor.name, 0, tensor.rows),), _shape_in(self.binding, entry)
            shift, axes = (0.0, ()) if self.layout else self.binding.transform(entry)
            return Weight(entry.name, entry.name, part, shape, dtype, whole, None, shift, axes, column_stride=stride)

        if stored.transposed and stored.step == 1 and stored.shape[-1] > entry.shape[-2]:
            stride = Stride(stored.first_row, stop=stored.first_row + entry.shape[-2])
        share = found[0].rows * len(found) // prod(entry.shape[:-2])
        rows = entry.shape[-1] if stored.transposed else entry.shape[-2] * stored.step
        pieces = tuple(
            Piece(tensor.name, start, start + rows)
            for tensor in found
            for start in range(stored.first_row - stride.first, tensor.rows, share)
        )
        layer = next((int(word) for word in entry.name.split(".") if word.isdigit()), None)
        module = Module(entry.name, entry.role, part, layer, prod(entry.shape))
        axes = (1, 0) if stored.transposed else ()
        storage = None if axes else self._storage(pieces, stride)
        each = next((way.name.removesuffix(".weight") for way in entry.stored if "{expert}" in way.name), "")
        weight = Weight(entry.name, entry.name, part, entry.shape, self.dtype, pieces, module, 0.0, axes, storage, each)
        return replace(weight, column_stride=stride) if stored.transposed else replace(weight, row_stride=stride)

    def _has_names_of(self, binding: Binding) -> bool:
        names = ((e.name, binding.name(self.checkpoint, e.name)) for e in self.entries if isinstance(e, Linear))
        return any(theirs != ours and f"{theirs}.weight" in self.tensors for ours, theirs in names)

    def _storage(self, pieces: Sequence[Piece], stride: Stride) -> Storage | None:
        """How the source stores the pieces, if all are codes of one kind."""
        found = [each for piece in pieces if isinstance(each := self.tensors[piece.tensor], Scaled)]
        kinds = {(each.bits, each.tile, each.scale.dtype, each.is_integer) for each in found}
        if len(found) < len(pieces) or len(kinds) > 1:
            return None
        tensor, starts = found[0], {piece.start for piece in pieces}
        is_aligned = stride.step == 1 and not any(start % tensor.shape[-2] % tensor.tile[0] for start in starts)
        integer_scales = tensor.scale.dtype if tensor.is_integer else ""
        spans_rows = tensor.tile[1] >= tensor.columns
        return Storage(tensor.bits, tensor.tile, tensor.exact, spans_rows, integer_scales, is_aligned)

    def _ways(self, entry: Linear | Kept) -> tuple[Stored, ...]:
        suffix = ".weight" if isinstance(entry, Linear) else ""
        if self.layout:
            return (Stored(self.layout.name(self.checkpoint, entry.name) + suffix, _shape_in(self.layout, entry)),)
        return entry.stored or (Stored(entry.name + suffix, entry.shape),)

    def _tensor(self, name: str, shape: Shape, may_be_integers: bool) -> SourceTensor:
        if not (tensor := self.tensors.get(name)):
            raise MissingTensor(name)
        if tensor.dtype not in (*_DECODABLE, *(("I32", "I64") if may_be_integers else ())):
            raise _undecodable(tensor)
        if tensor.shape != shape or not all(shape):
            raise InputError(
                f"{name} in {tensor.file} has the shape {list(tensor.shape)}, and config.json implies {list(shape)}. "
                "Check that both are of one model."
            )
        return tensor


def _expanded(stored: Stored, shape: Shape) -> Iterable[str]:
    before, each, after = stored.name.partition("{expert}")
    return (f"{before}{expert}{after}" for expert in range(shape[0])) if each else (stored.name,)


def _shape_in(binding: Binding, entry: Linear | Kept) -> Shape:
    axes = binding.transform(entry)[1] if isinstance(entry, Kept) else ()
    return tuple(entry.shape[axis] for axis in axes) or entry.shape


def missing_error(spellings: Sequence[str], stored: Collection[str]) -> InputError:
    return InputError(
        f"The tensor {' or '.join(spellings)} is missing. The nearest stored name is "
        f"{nearest_name(spellings[0], stored) or 'none'}. Check that config.json and all shards are of one model."
    )


def _undecodable(tensor: SourceTensor) -> InputError:
    stored = f"{tensor.name} in {tensor.file} is stored as {tensor.dtype}"
    if tensor.dtype in ("F8_E4M3", "I8") or tensor.name.endswith("_blocks"):
        return InputError(f"{stored}, and its scale is missing. Download the model again.")
    return InputError(f"{stored}, a storage that hubquant does not know. Use the model's bf16, FP8 or MXFP4 release.")
