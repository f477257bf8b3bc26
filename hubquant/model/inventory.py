"""A source's tensors, each with its fate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hubquant.model.adapter import TransformersBinding
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding
from hubquant.model.entries import Checkpoint
from hubquant.model.tensors import SourceTensor
from hubquant.model.weights import Weight


@dataclass(frozen=True)
class Inventory:
    """`checkpoint` lacks the dropped tensors, and `dropped` has them by reason.

    `copies` maps a dropped tensor to the one that it must equal. `is_converted` says that the source has the format's
    own layout, and not its release's. `side_files` reads the tokenizer and the like, for a format that embeds them.
    """

    binding: Binding
    checkpoint: Checkpoint
    tensors: Mapping[str, SourceTensor]
    weights: tuple[Weight, ...]
    dropped: Mapping[str, tuple[str, ...]]
    copies: Mapping[str, str]
    is_converted: bool
    side_files: Callable[[], Mapping[str, bytes]]

    @property
    def architecture(self) -> Architecture:
        return self.binding.architecture

    @property
    def in_transformers(self) -> Binding:
        """The family as the library that runs it has it, whatever the output's format."""
        return TransformersBinding(self.architecture, self.binding.format, {})
