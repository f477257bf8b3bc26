"""Runs the unquantized source over the calibration text, and collects the importances of every matrix.

Tokens are weighted as in GPTQ's Hessians: the first of each window counts more, and an expert's tokens count by the
square of their router weight, which also scales the expert's errors.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import repeat

import numpy as np
import torch
from torch import nn

from hubquant.calibration.layer import Matrices
from hubquant.calibration.resume_state import CalibrationState
from hubquant.calibration.routing import ExpertInputs, experts_in_batches, first_token_weight, layer_outputs
from hubquant.calibration.runner import Runner
from hubquant.calibration.smoothing_search import find_smoothings
from hubquant.calibration.weight_reader import WeightReader
from hubquant.calibration.workspace import Activations, Workspace
from hubquant.model.importances import Importance
from hubquant.model.weights import Weight


def collect_importances(
    runner: Runner, work: Workspace, reader: WeightReader, state: CalibrationState, smooths: bool = False
) -> Iterator[dict[str, Importance]]:
    """Yield the importances of each step, by weight id. The steps are the embedding, each layer, and the head.

    The embedding has no inputs, so it yields an empty dict. So does each layer that `state` has done. A layer counts as
    done once the caller asks for the next step. Layers are read ahead only with `work.batching.holds_layers`.
    With `smooths`, the importances also say how each layer can be smoothed.
    """
    (states,) = runner.resumed_states(work, reader, state.states)
    yield from repeat({}, 1 + state.done)
    for index in range(state.done, len(runner.layers)):
        file = state.next_states("source")
        outputs = work.retry_on_oom(partial(work.new_activations, runner.layout.state_size, file))
        yield work.retry_on_oom(partial(_through_layer, runner, work, reader, index, states, outputs, smooths))
        states = outputs
        state.finish_step([states], set())
    yield {runner.head.id: work.retry_on_oom(partial(_head_importance, runner, work, reader, states))}


class _InputSquares:
    """The sums of squares of one weight's inputs, while they are collected."""

    def __init__(self, weight: Weight, work: Workspace) -> None:
        self._work = work
        self.sums = torch.zeros(len(weight.pieces), weight.columns, device=work.device)
        self.tokens = np.zeros(len(weight.pieces), np.int64)
        self._largest_square = torch.zeros(1, device=work.device)

    def add(self, inputs: torch.Tensor) -> None:
        """Add a batch's inputs. In a block-diagonal module, the second-to-last axis says which matrix gets a vector."""
        squares = _squares(inputs).view(-1, *self.sums.shape)
        self.sums += squares.sum(0)
        self.tokens += len(squares)
        self._largest_square = self._largest_square.maximum(squares.amax())
        samples, seq_len = len(self._work.batch), self._work.tokens.shape[1]
        if len(squares) == samples * seq_len:  # Otherwise the rows are not the batch's tokens in their order.
            self.sums.add_(squares[::seq_len].sum(0), alpha=first_token_weight(self._work) - 1)

    def add_expert(self, expert: int, routed: ExpertInputs) -> None:
        """Add all inputs of one routed expert, each weighted by the square of its Hessian factor."""
        self.tokens[expert] += routed.tokens
        if routed.tokens:
            for rows, factors in zip(routed.rows(), routed.hessian_factors.split(routed.chunk_size), strict=True):
                squares, token_weights = _squares(rows), _squares(factors).flatten()
                self.sums[expert].addmv_(squares.T, token_weights)
                largest_by_token = squares.amax(1).where(token_weights > 0, 0)  # Rows without weight are padding.
                self._largest_square = self._largest_square.maximum(largest_by_token.amax())

    def importance(self, weight: Weight) -> Importance:
        """Bring the sums and the largest input to the host."""
        values = torch.cat([self.sums.flatten(), self._largest_square]).cpu().numpy()  # One transfer for both.
        return Importance(weight.pieces, values[:-1].reshape(self.sums.shape), self.tokens, float(values[-1]) ** 0.5)


def _squares(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.float32, copy=True, memory_format=torch.contiguous_format).square_()


def _through_layer(
    runner: Runner,
    work: Workspace,
    reader: WeightReader,
    index: int,
    states: Activations,
    outputs: Activations,
    smooths: bool,
) -> dict[str, Importance]:
    """Run one layer into `outputs`, and return the importances of the matrices that it calls."""
    sums_by_id: dict[str, _InputSquares] = {}

    def observe_module(weight: Weight, _: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        if arguments and arguments[0].shape[-1] == weight.columns:
            if weight.id not in sums_by_id:
                sums_by_id[weight.id] = _InputSquares(weight, work)
            sums_by_id[weight.id].add(arguments[0])

    def observe_experts(stacks: Sequence[Matrices], inputs: Sequence[ExpertInputs]) -> None:
        if stacks[0].weight.id not in sums_by_id:  # These projections have the same inputs.
            sums_by_id.update(
                dict.fromkeys((stack.weight.id for stack in stacks), _InputSquares(stacks[0].weight, work))
            )
        for expert, routed in zip(stacks[0].pieces, inputs, strict=True):
            sums_by_id[stacks[0].weight.id].add_expert(expert, routed)

    weights = runner.by_layer[index]
    with runner.layer(index, reader, work, experts_apart=True) as layer:
        with experts_in_batches(layer, work, states, observe_experts), ExitStack() as hooks:
            for weight in (weight for weight in weights if weight.id in layer.linears):
                hooks.enter_context(layer.linears[weight.id].register_forward_pre_hook(partial(observe_module, weight)))
            layer_outputs(layer, work, states, outputs)
        importances = {
            weight.id: sums_by_id[weight.id].importance(weight) for weight in weights if weight.id in sums_by_id
        }
        for smoothing in find_smoothings(layer, runner.norms(index), states.probe(), importances) if smooths else ():
            importances[smoothing.consumers[0]] = replace(importances[smoothing.consumers[0]], smoothing=smoothing)
    return importances


@torch.no_grad()
def _head_importance(runner: Runner, work: Workspace, reader: WeightReader, states: Activations) -> Importance:
    head_inputs, sums = runner.load_head_inputs(reader), _InputSquares(runner.head, work)
    for batch in work.batches():
        sums.add(head_inputs(states[batch]))
    return sums.importance(runner.head)
