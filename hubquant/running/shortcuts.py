"""Spares the passes over a layer from running again the sublayers that are already rounded."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from torch import nn

from hubquant.running.activations import Activations
from hubquant.running.runner import Layer


@dataclass(frozen=True)
class Sublayer:
    """A part of a layer, such as attention, whose result is that of its `last` linear module."""

    module: nn.Module
    last: nn.Module
    rest: tuple[None, ...] | None  # What follows the result, if it comes in a tuple.

    @contextmanager
    def recording(self, inputs: Activations) -> Iterator[None]:
        """Keeps what reaches the last module in one pass."""
        batches = inputs.batches()
        with self.last.register_forward_pre_hook(lambda _, given: inputs.__setitem__(next(batches), given[0])):
            yield

    @contextmanager
    def replaced(self, inputs: Activations, results: Activations) -> Iterator[None]:
        """Finishes the sublayer from the recorded inputs. Each later pass gets these results without running it."""
        for batch in inputs.batches():
            results[batch] = self.last(inputs[batch])
        batches = cycle(results.batches())

        def replay(*_: Any, **__: Any) -> Any:
            return results[next(batches)] if self.rest is None else (results[next(batches)], *self.rest)

        self.module.forward = replay
        try:
            yield
        finally:
            del self.module.forward


def find_sublayers(layer: Layer, sample: torch.Tensor) -> dict[nn.Module, Sublayer]:
    """The sublayers, by their last module."""
    made: list[tuple[nn.Module, torch.Tensor]] = []
    sublayers = {}

    def note(child: nn.Module, _: object, output: Any) -> None:
        result, rest = (output[0], output[1:]) if isinstance(output, tuple) else (output, None)
        if made and made[-1][1] is result and made[-1][0] is not child and all(each is None for each in rest or ()):
            sublayers[made[-1][0]] = Sublayer(child, made[-1][0], rest)

    with ExitStack() as hooks, torch.no_grad():
        for linear, *others in layer.linears.values():
            if not others:
                hooks.enter_context(linear.register_forward_hook(lambda m, _, output: made.append((m, output))))
        for child in layer.module.children():
            hooks.enter_context(child.register_forward_hook(note))
        layer(sample)
    return sublayers
