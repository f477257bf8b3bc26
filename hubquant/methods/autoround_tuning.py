"""AutoRound, or SignRound (Cheng et al., 2023, arXiv:2309.05516): learn the rounding by signed gradient descent.

Each weight gets a rounding offset V. Each group gets two factors, alpha for the top of its range and beta for the
bottom. With codes from 0 to `top`, a group's weights W become:

      scale = (alpha * high - beta * low) / top
      bias  = beta * low
      Q     = clip(round((W - bias) / scale + V), 0, top) * scale + bias

V, alpha and beta are tuned for one decoder layer at a time, so that its outputs match those of the source. Each step
moves them by the learning rate times the sign of the gradient, and the rate falls linearly to zero.

Where we differ from the paper:

- `low` and `high` come from imatrix's range search, and are not the group's minimum and maximum. So alpha and beta are
  not limited to 1. They move more slowly above 3 bits, and move together on a symmetric grid.
- The loss divides each token's squared error by the mean square of its target.
- The last step's result is kept, even if an earlier step had less loss.
- The gradients of V, alpha and beta are derived by hand from the gradient of Q, so autograd sees an ordinary layer.
- On a grid with uneven levels, such as NVFP4's, V is measured in levels.
"""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from hubquant.calibration.grids import Grids, Rounded
from hubquant.calibration.layer import Layer
from hubquant.calibration.loop import Calibration
from hubquant.calibration.method import MethodSettings
from hubquant.calibration.moments import importance_of
from hubquant.calibration.rounder import Selection
from hubquant.calibration.routing import run_layer
from hubquant.calibration.workspace import Activations, Workspace, chunk_ranges

# The rate is about 1 / iters. This cap keeps a short run from taking large steps, which would be mostly noise.
_MAX_LEARNING_RATE = 0.02


class Tunable:
    """The learned V, alpha and beta of a stack of matrices. Tuning begins at the ranges of `start`.

    The matrices are those with these `numbers` in a module's `parameter`.
    """

    def __init__(self, parameter: Tensor, numbers: Sequence[int], W: Tensor, start: Rounded, grids: Grids):
        self.parameter, self.grids, self.grid, self.shape = parameter, grids, grids.on_device, W.shape[1:]
        is_consecutive = numbers[-1] - numbers[0] == len(numbers) - 1  # A slice avoids a copy.
        self.index = slice(numbers[0], numbers[-1] + 1) if is_consecutive else torch.tensor(numbers, device=W.device)
        self.steps = self.grid.top if self.grid.levels is None else len(self.grid.levels) - 1
        self.W = W.view(start.codes.shape)
        self.low_high = torch.stack([start.biases, start.biases + self.grid.top * start.scales])
        self.beta_alpha = torch.ones_like(self.low_high)
        self.V = torch.zeros_like(self.W)
        self._update_ranges()

    def rounded(self) -> Rounded:
        """Quantize W with the current V, alpha and beta."""
        steps = self._in_steps(self._positions()).add_(self.V).round_().clamp_(0, self.steps)
        return Rounded(self._code_at(steps), self.scales, self.biases)

    def apply(self) -> None:
        """Replace the running layer's weights by the quantized values Q."""
        self.parameter.data.view(-1, *self.shape)[self.index] = self.rounded().values().to(self.parameter.dtype)

    def step(self, learning_rate: float) -> None:
        """Take one step of signed descent. The gradient passes straight through rounding, but not through clipping."""
        if self.parameter.grad is None:  # A module that only selects, such as an indexer, has no gradient.
            return
        gradient = self.parameter.grad.view(-1, *self.shape)[self.index].float().view(self.W.shape)
        positions = self._positions()
        nearest = (self._in_steps(positions) + self.V).round_()
        clamped = nearest.clamp(0, self.steps)
        unclipped_gradient, codes = nearest.eq_(clamped).mul_(gradient), self._code_at(clamped)
        # Each `by_x` is the loss's derivative by x, summed over a group. For `by_scale`, x is high - low.
        terms = codes.mul_(gradient).addcmul_(unclipped_gradient, positions, value=-1)
        by_scale = terms.sum(-1, keepdim=True) / self.grid.top
        by_bias = gradient.sum(-1, keepdim=True) - unclipped_gradient.sum(-1, keepdim=True)
        by_beta_alpha = torch.stack([by_bias - by_scale, by_scale]) * self.low_high
        # On a finer grid, the same change of range would move a weight by more codes.
        range_rate = min(1, 8 / (self.steps + 1)) * learning_rate
        if self.grid.zero is not None:  # A symmetric range has only one degree of freedom.
            by_beta_alpha = by_beta_alpha.sum(0)
        self.beta_alpha.add_(by_beta_alpha.sign(), alpha=-range_rate)
        self.V.addcmul_(unclipped_gradient.sign_(), self.scales.sign(), value=-learning_rate)
        self._update_ranges()

    def _update_ranges(self) -> None:
        """Compute the scales and biases from alpha and beta, rounded as the output stores them."""
        low, high = self.low_high * self.beta_alpha
        self.scales = self.grid.stored_scales((high - low) / self.grid.top)
        self.biases = self.grid.stored_biases(low, self.scales)

    def _positions(self) -> Tensor:
        return (self.W - self.biases).div_(self.scales)

    def _in_steps(self, positions: Tensor) -> Tensor:
        """Convert positions to a scale on which neighbouring levels are 1 apart."""
        if (levels := self.grid.levels) is None:
            return positions
        below = torch.bucketize(positions.contiguous(), levels[1:-1])
        return below + (positions - levels[below]) / levels.diff()[below]

    def _code_at(self, steps: Tensor) -> Tensor:
        return steps if self.grid.levels is None else self.grid.levels[steps.long()]


