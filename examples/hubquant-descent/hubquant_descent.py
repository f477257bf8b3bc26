"""An example of a quantization method: rounding by coordinate descent.

Each column in turn gets the codes that most reduce the error of the layer's outputs. For a row of weights with the
rounding errors e, that error is e H e^T, where H is the Hessian of the layer's inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

from hubquant.plugin import Method, hookimpl

if TYPE_CHECKING:  # Every command imports this module, and torch takes seconds to import.
    from torch import Tensor

    from hubquant.plugin import Grid, Moments, Rounded

HUBQUANT_API = 1
PASSES = 2


class Descent(Method):
    """Coordinate descent on the codes, with the scales and biases of a range search."""

    name = "descent"
    title = "Coordinate descent"
    needs_hessian = True
    own_settings = ("damping",)

    def prepare(self, moments: Moments, group_size: int, note: Callable[[str], None]) -> Tensor:
        """Return the damped Hessian, which `round_matrix` gets as its inputs."""
        hessian = moments.hessian
        hessian.diagonal().add_(self.settings.damping * hessian.diagonal().mean())
        return hessian

    def round_matrix(self, weights: Tensor, hessian: Tensor, grid: Grid) -> Rounded:
        """Round by a range search, and then improve the codes one column at a time."""
        start = grid.search(weights, hessian.diagonal())
        codes = start.codes.flatten(1).float()
        errors = start.values() - weights
        for _, column in product(range(PASSES), range(weights.shape[1])):
            scales = start.scales[:, column // grid.group, 0]
            # This change of the column's weights minimizes e H e^T while the other columns stay fixed.
            best_change = -(errors @ hessian[column]) / hessian[column, column]
            new_codes = grid.nearest(codes[:, column] + best_change / scales)
            errors[:, column] += (new_codes - codes[:, column]) * scales
            codes[:, column] = new_codes
        return replace(start, codes=codes.view_as(start.codes))


@hookimpl
def hubquant_methods() -> list[Method]:
    return [Descent()]
