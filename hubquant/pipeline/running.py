"""The stages of a conversion that run the model. torch is imported only once one of them is needed."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubquant.errors import InputError, missing_extra
from hubquant.pipeline.planned import Planned
from hubquant.planning.allocation import candidates, measured_plan
from hubquant.planning.inventory import Inventory
from hubquant.progress import Progress
from hubquant.sources.source import Source
from hubquant.sources.texts import open_text
from hubquant.writing.codes import CodeStore

if TYPE_CHECKING:
    import torch

    from hubquant.calibration.session import Session


def open_session(
    source: Source, inventory: Inventory, device: str | None, threads: int, progress: Progress
) -> "Session":
    try:
        from hubquant.calibration.session import Session
    except ImportError as error:
        raise InputError(
            f"Calibration and evaluation run the model, which needs torch and transformers ({error}). "
            f"Run: {missing_extra('calibrate')}"
        ) from error
    return Session(source, inventory, device, threads, progress)


def check_runnable(inventory: Inventory) -> list[str]:
    """Refuses a model that cannot be calibrated, or returns a warning if that cannot be told.

    Importing torch takes seconds, so the model is built only where its layout gives reason to doubt.
    """
    in_layers = [weight for weight in inventory.weights if ".layers." in weight.id]
    if "transformers" in inventory.architecture.runtimes and in_layers and not inventory.from_mlx:
        return []
    try:
        import torch

        from hubquant.calibration.runner import Runner
    except ImportError:
        return ["Calibration runs the model in transformers, which is not installed, and may not know this model."]
    Runner(inventory, torch.device("cpu"), torch.float32)
    return []


@dataclass(frozen=True)
class Calibrator:
    """A session and its calibration windows."""

    session: "Session"
    windows: "torch.Tensor"

    @staticmethod
    def open(session: "Session", planned: Planned) -> tuple["Calibrator", Planned]:
        """Also records in the plan what the text really gave."""
        from hubquant.calibration.tokens import fingerprint

        text = open_text(planned.method.calibration, "calibration", session.progress)
        windows, notes = session.calibration_windows(text, planned.method)
        name = None if text.bundled else text.title
        method = replace(planned.method, calibration=name, samples=len(windows), seq_len=windows.shape[1])
        record = {"text": text.title, "tokens": windows.numel(), "fingerprint": fingerprint(windows)}
        return Calibrator(session, windows), _with(replace(planned, method=method), notes, calibration=record)

    def measure(self, planned: Planned, folder: Path) -> Planned:
        inventory, format = planned.inventory, planned.format
        costs = self.session.measure(self.windows, candidates(inventory, format), format.symmetric, folder)
        plan = measured_plan(inventory, format, planned.choices, planned.wishes, planned.plan, costs)
        if not plan:
            unmeasured = replace(planned, method=replace(planned.method, measure=False))
            return _with(unmeasured, ["--measure found no other plan that fits these bytes."])
        by_layer: dict[int, float] = defaultdict(float)
        for weight in inventory.weights:
            if weight.id in costs and weight.module and weight.module.layer is not None:
                # What the layer would cost in one and the same scheme, and not in the one that it got.
                by_layer[weight.module.layer] += next(cost for s, cost in costs[weight.id].items() if s.bits == 4)
        return _with(replace(planned, plan=plan), [], sensitivity_by_layer=[*by_layer.values()])

    def calibrate(self, planned: Planned, folder: Path) -> tuple[CodeStore | None, Planned]:
        schemes, symmetric = planned.plan.schemes, planned.format.symmetric
        store, notes = self.session.calibrate(self.windows, planned.method, schemes, symmetric, folder)
        if not store:
            notes.append(f"{planned.method.name} had no module to calibrate, so this is plain rounding.")
            planned = replace(planned, method=replace(planned.method, name="rtn"), measurements={})
        return store, _with(planned, notes)


def _with(planned: Planned, notes: list[str], **measurements: Any) -> Planned:
    return replace(planned, notes=(*planned.notes, *notes), measurements={**planned.measurements, **measurements})
