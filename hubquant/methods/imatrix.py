"""imatrix: each group's range is searched for the least error, with columns weighted by their activations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hubquant.hooks import hookimpl
from hubquant.methods.base import Method

if TYPE_CHECKING:
    from torch import Tensor

    from hubquant.running.grid import Grid, Rounded
    from hubquant.running.statistics import Moments


class Imatrix(Method):
    name = "imatrix"
    title = "A range search weighted by activations (imatrix)"

    def round_matrix(self, weights: Tensor, inputs: Moments, grid: Grid) -> Rounded:
        return grid.search(weights, inputs.importance)


@hookimpl
def hubquant_methods() -> list[Method]:
    return [Imatrix()]
