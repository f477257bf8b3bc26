"""The two functions of stacks.py as one Triton kernel each, so that a group's trials and columns stay in registers.

Triton reads the annotations of its kernels, and knows only its own.
"""
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .stacks import StackGrid, Storing, relative

_TILE = 2048  # Weights that one program holds.
_LARGEST = 3e38  # Stands for infinity, which is no constant of Triton's.


def search(weights: Tensor, importance: Tensor, grid: StackGrid) -> tuple[Tensor, Tensor]:
    *shape, size = weights.shape
    scales, biases = weights.new_empty((2, *shape, 1))
    units = [each.expand_as(scales).contiguous() for each in (grid.scale_units, grid.bias_units)]
    tensors = weights.contiguous(), relative(importance).contiguous(), grid.trials, *units, _levels(grid)
    counts = scales.numel(), shape[1] * shape[2], shape[2]
    with torch.cuda.device_of(weights):
        _search[(triton.cdiv(scales.numel(), _TILE // size),)](
            *tensors, scales, biases, *counts, **search_constants(grid, size)
        )
    return scales, biases


def sweep_group(
    weights: Tensor, carried: Tensor, feedback: Tensor, scales: Tensor, biases: Tensor, grid: StackGrid
) -> tuple[Tensor, Tensor]:
    matrices, size, rows = weights.shape
    inputs = [each.contiguous() for each in (weights, carried, feedback.mT, scales, biases)]
    codes, errors = torch.empty_like(inputs[0], dtype=torch.uint8), torch.empty_like(inputs[0])
    with torch.cuda.device_of(weights):
        _sweep[triton.cdiv(rows, _TILE // size), matrices](
            *inputs, _levels(grid), codes, errors, rows, **sweep_constants(grid, size)
        )
    return codes, errors


def sweep_constants(grid: StackGrid, size: int) -> dict[str, object]:
    levels = 0 if grid.levels is None else len(grid.levels)
    return {"TOP": grid.top, "LEVELS": levels, "SIZE": size, "LANES": _TILE // size}


def search_constants(grid: StackGrid, size: int) -> dict[str, object]:
    return sweep_constants(grid, size) | {
        "ZERO": -1 if grid.zero is None else grid.zero,
        "TRIALS": len(grid.trials),
        "SCALES": _as_constants(grid.scale_storing),
        "BIASES": _as_constants(grid.bias_storing),
    }


def _as_constants(storing: Storing) -> tuple[float, ...]:
    least, most = max(storing.least, -_LARGEST), min(storing.most, _LARGEST)
    return 2.0**-storing.mantissa_bits, float(storing.gap), float(storing.floor), float(least), float(most)


def _levels(grid: StackGrid) -> Tensor:
    """A kernel needs a pointer even where it reads no levels."""
    return grid.trials if grid.levels is None else grid.levels


@triton.jit
def _nearest(positions, levels, TOP: tl.constexpr, LEVELS: tl.constexpr):
    if LEVELS == 0:
        codes = tl.floor(tl.minimum(tl.where(positions > 0, positions, 0.0), TOP) + 0.5)
    else:
        codes = tl.zeros_like(positions) + tl.load(levels)
        for index in tl.static_range(1, LEVELS):
            level = tl.load(levels + index)
            codes = tl.where(2 * positions > tl.load(levels + index - 1) + level, level, codes)
    return codes


@triton.jit
def _stored(numbers, units, STORING: tl.constexpr):
    """As `Storing`. Adding a half would round a number that already has all of float32's digits."""
    own = numbers / units
    size = tl.maximum(tl.abs(own), STORING[2])
    power = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    gaps = tl.maximum(power * STORING[0], STORING[1])
    whole = tl.floor(size / gaps)
    size = tl.where(size / gaps - whole < 0.5, whole, whole + 1) * gaps
    return tl.minimum(tl.maximum(tl.where(own < 0, -size, size), STORING[3]), STORING[4]) * units


@triton.jit
def _search(
    weights_at, shares_at, trials, scale_units_at, bias_units_at, levels, scales_at, biases_at,
    count, per_matrix, per_row,
    TOP: tl.constexpr, LEVELS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    ZERO: tl.constexpr, TRIALS: tl.constexpr, SCALES: tl.constexpr, BIASES: tl.constexpr,
):  # fmt: skip
    """Each lane has one group. Lanes beyond the last group repeat it."""
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    group, column = tl.minimum(lane, count - 1), tl.arange(0, SIZE)[None, :]
    weights = tl.load(weights_at + group[:, None] * SIZE + column)
    shares = tl.load(shares_at + (group // per_matrix * per_row + group % per_row)[:, None] * SIZE + column)
    scale_units, bias_units = tl.load(scale_units_at + group), tl.load(bias_units_at + group)
    low, high = tl.min(weights, 1), tl.max(weights, 1)
    mean = tl.zeros_like(low)
    if ZERO < 0:
        mean = tl.sum(shares * weights, 1)
        if BIASES[4] <= 0:
            low = tl.minimum(low, 0.0)
    peak, pulls = tl.where(-low > high, low, high), shares * (weights - mean[:, None])

    best_scales, best_biases, least = tl.zeros_like(low), tl.zeros_like(low), tl.zeros_like(low)
    for turn in range(TRIALS + 2):  # First plain rounding, then each trial, and then the best once more.
        trial = trials + 2 * tl.minimum(tl.maximum(turn - 1, 0), TRIALS - 1)
        if ZERO < 0:
            scales = (high - low) / (tl.load(trial + 1) - tl.load(trial))
            biases = low - tl.load(trial) * scales
        else:
            scales = peak / (tl.load(trial) - ZERO)
            if SCALES[3] >= 0:
                scales = tl.abs(scales)
            biases = -ZERO * scales
        scales, biases = tl.where(turn > TRIALS, best_scales, scales), tl.where(turn > TRIALS, best_biases, biases)

        codes = _nearest((weights - biases[:, None]) * (1 / scales)[:, None], levels, TOP, LEVELS)
        centre = tl.sum(shares * codes, 1) if ZERO < 0 else tl.zeros_like(low) + ZERO
        codes -= centre[:, None]
        fitted = tl.sum(pulls * codes, 1) / tl.sum(shares * codes * codes, 1)
        scales = _stored(
            tl.where((tl.abs(fitted / scales - 1) < 0.5) & (turn > 0), fitted, scales), scale_units, SCALES
        )
        if ZERO < 0:
            biases = _stored(tl.where(turn > 0, mean - scales * centre, biases), bias_units, BIASES)
        else:
            biases = -ZERO * scales

        codes = _nearest((weights - biases[:, None]) * (1 / scales)[:, None], levels, TOP, LEVELS)
        misses = codes * scales[:, None] + biases[:, None] - weights
        error = tl.sum(shares * misses * misses, 1)
        is_better = (error < least) | (turn == 0)
        best_scales, best_biases = tl.where(is_better, scales, best_scales), tl.where(is_better, biases, best_biases)
        least = tl.where(is_better, error, least)
    tl.store(scales_at + lane, best_scales, lane < count)
    tl.store(biases_at + lane, best_biases, lane < count)


@triton.jit
def _sweep(
    weights_at, carried_at, feedback_at, scales_at, biases_at, levels, codes_at, errors_at, rows,
    TOP: tl.constexpr, LEVELS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each lane has one row of a matrix. Row k of the feedback has what each column takes of column k's error."""
    matrix, column = tl.program_id(1).to(tl.int64), tl.arange(0, SIZE)
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    row = tl.minimum(lane, rows - 1)
    tile = (matrix * SIZE + column)[:, None] * rows + row[None, :]
    scales, biases = tl.load(scales_at + matrix * rows + row), tl.load(biases_at + matrix * rows + row)
    targets = tl.load(weights_at + tile) - biases[None, :] + tl.load(carried_at + tile)
    for k in range(SIZE):
        at = (matrix * SIZE + k) * rows + row
        codes = _nearest(tl.sum(tl.where(column[:, None] == k, targets, 0.0), 0) / scales, levels, TOP, LEVELS)
        errors = tl.load(weights_at + at) - biases - codes * scales
        targets += tl.load(feedback_at + (matrix * SIZE + k) * SIZE + column)[:, None] * errors[None, :]
        tl.store(codes_at + at, codes.to(tl.uint8), lane < rows)
        tl.store(errors_at + at, errors, lane < rows)
