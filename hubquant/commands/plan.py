"""What a conversion would write. Unless widths are to be measured, only headers are read."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from hubquant.errors import InputError
from hubquant.execution.planned import PlannedConversion
from hubquant.execution.preparing import Location, prepare
from hubquant.execution.report import download_if_it_fits
from hubquant.execution.running import Calibrator, check_runnable, open_session, with_costs
from hubquant.planning.choices import Options
from hubquant.progress import Progress
from hubquant.recipes.dialect import Dialect, Making
from hubquant.recipes.export import export_recipe
from hubquant.records.reports import PlanReport
from hubquant.registry import load_plugins
from hubquant.writing.resources import pick_threads


def plan(
    source: Location,
    *,
    revision: str | None = None,
    adapter: Location | None = None,
    export: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> PlanReport:
    """Say exactly what `convert` would write. Without `measure` it reads no weights, also from the Hub."""
    progress = progress or Progress()
    dialects = {dialect.name: dialect for dialect in load_plugins().dialects if dialect.is_exported}
    if export not in (None, *dialects):
        raise InputError(f"--export {export!r} is not a dialect. Use {', '.join(dialects)}.")
    planned = prepare(source, revision, options, progress, adapter)
    if planned.method.settings.measure:
        planned = _measured(planned, progress)
    elif planned.method.calibrated:
        planned = planned.with_notes(check_runnable(planned.inventory))
    return _exported(planned, dialects[export]) if export else planned.report


def _measured(planned: PlannedConversion, progress: Progress) -> PlannedConversion:
    source, threads = planned.source, pick_threads("cpu", None, None, 0)
    calibrator, planned = Calibrator.open(open_session(source, planned.inventory, None, threads, progress), planned)
    download_if_it_fits(source, planned.plan.source_tensors, planned.report.source, progress)
    with tempfile.TemporaryDirectory() as folder:
        return with_costs(planned, calibrator.measure(planned, Path(folder)))


def _exported(planned: PlannedConversion, dialect: Dialect) -> PlanReport:
    report, choices = planned.report, planned.choices
    is_by_rule = not (planned.recipe or planned.requested or choices.overrides or planned.method.settings.measure)
    about = Making(report.source.title, planned.method, planned.recipe, is_by_rule, choices.bpw)
    content, notes = export_recipe(dialect, planned.inventory, planned.plan.schemes, about)
    return replace(report, exported=content, notes=[*report.notes, *notes])
