"""A model's weights, and where in the source each one is read."""

from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from hubquant.model.entries import Module, Part, Role, Shape

if TYPE_CHECKING:  # It imports numpy, which importing a plugin should not cost.
    from hubquant.model.tensors import Storage

DRAFTER = "mtp"  # The prefix of the drafter's labels, its subfolder, and the suffix of its repo.


class Piece(NamedTuple):
    """A range of rows in a source tensor."""

    tensor: str
    start: int
    stop: int


Key = tuple[str, Piece]  # Of a matrix: its weight's id, and its piece.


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
    """How a GGUF file holds a tensor differently from its source.

    `rows` and `columns` have, for each one in the file, the source's. For a vector, give `rows`. `parts` cuts the
    rows into several tensors, each with its name and its number of rows. `shape` is for a vector that is stored as a
    matrix. A float tensor may also be multiplied by a `gain`, or be the logarithm of a decay, and stored as -exp(x).
    """

    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    parts: tuple[tuple[str, int], ...] = ()
    shape: Shape = ()
    gain: float = 1.0
    is_decay: bool = False


@dataclass(frozen=True)
class Weight:
    """A module or a kept tensor, found in the source.

    `id` is the architecture's name for it and `name` the format's. Its rows are those of its equally long `pieces`,
    each thinned by the strides, with its axes put in the order `axes` and `shift` added. `dtype` is what it is stored
    in if it is not packed. `storage` describes the source's codes, if it has such. For a stack of
    experts, `each` is the name of one, with `{expert}` for its number. Two weights with one `id` are the same bytes.
    Of an `arrangement`, the changes of value are made on reading, and those of order on writing.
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
    storage: "Storage | None" = None
    each: str = ""
    row_stride: Stride = Stride()  # noqa: RUF009
    column_stride: Stride = Stride()  # noqa: RUF009
    arrangement: Arrangement | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def piece_rows(self) -> int:
        return prod(self.shape[:-1]) // len(self.pieces)

    @property
    def role(self) -> Role | None:
        return self.module.role if self.module else None

    @property
    def layer(self) -> int | None:
        return self.module.layer if self.module else None

    @property
    def as_stored(self) -> "Weight":
        """The weight without the format's changes of value and order of axes. Experts keep their release's order."""
        if self.each or not self.axes:
            return replace(self, shift=0.0, arrangement=None)
        outer, inner = self.shape[: -len(self.axes)], self.shape[-len(self.axes) :]
        shape = (*outer, *(inner[self.axes.index(axis)] for axis in range(len(inner))))
        return replace(self, shape=shape, shift=0.0, axes=())

    @property
    def matrix_names(self) -> list[str]:
        """Its name, or the names of its experts."""
        return [self.each.replace("{expert}", str(n)) for n in range(self.shape[0])] if self.each else [self.name]

    def locate(self, row: int) -> tuple[Piece, int]:
        """The piece that holds a row, and the row's number in it."""
        index, within = divmod(row, self.piece_rows)
        return self.pieces[index], within

    def source_rows(self, start: int, stop: int) -> Piece:
        """What must be read for a range of rows, which must lie within one piece."""
        piece, first = self.locate(start)
        begin, step = piece.start + first * self.row_stride.step, self.row_stride.step
        return piece if self.axes else Piece(piece.tensor, begin, begin + (stop - start) * step)

    @property
    def label(self) -> str:
        """The name that users see. It tells the drafter's weights from the main model's."""
        prefix = f"{DRAFTER}." if self.part is Part.MTP else ""
        return prefix + self.name.removeprefix(prefix)
