"""Opens the model and its texts, measures costs and starts calibrations. torch is imported only on first use."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from hubquant.calibration.batching import EVALUATED_WINDOWS, SEQ_LEN
from hubquant.calibration.findings import CALIBRATED, Finding, as_notes
from hubquant.calibration.method import RTN, CostTable
from hubquant.calibration.outlet import Outlet
from hubquant.calibration.resume_state import CalibrationState
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.text_datasets import open_text
from hubquant.errors import InputError
from hubquant.model.inventory import Inventory
from hubquant.output.staging import CALIBRATION, DEFAULT_CALIBRATION
from hubquant.pipeline.defaults import (
    cause_of,
    default_device,
    fall_back_to_rtn,
    is_model_error,
    with_defaults,
    without_evaluation,
)
from hubquant.pipeline.downloading import download_if_it_fits
from hubquant.pipeline.evaluation_request import (
    EvaluationRequest,
)
from hubquant.pipeline.evaluator import Evaluator, Traces
from hubquant.pipeline.importance_store import text_modules
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.writing.resources import Resources, model_threads
from hubquant.planning.allocation import Allocator, Costs, list_candidate_codecs
from hubquant.progress import Progress
from hubquant.records.manifest import CalibrationRecord, Measurements, TextFingerprint
from hubquant.registry import load_plugins
from hubquant.text import install_command, parse_size

if TYPE_CHECKING:
    import torch

    from hubquant.calibration.session import Session


def open_session(
    source: Source,
    inventory: Inventory,
    device: str | None,
    threads: int,
    progress: Progress,
    max_memory: int | None = None,
) -> "Session":
    """Build the model in transformers, or tell the user which packages to install for that."""
    try:
        from hubquant.calibration.session import Session
    except (ImportError, OSError) as error:  # torch raises OSError if one of its libraries is missing.
        raise InputError(
            f"Calibration and evaluation run the model, which needs torch and transformers ({error}). "
            f"Run: {install_command('calibrate')}"
        ) from error
    return Session(source, inventory, device, threads, max_memory, progress)


@dataclass(frozen=True)
class SessionPool:
    """The open sessions of one source. Plans with equal inventories share a session, and all share the `traces`."""

    resources: Resources
    threads: int
    memory: int | None  # What `--max-memory` leaves for running the model.
    traces: Traces
    progress: Progress
    _sessions: dict[object, "Session"] = field(default_factory=dict)

    @staticmethod
    def with_all_memory(resources: Resources, traces: Traces, progress: Progress) -> "SessionPool":
        """Return a pool for a step that writes no shards, and so can give the model all of `--max-memory`."""
        memory = None if resources.max_memory is None else parse_size(resources.max_memory, "--max-memory")
        return SessionPool(resources, model_threads(resources.threads), memory, traces, progress)

    def session_for(self, planned: PlannedConversion) -> "Session":
        """Return the session that runs the plan's model, and open it on first use."""
        is_asked_for = planned.has_asked_for_calibration or (planned.evaluation and not planned.evaluation.is_default)
        device = self.resources.device if is_asked_for else default_device(self.resources)
        of_inventory = planned.format.name, planned.choices.drop, planned.choices.dtype, planned.chat_template or ""
        key = of_inventory, device
        if key not in self._sessions:
            self._sessions[key] = open_session(
                planned.source, planned.inventory, device, self.threads, self.progress, self.memory
            )
        return self._sessions[key]

    def check_device(self) -> None:
        """Refuse a `--device` that torch does not have. Otherwise a default step would fall back on that error."""
        if self.resources.device:
            with suppress(ImportError, OSError):  # `open_session` has advice for these.
                from hubquant.calibration.devices import pick_device

                pick_device(self.resources.device, self.threads)

    def drop_unfinished_traces(self) -> None:
        """Forget the source's traces that a failure has cut short, because their scratch folder may be gone."""
        for key in [key for key, trace in self.traces.items() if not trace.is_complete]:
            del self.traces[key]


def open_calibration(
    planned: PlannedConversion, sessions: SessionPool
) -> tuple[PlannedConversion, "torch.Tensor | None"]:
    """Return the plan with a record of its calibration text, and the text's windows if the plan calibrates.

    A default calibration falls back to plain rounding if the model or its tokenizer does not load.
    """
    if not planned.method.calibrated:
        return planned, None
    sessions.check_device()
    try:
        return read_calibration_text(sessions.session_for(planned), planned)
    except Exception as error:
        if not (planned.may_fall_back_to_rtn and is_model_error(error)):
            raise
        return fall_back_to_rtn(planned, cause_of(error)), None


