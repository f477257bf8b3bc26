"""GPTQ: round one input column at a time, and let the later columns make up for its error.

With the Hessian factored as H = R Rᵀ, R upper triangular, the target for column k is its weight plus the earlier
columns' errors times column k of R / diag(R). That equals the usual form, and needs no inverse.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hubquant.calibration.grid import Grid, Rounded
from hubquant.values.method import Method

_ROUNDING_MARGIN = 0.01  # Outweighs the error of bf16 products in channels far larger than the mean.


@dataclass(frozen=True)
class Factor:
    """`order` is that in which columns are rounded, and the rest is in that order."""

    order: torch.Tensor
    feedback: torch.Tensor
    importance: torch.Tensor
    damping: float


def factorize(hessian: torch.Tensor, tokens: int, group: int, method: Method) -> Factor | None:
    """None if no damping makes the Hessian positive definite."""
    diagonal = hessian.diagonal()
    order = torch.arange(len(diagonal), device=hessian.device)
    if method.group_aware:  # Active columns go first, but each stays in its group, so that loaders need no index.
        groups = diagonal.view(-1, group)
        within = order.view(-1, group).gather(1, groups.argsort(dim=1, descending=True, stable=True))
        order = within[groups.amax(1).argsort(descending=True, stable=True)].flatten()
    backwards = order.flip(0)
    # With few tokens for each column, as an expert has, correlations are partly noise. Trust the diagonal more.
    shrinkage = max(_ROUNDING_MARGIN, len(diagonal) / tokens)
    damping, mean = method.damping, diagonal.mean()
    while damping < 1:
        # A dead channel is left with the damping alone, and so is rounded plainly. Other text may wake it.
        damped = hessian[backwards][:, backwards]
        damped.diagonal().mul_(1 + shrinkage).add_(damping * mean)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed and lower.isfinite().all():
            upper = lower.flip(0, 1)
            return Factor(order, upper / upper.diagonal(), upper.diagonal().square(), damping)
        damping += max(method.damping_step, 0.001)
    return None


def sweep(weights: Sequence[torch.Tensor], factors: Sequence[Factor], grid: Grid) -> list[Rounded]:
    """Round matrices of one shape side by side, because a single column is too little work for one operation."""
    # As (matrix, column, row), so that a column is contiguous. Each column turns from weights into their errors.
    errors = torch.stack([matrix.T[factor.order] for matrix, factor in zip(weights, factors, strict=True)])
    count, columns, rows = errors.shape
    codes = torch.empty_like(errors, dtype=torch.uint8)
    scales, biases = errors.new_empty((2, count, columns // grid.group, rows))

    for number, start in enumerate(range(0, columns, grid.group)):
        span = slice(start, start + grid.group)
        earlier = torch.stack([factor.feedback[:start, span].T for factor in factors])
        within = torch.stack([factor.feedback[span, span].T for factor in factors])
        carried, block = earlier @ errors[:, :start], errors[:, span]
        # The range is fitted to the weights that would be best, given the errors so far.
        best = block + torch.linalg.solve_triangular(within, carried, upper=False, unitriangular=True)
        for matrix, factor in enumerate(factors):
            fitted = grid.search(best[matrix].T, factor.importance[span])
            scales[matrix, number], biases[matrix, number] = fitted.scales.flatten(), fitted.biases.flatten()
        scale, bias = scales[:, number, None], biases[:, number, None]
        block -= bias
        targets = carried.add_(block)
        for k in range(grid.group):
            code = targets[:, k : k + 1].baddbmm_(within[:, k : k + 1, :k], block[:, :k])
            block[:, k : k + 1].addcmul_(code.div_(scale).round_().clamp_(0, grid.top), scale, value=-1)
        codes[:, span] = targets

    results = []
    for matrix, factor in enumerate(factors):
        back, groups_back = factor.order.argsort(), factor.order[:: grid.group].argsort()
        restored = codes[matrix, back].T.reshape(rows, -1, grid.group)
        results.append(Rounded(restored, *(each[matrix, groups_back].T[..., None] for each in (scales, biases))))
    return results
