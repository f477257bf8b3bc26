"""From a source's name to its plan, reading headers only."""

import os
from dataclasses import asdict, dataclass, replace
from fnmatch import filter as matching
from importlib.metadata import version
from typing import Any, Unpack, cast

from hubquant.errors import InputError
from hubquant.formats import FORMATS, Format
from hubquant.pipeline.report import describe
from hubquant.planning.inventory import Inventory, take_inventory
from hubquant.planning.planner import make_plan
from hubquant.progress import Progress
from hubquant.recipes.applying import Applied, apply_recipe
from hubquant.recipes.export import DIALECTS, export_recipe
from hubquant.recipes.loading import load_recipe
from hubquant.recipes.recipe import Recipe
from hubquant.registry import Plugin, load_plugins
from hubquant.sources.source import Source, open_source
from hubquant.values.choices import Choices, Options, parse_choices
from hubquant.values.entries import Part
from hubquant.values.manifest import Manifest
from hubquant.values.plan import Plan
from hubquant.values.reports import PlanReport

Location = str | os.PathLike[str]
_NOT_RECORDED = ("name", "source", "memory_bytes", "disk_bytes", "download_bytes", "exported")


@dataclass(frozen=True)
class Planned:
    source: Source
    plugin: Plugin
    choices: Choices
    recipe: Recipe | None
    inventory: Inventory
    plan: Plan
    report: PlanReport

    def manifests(self, backend: str) -> dict[str, Manifest]:
        """By artifact folder, and as yet without files and checksums."""
        settings: dict[str, Any] = {**self.choices.options(), "format": self.plan.format, "method": "rtn"}
        if self.recipe:
            settings["recipe"] = {"name": self.recipe.title, "dialect": self.recipe.dialect}
        settings["backend"] = backend
        versions = {"hubquant": version("hubquant"), self.plugin.package: self.plugin.version}
        if backend != "cpu":
            versions[backend] = version(backend)
        plan = {key: value for key, value in asdict(self.report).items() if key not in _NOT_RECORDED}
        return {
            each.folder: Manifest(self.report.name, each.folder or "main", self.report.source, settings, plan, versions)
            for each in self.plan.artifacts
        }


def plan(
    source: Location,
    *,
    revision: str | None = None,
    export: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> PlanReport:
    """Say exactly what `convert` would write. It reads no weights, also from the Hub."""
    if export not in (None, *DIALECTS):
        raise InputError(f"--export {export!r} is not a dialect. Use {', '.join(DIALECTS)}.")
    planned = prepare(source, revision, options, progress or Progress())
    report, inventory, by_rule = planned.report, planned.inventory, not planned.recipe and not planned.choices.overrides
    if not export:
        return report
    about = {
        "base_model": report.source.title,
        "reference": "structural_rules" if by_rule else "given_widths",
        "target_bpw": planned.choices.bpw if by_rule else None,
    }
    content, notes = export_recipe(
        export, inventory.architecture, inventory.weights, planned.plan.schemes, about, planned.recipe
    )
    return replace(report, exported=content, notes=[*report.notes, *notes])


def prepare(location: Location, revision: str | None, options: Options, progress: Progress) -> Planned:
    recipe = None if (named := options.get("recipe")) is None else load_recipe(named)
    given = {key: value for key, value in options.items() if value not in (None, [], ())}
    choices = parse_choices(cast(Options, {**(recipe.options if recipe else {}), **given}))
    format = _format(options.get("format") or (recipe.format if recipe else "mlx"))

    source = open_source(location, revision, whole=Part.TEXT not in choices.drop)
    if "drop" not in given:  # A fine-tune need not have the stray tensors of the recipe's own source.
        choices = replace(choices, drop=tuple(d for d in choices.drop if d in [*Part] or matching(source.tensors, d)))
    plugin, inventory = inspect_source(source, format, choices.drop, progress)
    applied = apply_recipe(recipe, inventory.architecture, inventory.weights) if recipe else Applied({}, ())
    plan = make_plan(inventory, format, choices, applied.wishes)

    notes = [*source.notes, *applied.notes, *plan.notes]
    if recipe and recipe.calibration:
        notes.append(
            f"The recipe asks for calibration ({recipe.calibration}), which hubquant does not do yet. Its widths are "
            "used with plain rounding, so expect lower quality than its model has."
        )
    governed = next(weight.id for weight in inventory.weights if weight.module) in applied.wishes
    report = describe(source, plan, recipe.label if recipe and governed else choices.label, notes)
    return Planned(source, plugin, choices, recipe, inventory, plan, report)


def inspect_source(
    source: Source, format: Format, drop: tuple[str, ...], progress: Progress
) -> tuple[Plugin, Inventory]:
    registry = load_plugins()
    for failure in registry.failures:
        progress.warn(failure)
    plugin = registry.provider(source.config)
    architecture = plugin.architectures[source.config["model_type"]]
    format.check_family(architecture, source.config["model_type"])
    files = source.store.files.keys()
    return plugin, take_inventory(architecture, source.config, source.tensors, source.absent, files, format.name, drop)


def _format(name: str) -> Format:
    if format := FORMATS.get(name.lower().replace("_", "-").replace("autoround", "auto-round")):
        return format
    raise InputError(f"--format {name!r} is not a format. Use {', '.join(FORMATS)}.")
