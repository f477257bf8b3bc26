"""Watches the inputs of a layer's linear modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import nn

from hubquant.calibration.activations import Activations
from hubquant.calibration.experts import Enough, Experts
from hubquant.calibration.runner import Layer
from hubquant.values.plan import Weight


@dataclass
class Moments:
    """Sums over the tokens that reached a module: of x xᵀ (the Hessian), or only of its diagonal."""

    sums: torch.Tensor
    tokens: int = 0

    @staticmethod
    def empty(width: int, full: bool, device: torch.device) -> "Moments":
        return Moments(torch.zeros((width, width) if full else (width,), device=device))

    @property
    def importance(self) -> torch.Tensor:
        return self.sums.diagonal() if self.sums.ndim == 2 else self.sums

    def add(self, inputs: torch.Tensor, tokens: int | None = None) -> None:
        """`tokens` is needed where some rows are only padding."""
        rows = inputs.flatten(0, -2)
        self.sums += rows.T @ rows if self.sums.ndim == 2 else rows.float().square().sum(0)
        self.tokens += tokens or len(rows)


def stages(layer: Layer, weights: Sequence[Weight], sample: torch.Tensor) -> list[list[Weight]]:
    """The weights in the order in which the layer uses them, grouped where they have the same input."""
    inputs: dict[object, tuple[torch.Tensor, list[Weight]]] = {}  # Holding the tensors keeps their addresses apart.

    def note(weight: Weight, _: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        # Of a stack, the gate and up projections share each expert's tokens.
        key = ("experts", weight.id.endswith("down_proj")) if weight.each else arguments[0].data_ptr()
        if weight not in (members := inputs.setdefault(key, (arguments[0], []))[1]):
            members.append(weight)

    with ExitStack() as hooks, torch.no_grad():
        for weight in weights:
            for linear in layer.linears[weight.id]:
                hooks.enter_context(linear.register_forward_pre_hook(partial(note, weight)))
        layer(sample)
    return [members for _, members in inputs.values()]


@contextmanager
def replayed(block: nn.Module, memory: Activations) -> Iterator[None]:
    """For a block whose weights are final: it runs in the next pass over the batches, and later passes reuse that."""
    forward, batches, known = block.forward, cycle(memory.batches()), {}

    def replay(*args: Any, **kwargs: Any) -> Any:
        batch = next(batches)
        if batch[0] not in known:
            output = forward(*args, **kwargs)
            known[batch[0]] = output[1:] if isinstance(output, tuple) else None
            memory[batch] = output[0] if isinstance(output, tuple) else output
        rest = known[batch[0]]
        return memory[batch] if rest is None else (memory[batch], *rest)

    block.forward = replay
    try:
        yield
    finally:
        del block.forward


def observe(
    layer: Layer, watched: Sequence[tuple[Weight, range]], states: Activations, full: bool
) -> list[list[Moments]]:
    """The input moments of some matrices of each weight, from one pass that ends at the last weight."""
    experts = next((module for module in layer.module.modules() if isinstance(module, Experts)), None)

    def hook(moments: Moments | None, routed: bool, last: bool) -> Callable[..., None]:
        def watch(_: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
            if moments and routed and experts:  # Its error reaches the output in proportion to the router's weight.
                moments.add(arguments[0] * experts.shares, experts.tokens)
            elif moments:
                moments.add(arguments[0])
            if last:
                raise Enough

        return watch

    found = [[Moments.empty(weight.columns, full, states.device) for _ in pieces] for weight, pieces in watched]
    with ExitStack() as hooks, torch.no_grad():
        for (weight, pieces), each in zip(watched, found, strict=True):
            for piece, linear in enumerate(layer.linears[weight.id]):
                moments = each[piece - pieces.start] if piece in pieces else None
                watch = hook(moments, bool(weight.each), last=weight is watched[-1][0])
                hooks.enter_context(linear.register_forward_pre_hook(watch))
        for batch in states.batches():
            with suppress(Enough):
                layer(states[batch])
    return found
