"""GPTQ: round one input column at a time, and let the later columns make up for its error.

With the Hessian factored as H = R Rᵀ, R upper triangular, the target for column k is its weight plus the earlier
columns' errors times column k of R / diag(R). That equals the usual form, and needs no inverse.
"""

from dataclasses import dataclass
from typing import Any

import torch

from hubquant.methods.settings import MethodSettings
from hubquant.running.grid import Grid, Rounded
from hubquant_kernels import sweep_group

_ROUNDING_MARGIN = 0.01  # Outweighs the error of bf16 products in channels far larger than the mean.


@dataclass(frozen=True)
class Factor:
    """`order` is that in which columns are rounded, and the rest is in that order."""

    order: torch.Tensor
    feedback: torch.Tensor  # Row k has what column k takes of each earlier column's error.
    importance: torch.Tensor
    damping: float


def factorize(hessian: torch.Tensor, tokens: int, group: int, settings: MethodSettings) -> Factor | None:
    """Factors the damped Hessian. Returns None if no damping makes it positive definite."""
    diagonal = hessian.diagonal()
    order = torch.arange(len(diagonal), device=hessian.device)
    if settings.group_aware:  # Active columns go first, but each stays in its group, so that loaders need no index.
        groups = diagonal.view(-1, group)
        within = order.view(-1, group).gather(1, groups.argsort(dim=1, descending=True, stable=True))
        order = within[groups.amax(1).argsort(descending=True, stable=True)].flatten()
    backwards = order.flip(0)
    # With few tokens for each column, as an expert has, correlations are partly noise. Trust the diagonal more.
    shrinkage = max(_ROUNDING_MARGIN, len(diagonal) / tokens)
    damping, mean = settings.damping, diagonal.mean()
    while damping < 1:
        # A dead channel is left with the damping alone, and so is rounded plainly. Other text may wake it.
        damped = hessian.index_select(0, backwards).index_select(1, backwards)
        damped.diagonal().mul_(1 + shrinkage).add_(damping * mean)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed and lower.sum().isfinite():
            feedback, pivots = lower.T.flip(0, 1), lower.diagonal().flip(0)
            return Factor(order, feedback.div_(pivots[:, None]), pivots.square(), damping)
        damping += max(settings.damping_step, 0.001)
    return None


def sweep(weights: torch.Tensor, factor: Factor, grid: Grid) -> Rounded:
    # Transposed, so that a column is contiguous. Each column turns from weights into their errors.
    errors = weights.T.contiguous().index_select(0, factor.order)
    codes = torch.empty_like(errors, dtype=torch.uint8)
    scales, biases = errors.new_empty((2, len(errors) // grid.group, len(weights)))
    groups = (factor.order[:: grid.group] // grid.group).tolist()

    for number, start in enumerate(range(0, len(errors), grid.group)):
        span = slice(start, start + grid.group)
        block, within = errors[span], factor.feedback[span, span]
        carried = factor.feedback[span, :start] @ errors[:start]
        # The range is fitted to the weights that would be best, given the errors so far.
        # Both are copied, because older torch misreads a strided view here on MPS.
        triangle, known = within.T.contiguous(), carried.T.contiguous()
        best = torch.linalg.solve_triangular(triangle, known, upper=True, left=False, unitriangular=True)
        fitted = grid.for_group(groups[number]).search(best.add_(block.T), factor.importance[span])
        scales[number], biases[number] = fitted.scales.flatten(), fitted.biases.flatten()
        arrays: list[Any] = [each.cpu().numpy() for each in (block, carried, within, scales[number], biases[number])]
        arrays.append(grid.codec.levels)
        codes[span], errors[span] = map(torch.from_numpy, sweep_group(grid.codec.scheme.bits, *arrays))

    back, groups_back = factor.order.argsort(), factor.order[:: grid.group].argsort()
    restored = codes.clamp_(max=grid.top).index_select(0, back).T.contiguous().view(len(weights), -1, grid.group)
    return Rounded(restored, *(each[groups_back].T[..., None] for each in (scales, biases)))
