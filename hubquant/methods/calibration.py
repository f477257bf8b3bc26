"""The steps of a calibration: each layer, which sees the quantized layers before it, and then the head."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from hubquant.errors import not_finite
from hubquant.methods.rounding import Prepared, Rounder
from hubquant.methods.state import CalibrationState
from hubquant.model.weights import Weight
from hubquant.running.activations import Activations
from hubquant.running.layer import Layer, Matrices
from hubquant.running.reading import Reader, as_tensor
from hubquant.running.routing import ExpertInputs, advance, experts_run, last_pass
from hubquant.running.runner import Runner
from hubquant.running.shortcuts import find_sublayers
from hubquant.running.statistics import Moments, observe, stages
from hubquant.running.workspace import Workspace
from hubquant_kernels import all_finite

_HEAD_BLOCK = 1 << 23  # Weights. The head's rows are independent, so it is rounded in blocks.


@dataclass(frozen=True)
class Calibration:
    """One run. Its `reader` takes a matrix from the output if an earlier run has finished it."""

    runner: Runner
    work: Workspace
    reader: Reader
    rounder: Rounder
    state: CalibrationState

    def step(self, states: Sequence[Activations]) -> list[Activations]:
        """Takes the step that the state is at, from its beginning, and returns the states for the next."""
        index, rounder = self.state.done, self.rounder
        self.state.store.begin(index)
        rounder.findings.clear()
        if index == len(self.runner.layers):
            self._round_head(states[0])
            return []
        keys = ((weight.id, piece) for weight in self.runner.by_layer[index] for piece in weight.pieces)
        rounder.peaks.scan(piece for key in keys if key in rounder.wanted for piece in rounder.wanted[key].peak_of)
        return rounder.method.round_layer(self, index, states)

    def round_in_turn(self, index: int, states: Activations) -> Activations:
        """Gives each matrix of the layer to the method, and returns the rounded layer's outputs."""
        outputs = self.next_states("rounded")
        with self.runner.layer(index, self.reader, self.work.batching, experts_apart=True) as layer:
            if layer.experts or self.rounder.method.needs_hessian:
                return self._round_in_sequence(layer, states, outputs)
            for matrices, moments in self.observed(layer, states):
                self.rounder.round([matrices], moments)
            return advance(layer, self.work, states, outputs)

    def observed(
        self, layer: Layer, states: Activations, into: Activations | None = None
    ) -> Iterator[tuple[Matrices, list[Moments]]]:
        """The wanted weights with their Hessians' diagonals, from one pass. `into` gets the float layer's outputs."""
        groups = [group for group in self._stages(layer, states) if group]
        if groups or into:
            found = observe(layer, self.work, [group[0] for group in groups], states, full=False, into=into)
            for group, moments in zip(groups, found, strict=True):
                yield from ((layer.matrices[weight.id], moments) for weight in group)

    def has_finished_matrices(self, index: int) -> bool:
        weights = self.runner.by_layer[index]
        return any((weight.id, piece) in self.reader.replaced for weight in weights for piece in weight.pieces)

    def next_states(self, name: str) -> Activations:
        """Room for hidden states that the next layer needs, and so outlive a stopped run."""
        return self.work.states(self.runner.layout.width, self.state.next_states(name))

    def _stages(self, layer: Layer, states: Activations) -> list[list[Weight] | None]:
        """The layer's wanted weights, grouped where they have the same inputs. None stands for the experts."""
        weights = list(filter(self.rounder.wants, self.runner.by_layer[layer.index]))
        groups = stages(layer, [weight for weight in weights if weight.id in layer.linears], _sample(states))
        called = {weight.id for group in groups for weight in group or layer.stacks}
        for weight in weights:
            if weight.id not in called:
                self.rounder.note(weight, "Rounded plainly, because the running model does not have them as modules")
        return groups

    def _round_in_sequence(self, layer: Layer, states: Activations, outputs: Activations) -> Activations:
        """Rounds in true sequential order: each group's inputs come from the rounded groups before it."""
        groups, sublayers, work = self._stages(layer, states), find_sublayers(layer, _sample(states)), self.work
        with ExitStack() as finished:
            for group in groups:
                if group is None:
                    finished.enter_context(experts_run(layer, work, states, self._round_experts))
                elif sublayer := sublayers.get(layer.linears[group[0].id]):
                    inputs = work.spare("inputs", group[0].columns)
                    with sublayer.recording(work, inputs):
                        self._round_group(layer, group, states)
                    number = [*sublayers.values()].index(sublayer)
                    # The last pass reads each batch of results just before it writes that batch's outputs.
                    results = outputs if group is groups[-1] else work.spare(number, layer.hidden)
                    finished.enter_context(sublayer.replaced(work, inputs, results))
                else:
                    self._round_group(layer, group, states)
            return last_pass(layer, work, states, outputs)

    def _round_group(self, layer: Layer, group: Sequence[Weight], states: Activations) -> None:
        (moments,) = observe(layer, self.work, group[:1], states, self.rounder.method.needs_hessian)
        self.rounder.round([layer.matrices[weight.id] for weight in group], moments)

    def _round_experts(self, stacks: Sequence[Matrices], inputs: Sequence[ExpertInputs]) -> None:
        if any(map(self.rounder.wanted_pieces, stacks)):
            columns, full = stacks[0].weight.columns, self.rounder.method.needs_hessian
            self.rounder.round(stacks, [Moments.of_expert(each, columns, full, self.work.device) for each in inputs])

    def _round_head(self, states: Activations) -> None:
        weight, head_inputs, device = self.runner.head, self.runner.load_head_inputs(self.reader), self.work.device
        moments = Moments.empty(weight.columns, self.rounder.method.needs_hessian, device)
        for batch in self.work.batches():
            moments.add(head_inputs(states[batch]))
        prepared: Prepared | None = None
        for _, block in self.reader.blocks(weight, _HEAD_BLOCK):
            if not all_finite(block):
                raise not_finite(weight.pieces[0].tensor)
            rows = Matrices.of(weight, range(1), as_tensor(block)[None].to(device), torch.float32)
            prepared = self.rounder.prepare(rows, [moments]) if prepared is None else prepared
            self.rounder.round_prepared(rows, prepared)


def _sample(states: Activations) -> torch.Tensor:
    """A few tokens' hidden states, which are enough to trace a layer."""
    return states[[0]][:, :16]
