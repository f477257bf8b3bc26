"""A conversion that is planned, and all that is known of it so far."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from hubquant.errors import InputError, missing_extra
from hubquant.formats import Format
from hubquant.pipeline.report import describe
from hubquant.planning.inventory import Inventory
from hubquant.planning.needs import estimate
from hubquant.planning.schemes import Wishes
from hubquant.recipes.methods import with_method
from hubquant.recipes.recipe import Recipe
from hubquant.registry import Plugin
from hubquant.sources.source import Source
from hubquant.values.choices import Choices
from hubquant.values.entries import Role
from hubquant.values.manifest import Manifest
from hubquant.values.method import Method
from hubquant.values.plan import Artifact, Plan, Weight
from hubquant.values.reports import PlanReport
from hubquant.verification.identity import config_digest
from hubquant.verification.side_files import source_notes

_NOT_RECORDED = (
    "name",
    "source",
    "method",
    "memory_bytes",
    "disk_bytes",
    "min_disk_bytes",
    "download_bytes",
    "exported",
    "left_out",
)


@dataclass(frozen=True)
class Planned:
    """`wishes` are the recipe's and those of a plugin's preset. `notes` are those that the plan itself lacks."""

    source: Source
    plugin: Plugin
    inventory: Inventory
    format: Format
    choices: Choices
    method: Method
    recipe: Recipe | None
    wishes: Wishes
    plan: Plan
    notes: tuple[str, ...]
    preset_plugin: Plugin | None
    card_sections: Callable[[PlanReport], dict[str, str]]
    measurements: Mapping[str, Any] = field(default_factory=dict)
    mirror: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def report(self) -> PlanReport:
        governed = next(weight.id for weight in self.inventory.weights if weight.module) in self.wishes
        label = self.recipe.label if self.recipe and governed else self.choices.label
        report = describe(self.source, self.plan, self.method.name, label, [*self.plan.notes, *self.notes])
        if not self.method.calibrated:
            return report
        tasks = [self.method.name, *["measure"] * self.method.measure]
        needs = [estimate(task, self.inventory, self.method, bool(report.download_bytes)) for task in tasks]
        # The rounded layers wait on disk until the shards are written.
        scratch = report.weight_bytes + max(each.disk for each in needs)
        disk, least = report.disk_bytes + scratch, report.min_disk_bytes + scratch
        return replace(report, memory_bytes=max(each.memory for each in needs), disk_bytes=disk, min_disk_bytes=least)

    @property
    def artifacts(self) -> list[Artifact]:
        """The plan's, with configs that name the method."""
        if not self.format.settings_file:
            return list(self.plan.artifacts)
        return [
            replace(
                a, config={**a.config, "quantization_config": with_method(a.config["quantization_config"], self.method)}
            )
            for a in self.plan.artifacts
        ]

    def with_notes(self, notes: Sequence[str]) -> "Planned":
        return replace(self, notes=(*self.notes, *notes)) if notes else self

    def with_side_files(self, files: Mapping[str, bytes]) -> "Planned":
        """With the warnings that the content of the files that are copied calls for."""
        modules = (weight for weight in self.inventory.weights if weight.module)
        rows = next((w.shape[0] for w in modules if w.module and w.module.role is Role.EMBEDDING), None)
        return self.with_notes(list(source_notes(files, rows)))

    def weights_in(self, artifact: Artifact) -> list[Weight]:
        return [weight for weight in self.inventory.weights if self.format.folder(weight.part) == artifact.folder]

    def manifests(self, backend: str) -> dict[str, Manifest]:
        """By artifact folder, and as yet without files and checksums."""
        plugins = filter(None, (self.plugin, self.preset_plugin))
        versions = {"hubquant": version("hubquant")} | {plugin.package: plugin.version for plugin in plugins}
        libraries = [backend] * (backend != "cpu") + ["torch", "transformers"] * self.method.calibrated
        try:
            versions |= {library: version(library) for library in libraries}
        except PackageNotFoundError as error:
            remedy = f"Use --method rtn, or run: {missing_extra('calibrate')}"
            raise InputError(f"--method {self.method.name} needs {error.name}. {remedy}") from error
        plan = {key: value for key, value in asdict(self.report).items() if key not in _NOT_RECORDED}
        recipe = {"recipe": {"name": self.recipe.title, "dialect": self.recipe.dialect}} if self.recipe else {}
        preset = {"preset_package": self.preset_plugin.package} if self.preset_plugin else {}
        report = self.report
        optional: dict[str, Any] = {"mirror": {**self.mirror}, "sections": self.card_sections(report)}
        optional["source_config"] = config_digest(self.source.config)

        def manifest(folder: str) -> Manifest:
            method, measured = (Method(), {}) if folder else (self.method, {**self.measurements})  # Drafters never run.
            settings = {
                **self.choices.options(),
                "format": self.format.name,
                **method.settings(),
                **preset,
                **recipe,
                "backend": backend,
            }
            return Manifest(
                report.name, folder or "main", report.source, settings, plan, versions, measured, **optional
            )

        return {artifact.folder: manifest(artifact.folder) for artifact in self.plan.artifacts}
