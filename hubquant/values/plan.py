"""The plan: where every byte of the output comes from, and where it goes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from hubquant.values.dtypes import DTYPES, FLOATS, MX_GROUP
from hubquant.values.entries import Module, Part, Shape
from hubquant.values.files import DRAFTER
from hubquant.values.reports import Packing


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor in a safetensors file. `offset` counts from the start of the file."""

    name: str
    dtype: str
    shape: Shape
    file: str = ""
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file,)

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """Where a range of rows starts and stops in the file. Rows run along the last axis, whatever the rank."""
        width = self.columns * DTYPES[self.dtype].itemsize
        return self.offset + start * width, self.offset + stop * width


@dataclass(frozen=True, slots=True)
class Scaled:
    """A source tensor stored as FP8 or FP4 codes, with a scale for each tile of (rows, columns)."""

    codes: Tensor
    scale: Tensor
    bits: int
    tile: tuple[int, int]

    @property
    def name(self) -> str:
        return self.codes.name

    @property
    def dtype(self) -> str:
        return f"FP{self.bits}"

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape[:-1], self.columns)

    @property
    def file(self) -> str:
        return self.codes.file

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scale.nbytes

    @property
    def rows(self) -> int:
        return self.codes.rows

    @property
    def columns(self) -> int:
        return self.codes.columns * 8 // self.bits

    @property
    def files(self) -> tuple[str, ...]:
        return self.codes.file, self.scale.file

    @property
    def exact(self) -> bool:
        """Whether its scales are powers of two, so that bf16 holds its values exactly."""
        return self.scale.dtype not in FLOATS

    @property
    def repackable(self) -> bool:
        return self.exact and self.tile[1] % MX_GROUP == 0 and self.columns % MX_GROUP == 0


SourceTensor = Tensor | Scaled


@dataclass(frozen=True)
class Scheme:
    """How a module is packed. A weight that stays float has no scheme."""

    bits: int
    group_size: int
    mode: str = "affine"

    @property
    def packing(self) -> Packing:
        packing = Packing(bits=self.bits, group_size=self.group_size)
        if self.mode != "affine":
            packing["mode"] = self.mode
        return packing

    @staticmethod
    def microscaled(bits: int) -> "Scheme":
        return Scheme(bits, MX_GROUP, f"mxfp{bits}")


Schemes = Mapping[str, Scheme]  # By weight id.


class Piece(NamedTuple):
    """A range of rows in a source tensor."""

    tensor: str
    start: int
    stop: int


class Stride(NamedTuple):
    """Every `step`th row or column, from `first` on."""

    first: int = 0
    step: int = 1

    @property
    def indices(self) -> slice:
        return slice(self.first, None, self.step)


@dataclass(frozen=True)
class Weight:
    """A module or a kept tensor, found in the source.

    `id` is the architecture's name for it and `name` the format's. Its rows are those of its equally long `pieces`,
    each thinned by the strides, with its axes put in the order `axes` and `shift` added. `dtype` is what it is stored
    in if it is not packed. `native` is the scheme, if any, that takes the source's codes as they are. For a stack of
    experts, `each` is the name of one, with `{expert}` for its number. Two weights with one `id` are the same bytes.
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
    native: Scheme | None = None
    each: str = ""
    row_stride: Stride = Stride()  # noqa: RUF009
    column_stride: Stride = Stride()  # noqa: RUF009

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
    def torch_names(self) -> list[str]:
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


@dataclass(frozen=True)
class Job:
    """A weight, and the output tensors that it becomes."""

    weight: Weight
    scheme: Scheme | None
    tensors: tuple[Tensor, ...]

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def repacked(self) -> bool:
        return self.scheme is not None and self.scheme == self.weight.native


@dataclass(frozen=True)
class Shard:
    file: str
    header: bytes
    jobs: tuple[Job, ...]

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(job.nbytes for job in self.jobs)


@dataclass(frozen=True)
class Artifact:
    """One loadable folder. `folder` is relative to the output folder, and empty for the main model.

    `obstacles` has, for each runtime that knows the family, why it cannot load this artifact, or nothing if it can.
    """

    folder: str
    config: Mapping[str, Any]
    shards: tuple[Shard, ...]
    obstacles: Mapping[str, str]
    untested: tuple[str, ...]

    @property
    def jobs(self) -> Iterator[Job]:
        return (job for shard in self.shards for job in shard.jobs)

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)


@dataclass(frozen=True)
class Plan:
    """`dropped` maps a reason to source tensors. `copies` maps a dropped tensor to the one that it must equal."""

    format: str
    schemes: Schemes
    artifacts: tuple[Artifact, ...]
    dropped: Mapping[str, tuple[str, ...]]
    copies: Mapping[str, str]
    notes: tuple[str, ...]

    @property
    def jobs(self) -> Iterator[Job]:
        return (job for artifact in self.artifacts for job in artifact.jobs)

    @property
    def source_tensors(self) -> set[str]:
        """All that the conversion reads."""
        return {piece.tensor for job in self.jobs for piece in job.weight.pieces} | self.copies.keys()
