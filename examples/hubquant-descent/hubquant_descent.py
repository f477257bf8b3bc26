"""Rounds by coordinate descent: each column in turn gets the codes that most reduce the error of the outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from hubquant.plugin import Method, hookimpl

if TYPE_CHECKING:  # Every command imports this module, and torch takes seconds to import.
    from torch import Tensor

    from hubquant.plugin import Grid, Moments, Rounded

HUBQUANT_API = 1
PASSES = 2


class Descent(Method):
    name = "descent"
    title = "Coordinate descent"
    needs_hessian = True
    own_settings = ("damping",)

    def prepare(self, moments: Moments, group_size: int, note: Callable[[str], None]) -> Tensor:
        hessian = moments.hessian
        hessian.diagonal().add_(self.settings.damping * hessian.diagonal().mean())
        return hessian

    def round_matrix(self, weights: Tensor, hessian: Tensor, grid: Grid) -> Rounded:
        start = grid.search(weights, hessian.diagonal())
        codes, errors = start.codes.flatten(1).float(), start.values() - weights
        for column in [*range(weights.shape[1])] * PASSES:
            scales = start.scales[:, column // grid.group, 0]
            best_change = -(errors @ hessian[column]) / hessian[column, column]
            new_codes = grid.nearest(codes[:, column] + best_change / scales)
            errors[:, column] += (new_codes - codes[:, column]) * scales
            codes[:, column] = new_codes
        return replace(start, codes=codes.view_as(start.codes))


@hookimpl
def hubquant_methods() -> list[Method]:
    return [Descent()]
