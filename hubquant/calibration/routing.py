"""Runs a layer over the whole text, with the experts run separately from the rest of the layer.

All tokens are routed once, and each batch of experts then gets all of its tokens. So the number of passes over the text
does not depend on the number of experts, and the experts need not be in memory together.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from hubquant.calibration.experts import Experts, Routes, StopForward
from hubquant.calibration.layer import Layer, Matrices, replace_forward
from hubquant.calibration.workspace import Activations, Workspace

_FIRST_TOKEN_SHARE = 1 / 16  # A window's first token counts as this fraction of the window.


@dataclass(frozen=True)
class ExpertInputs:
    """The inputs of one expert's matrix: a row for each of its `tokens`, followed by padding rows.

    - `router_weights`: one per row, and 0 for padding.
    - `hessian_factors`: what each row is multiplied by before it is added to a Hessian.
    - `positions`, `take`: `take(positions)` returns the rows. Call it with at most `chunk_size` positions.
    """

    tokens: int
    router_weights: torch.Tensor
    hessian_factors: torch.Tensor
    positions: torch.Tensor
    take: Callable[[torch.Tensor], torch.Tensor]
    chunk_size: int

    def rows(self, numbers: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        """Yield all rows, or the rows with these numbers, in chunks."""
        positions = self.positions if numbers is None else self.positions[numbers]
        return map(self.take, positions.split(self.chunk_size))


# A callback that gets projections that share their inputs, and each expert's inputs. It may round the weights in place,
# because the projections run only afterwards.
RoundExperts = Callable[[Sequence[Matrices], Sequence[ExpertInputs]], None]


def round_nothing(stacks: Sequence[Matrices], inputs: Sequence[ExpertInputs]) -> None:
    """Leave the experts' weights as they are. This is the `RoundExperts` of a pass that only runs the layer."""


def run_layer(layer: Layer, work: Workspace, states: Activations, into: Activations) -> Activations:
    """Run every sample through the layer, including experts that run separately. Fill and return `into`."""
    with experts_in_batches(layer, work, states, round_nothing):
        return layer_outputs(layer, work, states, into)


@torch.no_grad()
def layer_outputs(layer: Layer, work: Workspace, states: Activations, into: Activations) -> Activations:
    """Fill and return `into`, for a layer whose experts are loaded with it or are precomputed."""
    for batch in work.batches():
        into[batch] = layer(states[batch])
    return into


@contextmanager
def precomputed_experts(
    layer: Layer, work: Workspace, states: Activations, round_experts: RoundExperts
) -> Iterator[Activations]:
    """Run the experts on the whole text, and yield their outputs. In the context, the layer reuses these outputs."""
    experts = layer.experts
    assert experts
    inputs, outputs = _buffers(experts, work)
    with torch.no_grad():
        routes = _route(layer, experts, work, states, inputs, outputs)
        _run_routed(layer, experts, work, routes, inputs, outputs, round_experts)
    with replace_forward(experts, lambda hidden, *_: outputs[work.batch].view(hidden.shape)):
        yield outputs


def experts_in_batches(
    layer: Layer, work: Workspace, states: Activations, round_experts: RoundExperts
) -> AbstractContextManager[object]:
    """Return a context in which the text can go through the layer once, while the experts are loaded in batches.

    A text of a single batch needs no routing beforehand, which would run the layer's attention a second time.
    """
    experts = layer.experts
    if not experts:
        return nullcontext()
    if len(work.tokens) > work.batching.samples:
        return precomputed_experts(layer, work, states, round_experts)

    def forward(hidden: torch.Tensor, chosen: torch.Tensor, router_weights: torch.Tensor) -> torch.Tensor:
        inputs, outputs = _buffers(experts, work)
        inputs[work.batch], outputs[work.batch] = hidden, torch.zeros_like(hidden)
        routes = Routes.of(chosen, router_weights.to(hidden.dtype), experts.count, is_grouped=False)
        _run_routed(layer, experts, work, routes, inputs, outputs, round_experts)
        return outputs[work.batch].view(hidden.shape)

    return replace_forward(experts, forward)


