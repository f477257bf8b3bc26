"""AutoRound. The tuning is imported only when it runs, because it imports torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hubquant.hooks import hookimpl
from hubquant.methods.base import Method
from hubquant.methods.gptq import Gptq

if TYPE_CHECKING:
    from hubquant.methods.calibration import Calibration
    from hubquant.running.activations import Activations
    from hubquant.running.estimates import Estimate, Workload
    from hubquant.running.runner import Layer


class AutoRound(Gptq):
    """Tunes the rounding of whole layers. The head is not a layer, so GPTQ rounds it."""

    name = "autoround"
    own_settings = ("iters", "batch_size", "accumulation")

    @property
    def title(self) -> str:
        return f"AutoRound, {self.settings.iters} steps a layer"

    def round_layer(self, calibration: Calibration, layer: Layer, states: Sequence[Activations]) -> list[Activations]:
        from hubquant.methods.autoround.tuning import tune_layer

        return tune_layer(calibration, layer, states[0], states[-1], self.settings)

    def estimate(self, work: Workload) -> Estimate:
        iters, per_step = self.settings.iters, min(work.samples, self.settings.batch_size * self.settings.accumulation)
        tokens = 2 * work.tokens + 3 * iters * per_step * work.seq_len
        return work.estimate(24, tokens * work.per_token + 3000 * iters * work.size, states=4)


@hookimpl
def hubquant_methods() -> list[Method]:
    return [AutoRound()]
