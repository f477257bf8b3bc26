"""Takes a model through a calibrated method, layer by layer. Each layer sees the quantized layers before it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from hubquant.codecs.base import GridCodec
from hubquant.containers.base import PlacedWeight
from hubquant.errors import not_finite
from hubquant.methods.base import Method
from hubquant.methods.codes import CodeStore
from hubquant.methods.state import CalibrationState
from hubquant.model.weights import Piece, Weight
from hubquant.running.activations import Activations
from hubquant.running.grid import Grid, Rounded
from hubquant.running.reading import Reader, as_tensor
from hubquant.running.runner import Layer, Runner
from hubquant.running.session import Session
from hubquant.running.shortcuts import find_sublayers
from hubquant.running.sizes import HESSIAN_BYTES
from hubquant.running.statistics import Moments, observe, stages
from hubquant.sources.peaks import Peaks
from hubquant.text import some

_HEAD_BLOCK = 1 << 23  # Weights. The head's rows are independent, so it is rounded in blocks.


def calibrate(
    session: Session, windows: torch.Tensor, method: Method, contents: Iterable[PlacedWeight], folder: Path, key: object
) -> tuple[CodeStore | None, list[str]]:
    """The codes, unless nothing could be calibrated, and notes. Goes on from what a run of this `key` left."""
    rounded = (placed for placed in contents if isinstance(placed.codec, GridCodec) and not placed.repacked)
    on_grid = {(placed.weight.id, piece): placed for placed in rounded for piece in placed.weight.pieces}
    codecs = [(placed.weight.label, placed.codec) for placed in on_grid.values()]
    state = CalibrationState(folder, (key, codecs, method, windows.tolist(), session.runner.dtype, session.device))
    done, layers = state.done, len(session.runner.layers)
    if done > layers:
        session.progress.say("Using the finished calibration of an earlier run")
    else:
        if done:
            place = f"layer {done + 1} of {layers}" if done < layers else "the head"
            session.progress.say(f"An earlier calibration was stopped: resuming at {place}")
        source = session.source
        calibration = Calibration(session.runner, Reader(source), on_grid, Peaks(source), method, windows, state)
        with session.stage(
            f"Calibrating ({method.name})", method.estimate, session.runner, windows, done=done
        ) as advance:
            calibration.run(advance)
    notes = [f"{event}: {some(dict.fromkeys(names), 2)}." for event, names in state.events.items() if names]
    return state.store if state.calibrated else None, notes


@dataclass(frozen=True)
class Calibration:
    """One run. `on_grid` has each matrix that a method can round, by its weight's id and its piece."""

    runner: Runner
    reader: Reader
    on_grid: Mapping[tuple[str, Piece], PlacedWeight]
    peaks: Peaks
    method: Method
    tokens: torch.Tensor
    state: CalibrationState
    spares: dict[object, Activations] = field(default_factory=dict)

    def run(self, advance: Callable[[int], None]) -> None:
        """Takes the steps that the state lacks."""
        runner, state = self.runner, self.state
        states = [runner.states(file, self.tokens) for file in state.states]
        states = states or [runner.inputs(state.folder, self.tokens, self.reader)]
        for index in range(state.done, len(runner.layers)):
            placed = (self.on_grid[w.id, piece] for w in self._rounded(runner.by_layer[index]) for piece in w.pieces)
            self.peaks.scan(piece for each in placed for piece in each.peak_of)
            with runner.layer(index, self.reader) as layer:
                states = self.method.round_layer(self, layer, states)
            state.finish_step([each.place for each in states])
            advance(1)
        if self._rounded([runner.head]):
            self._round_head(states[0])
        state.finish_step([])

    def round_matrices(self, layer: Layer, states: Activations) -> Activations:
        """Gives each matrix of the layer to the method, and returns the rounded layer's outputs."""
        outputs = self.next_states("rounded")
        if self.method.needs_hessian:
            self._round_in_sequence(layer, states, outputs)
            return outputs
        for weight, piece, moments in self.observed(layer, states):
            self._round(layer, weight, piece, moments, self._prepared(weight, piece, moments))
        return layer.advance(states, outputs)

    def observed(
        self, layer: Layer, states: Activations, into: Activations | None = None
    ) -> Iterator[tuple[Weight, int, Moments]]:
        """Each matrix with the diagonal of its Hessian, from one pass. `into` gets the float layer's outputs."""
        groups = self._groups(layer, states)
        watched = [(group[0], range(len(group[0].pieces))) for group in groups]
        for group, found in zip(groups, observe(layer, watched, states, full=False, into=into), strict=True):
            yield from ((weight, piece, moments) for weight in group for piece, moments in enumerate(found))

    def is_informed(self, weight: Weight, piece: int, moments: Moments) -> bool:
        """Whether the text says enough about the matrix. If not, that is noted, and it must be rounded plainly."""
        name, share = (
            f"{weight.label} (expert {piece})" if len(weight.shape) == 3 else weight.label,
            self.method.settings.fewest_tokens,
        )
        if moments.tokens < max(1, share * self.tokens.numel()):
            self._note(name, f"Rounded plainly, for seeing under {share:.1%} of the tokens")
            return False
        if not moments.sums.isfinite().all():
            self._note(name, "Rounded plainly, because their inputs overflowed")
            return False
        if not moments.importance.all():
            self._note(name, "Some input channels were dead, and kept their weights, in")
        self.state.calibrated.add(weight.id)
        return True

    def grid(self, weight: Weight, piece: int) -> Grid:
        return Grid(cast(GridCodec, self.peaks.codec_for(self.on_grid[weight.id, weight.pieces[piece]])))

    def matrix(self, layer: Layer, weight: Weight, piece: int) -> torch.Tensor:
        """The source's own values, in float32."""
        rows = layer.values(weight, piece * weight.piece_rows, (piece + 1) * weight.piece_rows)
        return as_tensor(rows).to(self.runner.device)

    def keep(self, layer: Layer, weight: Weight, piece: int, grid: Grid, rounded: Rounded) -> None:
        """Stores a matrix's codes, and gives the running layer their values."""
        layer.linears[weight.id][piece].get_parameter("weight").data.copy_(rounded.values())
        self.state.store.add(weight, piece, grid.pack(rounded))

    def next_states(self, name: str) -> Activations:
        """Room for hidden states that the next layer needs, and so outlive a stopped run."""
        return self.runner.states(self.state.next_states(name), self.tokens)

    def _groups(self, layer: Layer, states: Activations) -> list[list[Weight]]:
        """The layer's weights that are to be rounded, grouped where they have the same inputs."""
        weights = self._rounded(self.runner.by_layer[layer.index])
        groups = stages(layer, [weight for weight in weights if weight.id in layer.linears], _sample(states))
        called = {weight.id for group in groups for weight in group}
        self.state.events["Rounded plainly, because the running model does not have them as modules"] += [
            weight.label for weight in weights if weight.id not in called
        ]
        return groups

    def _round_in_sequence(self, layer: Layer, states: Activations, outputs: Activations) -> None:
        """Rounds in true sequential order: each group's inputs come from the rounded groups before it."""
        groups, sublayers = self._groups(layer, states), find_sublayers(layer, _sample(states))
        with ExitStack() as finished:
            for group in groups:
                if not (sublayer := sublayers.get(layer.linears[group[0].id][0])):
                    self._round_group(layer, group, states)
                    continue
                inputs = self._spare("inputs", group[0].columns)
                with sublayer.recording(inputs):
                    self._round_group(layer, group, states)
                results = outputs if group is groups[-1] else self._spare([*sublayers.values()].index(sublayer))
                finished.enter_context(sublayer.replaced(inputs, results))
            layer.advance(states, outputs)

    def _round_group(self, layer: Layer, group: list[Weight], states: Activations) -> None:
        count, step = len(group[0].pieces), max(1, HESSIAN_BYTES // (4 * group[0].columns ** 2))
        for pieces in (range(start, min(start + step, count)) for start in range(0, count, step)):
            (found,) = observe(layer, [(group[0], pieces)], states, full=True)
            prepared: dict[int, list[Any]] = {}  # By group size, on which GPTQ's order of columns depends.
            for weight in group:
                if (size := self.grid(weight, 0).group) not in prepared:
                    prepared[size] = [self._prepared(weight, *each) for each in zip(pieces, found, strict=True)]
                for piece, moments, inputs in zip(pieces, found, prepared[size], strict=True):
                    self._round(layer, weight, piece, moments, inputs)

    def _round(self, layer: Layer, weight: Weight, piece: int, moments: Moments, inputs: Any) -> None:
        rows = self.matrix(layer, weight, piece)
        self.keep(layer, weight, piece, *self._rounding(rows, moments, inputs, self.grid(weight, piece)))

    def _round_head(self, states: Activations) -> None:
        weight, head_inputs = self.runner.head, self.runner.load_head_inputs(self.reader)
        moments = Moments.empty(weight.columns, self.method.needs_hessian, states.device)
        for batch in states.batches():
            moments.add(head_inputs(states[batch]))
        inputs, grid = self._prepared(weight, 0, moments), self.grid(weight, 0)
        for _, block in self.reader.blocks(weight, _HEAD_BLOCK):
            rows = as_tensor(block).to(states.device)
            if not rows.isfinite().all():
                raise not_finite(weight.pieces[0].tensor)
            own, rounded = self._rounding(rows, moments, inputs, grid)
            self.state.store.add(weight, 0, own.pack(rounded))

    def _prepared(self, weight: Weight, piece: int, moments: Moments) -> Any:
        if not self.is_informed(weight, piece, moments):
            return None
        return self.method.prepare(moments, self.grid(weight, piece).group, partial(self._note, weight.label))

    def _rounding(self, rows: torch.Tensor, moments: Moments, inputs: Any, grid: Grid) -> tuple[Grid, Rounded]:
        """The grid of these very rows, and their codes on it."""
        grid = grid.for_matrix(rows, None if inputs is None else moments.importance)
        return grid, grid.plain(rows) if inputs is None else self.method.round_matrix(rows, inputs, grid)

    def _rounded(self, weights: Iterable[Weight]) -> list[Weight]:
        return [weight for weight in weights if (weight.id, weight.pieces[0]) in self.on_grid]

    def _spare(self, purpose: object, width: int | None = None) -> Activations:
        """A scratch file that all layers reuse, because overwriting a file is much faster than making one."""
        if (purpose, width) not in self.spares:
            self.spares[purpose, width] = self.runner.states(self.state.folder, self.tokens, width)
        return self.spares[purpose, width]

    def _note(self, name: str, event: str) -> None:
        self.state.events[event].append(name)


def _sample(states: Activations) -> torch.Tensor:
    """A few tokens' hidden states, which are enough to trace a layer."""
    return states[[0]][:, :16]
