"""Takes a model through a calibrated method, layer by layer. Each layer sees the quantized layers before it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from hubquant.calibration.activations import Activations
from hubquant.calibration.autoround import Tunable, tune
from hubquant.calibration.checkpoint import Checkpoint
from hubquant.calibration.gptq import Factor, factorize, sweep
from hubquant.calibration.grid import Grid, Rounded
from hubquant.calibration.reading import Reader, as_tensor
from hubquant.calibration.runner import Layer, Runner
from hubquant.calibration.shortcuts import find_blocks
from hubquant.calibration.statistics import Moments, observe, stages
from hubquant.errors import not_finite
from hubquant.values.method import HESSIAN_BYTES, Method
from hubquant.values.plan import Schemes, Weight

_HEAD_BLOCK = 1 << 23  # Weights. The head's rows are independent, so it is rounded in blocks.


@dataclass(frozen=True)
class Calibration:
    runner: Runner
    reader: Reader
    schemes: Schemes
    symmetric: bool
    method: Method
    tokens: torch.Tensor
    checkpoint: Checkpoint
    spares: dict[object, Activations] = field(default_factory=dict)

    def run(self, advance: Callable[[int], None]) -> None:
        """Takes the steps that the checkpoint lacks."""
        runner, checkpoint = self.runner, self.checkpoint
        states = [runner.states(file, self.tokens) for file in checkpoint.states]
        states = states or [runner.inputs(checkpoint.folder, self.tokens, self.reader)]
        for index in range(checkpoint.done, len(runner.layers)):
            with runner.layer(index, self.reader) as layer:
                states = self._layer(layer, states[0], states[-1])
            checkpoint.finish_step([each.place for each in states])
            advance(1)
        if self._is_rounded(runner.head):
            self._head(states[0])
        checkpoint.finish_step([])

    def _layer(self, layer: Layer, states: Activations, exact: Activations) -> list[Activations]:
        """The rounded layer's outputs. AutoRound also follows those of the float model, whose inputs are `exact`."""
        packed = [weight for weight in self.runner.by_layer[layer.index] if self._is_rounded(weight)]
        self.checkpoint.events["Rounded plainly, because the running model does not have them as modules"] += [
            weight.label for weight in packed if weight.id not in layer.linears
        ]
        groups = stages(layer, [weight for weight in packed if weight.id in layer.linears], _sample(states))
        outputs = self.runner.states(self.checkpoint.next_states("rounded"), self.tokens)
        if self.method.name == "gptq":
            self._gptq(layer, groups, states, outputs)
            return [outputs]
        if self.method.name == "imatrix":
            self._search(layer, groups, states)
            return [layer.advance(states, outputs)]
        targets = self.runner.states(self.checkpoint.next_states("exact"), self.tokens)
        if tunables := self._search(layer, groups, exact, targets):
            tune(layer, [tunable for _, _, tunable in tunables], states, targets, self.method)
        for weight, piece, tunable in tunables:
            self._keep(layer, weight, piece, tunable.rounded())
        return [layer.advance(states, outputs), targets]

    def _search(
        self, layer: Layer, groups: list[list[Weight]], states: Activations, targets: Activations | None = None
    ) -> list[tuple[Weight, int, Tunable]]:
        """`imatrix`. With `targets`, which get the float layer's outputs, it only finds where AutoRound starts."""
        watched = [(group[0], range(len(group[0].pieces))) for group in groups]
        tunables = []
        for group, found in zip(groups, observe(layer, watched, states, full=False, into=targets), strict=True):
            for weight in group:
                for piece, moments in enumerate(found):
                    matrix, grid = self._matrix(layer, weight, piece), self._grid(weight)
                    if not self._is_informed(weight, piece, moments, states):
                        self._keep(layer, weight, piece, grid.plain(matrix))
                    elif targets:
                        start = grid.search(matrix, moments.importance)
                        tunables.append((weight, piece, Tunable(layer.linears[weight.id][piece], matrix, start, grid)))
                    else:
                        self._keep(layer, weight, piece, grid.search(matrix, moments.importance))
        return tunables

    def _gptq(self, layer: Layer, groups: list[list[Weight]], states: Activations, outputs: Activations) -> None:
        """In true sequential order: each group's inputs are taken after the groups before it were rounded."""
        blocks = find_blocks(layer, _sample(states))
        with ExitStack() as finished:
            for group in groups:
                if not (block := blocks.get(layer.linears[group[0].id][0])):
                    self._gptq_group(layer, group, states)
                    continue
                inputs = self._spare("inputs", group[0].columns)
                with block.recording(inputs):
                    self._gptq_group(layer, group, states)
                results = outputs if group is groups[-1] else self._spare([*blocks.values()].index(block))
                finished.enter_context(block.replaced(inputs, results))
            layer.advance(states, outputs)

    def _gptq_group(self, layer: Layer, group: list[Weight], states: Activations) -> None:
        count, step = len(group[0].pieces), max(1, HESSIAN_BYTES // (4 * group[0].columns ** 2))
        for pieces in (range(start, min(start + step, count)) for start in range(0, count, step)):
            (found,) = observe(layer, [(group[0], pieces)], states, full=True)
            factors: dict[int, dict[int, Factor | None]] = {}  # The order of columns depends on the group size.
            for weight in group:
                grid = self._grid(weight)
                if grid.group not in factors:
                    each = zip(pieces, found, strict=True)
                    factors[grid.group] = {p: self._factor(weight, p, moments, states) for p, moments in each}
                for piece, factor in factors[grid.group].items():
                    matrix = self._matrix(layer, weight, piece)
                    self._keep(layer, weight, piece, sweep(matrix, factor, grid) if factor else grid.plain(matrix))

    def _head(self, states: Activations) -> None:
        weight, grid = self.runner.head, self._grid(self.runner.head)
        norm = self.runner.load_norm(self.reader)
        full = self.method.name != "imatrix"
        moments = Moments.empty(weight.columns, full, states.device)
        for batch in states.batches():
            moments.add(norm(states[batch]))
        informed = self._is_informed(weight, 0, moments, states)
        factor = self._factor(weight, 0, moments, states) if full and informed else None
        for _, block in self.reader.blocks(weight, _HEAD_BLOCK):
            rows = as_tensor(block).to(states.device)
            if not rows.isfinite().all():
                raise not_finite(weight.pieces[0].tensor)
            if factor:
                rounded = sweep(rows, factor, grid)
            else:
                rounded = grid.search(rows, moments.importance) if informed else grid.plain(rows)
            self.checkpoint.store.add(weight, 0, grid.pack(rounded))

    def _is_informed(self, weight: Weight, piece: int, moments: Moments, states: Activations) -> bool:
        name = weight.label + f" (expert {piece})" * bool(weight.each)
        if moments.tokens < max(1, self.method.fewest_tokens * states.count * states.shape[0]):
            self._note(f"Rounded plainly, for seeing under {self.method.fewest_tokens:.1%} of the tokens", name)
            return False
        if not moments.sums.isfinite().all():
            self._note("Rounded plainly, because their inputs overflowed", name)
            return False
        if not moments.importance.all():
            self._note("Some input channels were dead, and kept their weights, in", name)
        self.checkpoint.calibrated.add(weight.id)
        return True

    def _factor(self, weight: Weight, piece: int, moments: Moments, states: Activations) -> Factor | None:
        if not self._is_informed(weight, piece, moments, states):
            return None
        factor = factorize(moments.hessian, moments.tokens, self._grid(weight).group, self.method)
        if not factor:
            self._note("Rounded plainly, because no damping mended their singular Hessian", weight.label)
        elif factor.damping > self.method.damping:
            self._note("Damping was raised for the singular Hessian of", weight.label)
        elif moments.tokens < weight.columns:
            self._note("Fewer tokens than inputs gave a singular Hessian, which damping mended, in", weight.label)
        return factor

    def _spare(self, purpose: object, width: int | None = None) -> Activations:
        """Shared by all layers, because writing a file again takes a fraction of the time of writing a new one."""
        if (purpose, width) not in self.spares:
            self.spares[purpose, width] = self.runner.states(self.checkpoint.folder, self.tokens, width)
        return self.spares[purpose, width]

    def _note(self, event: str, name: str) -> None:
        self.checkpoint.events[event].append(name)

    def _is_rounded(self, weight: Weight) -> bool:
        return weight.id in self.schemes and self.schemes[weight.id].mode == "affine"

    def _grid(self, weight: Weight) -> Grid:
        return Grid.of(weight, self.schemes[weight.id], self.symmetric)

    def _matrix(self, layer: Layer, weight: Weight, piece: int) -> torch.Tensor:
        rows = layer.values(weight, piece * weight.piece_rows, (piece + 1) * weight.piece_rows)
        return as_tensor(rows).to(self.runner.device)

    def _keep(self, layer: Layer, weight: Weight, piece: int, rounded: Rounded) -> None:
        layer.linears[weight.id][piece].get_parameter("weight").data.copy_(rounded.values())
        self.checkpoint.store.add(weight, piece, self._grid(weight).pack(rounded))


def _sample(states: Activations) -> torch.Tensor:
    """Enough to trace a layer with."""
    return states[[0]][:, :16]
