"""The two steps that `best` adds to GPTQ. Both change the weights W that GPTQ's sweep is given.

**The fit** follows GPTAQ (Li et al., 2025, arXiv:2504.02692) and Qronos (Zhang et al., 2025, arXiv:2505.11695). A
matrix in the quantized model gets inputs X, where the source's gets X + ΔX. With H = X Xᵀ, the weights that best
reproduce the source's outputs are

      W + ΔY Xᵀ H⁻¹,  where ΔY = W ΔX is the source's outputs minus ours.

Unlike those papers, we make the whole correction before the sweep, and shrink it (`_fit`). ΔY may also include the
error of the residual stream.

**Row feedback** follows YAQA (Tseng et al., 2025, arXiv:2505.22988). Later rows make up for the errors of earlier
rows, as columns do in GPTQ. This needs the output Hessian: the loss's Hessian with respect to the matrix's outputs.
Unlike YAQA, we keep GPTQ's H for the inputs, take the output Hessian from one backward pass, and feed errors only
between eight blocks of rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hubquant.calibration.grids import Grids, Rounded, stacked
from hubquant.calibration.moments import Moments, add_product
from hubquant.methods.gptq_solver import Factor, sweep

_STRENGTH = 0.8  # The fraction of the fit that is applied. The full fit would overfit the calibration text.
_ROW_BLOCKS = 8
_ROW_DAMPING = 0.1
_LARGEST_MOVE = 0.5  # A row moves by at most this fraction of its norm, so that a row that is almost zero stays so.


@dataclass(frozen=True)
class CrossCovariance:
    """X ΔYᵀ if `of_outputs`, and otherwise X ΔXᵀ: a module's inputs times their deviations from the source.

    Each half of the tokens has its own sum. The difference between the `halves` shows how much of a fit is noise.
    """

    halves: Tensor
    of_outputs: bool

    @staticmethod
    def empty(columns: int, target_size: int, of_outputs: bool, device: torch.device) -> "CrossCovariance":
        return CrossCovariance(torch.zeros(2, columns, target_size, device=device), of_outputs)

    def add(self, inputs: Tensor, deviations: Tensor, in_first_half: int) -> None:
        """Add tokens. The first `in_first_half` rows go to the first half, or none if that is negative."""
        cut = max(0, in_first_half)
        for sums, rows in zip(self.halves, (slice(None, cut), slice(cut, None)), strict=True):
            if len(inputs[rows]):
                add_product(sums, inputs[rows].T, deviations[rows].to(inputs.dtype))


@dataclass(frozen=True)
class RowFeedback:
    """The factor of an output Hessian. Rows are rounded in `order`, in blocks of `size`.

    L[i, k] is how much row i takes of the error of row k, which is in an earlier block.
    """

    order: np.ndarray
    size: int
    L: Tensor

    @staticmethod
    def of(outputs: Moments) -> "RowFeedback | None":
        """Factor an output Hessian, with the most important rows first. Return None if it cannot be factored."""
        rows, backwards = len(outputs.sums), outputs.importance.argsort(stable=True)
        damped = outputs.hessian[backwards][:, backwards] / outputs.importance.mean()
        damped.diagonal().mul_(1 + max(_ROW_DAMPING, rows / outputs.tokens)).add_(_ROW_DAMPING)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if failed or not lower.sum().isfinite():
            return None
        L, size = lower.T.flip(0, 1), -(-rows // _ROW_BLOCKS)
        # A block's rows are rounded together, so make the factor block-unit-triangular.
        for start in range(size, rows, size):
            diagonal_block, earlier = L[start : start + size, start : start + size], L[start : start + size, :start]
            earlier.copy_(torch.linalg.solve_triangular(diagonal_block.contiguous(), earlier.contiguous(), upper=False))
        return RowFeedback(backwards.flip(0).cpu().numpy(), size, L)


@dataclass
class FitMoments(Moments):
    """A matrix's input moments, with the statistics for its fit and its row feedback."""

    covariance: CrossCovariance | None = None
    rows: RowFeedback | None = None

    @staticmethod
    def of(moments: Moments, covariance: CrossCovariance) -> "FitMoments":
        return FitMoments(moments.sums, moments.tokens, covariance, experts_per_token=moments.experts_per_token)


