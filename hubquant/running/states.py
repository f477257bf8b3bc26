"""What goes from layer to layer: one vector for each token.

In most models it is the hidden state. Gemma 4 also gives each layer an input of its own, made from the tokens, and its
later layers use the keys and values of earlier ones. These follow the hidden state in the same vector, so that
storing, resuming and gradients treat them alike.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field

import torch

from hubquant.running.shell import Call


@dataclass(frozen=True)
class StateLayout:
    """The parts of the vector.

    `inputs` has the width of each argument that depends on the tokens, by layer and argument. `shared` has the heads
    and head width of the tensors that layers leave each other in a dict, by argument and key.
    """

    hidden: int
    inputs: Mapping[tuple[int, int | str], int] = field(default_factory=dict)
    shared: Mapping[tuple[int | str, str], Sequence[tuple[int, int]]] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return self.hidden + sum(self.inputs.values()) + sum(self._shared_widths)

    @property
    def _shared_widths(self) -> list[int]:
        return [heads * width for shapes in self.shared.values() for heads, width in shapes]

    def first(self, calls: Sequence[Call]) -> torch.Tensor:
        """The states that enter the first layer."""
        hidden = calls[0].hidden
        inputs = [calls[layer].arguments[key] for layer, key in self.inputs]
        return torch.cat([hidden, *inputs, hidden.new_zeros(*hidden.shape[:2], sum(self._shared_widths))], -1)

    def through(
        self, index: int, states: torch.Tensor, blank: Call, run: Callable[[Call], torch.Tensor]
    ) -> torch.Tensor:
        """The states after the layer that `run` runs. `blank` has its arguments for any tokens."""
        if self.width == self.hidden:
            return run(Call(states, blank.arguments))
        parts = iter(states.split([self.hidden, *self.inputs.values(), *self._shared_widths], -1))
        hidden, inputs = next(parts), {slot: next(parts) for slot in self.inputs}
        arguments = blank.arguments | {key: part for (layer, key), part in inputs.items() if layer == index}
        arguments |= {name: copy(arguments[name]) for name, _ in self.shared}
        for (name, key), shapes in self.shared.items():
            arguments[name][key] = tuple(next(parts).unflatten(-1, shape).transpose(1, 2) for shape in shapes)
        output = run(Call(hidden.contiguous(), arguments))
        shared = (tensor.transpose(1, 2).flatten(2) for name, key in self.shared for tensor in arguments[name][key])
        return torch.cat([output, *inputs.values(), *shared], -1)
