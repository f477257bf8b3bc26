"""Runs a layer's experts apart from it: the tokens are routed once, and each batch of experts then gets all of its own.

So the passes over the text do not depend on the number of experts, and the experts need not be in memory together.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate, cycle
from typing import NamedTuple

import torch

from hubquant.running.activations import Activations
from hubquant.running.experts import Enough, Experts, Routes
from hubquant.running.layer import Layer, Matrices, standing_in
from hubquant.running.sizes import CPU_TOKENS
from hubquant.running.workspace import Workspace


class Visit(NamedTuple):
    """Some of an expert's tokens, by their positions in the text, and the router's weights for them."""

    tokens: torch.Tensor
    shares: torch.Tensor


class ExpertInputs(NamedTuple):
    """What reaches a matrix of one expert: so many tokens, in runs of rows with their shares."""

    tokens: int
    rows: Iterable[tuple[torch.Tensor, torch.Tensor]]


# Gets stacks that have the same inputs just before they run, with the inputs of each expert, and may change them.
Rounding = Callable[[Sequence[Matrices], Sequence[ExpertInputs]], None]


@torch.no_grad()
def advance(layer: Layer, work: Workspace, states: Activations, into: Activations) -> Activations:
    """Runs every sample through the layer."""
    with ExitStack() as stack:
        if layer.experts and "forward" not in vars(layer.experts):  # Otherwise they have run already.
            stack.enter_context(experts_run(layer, work, states, lambda *_: None))
        for batch in work.batches():
            into[batch] = layer(states[batch])
    return into


@contextmanager
def experts_run(layer: Layer, work: Workspace, states: Activations, rounding: Rounding) -> Iterator[None]:
    """Runs the experts on the whole text. Each later pass gets their results without running them."""
    experts = layer.experts
    assert experts
    inputs, outputs = (work.spare(purpose, experts.hidden) for purpose in ("experts' inputs", "experts' outputs"))
    with torch.no_grad():
        routes = _route(layer, experts, work, states, inputs, outputs)
        visits = _visits(routes, max(CPU_TOKENS, work.batching.samples * work.tokens.shape[1]))
        for stacks in layer.expert_batches():
            _run_batch(experts, stacks, routes.counts, visits, inputs, outputs, rounding)
            del stacks  # Before the next batch comes.
    batches = cycle(work.batches())
    with standing_in(experts, lambda hidden, *_: outputs[next(batches)].view(hidden.shape)):
        yield


def _route(
    layer: Layer, experts: Experts, work: Workspace, states: Activations, inputs: Activations, outputs: Activations
) -> Routes:
    """Makes the one pass that ends at the experts. It fills their `inputs`, and clears their `outputs`."""
    batches, choices, weights = work.batches(), [], []

    def record(hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> None:
        batch = next(batches)
        inputs[batch], outputs[batch] = hidden, torch.zeros_like(hidden)
        choices.append(chosen)
        weights.append(shares.to(hidden.dtype))
        raise Enough

    with standing_in(experts, record):
        for batch in work.batches():
            with suppress(Enough):
                layer(states[batch])
    return Routes.of(torch.cat(choices), torch.cat(weights), experts.count, is_grouped=False)


def _visits(routes: Routes, most: int) -> list[list[Visit]]:
    """Each expert's tokens, in runs of at most so many."""
    spans = zip(accumulate(routes.sizes, initial=0), accumulate(routes.sizes), strict=False)
    runs = ([slice(row, min(row + most, stop)) for row in range(start, stop, most)] for start, stop in spans)
    return [[Visit(routes.tokens[rows], routes.shares[rows]) for rows in own] for own in runs]


def _run_batch(
    experts: Experts,
    stacks: Sequence[Matrices],
    counts: Sequence[int],
    visits: Sequence[Sequence[Visit]],
    inputs: Activations,
    outputs: Activations,
    rounding: Rounding,
) -> None:
    *widening, down = stacks
    numbers = down.pieces

    def gathered(expert: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return ((inputs.tokens(visit.tokens), visit.shares) for visit in visits[expert])

    def widened(expert: int, rows: torch.Tensor) -> torch.Tensor:
        pairs = zip(experts.widening, widening, strict=True)
        return experts.gating(*(stack.run_one(expert, own.live[expert - numbers.start], rows) for stack, own in pairs))

    rounding(widening, [ExpertInputs(counts[expert], gathered(expert)) for expert in numbers])
    inner = {expert: [(widened(expert, rows), shares) for rows, shares in gathered(expert)] for expert in numbers}
    rounding([down], [ExpertInputs(counts[expert], inner[expert]) for expert in numbers])
    for expert, matrix in zip(numbers, down.live, strict=True):
        for visit, (rows, shares) in zip(visits[expert], inner[expert], strict=True):
            outputs.add_to_tokens(visit.tokens, experts.down_proj.run_one(expert, matrix, rows).mul_(shares))
