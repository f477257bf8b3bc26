"""The calibration loop: round each layer in turn and then the head.

`calibrate` is the loop, and `Calibration.step` is one iteration. Each layer is rounded on the outputs of the quantized
layers before it. A step calls `Method.round_layer`, which by default comes back to `Calibration.round_each_matrix`.
`pipeline/lockstep.py` drives the loop, and writes each layer as soon as it is rounded.

A stopped run resumes from its saved hidden states. A run on another machine has no saved states. It recomputes them
with the quantized weights in the finished shards, and rounds only the matrices that are not in a finished shard.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import cast

import numpy as np
import torch

from hubquant.calibration.devices import peak_memory
from hubquant.calibration.findings import NOT_A_MODULE
from hubquant.calibration.gradients import OutputHessians
from hubquant.calibration.grids import Rounded
from hubquant.calibration.layer import Layer, Matrices
from hubquant.calibration.memory_estimates import Estimate, Workload
from hubquant.calibration.method import Method
from hubquant.calibration.moments import Moments, group_by_input, observe
from hubquant.calibration.outlet import Outlet
from hubquant.calibration.resume_state import CalibrationState
from hubquant.calibration.rounder import Prepared, Rounder
from hubquant.calibration.routing import run_layer
from hubquant.calibration.runner import Runner
from hubquant.calibration.sequential import SequentialRounder
from hubquant.calibration.session import Session
from hubquant.calibration.weight_reader import WeightReader, finite_tensor
from hubquant.calibration.workspace import Activations, Workspace
from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.peaks import Peaks
from hubquant.checkpoints.source import Source
from hubquant.model.weights import Key, Weight
from hubquant.progress import Progress
from hubquant.quants.codec import GridCodec
from hubquant.text import format_duration, format_size

_HEAD_BLOCK = 1 << 23  # The head's rows are independent, so it is rounded in blocks of this many weights.
_SECONDS_WORTH_A_FORECAST = 60  # If less time than this is left, no forecast is printed.


def calibrate(
    session: Session,
    source: Source,
    windows: torch.Tensor,
    method: Method,
    outlet: Outlet,
    folder: Path,
    key: object,
    is_alone: bool,
) -> tuple[CalibrationState, Iterator[None]]:
    """Prepare to round the model with the method, resuming any earlier run of this `key` in the folder.

    Each `next` of the returned iterator takes one step: the embedding, a layer, or the head. The returned state then
    has that step's codes. `is_alone` says that no other pass reads the source. Only then are layers read ahead.
    """
    runner = session.runner
    layers, schedule = len(runner.layers), _Schedule.of(runner, outlet)
    codecs = [(placed.weight.label, placed.codec) for contents in outlet.shards.values() for placed in contents]
    run_key = key, codecs, method, windows.tolist(), runner.dtype, session.device
    state = CalibrationState(folder, run_key, outlet)
    _announce(session.progress, schedule, state.done, layers, outlet)
    if state.done >= schedule.end:
        return state, repeat(None)

    def estimate(workload: Workload) -> Estimate:
        return method.estimate(workload.reading_codes() if schedule.written else workload)

    title, end_layer = f"Calibrating ({method.name})", min(schedule.end, layers)
    output_hessians = None
    if method.needs_gradients and state.done < layers:
        output_hessians = session.output_hessians(windows, state.done, folder)
    work = session.workspace(title, estimate, runner, windows, folder, may_hold_layers=is_alone)
    rounder = Rounder(method, outlet.unwritten(), Peaks(source), state.store, windows.numel())
    calibration = Calibration(runner, work, WeightReader(source, schedule.written), rounder, state, output_hessians)

    def take_steps() -> Iterator[None]:
        states = runner.resumed_states(work, calibration.reader, state.states)
        yield from repeat(None, 1 + state.done)  # The embedding, and the steps of an earlier run.
        is_pace_reported = False
        for step in range(state.done, schedule.end):
            state.discard_written_codes()
            started = time.monotonic()
            states = work.retry_on_oom(partial(calibration.step, states))
            state.finish_step(states, rounder.findings)
            if step in schedule.to_round and step + 1 < end_layer and not is_pace_reported:
                _report_pace(session, time.monotonic() - started, layers_left=end_layer - step - 1)
                is_pace_reported = True
            yield

    return state, chain(take_steps(), repeat(None))


@dataclass(frozen=True)
class Calibration:
    """What a method works with during one run. `reader` takes already finished matrices from the output."""

    runner: Runner
    work: Workspace
    reader: WeightReader
    rounder: Rounder
    state: CalibrationState
    output_hessians: OutputHessians | None  # Only for a method that `needs_gradients`.

    def step(self, states: Sequence[Activations]) -> list[Activations]:
        """Round the next layer or the head, and return the next step's states. A failed step can be taken again."""
        index, rounder = self.state.done, self.rounder
        self.state.store.begin(index)
        rounder.findings.clear()
        if index == len(self.runner.layers):
            self._round_head(states[0])
            return []
        # Some codecs scale by a tensor's largest weight, so find those maxima first.
        keys = [(weight.id, piece) for weight in self.runner.by_layer[index] for piece in weight.pieces]
        wanted = [rounder.wanted[key] for key in keys if key in rounder.wanted]
        rounder.peaks.scan(piece for placed in wanted for piece in placed.peak_of)
        return rounder.method.round_layer(self, index, states)

    def round_each_matrix(self, index: int, states: Activations) -> Activations:
        """Give each matrix of the layer to the method, and return the rounded layer's outputs."""
        outputs = self.next_states("rounded")
        with self.runner.layer(index, self.reader, self.work, experts_apart=True) as layer:
            if layer.experts or self.rounder.method.needs_hessian:
                groups = self.input_groups(layer, states)
                return SequentialRounder(layer, self.work, self.rounder, states).run(groups, outputs)
            # The diagonals of a dense layer all come from one pass.
            for matrices, moments in self.observe_diagonals(layer, states):
                self.rounder.round([matrices], moments)
            return run_layer(layer, self.work, states, outputs)

    def observe_diagonals(
        self, layer: Layer, states: Activations, into: Activations | None = None
    ) -> Iterator[tuple[Matrices, list[Moments]]]:
        """Yield each weight to round, with its Hessians' diagonals. `into` gets the unrounded layer's outputs."""
        groups = [group for group in self.input_groups(layer, states) if group]
        if groups or into:
            collected = observe(layer, self.work, [group[0] for group in groups], states, full=False, into=into)
            for group, moments in zip(groups, collected, strict=True):
                yield from ((layer.matrices[weight.id], moments) for weight in group)

    def has_finished_matrices(self, index: int) -> bool:
        """Tell whether an earlier run has written some of this layer's matrices."""
        return any(map(self._is_finished, self.runner.by_layer[index]))

    def source_layer(self, index: int, experts_apart: bool = False) -> AbstractContextManager[Layer]:
        """Load a layer with the source's weights, even where `reader` would take finished matrices from the output."""
        return self.runner.layer(index, WeightReader(self.reader.origin), self.work, experts_apart, prefetch_step=None)

    def next_states(self, name: str) -> Activations:
        """Allocate hidden states for the next layer, in a file from which a stopped run can resume."""
        return self.work.new_activations(self.runner.layout.state_size, self.state.next_states(name))

    def input_groups(self, layer: Layer, states: Activations, with_finished: bool = False) -> list[list[Weight] | None]:
        """Return the weights to round, in calling order and grouped by their input. None stands for the experts.

        `with_finished` adds the weights that an earlier run has finished, unless the layer has nothing left to round.
        """
        in_layer = self.runner.by_layer[layer.index]
        wanted = list(filter(self.rounder.wants, in_layer))
        weights = [
            weight
            for weight in in_layer
            if weight in wanted or (with_finished and wanted and self._is_finished(weight))
        ]
        groups = group_by_input(layer, [weight for weight in weights if weight.id in layer.linears], states.probe())
        called = {weight.id for group in groups for weight in group or layer.stacks}
        for weight in wanted:
            if weight.id not in called:
                self.rounder.note(weight, NOT_A_MODULE)
        return groups

    def _is_finished(self, weight: Weight) -> bool:
        return any((weight.id, piece) in self.reader.replaced for piece in weight.pieces)

    def _round_head(self, states: Activations) -> None:
        """Collect the moments of the head's inputs, and round the head one block of rows at a time."""
        weight, head_inputs, device = self.runner.head, self.runner.load_head_inputs(self.reader), self.work.device
        moments = Moments.empty(weight.columns, self.rounder.method.needs_hessian, device)
        for batch in self.work.batches():
            moments.add(head_inputs(states[batch]))
        prepared: Prepared | None = None
        for _, block in self.reader.blocks(weight, _HEAD_BLOCK):
            rows = Matrices.of(weight, range(1), finite_tensor(block, weight)[None].to(device), torch.float32)
            prepared = self.rounder.prepare(rows, [moments]) if prepared is None else prepared
            self.rounder.round_prepared(rows, prepared)


