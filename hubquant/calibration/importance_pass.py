"""Runs the unquantized source over the calibration text, and collects the importances of every matrix."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from hubquant.calibration.layer import Matrices
from hubquant.calibration.moments import Moments, group_by_input, importance_of, observe
from hubquant.calibration.routing import ExpertInputs, precomputed_experts
from hubquant.calibration.runner import Runner
from hubquant.calibration.weight_reader import Reader
from hubquant.calibration.workspace import Activations, Workspace
from hubquant.model.importances import Importance
from hubquant.model.weights import Weight


def collect_importances(runner: Runner, work: Workspace, reader: Reader) -> Iterator[dict[str, Importance]]:
    """Yield the importances of each step, by weight id. The steps are the embedding, each layer, and the head.

    A step reads no later layer's weights, unless `work.batching.holds_layers` is set. The embedding has no inputs, so
    the first step yields nothing.
    """
    states = work.retry_on_oom(partial(runner.inputs, work, reader))
    yield {}
    for index in range(len(runner.layers)):
        states, importances = work.retry_on_oom(partial(_through_layer, runner, work, reader, index, states))
        yield importances
    yield {runner.head.id: work.retry_on_oom(partial(_head_importance, runner, work, reader, states))}


def _through_layer(
    runner: Runner, work: Workspace, reader: Reader, index: int, states: Activations
) -> tuple[Activations, dict[str, Importance]]:
    """Run one layer. Return its outputs, and the importances of its matrices."""
    outputs, moments = work.new_activations(runner.layout.width), dict[Weight, list[Moments]]()

    def observe_experts(stacks: Sequence[Matrices], inputs: Sequence[ExpertInputs]) -> None:
        batch = [Moments.of_expert(routed, stacks[0].weight.columns, False, work.device) for routed in inputs]
        for stack in stacks:
            moments.setdefault(stack.weight, []).extend(batch)

    with runner.layer(index, reader, work.batching, experts_apart=True) as layer:
        weights = [weight for weight in runner.by_layer[index] if weight.id in layer.linears]
        groups = [group for group in group_by_input(layer, weights, states.probe()) if group]
        with precomputed_experts(layer, work, states, observe_experts) if layer.experts else nullcontext():
            collected = observe(layer, work, [group[0] for group in groups], states, full=False, into=outputs)
        for group, group_moments in zip(groups, collected, strict=True):
            moments |= dict.fromkeys(group, group_moments)
    return outputs, {weight.id: _as_importance(weight, by_piece) for weight, by_piece in moments.items()}


@torch.no_grad()
def _head_importance(runner: Runner, work: Workspace, reader: Reader, states: Activations) -> Importance:
    head_inputs, moments = runner.load_head_inputs(reader), Moments.empty(runner.head.columns, False, work.device)
    for batch in work.batches():
        moments.add(head_inputs(states[batch]))
    return _as_importance(runner.head, [moments])


def _as_importance(weight: Weight, moments: Sequence[Moments]) -> Importance:
    tokens = np.array([matrix_moments.tokens for matrix_moments in moments])
    return Importance(weight.pieces, importance_of(moments).cpu().numpy(), tokens)