def importance_windows(
    planned: PlannedConversion, calibration: "torch.Tensor | None", sessions: SessionPool
) -> "torch.Tensor | None":
    """Return the text from which the plan collects importances, if it does. `calibration` is the method's text."""
    if calibration is None or not planned.collects_importances:
        return None
    samples, seq_len = planned.importance_text
    if planned.method.settings.calibration or (samples, seq_len) == calibration.shape:
        return calibration[:samples, :seq_len].contiguous()
    bundled = open_text(None, "calibration", sessions.progress)  # These are the windows that `imatrix` would read.
    return sessions.session_for(planned).calibration_windows(bundled, samples, seq_len)[0]


def open_evaluator(planned: PlannedConversion, sessions: SessionPool) -> tuple[PlannedConversion, Evaluator | None]:
    """Return the plan's evaluator, if it evaluates. A default evaluation is left out if the model does not load."""
    if not (request := planned.evaluation):
        return planned, None
    if calibration := planned.measurements.calibration:
        request = _beside_calibration(request, calibration, shares_flags=planned.has_asked_for_calibration)
    sessions.check_device()
    try:
        return planned, Evaluator.open(sessions.session_for(planned), request, [planned.measurements], sessions.traces)
    except Exception as error:
        if not (request.is_default and is_model_error(error)):
            raise
        return without_evaluation(planned, cause_of(error)), None


def read_calibration_text(session: "Session", planned: PlannedConversion) -> tuple[PlannedConversion, "torch.Tensor"]:
    """Tokenize the calibration text. Return the plan, updated with the actual sample sizes, and the windows."""
    from hubquant.calibration.tokens import fingerprint

    settings = planned.method.settings
    text = open_text(settings.calibration, "calibration", session.progress)
    windows, notes = session.calibration_windows(text, settings.samples, settings.seq_len)
    text_name = None if text.bundled else text.title
    method = planned.method.with_settings(calibration=text_name, samples=len(windows), seq_len=windows.shape[1])
    record = CalibrationRecord(
        text=text.title, tokens=windows.numel(), fingerprint=TextFingerprint(**fingerprint(windows))
    )
    planned = replace(planned, method=method).with_notes(() if planned.calibrates_by_default else notes)
    return _with_measurements(planned, calibration=record), windows


def measure_costs(
    session: "Session",
    windows: "torch.Tensor",
    planned: PlannedConversion,
    scratch: Path,
    other_plans: Iterable[PlannedConversion] = (),
) -> CostTable:
    """Measure the quality that each module loses in each of its candidate schemes.

    If one of the `other_plans` has the same modules in another format, the same pass measures and caches its costs.
    """
    modules = text_modules(planned.inventory)
    plan_by_format = {other.format.name: other for other in other_plans if text_modules(other.inventory) == modules}
    plan_by_format.pop(planned.format.name, None)
    codecs = (list_candidate_codecs(served.inventory, served.format) for served in (planned, *plan_by_format.values()))
    return session.measure(windows, scratch, *codecs)


def measure_before_converting(
    planned: PlannedConversion, sessions: SessionPool, other_plans: Sequence[PlannedConversion] = ()
) -> tuple[PlannedConversion, CostTable]:
    """Measure costs outside a conversion. Return the plan with a record of its calibration text, and the costs."""
    planned, windows = open_calibration(with_defaults(planned, sessions.resources), sessions)
    assert windows is not None
    if not sessions.resources.stream and sessions.resources.max_disk is None:
        download_if_it_fits(planned.source, planned.plan.source_tensors, planned.report.source, sessions.progress)
    with tempfile.TemporaryDirectory() as scratch:
        return planned, measure_costs(sessions.session_for(planned), windows, planned, Path(scratch), other_plans)


def costs_by_scheme(planned: PlannedConversion, table: CostTable) -> Costs:
    """Label each measured cost with its scheme, and leave out the schemes that this conversion may not choose.

    The table lists a module's costs in the order of its candidates. A label such as Q2_K never gets codebooks, because
    people choose it for hardware on which those are slow.
    """
    codecs = list_candidate_codecs(planned.inventory, planned.format)
    allows_codebooks = planned.method.rounds_codebooks and not planned.choices.named
    return {
        id: {
            codec.scheme: cost
            for codec, cost in zip(codecs[id], row, strict=True)
            if allows_codebooks or not codec.is_codebook
        }
        for id, row in table.items()
    }


