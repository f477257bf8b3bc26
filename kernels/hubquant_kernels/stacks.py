"""The search for scales and GPTQ's inner loop for a stack of matrices, in plain torch on any device.

This module does the work of search.h, groups.h and sweep.h in native/, with one code path for all grids. A weight is
always code * scale + bias. Grids differ only in which codes exist, and in how scales and biases are stored. No
function here synchronizes with the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

_EXPONENT_MASK = 0x7F800000  # The exponent bits of a float32.
# How many steps a trial moves the low and the high end of the range inwards.
_BIASED_MOVES = (
    *((0, 0), (-0.25, 0.15), (0.15, -0.25), (0.3, 0.3), (0, 0.5), (0.5, 0), (0.6, 0.6)),
    *((0.25, 0.85), (0.85, 0.25), (-0.1, 1.2), (1.2, -0.1), (0.55, 1.5), (1.5, 0.55), (1.05, 1.05)),
)
# How many steps below the lowest code, or above the highest, a trial puts the weight of the largest magnitude.
_BELOW, _ABOVE = (0, -0.5, -0.25, 0.25, 0.5, 0.8, 1.15, 1.6, 2.2), (-0.2, 0.15, 0.5, 0.9, 1.5)


class ScaleFormat(NamedTuple):
    """The number format of a stored scale or bias.

    A stored value is a super-scale times a factor from `least` to `most`. The factor has `mantissa_bits` bits of
    mantissa, and is a multiple of `gap`. The factor's magnitude is at least `floor`.
    """

    mantissa_bits: int
    gap: float
    floor: float = 0.0
    least: float = -inf
    most: float = inf

    def __call__(self, values: Tensor, super_scales: Tensor) -> Tensor:
        """Round values to the nearest ones that the format can store."""
        multiples = values / super_scales
        if self.floor:
            multiples = multiples.abs().clamp_(min=self.floor).copysign_(multiples)
        powers_of_two = (multiples.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)
        gaps = (powers_of_two * 2.0**-self.mantissa_bits).clamp_(min=self.gap)
        return (multiples / gaps).round_().mul_(gaps).clamp_(self.least, self.most).mul_(super_scales)


@dataclass(frozen=True)
class StackGrid:
    """The grid of every matrix in a stack.

    The codes go from 0 to `top`, or are only the `levels`. If `zero` is set, that code stands for 0, which fixes the
    bias. `super_scales` and `super_biases` broadcast to (matrices, rows, groups, 1), and are 1 if the type has none.

    Each row of `trials` is a candidate grid: the positions, counted in codes, of a group's minimum and maximum. If
    `zero` is set, both numbers are the position of the weight of the largest magnitude.
    """

    top: int
    zero: int | None
    levels: Tensor | None
    trials: Tensor
    scale_format: ScaleFormat
    bias_format: ScaleFormat
    super_scales: Tensor
    super_biases: Tensor

    def nearest(self, positions: Tensor) -> Tensor:
        """Return the nearest code to each position, where a position is (weight - bias) / scale."""
        if self.levels is None:
            return positions.round().clamp_(0, self.top)
        return self.levels[torch.bucketize(positions.contiguous(), (self.levels[1:] + self.levels[:-1]) / 2)]

    def stored_scales(self, scales: Tensor) -> Tensor:
        """Round scales to the values that can be stored."""
        return self.scale_format(scales, self.super_scales)

    def stored_biases(self, biases: Tensor, stored_scales: Tensor) -> Tensor:
        """Round biases to the values that can be stored. With a `zero`, the biases follow from the scales instead."""
        return self.bias_format(biases, self.super_biases) if self.zero is None else -self.zero * stored_scales


def usual_trials(top: int, zero: int | None, steps: int) -> list[tuple[float, float]]:
    """Return the default `StackGrid.trials` for a grid with this many steps. The first trial is round-to-nearest."""
    # With few steps, each step is a large part of the range, so the trials move less.
    reach = (0.65 if steps < 4 else 0.9 if steps < 8 else 1.1) * top / steps
    if zero is None:
        return [(-reach * up, top + reach * down) for up, down in _BIASED_MOVES]
    positions: Sequence[float] = [*(-reach * move for move in _BELOW), *(top + reach * move for move in _ABOVE)]
    return [(position, position) for position in positions]


def search(weights: Tensor, importance: Tensor, grid: StackGrid) -> tuple[Tensor, Tensor]:
    """Return the scales and biases with the least squared error, where each column counts by its importance.

    `weights` is float32 (matrices, rows, groups, group size), and `importance` is (matrices, groups, group size). Each
    trial gives codes. The scale and bias are refitted to those codes by least squares, and are judged as stored.
    """
    shares = importance_shares(importance)[:, None]
    low, high = weights.amin(-1, keepdim=True), weights.amax(-1, keepdim=True)
    if grid.zero is None and grid.bias_format.most <= 0:
        low = low.clamp(max=0)
    peak = torch.where(-low > high, low, high)
    mean = (shares * weights).sum(-1, keepdim=True) if grid.zero is None else torch.zeros_like(low)
    weighted_deviations = shares * (weights - mean)

    def trial_grid(trial: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scales and biases that put each group's extremes at the trial's positions."""
        if grid.zero is None:
            scales = (high - low) / (trial[1] - trial[0])
            return scales, low - trial[0] * scales
        scales = peak / (trial[0] - grid.zero)
        scales = scales.abs() if grid.scale_format.least >= 0 else scales
        return scales, -grid.zero * scales

    def with_error(scales: Tensor, biases: Tensor) -> Tensor:
        """Stack the scales, the biases and each group's weighted squared error."""
        residuals = grid.nearest((weights - biases) / scales).mul_(scales).add_(biases).sub_(weights)
        return torch.stack([scales, biases, residuals.square_().mul_(shares).sum(-1, keepdim=True)])

    def refit(scales: Tensor, biases: Tensor) -> Tensor:
        """Round on this grid, and fit the scales and biases to the codes by least squares."""
        codes = grid.nearest((weights - biases) / scales)
        centre = (shares * codes).sum(-1, keepdim=True) if grid.zero is None else grid.zero
        codes -= centre
        covariance = (weighted_deviations * codes).sum(-1, keepdim=True)
        fitted = covariance / codes.square_().mul_(shares).sum(-1, keepdim=True)
        # A fit far from its trial has seen too few distinct codes to be trusted. This also rejects NaN.
        scales = grid.stored_scales(torch.where((fitted / scales - 1).abs() < 0.5, fitted, scales))
        return with_error(scales, grid.stored_biases(mean - scales * centre, scales))

    scales, biases = trial_grid(grid.trials[0])
    scales = grid.stored_scales(scales)
    best = with_error(scales, grid.stored_biases(biases, scales))
    for trial in (*grid.trials, None):  # The last trial starts from the best grid so far.
        candidate = refit(best[0], best[1]) if trial is None else refit(*trial_grid(trial))
        best = torch.where(candidate[2] < best[2], candidate, best)
    return best[0], best[1]


