"""The `gptq` method. The algorithm is in `gptq_solver`, which is imported late because it needs torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hubquant.calibration.method import GPTQ, Method
from hubquant.hooks import hookimpl

if TYPE_CHECKING:
    from torch import Tensor

    from hubquant.calibration.grids import Grids, Rounded
    from hubquant.calibration.moments import Moments
    from hubquant.methods.gptq_solver import Factor


class Gptq(Method):
    """Rounds one column at a time, and corrects the later columns for its error."""

    name = GPTQ
    own_settings = ("damping", "damping_step", "group_aware")
    needs_hessian = True
    rounds_codebooks = True
    survives_overflow = True

    @property
    def title(self) -> str:
        return "GPTQ"

    def prepare_stack(
        self, moments: Sequence[Moments], group_size: int, note: Callable[[str], None]
    ) -> list[Factor | None]:
        from hubquant.methods.gptq_solver import factorize

        factors = factorize(moments, group_size, self.settings)
        for factor in factors:
            if not factor:
                note("Rounded plainly, because damping did not help their singular Hessian")
            elif factor.damping > self.settings.damping:
                note("Damping was raised for the singular Hessian of")
        return factors

    def round_stack(self, weights: Tensor, inputs: Sequence[Factor], grids: Grids) -> Rounded:
        from hubquant.methods.gptq_solver import sweep

        return sweep(weights, inputs, grids, guards_sink=True)


@hookimpl
def hubquant_methods() -> list[Method]:
    return [Gptq()]
