"""The inventory, which says what becomes of each tensor of a source. `planning/take_inventory.py` builds it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding, TransformersBinding
from hubquant.model.entries import Checkpoint, Part, Role
from hubquant.model.tensors import SourceTensor
from hubquant.model.weights import Weight


@dataclass(frozen=True)
class Inventory:
    """The weights that a conversion writes, and the source's tensors that it drops.

    `checkpoint` lacks the dropped tensors, and `dropped` lists them by reason. `copies` maps a dropped tensor to the
    tensor that it must equal. `is_converted` says that the source already has the format's layout, as a float MLX
    folder does. `side_files` reads the tokenizer and similar files, for a format that embeds them. It takes globs, to
    read only some.

    `companions` has the weights of the binding's `companion_parts`, under the architecture's names. They are not in
    the model that is planned, calibrated and evaluated, so `weights` and `checkpoint` lack them.

    `in_header` has the values of the entries that the binding gives a `header_key`, by id. `weights` lacks these too.
    """

    binding: Binding
    checkpoint: Checkpoint
    tensors: Mapping[str, SourceTensor]
    weights: tuple[Weight, ...]
    dropped: Mapping[str, tuple[str, ...]]
    copies: Mapping[str, str]
    is_converted: bool
    side_files: Callable[..., Mapping[str, bytes]]
    companions: Mapping[Part, tuple[Weight, ...]] = field(default_factory=dict)
    in_header: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def architecture(self) -> Architecture:
        return self.binding.architecture

    @property
    def embedding(self) -> Weight:
        """The text model's token embedding."""
        return next(weight for weight in self.weights if weight.role is Role.EMBEDDING)

    @property
    def in_transformers(self) -> Binding:
        """The family's binding for transformers, which runs the model whatever the output's format is."""
        return TransformersBinding(self.architecture, self.binding.format, {})