@dataclass(frozen=True)
class Problem:
    """All that `solve` needs for one matrix. `fit` is the shrunk H⁻¹ X ΔYᵀ if `of_outputs`, and otherwise H⁻¹ X ΔXᵀ."""

    factor: Factor
    fit: Tensor | None = None
    of_outputs: bool = False
    rows: RowFeedback | None = None

    @staticmethod
    def all_of(factors: Sequence[Factor | None], moments: Sequence[Moments]) -> "list[Problem | None]":
        """Build the problem of each matrix that has a factor. Plain `Moments`, as the head has, give plain GPTQ."""

        def problem(factor: Factor, inputs: Moments) -> Problem:
            if isinstance(inputs, FitMoments) and inputs.covariance:
                return Problem(factor, _fit(factor, inputs.covariance), inputs.covariance.of_outputs, inputs.rows)
            return Problem(factor)

        return [problem(factor, inputs) if factor else None for factor, inputs in zip(factors, moments, strict=True)]

    def corrected(self, W: Tensor) -> Tensor:
        """Return W + ΔY Xᵀ H⁻¹."""
        if self.fit is None:
            return W
        return W + self.fit.T if self.of_outputs else torch.addmm(W, W, self.fit.T)


def solve(W: Tensor, problems: Sequence[Problem], grids: Grids) -> Rounded:
    """Round W, which is (matrices, rows, columns): fit it, and run GPTQ on one block of rows after another."""
    targets = stacked([problem.corrected(matrix) for problem, matrix in zip(problems, W, strict=True)])
    factors, rows = [problem.factor for problem in problems], problems[0].rows
    if not rows:
        return sweep(_limit_moves(targets, W), factors, grids)
    order = torch.from_numpy(rows.order).to(W.device)
    errors, blocks = targets[:, order], []  # A block holds its targets until it is rounded, and then its errors.
    for start in range(0, len(order), rows.size):
        span = slice(start, start + rows.size)
        moved = errors[:, span]
        if start:
            moved = moved + rows.L[span, :start] @ errors[:, :start]
        blocks.append(sweep(_limit_moves(moved, W[:, order[span]]), factors, grids.for_rows(rows.order[span])))
        errors[:, span] -= blocks[-1].values()
    parts = zip(*((block.codes, block.scales, block.biases) for block in blocks), strict=True)
    return Rounded(*(torch.cat(tensors, 1)[:, order.argsort()] for tensors in parts))


def _fit(factor: Factor, covariance: CrossCovariance) -> Tensor:
    """Return H⁻¹ times the cross-covariance, solved with GPTQ's factor of H.

    Between the two triangular solves, the directions are uncorrelated. Each direction is shrunk there: the more the two
    halves of the text disagree on a direction, the more it is shrunk.
    """
    L_transposed = factor.L.T.contiguous()
    first, second = torch.linalg.solve_triangular(
        L_transposed, covariance.halves[:, factor.order], upper=True, unitriangular=True
    )
    both = first + second
    noise, total = (first - second).square_().sum(1), both.square().sum(1)
    trust = (1 - noise / total).clamp_(min=0)
    both.mul_((_STRENGTH * trust / factor.importance)[:, None]).nan_to_num_(0, 0, 0)
    fit: Tensor = torch.linalg.solve_triangular(factor.L, both, upper=False, unitriangular=True)
    return fit[factor.order.argsort()]


def _limit_moves(targets: Tensor, W: Tensor) -> Tensor:
    """Return the targets, with each row pulled back to within `_LARGEST_MOVE` of its row in W."""
    moves = targets - W
    fractions = _LARGEST_MOVE * W.norm(dim=-1, keepdim=True) / moves.norm(dim=-1, keepdim=True)
    return moves.mul_(fractions.nan_to_num_(0).clamp_(max=1)).add_(W)
