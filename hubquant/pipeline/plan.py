"""From a source's name to its plan. Unless widths are to be measured, only headers are read."""

import os
import tempfile
from dataclasses import replace
from fnmatch import filter as matching
from pathlib import Path
from typing import Unpack

from hubquant.errors import InputError
from hubquant.formats import FORMATS, Format
from hubquant.pipeline.planned import Planned
from hubquant.pipeline.report import download_if_it_fits
from hubquant.pipeline.request import read_request
from hubquant.pipeline.running import Calibrator, check_runnable, open_session
from hubquant.planning.allocation import open_units
from hubquant.planning.inventory import Inventory, take_inventory, with_expected_names
from hubquant.planning.planner import make_plan
from hubquant.planning.schemes import Wishes, choose_schemes
from hubquant.progress import Progress
from hubquant.recipes.applying import Applied, apply_recipe
from hubquant.recipes.export import DIALECTS, export_recipe
from hubquant.recipes.methods import with_method
from hubquant.registry import Plugin, load_plugins
from hubquant.sources.source import Source, open_source
from hubquant.values.choices import FLOAT, Choices, Options
from hubquant.values.entries import Part
from hubquant.values.plan import Scheme
from hubquant.values.preset import Preset
from hubquant.values.reports import PlanReport
from hubquant.writing.resources import pick_threads

Location = str | os.PathLike[str]


def plan(
    source: Location,
    *,
    revision: str | None = None,
    export: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> PlanReport:
    """Say exactly what `convert` would write. Without `measure` it reads no weights, also from the Hub."""
    if export not in (None, *DIALECTS):
        raise InputError(f"--export {export!r} is not a dialect. Use {', '.join(DIALECTS)}.")
    progress = progress or Progress()
    planned = prepare(source, revision, options, progress)
    if planned.method.measure:
        planned = _measured(planned, progress)
    elif planned.method.calibrated:
        planned = planned.with_notes(check_runnable(planned.inventory))
    return _exported(planned, export) if export else planned.report


def prepare(location: Location | Source, revision: str | None, options: Options, progress: Progress) -> Planned:
    registry = load_plugins(progress)
    request = read_request(options, registry, progress)
    recipe, choices, method, format = request.recipe, request.choices, request.method, request.format
    preset_plugin = request.preset_plugin

    source = location if isinstance(location, Source) else open_source(location, revision, whole=False)
    if not options.get("drop"):  # A fine-tune need not have the stray tensors of the recipe's own source.
        choices = replace(choices, drop=tuple(d for d in choices.drop if d in [*Part] or matching(source.tensors, d)))
    source, plugin, inventory = inspect_source(source, format, choices.drop, Progress())  # It has warned already.
    with plugin.blamed():
        applied = Applied({}, ())
        if recipe:
            applied = apply_recipe(recipe, inventory.architecture, inventory.checkpoint, inventory.weights)
        wishes = applied.wishes
        if preset_plugin:
            wishes = {**_preset_wishes(preset_plugin.presets[choices.label], inventory, format, choices), **wishes}
        plan = make_plan(inventory, format, choices, wishes)

    notes = [*source.notes, *applied.notes, *request.notes]
    if method.measure and not open_units(inventory, format, choices, wishes, plan):
        method = replace(method, measure=False)
        notes.append("--measure has nothing to choose, because the recipe and --set fix every width.")
    hooks = preset_plugin, registry.card_writer(progress)
    return Planned(source, plugin, inventory, format, choices, method, recipe, wishes, plan, tuple(notes), *hooks)


def _preset_wishes(preset: Preset, inventory: Inventory, format: Format, choices: Choices) -> Wishes:
    """The preset's own widths, for the modules that its base packs, and in the base's groups."""
    base, _ = choose_schemes(inventory, format, replace(choices, overrides=()), {})
    widths = {w.id: preset.width(w.module) for w in inventory.weights if w.module and w.id in base}
    return {id: None if bits == FLOAT else Scheme(bits, base[id].group_size) for id, bits in widths.items() if bits}


def inspect_source(
    source: Source, format: Format, drop: tuple[str, ...], progress: Progress
) -> tuple[Source, Plugin, Inventory]:
    """The source that is returned has the names that the architecture expects."""
    plugin = load_plugins(progress).provider(source.config)
    architecture = plugin.architectures[source.config["model_type"]]
    format.check_family(architecture, source.config["model_type"])
    with plugin.blamed():
        source = with_expected_names(architecture, source, format.name, drop)
        return source, plugin, take_inventory(architecture, source, format.name, drop)


def _measured(planned: Planned, progress: Progress) -> Planned:
    source, threads = planned.source, pick_threads("cpu", None, None, 0)
    calibrator, planned = Calibrator.open(open_session(source, planned.inventory, None, threads, progress), planned)
    download_if_it_fits(source, planned.plan.source_tensors, planned.report.source, progress)
    with tempfile.TemporaryDirectory() as folder:
        return calibrator.measure(planned, Path(folder))


def _exported(planned: Planned, dialect: str) -> PlanReport:
    report, inventory = planned.report, planned.inventory
    by_rule = not (planned.recipe or planned.wishes or planned.choices.overrides or planned.method.measure)
    about = {
        "base_model": report.source.title,
        "reference": "structural_rules" if by_rule else "given_widths",
        "target_bpw": planned.choices.bpw if by_rule else None,
    }
    model = inventory.architecture, inventory.checkpoint, inventory.weights
    content, notes = export_recipe(dialect, *model, planned.plan.schemes, about, planned.recipe)
    if dialect in FORMATS:
        content = with_method(content, planned.method)
    return replace(report, exported=content, notes=[*report.notes, *notes])