def tune_layer(
    calibration: Calibration, index: int, inputs: Activations, source_inputs: Activations, settings: MethodSettings
) -> list[Activations]:
    """Tune and round one layer. Return the rounded layer's outputs and the source's outputs."""
    runner, work, rounder = calibration.runner, calibration.work, calibration.rounder
    targets, is_partly_finished = calibration.next_states("exact"), calibration.has_finished_matrices(index)
    if is_partly_finished:
        with calibration.source_layer(index) as layer:
            run_layer(layer, work, source_inputs, targets)
    with runner.layer(index, calibration.reader, work) as layer:
        tunables: list[tuple[Selection, Tunable]] = []
        observed = calibration.observe_diagonals(layer, source_inputs, into=None if is_partly_finished else targets)
        for all_pieces, moments in observed:
            parameter = layer.linears[all_pieces.weight.id].get_parameter("weight")
            for pieces in chunk_ranges(len(moments), work.batching.experts):
                matrices = all_pieces.part(pieces)
                usable = rounder.usable_moments(matrices, moments[pieces.start : pieces.stop])
                rounder.rtn(matrices, skip=usable)
                if usable:
                    selection = Selection(matrices, list(usable))
                    importance = importance_of(list(usable.values()))
                    weights = selection.weights(copy=True)
                    grids = rounder.grids(selection).for_matrices(weights, importance)
                    start = grids.search(weights, importance)
                    tunables.append((selection, Tunable(parameter, selection.pieces, weights, start, grids)))
        if tunables:
            tune(layer, work, [tunable for _, tunable in tunables], inputs, targets, settings)
        for selection, tunable in tunables:
            rounder.keep(selection, tunable.grids, tunable.rounded())
        return [run_layer(layer, work, inputs, calibration.next_states("rounded")), targets]


def tune(
    layer: Layer,
    work: Workspace,
    tunables: Sequence[Tunable],
    inputs: Activations,
    targets: Activations,
    settings: MethodSettings,
) -> None:
    """Run the descent, so that the layer maps `inputs` closer to `targets`."""
    rng = Random(layer.index)
    per_step = min(inputs.count, settings.batch_size * settings.accumulation)
    unused_samples: list[int] = []
    for tunable in tunables:
        tunable.parameter.requires_grad_(True)
    for step in range(settings.iters):
        for tunable in tunables:
            tunable.apply()
        if len(unused_samples) < per_step:
            unused_samples = rng.sample(range(inputs.count), inputs.count)
        samples, unused_samples = unused_samples[:per_step], unused_samples[per_step:]
        for batch in (samples[chunk.start : chunk.stop] for chunk in chunk_ranges(per_step, work.batching.samples)):
            target, output = (
                targets[batch][..., : layer.hidden_size].float(),
                layer(inputs[batch])[..., : layer.hidden_size],
            )
            # This is the gradient of the squared error relative to each token's size, as the next norm sees it.
            # Otherwise only the few tokens with very large activations would count.
            gradient = (output.detach() - target).div_(target.square().mean(-1, keepdim=True).add_(1e-12))
            if output.requires_grad:  # Modules that only select, such as indexers, give no gradient.
                output.backward(gradient.to(output.dtype))
        # The rates sum to 0.5 at most, which keeps V within [-0.5, 0.5] without clipping.
        learning_rate = (1 - step / settings.iters) * min(1 / (settings.iters + 1), _MAX_LEARNING_RATE)
        for tunable in tunables:
            tunable.step(learning_rate)
        layer.module.zero_grad()
