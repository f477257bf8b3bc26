"""AutoRound: learn each weight's rounding and each group's range, to match the float model's layer output."""

from collections.abc import Sequence
from random import Random

import torch
from torch import nn

from hubquant.methods.calibration import Calibration
from hubquant.methods.settings import MethodSettings
from hubquant.running.activations import Activations
from hubquant.running.grid import Grid, Rounded
from hubquant.running.runner import Layer

_FASTEST_RATE = 0.02  # A short run must not make up for its few steps with large ones: they would be mostly noise.


class Tunable:
    """One matrix. It starts from a searched range, and learns a rounding offset and a stretch for each end."""

    def __init__(self, linear: nn.Module, weights: torch.Tensor, start: Rounded, grid: Grid) -> None:
        self.parameter: torch.Tensor = linear.get_parameter("weight")
        self.grid, self.weights = grid, weights.view(start.codes.shape)
        self.ends = torch.stack([start.biases, start.biases + grid.top * start.scales])
        self.stretch = torch.ones_like(self.ends)
        self.offsets = torch.zeros_like(self.weights)
        self.fallback = start.scales

    def _position(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each weight's place on the grid, and the grid's scales and biases."""
        (low, high), codec = self.ends * self.stretch, self.grid.codec
        scales = self.grid.stored((high - low) / self.grid.top)
        scales = torch.where((scales == 0) | scales.isinf(), self.fallback, scales)
        biases = -codec.zero * scales if codec.is_symmetric else self.grid.stored(low, are_biases=True)
        return (self.weights - biases).div_(scales), scales, biases

    def rounded(self) -> Rounded:
        position, scales, biases = self._position()
        steps = self.grid.in_steps(position).add_(self.offsets).round_().clamp_(0, self.grid.steps)
        return Rounded(self.grid.code_at(steps), scales, biases)

    def step(self, rate: float) -> None:
        """Descend by the gradient's sign. The gradient passes straight through rounding, but not through clamping."""
        if self.parameter.grad is None:  # An expert that got no token.
            return
        gradient, self.parameter.grad = self.parameter.grad.view(self.weights.shape).float(), None
        position, scales, _ = self._position()
        nearest = (self.grid.in_steps(position) + self.offsets).round_()
        clamped = nearest.clamp(0, self.grid.steps)
        inside, codes = nearest.eq_(clamped).mul_(gradient), self.grid.code_at(clamped)
        by_scale = codes.mul_(gradient).addcmul_(inside, position, value=-1).sum(-1, keepdim=True) / self.grid.top
        by_bias = gradient.sum(-1, keepdim=True) - inside.sum(-1, keepdim=True)
        by_stretch = torch.stack([by_bias - by_scale, by_scale]) * self.ends
        # On a finer grid, the same stretch would move a weight by more steps.
        self.stretch -= (
            min(1, 8 / (self.grid.steps + 1))
            * rate
            * (by_stretch.sum(0) if self.grid.codec.is_symmetric else by_stretch).sign()
        )
        self.offsets.addcmul_(inside.sign_(), scales.sign(), value=-rate)


def tune_layer(
    calibration: Calibration, layer: Layer, inputs: Activations, exact: Activations, settings: MethodSettings
) -> list[Activations]:
    """Returns the rounded layer's outputs, and those of the float model, whose inputs are `exact`."""
    targets, tunables = calibration.next_states("exact"), []
    for weight, piece, moments in calibration.observed(layer, exact, into=targets):
        matrix, grid = calibration.matrix(layer, weight, piece), calibration.grid(weight, piece)
        if calibration.is_informed(weight, piece, moments):
            grid = grid.for_matrix(matrix, moments.importance)
            start = grid.search(matrix, moments.importance)
            tunables.append((weight, piece, Tunable(layer.linears[weight.id][piece], matrix, start, grid)))
        else:
            grid = grid.for_matrix(matrix, None)
            calibration.keep(layer, weight, piece, grid, grid.plain(matrix))
    if tunables:
        tune(layer, [tunable for _, _, tunable in tunables], inputs, targets, settings)
    for weight, piece, tunable in tunables:
        calibration.keep(layer, weight, piece, tunable.grid, tunable.rounded())
    return [layer.advance(inputs, calibration.next_states("rounded")), targets]


def tune(
    layer: Layer, matrices: Sequence[Tunable], inputs: Activations, targets: Activations, settings: MethodSettings
) -> None:
    chance = Random(layer.index)
    per_step = min(inputs.count, settings.batch_size * settings.accumulation)
    waiting: list[int] = []
    for matrix in matrices:
        matrix.parameter.requires_grad_(True)
    for step in range(settings.iters):
        for matrix in matrices:
            matrix.parameter.data.copy_(matrix.rounded().values())
        if len(waiting) < per_step:
            waiting = chance.sample(range(inputs.count), inputs.count)
        samples, waiting = waiting[:per_step], waiting[per_step:]
        for batch in inputs.batches(samples):
            target, output = targets[batch][..., : layer.hidden].float(), layer(inputs[batch])[..., : layer.hidden]
            # The squared error relative to each token's size, as the next norm will see it. Otherwise the few
            # tokens with huge activations would be all that counts.
            gradient = (output.detach() - target).div_(target.square().mean(-1, keepdim=True).add_(1e-12))
            output.backward(gradient.to(output.dtype))
        # The rates sum to a half at most, so no weight moves further than to its other neighbour on the grid.
        for matrix in matrices:
            matrix.step((1 - step / settings.iters) * min(1 / (settings.iters + 1), _FASTEST_RATE))
