"""The `best` method: the combination of techniques that gave the least quality loss in our measurements.

`best_layer` collects the statistics of a layer, and `best_solver` has the mathematics and the citations. Both are
imported late because they need torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hubquant.calibration.method import Method
from hubquant.hooks import hookimpl
from hubquant.methods.gptq import Gptq

if TYPE_CHECKING:
    from torch import Tensor

    from hubquant.calibration.grids import Grids, Rounded
    from hubquant.calibration.loop import Calibration
    from hubquant.calibration.memory_estimates import Estimate, Workload
    from hubquant.calibration.moments import Moments
    from hubquant.calibration.workspace import Activations

# A later release may find better steps, so each manifest records the steps that were used.
_STEPS = ("each matrix is fitted to the source's outputs", "GPTQ rounds it", "later rows make up for earlier ones")


class Best(Gptq):
    """GPTQ, after a fit to the source's outputs, and with error feedback between rows."""

    name = "best"
    needs_gradients = True
    always_measures = True
    rounds_codebooks = True

    @property
    def title(self) -> str:
        return "hubquant's best"

    def prepare_stack(self, moments: Sequence[Moments], group_size: int, note: Callable[[str], None]) -> list[Any]:
        from hubquant.methods.best_solver import Problem

        factors = super().prepare_stack(moments, group_size, note)
        return Problem.all_of(factors, moments)

    def round_stack(self, weights: Tensor, inputs: Sequence[Any], grids: Grids) -> Rounded:
        from hubquant.methods.best_solver import solve

        return solve(weights, inputs, grids)

    def round_layer(self, calibration: Calibration, index: int, states: Sequence[Activations]) -> list[Activations]:
        from hubquant.methods.best_layer import round_beside_source

        return round_beside_source(calibration, index, states[0], states[-1])

    def estimate(self, workload: Workload) -> Estimate:
        return workload.fitting()

    def record(self) -> dict[str, Any]:
        return {**super().record(), "steps": list(_STEPS)}


@hookimpl
def hubquant_methods() -> list[Method]:
    return [Best()]
