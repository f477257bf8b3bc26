"""A planned conversion, with its name, its report and the drafts of its manifests."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

import msgspec

from hubquant.calibration.batching import EVALUATED_WINDOWS, SEQ_LEN, Batching
from hubquant.calibration.memory_estimates import Estimate, Workload, has_text_model
from hubquant.calibration.method import AUTO, GPTQ, RTN, Method
from hubquant.calibration.short_texts import TextSize, text_for_importances
from hubquant.checkpoints.chat_templates import with_chat_template
from hubquant.checkpoints.side_files import side_file_names
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.source_hashes import hash_all_but_weights, hash_json, hash_weights, weight_files
from hubquant.errors import InputError
from hubquant.formats.format import Format, OutputNaming
from hubquant.formats.recipes.recipe import Recipe
from hubquant.hooks import PROJECT
from hubquant.methods.auto import Auto
from hubquant.model.entries import Part, Role
from hubquant.model.importances import Importances
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight
from hubquant.output.side_file_checks import source_notes
from hubquant.pipeline.disk_needs import DiskNeeds
from hubquant.pipeline.downloading import files_holding
from hubquant.pipeline.evaluation_request import EvaluationRequest
from hubquant.pipeline.plan_report import describe_plan, has_tokenizer
from hubquant.planning.choices import Choices
from hubquant.planning.planner import Artifact, Plan
from hubquant.progress import Progress
from hubquant.quants.codec import Codec
from hubquant.quants.scheme import RequestedSchemes
from hubquant.records.files import is_shard
from hubquant.records.manifest import (
    CardChoices,
    Manifest,
    Measurements,
    MirrorRecord,
    PlanRecord,
    RecipeRecord,
    Settings,
)
from hubquant.records.provenance import SourceHashes
from hubquant.records.results import Origin, PlanReport
from hubquant.registry import Plugin, load_plugins
from hubquant.text import install_command

if TYPE_CHECKING:
    from hubquant.pipeline.given_imatrix import GivenImatrix

_IMATRIX_ENTRY_BYTES = 320  # For the header's two records, and for padding.
_MIN_RTN_BITS = 3.5
_TOO_COARSE = f"Plain rounding loses much under {_MIN_RTN_BITS} bits. --method best loses far less in the same bytes."


@dataclass(frozen=True)
class PlannedConversion:
    """A conversion that is planned and has not begun. It never changes: each `with_` method returns a new one."""

    source: Source
    plugin: Plugin  # The plugin that provides the architecture.
    inventory: Inventory
    format: Format
    choices: Choices
    method: Method
    recipe: Recipe | None
    requested: RequestedSchemes  # The schemes that the recipe or a plugin's preset asks for.
    plan: Plan
    naming: OutputNaming  # What `plan` was made with.
    notes: tuple[str, ...]  # Warnings in addition to `plan.notes`.
    preset_plugin: Plugin | None
    card_sections: Callable[[PlanReport], dict[str, str]]
    variant: str  # This output's label if several outputs share a folder, as GGUF files do. Otherwise empty.
    own_label: str | None = None  # The value of `--label`.
    chat_template: str | None = None  # As in the manifest. `inventory.side_files` has this template in place.
    gives_template: bool = False  # True if that template is from the options, and not from an earlier copy.
    measurements: Measurements = field(default_factory=Measurements)
    hashes: SourceHashes = field(default_factory=SourceHashes)  # Filled in as the source is read.
    mirror: MirrorRecord | None = None
    card: CardChoices = field(default_factory=CardChoices)
    context: int | None = None  # The tokens of `--context`.
    evaluation: EvaluationRequest | None = None
    # `accept_differences` and `no_adapter`, each only if it was given and the conversion is refused without it.
    permissions: Mapping[str, bool] = field(default_factory=dict)
    auto: Auto | None = None  # Set if the method is left to hubquant. `defaults.py` then replaces `method`.
    keeps_method: bool = False  # Whether a stopped run has finished shards with the calibration that `auto` chose.
    machine_notes: tuple[str, ...] = ()  # Warnings that hold only on this machine, and so stay out of the manifest.
    imatrix: "GivenImatrix | None" = field(default=None, repr=False, compare=False)  # The matrix of `--imatrix`.
    importances: Importances = field(default_factory=dict, repr=False, compare=False)  # From `imatrix`.
    # The cache of `_summary`. `replace` passes it on, so that a changed plan need not compute the same summary again.
    _summaries: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def has_asked_for_calibration(self) -> bool:
        """Whether the user's options ask for a calibration."""
        return self.auto.must_calibrate if self.auto else self.method.calibrated

    @property
    def calibrates_by_default(self) -> bool:
        """Whether `auto` has chosen a calibration that the user did not ask for."""
        return self.method.calibrated and not self.has_asked_for_calibration

    @property
    def may_fall_back_to_rtn(self) -> bool:
        """Whether plain rounding may replace a calibration that fails."""
        return self.calibrates_by_default and not self.needs_calibration

    @property
    def may_fall_back(self) -> bool:
        """Whether any simpler method may replace a calibration that fails."""
        return self.may_fall_back_to_rtn or (self.calibrates_by_default and self.method.name == GPTQ)

    @property
    def _codecs(self) -> Iterator[Codec]:
        return (placed.codec for placed in self.plan.contents if placed.codec)

    @property
    def codebook_types(self) -> list[str]:
        return sorted({codec.scheme.mode for codec in self._codecs if codec.is_codebook})

    @property
    def types_needing_importances(self) -> list[str]:
        return sorted({codec.scheme.mode for codec in self._codecs if codec.needs_importances})

    @property
    def needs_input_peaks(self) -> bool:
        """Whether the output stores scales for activations, which only running the model can give."""
        return any(codec.needs_input_peak for codec in self._codecs)

    @property
    def needs_calibration(self) -> bool:
        """Whether plain rounding cannot make this output."""
        return bool(self.types_needing_importances) or self.needs_input_peaks

    @property
    def has_smoothed_types(self) -> bool:
        return any(codec.is_smoothed for codec in self._codecs)

    @property
    def smooths(self) -> bool:
        """Whether the pass for importances also looks for smoothings. Methods that choose codes cannot apply them."""
        return self.method.calibrated and self.method.uses_importances and self.has_smoothed_types

    @property
    def collects_importances(self) -> bool:
        """Whether a pass over the source collects importances, to round by them, to ship them or for their peaks."""
        is_used = self.method.uses_importances or self.format.ships_imatrix
        return self.method.calibrated and (is_used or self.needs_input_peaks)

    @property
    def importance_text(self) -> TextSize:
        """How much text the pass for importances reads.

        A method that only ships the importances reads as much as `auto` would, so that a ladder's rungs share one pass.
        """
        settings, given = self.method.settings, self.auto.given if self.auto else ()
        if self.method.uses_importances or self.needs_input_peaks or (self.auto and self.auto.must_calibrate):
            return TextSize(settings.samples, settings.seq_len)
        usual = text_for_importances(Workload(self.inventory), float("inf"))
        assert usual
        samples = settings.samples if "samples" in given else min(usual.samples, settings.samples)
        return TextSize(samples, settings.seq_len if "seq_len" in given else min(usual.seq_len, settings.seq_len))

    @property
    def ships_imatrix(self) -> bool:
        """Whether the output includes its importances as a file for llama.cpp."""
        return self.format.ships_imatrix and (self.method.calibrated or self.method.uses_importances)

    @property
    def imatrix_bytes(self) -> int:
        """An upper bound on the size of the importance matrix in the output."""
        if not self.ships_imatrix:
            return 0
        modules = (placed for placed in self.plan.contents if placed.weight.module)
        return sum(
            len(placed.tensors) * (_IMATRIX_ENTRY_BYTES + 4 * len(placed.weight.pieces) * (placed.weight.columns + 1))
            for placed in modules
        )

    @property
    def runs_model(self) -> bool:
        """Whether the conversion calibrates or evaluates."""
        return (self.method.calibrated or bool(self.evaluation)) and has_text_model(self.inventory)

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(side_file_names(self.source.store, self._summary.source))

    @property
    def main_weights(self) -> list[Weight]:
        return self.weights_in(self.plan.artifacts[0])

    @property
    def output_bytes(self) -> int:
        """The disk that the finished output takes."""
        return self._summary.disk_bytes + self.imatrix_bytes

    @property
    def evaluation_needs(self) -> Estimate:
        """The memory and disk that the evaluation takes."""
        request = self.evaluation or EvaluationRequest()
        samples, seq_len = request.samples or EVALUATED_WINDOWS, request.seq_len or SEQ_LEN
        return Workload(self.inventory, samples, seq_len, bool(self._summary.download_bytes)).evaluating()

    def model_needs(self) -> list[Estimate]:
        """Estimate the memory and disk of the calibration, if any, and of the evaluation, if any."""
        if not self.runs_model:
            return []
        needs = [self._calibration_needs(Batching(), itemsize=4)] if self.method.calibrated else []
        return [*needs, self.evaluation_needs] if self.evaluation else needs

    def _calibration_needs(self, batching: Batching, itemsize: int) -> Estimate:
        """Estimate the most demanding of the method's passes over the model."""
        method, settings = self.method, self.method.settings
        work = Workload(self.inventory, settings.samples, settings.seq_len, bool(self._summary.download_bytes))
        estimates = [method.estimate, *([Workload.measuring] if settings.measure else [])]
        estimates += [Workload.taking_gradients] if method.needs_gradients else []
        needs = [estimate(work.run_with(batching, itemsize)) for estimate in estimates]
        most = replace(max(needs, key=lambda need: need.memory), disk=max(need.disk for need in needs))
        if self.collects_importances and not method.uses_importances:  # The two passes take turns at each layer.
            work = Workload(self.inventory, *self.importance_text, bool(self._summary.download_bytes))
            beside = work.run_with(batching, itemsize).collecting_importances()
            most = Estimate(max(most.device, beside.device), max(most.host, beside.host), most.disk + beside.disk)
        return replace(most, host=most.host + self.imatrix_bytes)

    @property
    def model_name(self) -> str:
        return self.card.name or model_name(self.source.store.origin)

    @property
    def title(self) -> str:
        """The name that tells this conversion from the other rungs of a ladder."""
        return f"{self.report.name}:{self.variant}" if self.variant else self.report.name

    @cached_property
    def report(self) -> PlanReport:
        """What `hubquant plan` shows: the output's name and sizes, the notes, and the memory and disk needed."""
        report = self._summary
        notes = [*self.plan.notes, *self.notes, *report.notes]
        if report.run_memory and report.bpw < _MIN_RTN_BITS and self.method.name == RTN:
            notes.append(_TOO_COARSE)
        report = replace(report, method=self.method.name, notes=[*notes, *self.machine_notes])
        held = self.imatrix_bytes + sum(importance.sums.nbytes for importance in self.importances.values())
        report = replace(report, disk_bytes=self.output_bytes, memory_bytes=report.memory_bytes + held)
        if self.runs_model:
            disk = DiskNeeds.of([self])
            report = replace(report, disk_bytes=report.disk_bytes + disk.scratch, min_disk_bytes=disk.when_relayed)
        if self.method.calibrated:
            on_cpu, on_gpu = (self._calibration_needs(Batching(), itemsize) for itemsize in (4, 2))
            report = replace(report, memory_bytes=on_cpu.memory, device_memory_bytes=on_gpu.device)
        return report

    @property
    def _summary(self) -> PlanReport:
        """The part of the report that only the plan decides. That part takes a while for a large model."""
        key = self.choices, self.variant, self.own_label, self.card.name, self.context
        if self._summaries.get("of") != (self.plan, key):
            self._summaries.update(of=(self.plan, key), report=describe_plan(self))
        return self._summaries["report"]  # type: ignore[no-any-return]

    @property
    def artifacts(self) -> list[Artifact]:
        """The plan's artifacts, with configs that name the method."""
        return [
            replace(artifact, config=self.format.with_method(artifact.config, self.method))
            for artifact in self.plan.artifacts
        ]

    @property
    def plugins(self) -> list[Plugin]:
        """The plugins whose code decides the output's bytes."""
        registry = load_plugins()
        return [
            *filter(None, (self.plugin, registry.plugin_of_binding(self.inventory.binding), self.preset_plugin)),
            registry.owner(self.format),
            registry.owner(self.method),
        ]

    @property
    def plugin_versions(self) -> list[tuple[str, str]]:
        """The package and the version of each of the `plugins`."""
        return [(plugin.package, plugin.version) for plugin in self.plugins]

    @property
    def weight_files(self) -> list[str]:
        """The files that the hash of the source's weights covers.

        For a drafter alone from a local source, these are only the drafter's shards, to spare reading the whole model.
        """
        files = weight_files(self.source.store)
        if Part.TEXT not in self.choices.drop or self._is_from_the_hub:
            return files
        needed = files_holding(self.source, self.plan.source_tensors)
        return [file for file in files if file in needed or not is_shard(file)]

    @property
    def _is_from_the_hub(self) -> bool:
        return all(part.commit for part in self.source.store.origin.parts)

    def with_notes(self, notes: Sequence[str]) -> "PlannedConversion":
        """Add warnings, which the manifest and the card will show too."""
        return replace(self, notes=(*self.notes, *notes)) if notes else self

    def with_machine_note(self, note: str) -> "PlannedConversion":
        """Add a warning that holds only on this machine, and so stays out of the manifest."""
        return replace(self, machine_notes=(*self.machine_notes, note))

    def with_side_files(self, files: Mapping[str, bytes]) -> "PlannedConversion":
        """Return the plan with the hashes of the source's small files, and with warnings about those files."""
        weights = self.inventory.weights
        embeddings = (weight for weight in weights if weight.module and weight.module.role is Role.EMBEDDING)
        vocab_size = next((embedding.shape[0] for embedding in embeddings), None)
        planned = self.with_notes(list(source_notes(with_chat_template(files, self.chat_template), vocab_size)))
        planned = replace(planned, hashes=hash_all_but_weights(self.source, files))
        # The Hub lists its files' hashes, so the hash of the weights costs nothing there.
        return planned.with_weights_hash(Progress()) if self._is_from_the_hub else planned

    def with_weights_hash(self, progress: Progress) -> "PlannedConversion":
        """Return the plan with the hash of the source's weights. For a local source, that may mean reading them."""
        if self.hashes.weights:
            return self
        weights = hash_weights(self.source.store, self.weight_files, progress)
        return replace(self, hashes=msgspec.structs.replace(self.hashes, weights=weights))

    def copied_files(self, side_files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Return the source's small files that the format copies into the output, with the template that it gets."""
        files = with_chat_template(side_files, self.chat_template)
        return {file: data for file, data in files.items() if self.format.copies(file)}

    def weights_in(self, artifact: Artifact) -> list[Weight]:
        """Return the inventory's weights that go into this artifact."""
        return [weight for weight in self.inventory.weights if self.format.folder(weight.part) == artifact.folder]

    def manifests(self, backend: str) -> dict[str, Manifest]:
        """Return a draft of each artifact's manifest, by folder. A draft has no files or checksums yet."""
        report, versions = self.report, self._versions(backend)
        notes = [note for note in report.notes if note not in self.machine_notes]
        plan = msgspec.convert(vars(report) | {"notes": notes, "derived": self.inventory.binding.evidence}, PlanRecord)
        if record_chat := self.plan.layout.container.record_chat:
            plan = msgspec.structs.replace(plan, chat=record_chat())
        sections = self.card_sections(report)
        return {
            folder: Manifest(
                name=report.name,
                artifact=folder or "main",
                source=report.source,
                source_hashes=self.hashes,
                settings=self._settings(backend, is_drafter=bool(folder)),
                plan=plan,
                versions=versions,
                measurements=Measurements() if folder else self.measurements,
                files={},
                file_checksums={},
                tensors={},
                card=self.card,
                chat_template=self.chat_template,
                sections=sections,
                mirror=self.mirror,
                variant=self.variant,
            )
            for folder in (artifact.folder for artifact in self.plan.artifacts)
        }

    def _versions(self, backend: str) -> dict[str, str]:
        """Return the version of each package that the output's bytes depend on."""
        versions = {"hubquant": version("hubquant")} | dict(self.plugin_versions)
        libraries = [] if backend == "cpu" else [backend]
        if self.method.calibrated:
            libraries += ["torch", "transformers"]
        try:
            return versions | {library: version(library) for library in libraries}
        except PackageNotFoundError as error:
            remedy = f"Use --method {RTN}, or run: {install_command('calibrate')}"
            raise InputError(f"--method {self.method.name} needs {error.name}. {remedy}") from error

    def _settings(self, backend: str, is_drafter: bool) -> Settings:
        """Return the settings for a manifest. A drafter is never run, so it is neither calibrated nor measured."""
        method: dict[str, Any] = {"method": RTN}
        if not is_drafter:
            package = load_plugins().owner(self.method).package
            method = self.method.record() | {"method_package": None if package == PROJECT else package}
            method["asked_method"] = AUTO if self.auto else None
            if not isinstance(method.get("calibration", ""), str):  # A list of texts gets a title once it is read.
                del method["calibration"]
        recipe = None
        if self.recipe:
            content_hash = hash_json(self.recipe.content)
            recipe = RecipeRecord(name=self.recipe.title, dialect=self.recipe.dialect.name, hash=content_hash)
        return Settings(
            **{**self.choices.options(), **method, **self.permissions},
            format=self.format.name,
            label=self.own_label,
            preset_package=self.preset_plugin.package if self.preset_plugin else None,
            recipe=recipe,
            backend=backend,
        )


def model_name(origin: Origin) -> str:
    """Return the model's name for folders and repos. With an adapter, that is the adapter's name.

    A local adapter's folder is often just called `final`, so the base model's name is put before it.
    """
    adapter = origin.adapter
    if not adapter:
        return _slug(origin.name)
    if adapter.repo or origin.name.lower() in adapter.name.lower():
        return _slug(adapter.name)
    return f"{_slug(origin.name, 40)}-{_slug(adapter.name, 24)}"


def _slug(name: str, length: int = 64) -> str:
    """Return a folder's name with only the characters that a repo's name may hold."""
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"-+", "-", re.sub(r"[^\w.]|\.{2,}", "-", ascii_name))[:length].strip("-.") or "model"
