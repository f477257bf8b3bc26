"""A model's weights: where each is read from, how a format changes its values, and which ones servers fuse."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from hubquant.model.entries import Module, Part, Role, Shape
from hubquant.model.tensors import SourceQuantization

DRAFTER = "mtp"  # The prefix of the drafter's labels, its subfolder, and the suffix of its repo.
# The id and name of a reranker's scoring head in GGUF. It repeats rows of the head, so transformers has no such tensor.
SCORING_HEAD = "cls.output.weight"
_FUSED_IN_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3")}


class Piece(NamedTuple):
    """A range of rows in a source tensor."""

    tensor: str
    start: int
    stop: int


Key = tuple[str, Piece]  # Identifies one matrix, by its weight's id and its piece.


class Stride(NamedTuple):
    """Every `step`th row or column, from `first` on and before `stop`."""

    first: int = 0
    step: int = 1
    stop: int | None = None

    @property
    def indices(self) -> slice:
        return slice(self.first, self.stop, self.step)


@dataclass(frozen=True)
class Arrangement:
    """How a file stores a tensor differently from the source.

    `rows` and `columns` give the source's index for each row and column of the file. For a vector, give `rows`. `parts`
    cuts the rows into several tensors, each with a name and a number of rows. `shape` is for a vector that is stored as
    a matrix. A float tensor is multiplied by `gain`. With `is_decay`, the source has the logarithm x of a decay, and
    the file gets -exp(x).
    """

    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    parts: tuple[tuple[str, int], ...] = ()
    shape: Shape = ()
    gain: float = 1.0
    is_decay: bool = False


_UNCHANGED = Arrangement()


@dataclass(frozen=True)
class Weight:
    """A linear module or a float tensor, with the place in the source where it is read.

    `id` is the architecture's name for the weight, and `name` is the format's. Two weights with one `id` have equal
    bytes. For a stack of experts, `expert_name` names one expert's matrix, with `{expert}` in place of the number.

    The rows come from the `pieces`, which are equally long. The strides select rows and columns of each piece. Then
    its axes are put in the order `axes`, and `shift` is added. An `arrangement` changes the values when they are read,
    and reorders them when they are written.

    `dtype` is the output's type if the weight stays float. `source_quantization` is None if the source has floats.
    """

    id: str
    name: str
    part: Part
    shape: Shape
    dtype: str
    pieces: tuple[Piece, ...]
    module: Module | None = None
    shift: float = 0.0
    axes: Shape = ()
    source_quantization: SourceQuantization | None = None
    expert_name: str = ""
    row_stride: Stride = Stride()  # noqa: RUF009
    column_stride: Stride = Stride()  # noqa: RUF009
    arrangement: Arrangement | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @cached_property
    def piece_rows(self) -> int:
        """The number of the weight's rows that each piece gives."""
        return prod(self.shape[:-1]) // len(self.pieces)

    @property
    def role(self) -> Role | None:
        return self.module.role if self.module else None

    @property
    def layer(self) -> int | None:
        return self.module.layer if self.module else None

    @property
    def as_stored(self) -> "Weight":
        """The weight without the format's changes to values and axes. Experts keep the axes of their release."""
        if self.expert_name or not self.axes:
            return replace(self, shift=0.0, arrangement=None)
        outer, inner = self.shape[: -len(self.axes)], self.shape[-len(self.axes) :]
        shape = (*outer, *(inner[self.axes.index(axis)] for axis in range(len(inner))))
        return replace(self, shape=shape, shift=0.0, axes=())

    @property
    def matrix_names(self) -> list[str]:
        """The weight's name, or the name of each expert in a stack."""
        if not self.expert_name:
            return [self.name]
        return [self.expert_name.replace("{expert}", str(expert)) for expert in range(self.shape[0])]

    def locate(self, row: int) -> tuple[Piece, int]:
        """Return the piece that holds a row, and the row's index in that piece."""
        index, row_in_piece = divmod(row, self.piece_rows)
        return self.pieces[index], row_in_piece

    def source_rows(self, start: int, stop: int) -> Piece:
        """Return the source's rows to read for a range of the weight's rows. The range must lie within one piece."""
        piece, first = self.locate(start)
        begin, step = piece.start + first * self.row_stride.step, self.row_stride.step
        return piece if self.axes else Piece(piece.tensor, begin, begin + (stop - start) * step)

    @property
    def label(self) -> str:
        """The name that users see. A prefix tells the drafter's weights from the main model's."""
        prefix = f"{DRAFTER}." if self.part is Part.MTP else ""
        # A manifest gets a packed module's name back by removing the prefix. So only a release's own prefix is merged.
        return prefix + (self.name.removeprefix(prefix) if self.id.startswith(prefix) else self.name)


