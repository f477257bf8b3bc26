"""From a source's name to its plan, reading headers only."""

import os
import re
import unicodedata
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Unpack

from hubquant.formats import FORMATS, Format
from hubquant.planning.inventory import Inventory, take_inventory
from hubquant.planning.planner import make_plan
from hubquant.planning.summary import packings, summarize
from hubquant.progress import Progress
from hubquant.registry import Plugin, load_plugins
from hubquant.sources.side_files import card_metadata, carried_metadata, side_file_names
from hubquant.sources.source import Source, open_source
from hubquant.values.choices import Choices, Options, parse_choices
from hubquant.values.entries import Part
from hubquant.values.files import CONFIG, INDEX
from hubquant.values.manifest import Manifest
from hubquant.values.plan import Plan
from hubquant.values.reports import Origin, PlanReport
from hubquant.writing.resources import memory_needed, pick_backend, pick_threads

Location = str | os.PathLike[str]
_SMALL_FILES = 1 << 20  # Room for an artifact's config, index, card and manifest.
_MACHINE_FACTS = ("memory_bytes", "disk_bytes", "download_bytes")


@dataclass(frozen=True)
class Planned:
    source: Source
    plugin: Plugin
    choices: Choices
    inventory: Inventory
    plan: Plan
    side_files: list[str]
    downloads: set[str]
    report: PlanReport

    def manifests(self, backend: str) -> dict[str, Manifest]:
        """By artifact folder, and as yet without files and checksums."""
        settings = {**self.choices.options(), "format": self.plan.format, "method": "rtn", "backend": backend}
        versions = {"hubquant": version("hubquant"), self.plugin.package: self.plugin.version}
        if backend != "cpu":
            versions[backend] = version(backend)
        plan = {k: v for k, v in asdict(self.report).items() if k not in ("name", "source", *_MACHINE_FACTS)}
        return {
            each.folder: Manifest(self.report.name, each.folder or "main", self.report.source, settings, plan, versions)
            for each in self.plan.artifacts
        }


def plan(
    source: Location, *, revision: str | None = None, progress: Progress | None = None, **options: Unpack[Options]
) -> PlanReport:
    """Say exactly what `convert` would write. It reads no weights, also from the Hub."""
    return prepare(source, revision, options, progress or Progress()).report


def prepare(location: Location, revision: str | None, options: Options, progress: Progress) -> Planned:
    choices, format = parse_choices(options), FORMATS[options.get("format") or "mlx"]
    source = open_source(location, revision, whole=Part.TEXT not in choices.drop)
    plugin, inventory = inspect_source(source, format, choices.drop, progress)
    plan = make_plan(inventory, format, choices, {})

    store, origin = source.store, _origin(source)
    side_files = side_file_names(store, origin.metadata.get("license_link"))
    needed = {file for name in plan.source_tensors for file in source.tensors[name].files} | {*side_files}
    needed |= {CONFIG, INDEX} & store.files.keys()  # With these, the cache holds a source that `verify` can open.
    downloads = {file for file in needed if not store.is_local(file)}
    notes = [*source.notes, *plan.notes]
    if not plan.artifacts[0].folder and not any(
        "token" in file or file.startswith(("vocab", "tekken")) for file in side_files
    ):
        notes.append("The source has no tokenizer files, so the output cannot generate text until you add them.")
    for note in notes:
        progress.warn(note)

    artifacts = [summarize(artifact) for artifact in plan.artifacts]
    weight_bytes = sum(artifact.weight_bytes for artifact in artifacts)
    backend, tensors = pick_backend("auto", None), len(source.tensors)
    report = PlanReport(
        name=f"{_slug(origin.name)}-{choices.label}-{plan.format}",
        source=origin,
        model_type=source.config["model_type"],
        format=plan.format,
        source_bytes=sum(tensor.nbytes for tensor in source.tensors.values()),
        bpw=artifacts[0].bpw,
        disk_bpw=artifacts[0].disk_bpw,
        weight_bytes=weight_bytes,
        artifacts=artifacts,
        modules=packings(plan),
        dropped={reason: list(names) for reason, names in plan.dropped.items()},
        notes=notes,
        memory_bytes=memory_needed(backend, pick_threads(backend, None, None, tensors), tensors),
        disk_bytes=weight_bytes + len(artifacts) * (_SMALL_FILES + sum(store.files[file] for file in side_files)),
        download_bytes=sum(store.files[file] for file in downloads),
    )
    return Planned(source, plugin, choices, inventory, plan, side_files, downloads, report)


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


def _origin(source: Source) -> Origin:
    origin, metadata = source.store.origin, card_metadata(source.store)
    # A folder has no settings to ask, but a gated model's card keeps the gate's wording.
    gated_copy = not origin.repo and any(str(key).startswith("extra_gated") for key in metadata)
    return replace(origin, restricted=gated_copy or origin.restricted, metadata=carried_metadata(metadata))


def _slug(name: str) -> str:
    """A folder's name may hold characters that a repo's cannot."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.]+|\.{2,}", "-", plain).replace("--", "-").strip("-.")[:64] or "model"
