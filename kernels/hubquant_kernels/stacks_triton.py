"""`search` and `sweep_group` of stacks.py as one Triton kernel each, so that a group's work stays in registers.

The kernels' only type annotation is `tl.constexpr`, because Triton reads annotations and knows only its own types.
"""
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .stacks import ScaleFormat, StackGrid, importance_shares

_TILE = 2048  # The number of weights that one program holds.
_INFINITY = 3e38  # Triton has no constant for infinity.


def search(weights: Tensor, importance: Tensor, grid: StackGrid) -> tuple[Tensor, Tensor]:
    """Search each group's scale and bias on a CUDA device. See `stacks.search`."""
    *shape, size = weights.shape
    scales, biases = weights.new_empty((2, *shape, 1))
    super_block = [tensor.expand_as(scales).contiguous() for tensor in (grid.super_scales, grid.super_biases)]
    tensors = weights.contiguous(), importance_shares(importance).contiguous(), grid.trials, *super_block, _levels(grid)
    counts = scales.numel(), shape[1] * shape[2], shape[2]
    with torch.cuda.device_of(weights):
        _search[(triton.cdiv(scales.numel(), _TILE // size),)](
            *tensors, scales, biases, *counts, **search_constants(grid, size)
        )
    return scales, biases


def sweep_group(
    weights: Tensor, lazy_update: Tensor, feedback: Tensor, scales: Tensor, biases: Tensor, grid: StackGrid
) -> tuple[Tensor, Tensor]:
    """Run GPTQ's inner loop on a CUDA device. See `stacks.sweep_group`."""
    matrices, size, rows = weights.shape
    inputs = [tensor.contiguous() for tensor in (weights, lazy_update, feedback.mT, scales, biases)]
    codes, errors = torch.empty_like(inputs[0], dtype=torch.uint8), torch.empty_like(inputs[0])
    with torch.cuda.device_of(weights):
        _sweep[triton.cdiv(rows, _TILE // size), matrices](
            *inputs, _levels(grid), codes, errors, rows, **sweep_constants(grid, size)
        )
    return codes, errors


def sweep_constants(grid: StackGrid, size: int) -> dict[str, object]:
    """Return the compile-time arguments of the sweep kernel, for groups of `size` weights."""
    levels = 0 if grid.levels is None else len(grid.levels)
    return {"TOP": grid.top, "LEVELS": levels, "SIZE": size, "LANES": _TILE // size}


def search_constants(grid: StackGrid, size: int) -> dict[str, object]:
    """Return the compile-time arguments of the search kernel, for groups of `size` weights."""
    return sweep_constants(grid, size) | {
        "ZERO": -1 if grid.zero is None else grid.zero,
        "TRIALS": len(grid.trials),
        "SCALE_FORMAT": _as_constants(grid.scale_format),
        "BIAS_FORMAT": _as_constants(grid.bias_format),
    }


def _as_constants(format: ScaleFormat) -> tuple[float, ...]:
    """Return a format as the kernels index it: relative precision, gap, floor, least and most."""
    least, most = max(format.least, -_INFINITY), min(format.most, _INFINITY)
    return 2.0**-format.mantissa_bits, float(format.gap), float(format.floor), float(least), float(most)


def _levels(grid: StackGrid) -> Tensor:
    """Return the grid's levels. Without levels, return a placeholder, because the kernels always need a pointer."""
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
def _stored(values, super_scales, FORMAT: tl.constexpr):
    """Round as `ScaleFormat` does. floor(x + 0.5) would change a number that uses all of float32's digits."""
    multiples = values / super_scales
    magnitude = tl.maximum(tl.abs(multiples), FORMAT[2])
    power = (magnitude.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    gaps = tl.maximum(power * FORMAT[0], FORMAT[1])
    whole = tl.floor(magnitude / gaps)
    magnitude = tl.where(magnitude / gaps - whole < 0.5, whole, whole + 1) * gaps
    return tl.minimum(tl.maximum(tl.where(multiples < 0, -magnitude, magnitude), FORMAT[3]), FORMAT[4]) * super_scales


@triton.jit
def _search(
    weights_at, shares_at, trials, super_scales_at, super_biases_at, levels, scales_at, biases_at,
    count, per_matrix, per_row,
    TOP: tl.constexpr, LEVELS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    ZERO: tl.constexpr, TRIALS: tl.constexpr, SCALE_FORMAT: tl.constexpr, BIAS_FORMAT: tl.constexpr,
):  # fmt: skip
    """Search one group in each lane. Lanes beyond the last group repeat the last group."""
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    group, column = tl.minimum(lane, count - 1), tl.arange(0, SIZE)[None, :]
    weights = tl.load(weights_at + group[:, None] * SIZE + column)
    shares = tl.load(shares_at + (group // per_matrix * per_row + group % per_row)[:, None] * SIZE + column)
    super_scales, super_biases = tl.load(super_scales_at + group), tl.load(super_biases_at + group)
    low, high = tl.min(weights, 1), tl.max(weights, 1)
    mean = tl.zeros_like(low)
    if ZERO < 0:
        mean = tl.sum(shares * weights, 1)
        if BIAS_FORMAT[4] <= 0:
            low = tl.minimum(low, 0.0)
    peak, weighted_deviations = tl.where(-low > high, low, high), shares * (weights - mean[:, None])

    best_scales, best_biases, best_error = tl.zeros_like(low), tl.zeros_like(low), tl.zeros_like(low)
    for turn in range(TRIALS + 2):  # First round-to-nearest, then each trial, and then the best grid once more.
        trial = trials + 2 * tl.minimum(tl.maximum(turn - 1, 0), TRIALS - 1)
        if ZERO < 0:
            scales = (high - low) / (tl.load(trial + 1) - tl.load(trial))
            biases = low - tl.load(trial) * scales
        else:
            scales = peak / (tl.load(trial) - ZERO)
            if SCALE_FORMAT[3] >= 0:
                scales = tl.abs(scales)
            biases = -ZERO * scales
        scales, biases = tl.where(turn > TRIALS, best_scales, scales), tl.where(turn > TRIALS, best_biases, biases)

        codes = _nearest((weights - biases[:, None]) * (1 / scales)[:, None], levels, TOP, LEVELS)
        centre = tl.sum(shares * codes, 1) if ZERO < 0 else tl.zeros_like(low) + ZERO
        codes -= centre[:, None]
        fitted = tl.sum(weighted_deviations * codes, 1) / tl.sum(shares * codes * codes, 1)
        scales = _stored(
            tl.where((tl.abs(fitted / scales - 1) < 0.5) & (turn > 0), fitted, scales), super_scales, SCALE_FORMAT
        )
        if ZERO < 0:
            biases = _stored(tl.where(turn > 0, mean - scales * centre, biases), super_biases, BIAS_FORMAT)
        else:
            biases = -ZERO * scales

        codes = _nearest((weights - biases[:, None]) * (1 / scales)[:, None], levels, TOP, LEVELS)
        residuals = codes * scales[:, None] + biases[:, None] - weights
        error = tl.sum(shares * residuals * residuals, 1)
        is_better = (error < best_error) | (turn == 0)
        best_scales, best_biases = tl.where(is_better, scales, best_scales), tl.where(is_better, biases, best_biases)
        best_error = tl.where(is_better, error, best_error)
    tl.store(scales_at + lane, best_scales, lane < count)
    tl.store(biases_at + lane, best_biases, lane < count)


@triton.jit
def _sweep(
    weights_at, lazy_update_at, feedback_at, scales_at, biases_at, levels, codes_at, errors_at, rows,
    TOP: tl.constexpr, LEVELS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Sweep one row of W in each lane. The feedback is transposed: row j spreads (W - Q)[:, j] to later columns."""
    matrix, column = tl.program_id(1).to(tl.int64), tl.arange(0, SIZE)
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    row = tl.minimum(lane, rows - 1)
    tile = (matrix * SIZE + column)[:, None] * rows + row[None, :]
    scales, biases = tl.load(scales_at + matrix * rows + row), tl.load(biases_at + matrix * rows + row)
    targets = tl.load(weights_at + tile) - biases[None, :] + tl.load(lazy_update_at + tile)
    for j in range(SIZE):
        at = (matrix * SIZE + j) * rows + row
        codes = _nearest(tl.sum(tl.where(column[:, None] == j, targets, 0.0), 0) / scales, levels, TOP, LEVELS)
        errors = tl.load(weights_at + at) - biases - codes * scales
        targets += tl.load(feedback_at + (matrix * SIZE + j) * SIZE + column)[:, None] * errors[None, :]
        tl.store(codes_at + at, codes.to(tl.uint8), lane < rows)
        tl.store(errors_at + at, errors, lane < rows)