def allocator_for(planned: PlannedConversion, costs: Costs) -> Allocator:
    """Return the allocator that chooses this conversion's schemes by these costs."""
    return Allocator(planned.inventory, planned.format, planned.choices, planned.requested, planned.plan, costs)


def with_costs(planned: PlannedConversion, table: CostTable) -> PlannedConversion:
    """Return the conversion planned again, with each module's bits chosen by the measured costs."""
    inventory, costs = planned.inventory, costs_by_scheme(planned, table)
    plan = allocator_for(planned, costs).best_plan()
    if not plan:
        unmeasured = replace(planned, method=planned.method.with_settings(measure=False))
        return unmeasured.with_notes(["Measuring found no other plan that fits these bytes."])
    cost_by_layer: dict[int, float] = defaultdict(float)
    for weight in inventory.weights:
        if weight.id in costs and weight.module and weight.module.layer is not None:
            # Every module counts at 4 bits, whatever it was given, so that the layers can be compared.
            cost_at_4_bits = next(cost for scheme, cost in costs[weight.id].items() if scheme.bits == 4)
            cost_by_layer[weight.module.layer] += cost_at_4_bits
    return _with_measurements(replace(planned, plan=plan), sensitivity_by_layer=[*cost_by_layer.values()])


def calibration_folder(planned: PlannedConversion, scratch: Path) -> Path:
    """Return the folder from which a stopped calibration resumes.

    A calibration that the user asked for has its own name, because other commands must not delete it.
    """
    return scratch / (CALIBRATION if planned.has_asked_for_calibration else DEFAULT_CALIBRATION)


def start_calibration(
    session: "Session",
    source: Source,
    windows: "torch.Tensor",
    planned: PlannedConversion,
    outlet: Outlet,
    scratch: Path,
    is_alone: bool,
) -> tuple[CalibrationState, Iterator[None]]:
    """Prepare to run the plan's method over all layers, resuming from `scratch`. See `loop.calibrate`."""
    from hubquant.calibration.loop import calibrate

    key = planned.plugin_versions, planned.source.identity
    folder = calibration_folder(planned, scratch)
    plugin = load_plugins().owner(planned.method)
    with plugin.blamed():
        state, steps = calibrate(session, source, windows, planned.method, outlet, folder, key, is_alone)

    def blamed_steps() -> Iterator[None]:
        with plugin.blamed():
            yield from steps

    return state, blamed_steps()


def with_findings(planned: PlannedConversion, findings: Collection[Finding]) -> PlannedConversion:
    """Add the calibration's events to the plan as notes. If no module was calibrated, the method becomes rtn."""
    notes = as_notes(findings, (weight.id for weight in planned.inventory.weights))
    if not any(event == CALIBRATED for _, event, _ in findings):
        notes.append(f"{planned.method.name} had no module to calibrate, so this is plain rounding.")
        rtn = replace(load_plugins().methods[RTN], settings=planned.method.settings)
        planned = replace(planned, method=rtn, measurements=Measurements(evaluation=planned.measurements.evaluation))
    return planned.with_notes(notes)


def _with_measurements(planned: PlannedConversion, **measurements: Any) -> PlannedConversion:
    return replace(planned, measurements=structs.replace(planned.measurements, **measurements))


def _beside_calibration(
    request: EvaluationRequest, calibration: CalibrationRecord, shares_flags: bool
) -> EvaluationRequest:
    """Return the request with windows that are long enough to detect an overlap with the calibration text.

    If the calibration `shares_flags` with the evaluation, `--samples` and `--seq-len` can only lower the usual sizes.
    """
    from hubquant.calibration.tokens import shortest_window

    samples, seq_len = request.samples, request.seq_len
    if shares_flags:
        samples = min(max(samples or EVALUATED_WINDOWS, 2), EVALUATED_WINDOWS)
        seq_len = min(seq_len or SEQ_LEN, SEQ_LEN)
    if seq_len:
        seq_len = max(seq_len, shortest_window(calibration.fingerprint.to_dict()))
    return replace(request, samples=samples, seq_len=seq_len)
