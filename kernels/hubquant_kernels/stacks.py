"""The range search and GPTQ's inner loop for a stack of matrices, in plain torch on any device.

They do the work of native/search.h, groups.h and sweep.h for every grid at once: a value is code x scale + bias, and
grids differ only in which codes exist and in how scales and biases are stored. Nothing here waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

_EXPONENT = 0x7F800000  # The bits of a float32.
# How many steps a trial moves the low and the high end of the range inwards.
_BIASED_MOVES = (
    *((0, 0), (-0.25, 0.15), (0.15, -0.25), (0.3, 0.3), (0, 0.5), (0.5, 0), (0.6, 0.6)),
    *((0.25, 0.85), (0.85, 0.25), (-0.1, 1.2), (1.2, -0.1), (0.55, 1.5), (1.5, 0.55), (1.05, 1.05)),
)
# How many steps beyond the lowest code a trial puts the largest weight, and how many beyond the highest.
_BELOW, _ABOVE = (0, -0.5, -0.25, 0.25, 0.5, 0.8, 1.15, 1.6, 2.2), (-0.2, 0.15, 0.5, 0.9, 1.5)


class Storing(NamedTuple):
    """How a scale or a bias is stored: as a unit times a number from `least` to `most`.

    That number has so many mantissa bits, and is a multiple of `gap`. A scale's is never nearer to 0 than `floor`.
    """

    mantissa_bits: int
    gap: float
    floor: float = 0.0
    least: float = -inf
    most: float = inf

    def __call__(self, numbers: Tensor, units: Tensor) -> Tensor:
        """The nearest numbers that can be stored."""
        own = numbers / units
        if self.floor:
            own = own.abs().clamp_(min=self.floor).copysign_(own)
        gaps = ((own.view(torch.int32) & _EXPONENT).view(torch.float32) * 2.0**-self.mantissa_bits).clamp_(min=self.gap)
        return (own / gaps).round_().mul_(gaps).clamp_(self.least, self.most).mul_(units)


@dataclass(frozen=True)
class StackGrid:
    """The codes go from 0 to `top`, or are only the `levels`. With a `zero`, that code is 0 and fixes the bias.

    The units broadcast to (matrices, rows, groups, 1). A row of `trials` has the places among the codes of a group's
    least and greatest weight or, with a `zero`, twice that of the weight of the largest magnitude.
    """

    top: int
    zero: int | None
    levels: Tensor | None
    trials: Tensor
    scale_storing: Storing
    bias_storing: Storing
    scale_units: Tensor
    bias_units: Tensor

    def nearest(self, positions: Tensor) -> Tensor:
        """The nearest code to each position, which is (value - bias) / scale."""
        if self.levels is None:
            return positions.round().clamp_(0, self.top)
        return self.levels[torch.bucketize(positions.contiguous(), (self.levels[1:] + self.levels[:-1]) / 2)]

    def stored_scales(self, scales: Tensor) -> Tensor:
        return self.scale_storing(scales, self.scale_units)

    def stored_biases(self, biases: Tensor, stored_scales: Tensor) -> Tensor:
        return self.bias_storing(biases, self.bias_units) if self.zero is None else -self.zero * stored_scales


def usual_trials(top: int, zero: int | None, steps: int) -> list[tuple[float, float]]:
    """The first is plain rounding. The fewer the steps, the more of the range each is worth."""
    reach = (0.65 if steps < 4 else 0.9 if steps < 8 else 1.1) * top / steps
    if zero is None:
        return [(-reach * up, top + reach * down) for up, down in _BIASED_MOVES]
    places: Sequence[float] = [*(-reach * move for move in _BELOW), *(top + reach * move for move in _ABOVE)]
    return [(place, place) for place in places]


def search(weights: Tensor, importance: Tensor, grid: StackGrid) -> tuple[Tensor, Tensor]:
    """The scales and biases with the least squared error, where each column counts by its importance.

    `weights` is float32 (matrices, rows, groups, group size), and `importance` is the same without the rows. Each trial
    gives codes, and the least-squares fit to those codes is judged as it would be stored.
    """
    shares = relative(importance)[:, None]
    low, high = weights.amin(-1, keepdim=True), weights.amax(-1, keepdim=True)
    if grid.zero is None and grid.bias_storing.most <= 0:
        low = low.clamp(max=0)
    peak = torch.where(-low > high, low, high)
    mean = (shares * weights).sum(-1, keepdim=True) if grid.zero is None else torch.zeros_like(low)
    pulls = shares * (weights - mean)

    def spanning(trial: Tensor) -> tuple[Tensor, Tensor]:
        if grid.zero is None:
            scales = (high - low) / (trial[1] - trial[0])
            return scales, low - trial[0] * scales
        scales = peak / (trial[0] - grid.zero)
        scales = scales.abs() if grid.scale_storing.least >= 0 else scales
        return scales, -grid.zero * scales

    def judged(scales: Tensor, biases: Tensor) -> Tensor:
        misses = grid.nearest((weights - biases) / scales).mul_(scales).add_(biases).sub_(weights)
        return torch.stack([scales, biases, misses.square_().mul_(shares).sum(-1, keepdim=True)])

    def refitted(scales: Tensor, biases: Tensor) -> Tensor:
        codes = grid.nearest((weights - biases) / scales)
        centre = (shares * codes).sum(-1, keepdim=True) if grid.zero is None else grid.zero
        codes -= centre
        fitted = (pulls * codes).sum(-1, keepdim=True) / codes.square_().mul_(shares).sum(-1, keepdim=True)
        # A fit far from its trial has seen too few distinct codes to be trusted. This also rejects NaN.
        scales = grid.stored_scales(torch.where((fitted / scales - 1).abs() < 0.5, fitted, scales))
        return judged(scales, grid.stored_biases(mean - scales * centre, scales))

    scales, biases = spanning(grid.trials[0])
    scales = grid.stored_scales(scales)
    best = judged(scales, grid.stored_biases(biases, scales))
    for trial in (*grid.trials, None):  # The last one starts from the best so far.
        found = refitted(best[0], best[1]) if trial is None else refitted(*spanning(trial))
        best = torch.where(found[2] < best[2], found, best)
    return best[0], best[1]


def sweep_group(
    weights: Tensor, carried: Tensor, feedback: Tensor, scales: Tensor, biases: Tensor, grid: StackGrid
) -> tuple[Tensor, Tensor]:
    """As `cpu.sweep_group`, with the matrices as a first axis of every argument."""
    errors, codes = weights - biases[:, None], torch.empty_like(weights, dtype=torch.uint8)
    targets = errors + carried
    for column in range(weights.shape[1]):
        codes[:, column] = nearest = grid.nearest(targets[:, column] / scales)
        errors[:, column].addcmul_(nearest, scales, value=-1)
        targets[:, column + 1 :].addcmul_(feedback[:, column + 1 :, column, None], errors[:, column, None])
    return codes, errors


def relative(importance: Tensor) -> Tensor:
    """Each column's share of its group's importance. The columns of a dead group count equally."""
    peaks = importance.amax(-1, keepdim=True)
    shares = torch.where(peaks > 0, importance / peaks, 1.0)
    return shares / shares.sum(-1, keepdim=True)