def is_expert_stack(weight: Weight) -> bool:
    """Tell whether the weight is one projection of all of a layer's routed experts."""
    return weight.role is Role.ROUTED_EXPERT and len(weight.shape) == 3


def is_recoded(weight: Weight) -> bool:
    """Return whether the format changes the values of a float tensor, by a shift, a gain or an exponential."""
    arrangement = weight.arrangement or _UNCHANGED
    return bool(weight.shift) or arrangement.gain != 1 or arrangement.is_decay


def apply_recoding(rows: np.ndarray, weight: Weight) -> np.ndarray:
    """Apply the format's shift, gain or exponential to the source's rows. The result is float32."""
    arrangement = weight.arrangement or _UNCHANGED
    if arrangement.is_decay:  # In float32, the last bit of a power would depend on the processor.
        with np.errstate(over="ignore"):
            return np.asarray(-np.exp(rows.astype(np.float64)), np.float32)
    return np.asarray((rows.astype(np.float32) + weight.shift) * arrangement.gain)


def undo_recoding(rows: np.ndarray, weight: Weight) -> np.ndarray:
    """Turn the format's rows back into the source's values, up to rounding."""
    arrangement, rows = weight.arrangement or _UNCHANGED, rows.astype(np.float32)
    return np.asarray(np.log(-rows) if arrangement.is_decay else rows / arrangement.gain - weight.shift)


def group_fused_modules(weights: Iterable[Weight], fused: Mapping[str, tuple[str, ...]]) -> dict[str, list[Weight]]:
    """Group the modules that a server runs as one, and that must therefore share a scheme.

    The keys are the server's names for the fused groups. All routed experts of a layer form one group.
    """
    fused_groups = defaultdict(list)
    for weight in weights:
        if weight.role is Role.ROUTED_EXPERT:
            fused_groups[weight.name.rpartition(".")[0]].append(weight)
        elif weight.module:
            fused_groups[_fused_name(weight.name, fused)].append(weight)
    return fused_groups


def fused_matrix(weight: Weight, fused: Mapping[str, tuple[str, ...]]) -> tuple[str, str]:
    """Return a key that is equal for the modules, or one expert's matrices, that a server joins into one matrix.

    An expert's gate and up projections are joined in every family, whatever `fused` says of the dense layers.
    """
    matrices = {**fused, **_FUSED_IN_EXPERTS} if weight.role is Role.ROUTED_EXPERT else fused
    parent = weight.name.rpartition(".")[0]  # The parent tells one expert from the next.
    return parent, _fused_name(weight.id, matrices)


def _fused_name(name: str, fused: Mapping[str, tuple[str, ...]]) -> str:
    """Return the name of the matrix that a server makes of this module and its siblings."""
    parent, dot, leaf = name.rpartition(".")
    fused_leaves = {member: matrix for matrix, members in fused.items() for member in members}
    return parent + dot + fused_leaves.get(leaf, leaf)


# Takes a weight and the start and stop of its rows, and returns floats, as `Source.weight_rows` does.
ValueReader = Callable[[Weight, int, int], np.ndarray]