@dataclass(frozen=True)
class _Schedule:
    """What is left to do. The steps are the layers, and then the head.

    - `to_round`: the steps that round a matrix of an unfinished shard.
    - `ready_after`: for each unfinished shard, the last step that rounds one of its matrices, or -1.
    - `written`: a reader for each matrix of a layer that is already in a finished shard.
    - `already_rounded`: the layers that are wholly in finished shards, and so are run but not rounded.
    """

    to_round: set[int]
    ready_after: dict[str, int]
    written: dict[Key, Callable[[], np.ndarray]]
    already_rounded: set[int]

    @staticmethod
    def of(runner: Runner, outlet: Outlet) -> _Schedule:
        weights = [*runner.by_layer, [runner.head]]
        steps = {weight.id: step for step, step_weights in enumerate(weights) for weight in step_weights}
        unwritten = outlet.unwritten()
        to_round = {steps[id] for id, _ in unwritten if id in steps}
        ready_after = {
            shard: max((steps.get(id, -1) for (id, _), _, _ in outlet.on_grid(shard)), default=-1)
            for shard in outlet.unfinished()
        }
        in_layers = {weight.id for step_weights in runner.by_layer for weight in step_weights}
        written: dict[Key, Callable[[], np.ndarray]] = {
            matrix: partial(_written_values, outlet, shard, placed, piece)
            for shard in outlet.finished
            for matrix, placed, piece in outlet.on_grid(shard)
            if matrix not in unwritten and placed.weight.id in in_layers
        }
        return _Schedule(to_round, ready_after, written, {steps[id] for id, _ in written} - to_round)

    @property
    def end(self) -> int:
        """The step after the last one that has something to round."""
        return max(self.to_round, default=-1) + 1


