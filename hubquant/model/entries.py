"""The entries with which an architecture lists its tensors, and the roles and parts that entries belong to."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any

Shape = tuple[int, ...]

DEFAULT_FORMAT = "mlx"
TOWER_GLOBS = ("*vision*", "*visual.*", "*multi_modal_projector.*")


def is_in_tower(tensor: str) -> bool:
    """Return whether a tensor's name shows that it belongs to a vision tower."""
    return any(fnmatchcase(tensor, glob) for glob in TOWER_GLOBS)


class Part(StrEnum):
    """A part of a model that can be dropped as a whole. MTP (multi-token prediction) is the drafter."""

    TEXT = "text"
    VISION = "vision"
    MTP = "mtp"


class Role(StrEnum):
    """What a linear module does. Bit rules and presets choose bits by role."""

    EMBEDDING = "embedding"
    ATTENTION = "attention"
    LINEAR_ATTENTION = "linear attention"
    FEED_FORWARD = "feed-forward"
    ROUTED_EXPERT = "routed expert"
    SHARED_EXPERT = "shared expert"
    ROUTER = "router"
    GATE = "gate"
    PROJECTION = "projection"
    HEAD = "head"
    INDEXER = "indexer"
    TABLE = "lookup table"
    MARKOV_HEAD = "Markov head"


@dataclass(frozen=True)
class Checkpoint:
    """What an architecture may know of a source: the config, and the names of the tensors and files.

    `format` is the format that the source is being converted to.
    """

    config: Mapping[str, Any]
    tensors: Set[str]
    files: Set[str]
    format: str = DEFAULT_FORMAT

    @property
    def text_config(self) -> Mapping[str, Any]:
        """The text model's settings, which a multimodal config nests."""
        return self.config.get("text_config") or self.config


@dataclass(frozen=True)
class Stored:
    """One way in which a checkpoint may store a `Linear` or a `Kept`.

    A name with `{expert}` stands for one tensor for each matrix of a stack. Without `{expert}`, the tensor's rows are
    divided evenly among the matrices. Each matrix begins at `first_row` of its share, which splits a fused tensor.

    If `step` projections are interleaved output by output, `first_row` is this projection's place among them.

    The outputs of a bias and of a `transposed` tensor are columns. If a `transposed` tensor has more columns than the
    matrix has outputs, the outputs begin at column `first_row`.
    """

    name: str
    shape: Shape
    first_row: int = 0
    transposed: bool = False
    step: int = 1


@dataclass(frozen=True)
class Linear:
    """A matrix `(outputs, inputs)`, or a stack `(count, outputs, inputs)`, that may be quantized.

    The values come from the first of `stored` that the checkpoint has. The default is `<name>.weight`.
    """

    name: str
    role: Role
    shape: Shape
    stored: tuple[Stored, ...] = ()


@dataclass(frozen=True)
class Kept:
    """A tensor that is never quantized. It is cast to the model's dtype unless it is `precise`.

    MLX stores the tensor with `mlx_shift` added and with its axes in the order `mlx_axes`. The values come from the
    first of `stored` that the checkpoint has. The default is `name`. A `Stored` here is a whole tensor, unless it has a
    `step`. `rows` gives the source's row for each row of the output, in any format, if their order differs.
    """

    name: str
    shape: Shape
    precise: bool = False
    mlx_shift: float = 0.0
    mlx_axes: Shape = ()
    stored: tuple[Stored, ...] = ()
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class Dropped:
    """Tensors that the output does not need, named by a glob. If `copy_of` names a `Linear`, they must equal it."""

    pattern: str
    reason: str
    copy_of: str | None = None


Entry = Linear | Kept | Dropped


@dataclass(frozen=True)
class Module:
    """A `Linear` as a bit rule sees it. `size` is the number of weights. `layer` is the first number in the name."""

    name: str
    role: Role
    part: Part
    layer: int | None
    size: int

    @property
    def counted(self) -> bool:
        """Whether the module counts towards the model's bits per weight (bpw)."""
        return self.part is Part.TEXT and self.role not in (Role.EMBEDDING, Role.TABLE)
