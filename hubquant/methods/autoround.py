"""The `autoround` method. The algorithm is in `autoround_tuning`, which is imported late because it needs torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hubquant.calibration.method import Method
from hubquant.hooks import hookimpl
from hubquant.methods.gptq import Gptq

if TYPE_CHECKING:
    from hubquant.calibration.loop import Calibration
    from hubquant.calibration.memory_estimates import Estimate, Workload
    from hubquant.calibration.workspace import Activations


class AutoRound(Gptq):
    """Tunes the rounding of whole layers. The head is not a layer, so GPTQ rounds it."""

    name = "autoround"
    own_settings = ("iters", "batch_size", "accumulation")

    @property
    def title(self) -> str:
        return f"AutoRound, {self.settings.iters} steps a layer"

    def round_layer(self, calibration: Calibration, index: int, states: Sequence[Activations]) -> list[Activations]:
        from hubquant.methods.autoround_tuning import tune_layer

        return tune_layer(calibration, index, states[0], states[-1], self.settings)

    def estimate(self, workload: Workload) -> Estimate:
        return workload.tuning(self.settings.batch_size * self.settings.accumulation)


@hookimpl
def hubquant_methods() -> list[Method]:
    return [AutoRound()]
