"""The vocabulary in which an architecture describes its tensors."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

Shape = tuple[int, ...]


DEFAULT_FORMAT = "mlx"


class Part(StrEnum):
    TEXT = "text"
    VISION = "vision"
    MTP = "mtp"


class Role(StrEnum):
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
    """What an architecture may know of a source: its config, and the names of its tensors and files.

    `format` is the one that it is being converted to.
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

    `{expert}` in the name stands for one tensor per matrix of a stack. Otherwise the tensor's rows are divided evenly
    among the matrices. Each matrix begins at `first_row` of its share, which is how a fused tensor is split.

    Where `step` projections take turns output by output, `first_row` says which of them this is. Outputs are the
    columns of a `transposed` tensor, and of a bias. If a `transposed` tensor has more columns than the matrix has
    outputs, they are those from `first_row` on.
    """

    name: str
    shape: Shape
    first_row: int = 0
    transposed: bool = False
    step: int = 1


@dataclass(frozen=True)
class Linear:
    """A matrix `(outputs, inputs)`, or a stack `(count, outputs, inputs)`, that may be quantized.

    It is read from the first of `stored` that the checkpoint has, and by default from `<name>.weight`.
    """

    name: str
    role: Role
    shape: Shape
    stored: tuple[Stored, ...] = ()


@dataclass(frozen=True)
class Kept:
    """A tensor that no choice can quantize. It is cast to the model's dtype unless it is `precise`.

    MLX stores it with `mlx_shift` added and its axes in the order `mlx_axes`. It is read from the first of `stored`
    that the checkpoint has, and by default from `name`. Each is one whole tensor, but for its `step`.
    """

    name: str
    shape: Shape
    precise: bool = False
    mlx_shift: float = 0.0
    mlx_axes: Shape = ()
    stored: tuple[Stored, ...] = ()


@dataclass(frozen=True)
class Dropped:
    """Tensors, named by a glob, that the output does not need. With `copy_of`, they must equal that `Linear`."""

    pattern: str
    reason: str
    copy_of: str | None = None


Entry = Linear | Kept | Dropped


@dataclass(frozen=True)
class Module:
    """A `Linear` as a bit rule sees it. `size` counts its weights; `layer` is the first number in its name."""

    name: str
    role: Role
    part: Part
    layer: int | None
    size: int

    @property
    def counted(self) -> bool:
        """Whether a bpw figure includes it."""
        return self.part is Part.TEXT and self.role not in (Role.EMBEDDING, Role.TABLE)