def first_token_weight(work: Workspace) -> float:
    """Return how many tokens the first token of a window counts as.

    The first token is an attention sink with very large activations, so it is weighted more. First tokens are so few
    that a Hessian would otherwise neglect them, and a sample of tokens would miss most of them.
    """
    return max(1, _FIRST_TOKEN_SHARE * work.tokens.shape[1])


def hessian_factors(routes: Routes, work: Workspace) -> torch.Tensor:
    """Return each row's factor in a Hessian: its router weight, which is raised for the first token of a window."""
    is_first = routes.tokens[:, None] % work.tokens.shape[1] == 0
    return torch.where(is_first, first_token_weight(work) ** 0.5 * routes.router_weights, routes.router_weights)


def _buffers(experts: Experts, work: Workspace) -> tuple[Activations, Activations]:
    return work.buffer("experts' inputs", experts.hidden_size), work.buffer("experts' outputs", experts.hidden_size)


def _run_routed(
    layer: Layer,
    experts: Experts,
    work: Workspace,
    routes: Routes,
    inputs: Activations,
    outputs: Activations,
    round_experts: RoundExperts,
) -> None:
    """Load the experts batch by batch, run each on all of its tokens, and add the results to `outputs`."""
    per_row = routes.router_weights, hessian_factors(routes, work), routes.tokens
    by_expert = zip(routes.counts, *(values.split(routes.sizes) for values in per_row), strict=True)
    routed = [
        ExpertInputs(count, router_weights, factors, positions, inputs.tokens, work.chunk_size)
        for count, router_weights, factors, positions in by_expert
    ]
    for stacks in layer.expert_batches():
        _run_batch(experts, stacks, [routed[expert] for expert in stacks[0].pieces], outputs, round_experts)
        del stacks  # Free this batch before the next one is loaded.


def _route(
    layer: Layer, experts: Experts, work: Workspace, states: Activations, inputs: Activations, outputs: Activations
) -> Routes:
    """Run the layer up to the experts, and return the routes. Fill the experts' `inputs` and zero their `outputs`."""
    choices, weights = [], []

    def record(hidden: torch.Tensor, chosen: torch.Tensor, router_weights: torch.Tensor) -> None:
        inputs[work.batch], outputs[work.batch] = hidden, torch.zeros_like(hidden)
        choices.append(chosen)
        weights.append(router_weights.to(hidden.dtype))
        raise StopForward

    with replace_forward(experts, record):
        for batch in work.batches():
            with suppress(StopForward):
                layer(states[batch])
    return Routes.of(torch.cat(choices), torch.cat(weights), experts.count, is_grouped=False)


def _run_batch(
    experts: Experts,
    stacks: Sequence[Matrices],
    inputs: Sequence[ExpertInputs],
    outputs: Activations,
    round_experts: RoundExperts,
) -> None:
    """Round and run a batch of experts, one projection after the other, and add their results to `outputs`."""
    *input_projections, down = stacks

    def inner_activations(number: int, routed: ExpertInputs) -> torch.Tensor:
        if not routed.tokens:  # Not every device takes empty tensors.
            return down.live.new_empty(0, down.weight.columns)
        pairs = [
            (stack, matrices.live[number])
            for stack, matrices in zip(experts.input_projections, input_projections, strict=True)
        ]
        expert = down.pieces[number]
        chunks = (
            experts.gating(*(stack.run_one(expert, matrix, rows) for stack, matrix in pairs)) for rows in routed.rows()
        )
        return torch.cat(list(chunks))

    def as_down_inputs(routed: ExpertInputs, rows: torch.Tensor) -> ExpertInputs:
        positions = torch.arange(len(rows), device=rows.device)
        return replace(routed, positions=positions, take=partial(rows.index_select, 0))

    round_experts(input_projections, inputs)
    inner = [inner_activations(number, routed) for number, routed in enumerate(inputs)]
    round_experts([down], list(map(as_down_inputs, inputs, inner)))
    for expert, matrix, routed, rows in zip(down.pieces, down.live, inputs, inner, strict=True):
        if not routed.tokens:
            continue
        chunks = (values.split(routed.chunk_size) for values in (routed.positions, rows, routed.router_weights))
        for positions, chunk, router_weights in zip(*chunks, strict=True):
            outputs.add_to_tokens(positions, experts.down_proj.run_one(expert, matrix, chunk, router_weights))