def _written_values(outlet: Outlet, shard: str, placed: PlacedWeight, piece: int) -> np.ndarray:
    """Dequantize a finished matrix exactly as calibration does. A codec's `decode` can differ in the last bit."""
    packed = outlet.read(shard, placed, piece)
    codes, scales, biases = map(torch.from_numpy, cast(GridCodec, placed.codec).to_grid(packed))
    return Rounded(codes.view(*scales.shape, -1), scales[..., None], biases[..., None]).values().numpy()


def _report_pace(session: Session, seconds: float, layers_left: int) -> None:
    """Say how long the remaining layers will take, estimated from the first layer."""
    if seconds * layers_left < _SECONDS_WORTH_A_FORECAST:
        return
    session.progress.say(
        f"The first layer took {format_duration(seconds)}, so the other {layers_left} should take about "
        f"{format_duration(seconds * layers_left)}. Memory has peaked at {format_size(peak_memory(session.device))}"
    )


def _announce(progress: Progress, schedule: _Schedule, done: int, layers: int, outlet: Outlet) -> None:
    """Say where an earlier run is resumed, and warn if a run with a deadline cannot pause."""
    if done >= schedule.end:
        if done:
            progress.say("Using the finished calibration of an earlier run")
        return
    if done:
        place = f"layer {done + 1} of {layers}" if done < layers else "the head"
        progress.say(f"An earlier calibration was stopped: resuming at {place}")
    if rerun := sum(step >= done for step in schedule.already_rounded):
        progress.say(f"Finished shards hold {rerun} of {layers} layers, which are run but not rounded again")
    first_shard_step = min(step for step in schedule.ready_after.values() if step >= 0)
    if outlet.has_deadline and not outlet.finished and first_shard_step >= layers - 1:
        progress.warn(
            "This calibration cannot pause, because no shard is finished before its last layer. If it may take longer "
            "than `max_time`, give the model a smaller `shard_size`."
        )