def sweep_group(
    weights: Tensor, lazy_update: Tensor, feedback: Tensor, scales: Tensor, biases: Tensor, grid: StackGrid
) -> tuple[Tensor, Tensor]:
    """Run GPTQ's inner loop over one group of columns, and return the codes and the errors W - Q.

    The arguments are those of `cpu.sweep_group`, which has the formula, with the matrices as a first axis. `targets`
    holds the paper's updated W, minus the bias (Frantar et al., 2022, arXiv:2210.17323, Algorithm 1).
    """
    errors, codes = weights - biases[:, None], torch.empty_like(weights, dtype=torch.uint8)
    targets = errors + lazy_update
    for j in range(weights.shape[1]):
        codes[:, j] = nearest = grid.nearest(targets[:, j] / scales)
        errors[:, j].addcmul_(nearest, scales, value=-1)
        targets[:, j + 1 :].addcmul_(feedback[:, j + 1 :, j, None], errors[:, j, None])
    return codes, errors


def importance_shares(importance: Tensor) -> Tensor:
    """Return each column's share of its group's importance. If a group's importance is all 0, the shares are equal."""
    peaks = importance.amax(-1, keepdim=True)
    shares = torch.where(peaks > 0, importance / peaks, 1.0)
    return shares / shares.sum(-1, keepdim=True)
