"""The types with which a GGUF binding describes its vision tower as llama.cpp's projector, the `mmproj` file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hubquant.model.entries import Shape


@dataclass(frozen=True)
class ProjectorTensor:
    """llama.cpp's name for a tensor of a tower, and how the file stores that tensor differently from the source.

    The source's values are read as `shape`, their axes are put in the order `axes`, and `shift` is added. `rows` gives
    the source's index for each row of the file. `parts` cuts the first axis into tensors, and each part replaces the
    name's last word. A matrix keeps the source's dtype unless it `is_float32`. All other tensors are always float32.
    """

    name: str
    shape: Shape = ()
    axes: Shape = ()
    shift: float = 0.0
    rows: tuple[int, ...] = ()
    parts: tuple[str, ...] = ()
    is_float32: bool = False


@dataclass(frozen=True)
class Projector:
    """A vision tower in llama.cpp's terms.

    `type` is llama.cpp's name for the projector, and `keys` are the `clip.vision.*` keys without that prefix.

    `names` maps the last words of each entry's name to its tensor. A key without the entry's very last word, such as
    `.weight` or `.bias`, covers all such entries, and that word is appended to llama.cpp's name.

    `image_mean` and `image_std` apply if the source's image processor states none. `token_rows` maps a tensor's name to
    the token whose row of the text embedding it holds. `left_out` maps globs over entries to the note that says what
    the file lacks without them. `notes` are further warnings for the plan and the card.
    """

    type: str
    keys: Mapping[str, Any]
    names: Mapping[str, str | ProjectorTensor]
    activation: str = "gelu"  # The tower's activation, by transformers' name.
    image_mean: Sequence[float] = (0.5, 0.5, 0.5)
    image_std: Sequence[float] = (0.5, 0.5, 0.5)
    token_rows: Mapping[str, str] = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    type_key: str = "clip.projector_type"
