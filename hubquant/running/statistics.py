"""Watches the inputs of a layer's linear modules."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from hubquant.model.weights import Weight
from hubquant.running.activations import Activations
from hubquant.running.experts import Enough, Experts
from hubquant.running.runner import Layer

_STRIP, _STRIPPED_TOKENS = 192, 1024  # Products that are smaller than this lose more in speed than they save.


@dataclass
class Moments:
    """Sums over the tokens that reached a module: of x xᵀ (the Hessian), or only of its diagonal.

    A Hessian is symmetric, so much of its upper half is left out of `sums`.
    """

    sums: torch.Tensor
    tokens: int = 0

    @staticmethod
    def empty(width: int, full: bool, device: torch.device) -> "Moments":
        return Moments(torch.zeros((width, width) if full else (width,), device=device))

    @property
    def importance(self) -> torch.Tensor:
        return self.sums.diagonal() if self.sums.ndim == 2 else self.sums

    @property
    def hessian(self) -> torch.Tensor:
        return self.sums.tril().add_(self.sums.tril(-1).T)

    def add(self, inputs: torch.Tensor, tokens: int | None = None) -> None:
        """`tokens` is needed where some rows are only padding."""
        rows = inputs.flatten(0, -2)
        self.tokens += tokens or len(rows)
        if self.sums.ndim == 1:
            self.sums += rows.float().square().sum(0)
            return
        step = max(_STRIP, rows.shape[1] // 8) if len(rows) >= _STRIPPED_TOKENS else rows.shape[1]
        for stop in range(step, rows.shape[1] + step, step):
            self.sums[stop - step : stop, :stop] += rows[:, stop - step : stop].T @ rows[:, :stop]


def stages(layer: Layer, weights: Sequence[Weight], sample: torch.Tensor) -> list[list[Weight]]:
    """The weights in the order in which the layer calls their modules, grouped where they have the same input."""
    seen: set[str] = set()
    inputs: dict[object, tuple[torch.Tensor, list[Weight]]] = {}  # Holding the tensors keeps their addresses apart.

    def note(weight: Weight, _: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        # Of a stack, the first expert that runs speaks for all.
        if weight.id not in seen and arguments and arguments[0].shape[-1] == weight.columns:
            seen.add(weight.id)
            inputs.setdefault((arguments[0].data_ptr(), weight.columns), (arguments[0], []))[1].append(weight)

    with ExitStack() as hooks, torch.no_grad():
        for weight in weights:
            for linear in layer.linears[weight.id]:
                hooks.enter_context(linear.register_forward_pre_hook(partial(note, weight)))
        layer(sample)
    return [members for _, members in inputs.values()]


def observe(
    layer: Layer,
    watched: Sequence[tuple[Weight, range]],
    states: Activations,
    full: bool,
    into: Activations | None = None,
) -> list[list[Moments]]:
    """The input moments of some matrices of each weight, from one pass that ends at the last weight.

    With `into`, the pass goes on to the end of the layer, and leaves its outputs there.
    """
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
                watch = hook(moments, len(weight.shape) == 3, last=not into and weight is watched[-1][0])
                hooks.enter_context(linear.register_forward_pre_hook(watch))
        for batch in states.batches():
            with suppress(Enough):
                output = layer(states[batch])
                if into:
                    into[batch] = output
    return found
