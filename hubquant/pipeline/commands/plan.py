"""The `plan` command, which says what a conversion would write. Without `--measure` it reads only headers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, cast, overload

from hubquant.errors import InputError
from hubquant.formats.recipes.dialect import Dialect, PlanOrigin
from hubquant.options import Location, Options, PlanOptions, document_options
from hubquant.pipeline.calibrating import SessionPool, measure_before_converting, with_costs
from hubquant.pipeline.commands.entry_point import entry_point
from hubquant.pipeline.defaults import check_runnable, with_default_evaluation, with_defaults
from hubquant.pipeline.evaluation_request import requested_evaluation
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.preparing import prepare
from hubquant.pipeline.recorded_choices import with_recorded_choices
from hubquant.pipeline.rungs import OneOrMany, is_ladder, prepare_ladder
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.resources import Resources
from hubquant.planning.recipe_schemes import export_recipe
from hubquant.progress import Progress
from hubquant.records.results import LadderPlan, PlanReport
from hubquant.registry import load_plugins


@overload
def plan(
    source: Location, *, preset: str | None = None, format: str | None = None, **options: Unpack[PlanOptions]
) -> PlanReport: ...
@overload
def plan(
    source: Location, *, preset: OneOrMany = None, format: OneOrMany = None, **options: Unpack[PlanOptions]
) -> LadderPlan: ...
@entry_point
@document_options
def plan(
    source: Location, *, preset: OneOrMany = None, format: OneOrMany = None, **options: Unpack[PlanOptions]
) -> PlanReport | LadderPlan:
    """Say exactly what `convert` would write. Without `measure`, no weights are read or downloaded.

    With several presets or formats, return a `LadderPlan`.
    """
    choices: dict[str, Any] = {"preset": preset, "format": format, **options}
    revision, adapter, export = (choices.pop(key, None) for key in ("revision", "adapter", "export"))
    progress = choices.pop("progress")
    known_dialects = [] if export is None else load_plugins().dialects  # Listing them imports every format.
    dialects = {dialect.name: dialect for dialect in known_dialects if dialect.is_exported}
    if export not in (None, *dialects):
        raise InputError(f"--export {export!r} is not a dialect. Use {', '.join(dialects)}.")
    if is_ladder(choices):
        if export:
            raise InputError("--export gives one plan's recipe. Name one preset and one format.")
        rungs = prepare_ladder(source, revision, adapter, choices, progress)
        return LadderPlan([_report(planned) for planned in _final_plans(rungs.plans, progress)], rungs.failures)
    (planned,) = _final_plans([prepare(source, revision, cast(Options, choices), progress, adapter)], progress)
    return _report_with_recipe(planned, dialects[export]) if export else _report(planned)


def _final_plans(plans: Sequence[PlannedConversion], progress: Progress) -> Iterator[PlannedConversion]:
    """Yield each plan with the method that this machine would use, and with measured bits if it has `--measure`.

    Each plan takes over the choices on record in its default folder. A calibration of a model that cannot run is
    refused.
    """
    sessions = SessionPool.with_all_memory(Resources(), {}, progress)
    plans = with_recorded_choices([(planned, Sink(Path(planned.report.name))) for planned in plans], progress)
    plans = [with_defaults(planned, sessions.resources) for planned in plans]
    for planned in plans:
        if planned.method.settings.measure:
            yield with_costs(*measure_before_converting(planned, sessions, plans))
        elif planned.has_asked_for_calibration:
            yield planned.with_notes(check_runnable(planned.inventory))
        else:
            yield planned


def _report(planned: PlannedConversion) -> PlanReport:
    """Return the plan's report. Its `min_disk_bytes` are for a push, and so have room for the default evaluation."""
    request = requested_evaluation(eval=None, max_kl=None, options={}, for_push=True)
    pushed = with_default_evaluation(replace(planned, evaluation=request), Resources())
    return replace(planned.report, min_disk_bytes=pushed.report.min_disk_bytes)


def _report_with_recipe(planned: PlannedConversion, dialect: Dialect) -> PlanReport:
    """Return the plan's report, with the plan exported as a recipe in this dialect."""
    report, choices = _report(planned), planned.choices
    is_by_rule = not (planned.recipe or planned.requested or choices.overrides or planned.method.settings.measure)
    recipe_origin = PlanOrigin(report.source.title, planned.method, planned.recipe, is_by_rule, choices.bpw)
    content, notes = export_recipe(dialect, planned.inventory, planned.plan.schemes, recipe_origin)
    return replace(report, exported=content, notes=[*report.notes, *notes])
