"""hubquant.json: the record of how an artifact was made, and of what it holds."""

import base64
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hubquant.errors import InputError
from hubquant.json_text import dump_object, parse_object
from hubquant.model.smoothing import Smoothing
from hubquant.model.weights import DRAFTER
from hubquant.quants.scheme import NVFP4_W4A4, Packing, Scheme
from hubquant.records.chat import ChatRecord
from hubquant.records.files import is_weight_file
from hubquant.records.migration import from_format_1
from hubquant.records.provenance import Provenance, SourceHashes, differing_keys, hash_values
from hubquant.records.results import ArtifactReport, CompanionReport, Evaluation, Origin, RunMemory
from hubquant.text import abbreviate
from hubquant_cards import template_metadata

FORMAT_VERSION = 2
# These settings never make a copy outdated. They only choose the kernels, override a refusal, say who chose a method,
# name the output, or name a file whose hash is recorded too.
_IGNORED_SETTINGS = ("backend", "accept_differences", "no_adapter", "asked_method", "label", "imatrix")
_METHOD_CHOICES = ("method", "measure", "imatrix", "calibration", "samples", "seq_len", "iters", "batch_size")
_METHOD_SETTINGS = (
    *_METHOD_CHOICES,
    "imatrix_hash",
    *("accumulation", "damping", "damping_step", "group_aware", "fewest_tokens", "steps", "method_package"),
)
# The keys of a card's metadata that a GGUF header repeats. The manifest calls them its "terms".
_TERMS = ("license", "license_name", "license_link", "base_model", "pipeline_tag")
# The fields of a manifest that describe what all variants share.
_SHARED_FIELDS = ("file_checksums", "card_checksums", "pushed_edits", "other_files", "companions")


class _Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A part of the manifest. A field that has its default value is left out of the file."""

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


class _Choices(_Record, frozen=True, kw_only=True):
    """The settings that a user can give. Each field is the flag of that name, in the order of the card's command."""

    preset: str | None = None
    size: str | None = None
    set: list[str] = []
    group_size: int | None = None
    dtype: str | None = None
    drop: list[str] = []
    shard_size: int | None = None
    format: str
    method: str
    measure: bool = False
    imatrix: str | None = None
    calibration: str | None = None
    samples: int | None = None
    seq_len: int | None = None
    iters: int | None = None
    batch_size: int | None = None

    @property
    def needs_calibration(self) -> bool:
        """Whether these choices include something that plain rounding cannot give, whatever the method."""
        return bool(self.measure or self.calibration or self.imatrix)


class RecipeRecord(_Record, frozen=True, kw_only=True):
    """The recipe that gave the bit widths. `hash` is of its content."""

    name: str
    dialect: str
    hash: str = ""


class Settings(_Choices, frozen=True, kw_only=True):
    """The settings that a conversion used, with the defaults of its method filled in."""

    label: str | None = None
    asked_method: str | None = None  # "auto" if hubquant chose the `method`. None if the user or a recipe named it.
    imatrix_hash: str | None = None  # Of the content of the file that `imatrix` names.
    accumulation: int | None = None
    damping: float | None = None
    damping_step: float | None = None
    group_aware: bool | None = None
    fewest_tokens: float | None = None
    steps: list[str] = []
    method_package: str | None = None
    preset_package: str | None = None
    recipe: RecipeRecord | None = None
    accept_differences: bool = False
    no_adapter: bool = False
    backend: str | None = None

    @property
    def is_default_method(self) -> bool:
        """Whether the user left the method wholly to hubquant."""
        return self.asked_method is not None and not self.needs_calibration

    @property
    def has_asked_for_calibration(self) -> bool:
        """Whether the user asked for a calibration. This is known before any calibration text is read."""
        return (self.samples is not None or self.needs_calibration) and not self.is_default_method


class MirrorEvaluation(_Record, frozen=True, kw_only=True):
    """The text and the windows on which a mirror's config has its copies evaluated."""

    eval: str | None = None
    samples: int | None = None
    seq_len: int | None = None


class MirrorSettings(_Choices, frozen=True, kw_only=True):
    """The settings that a mirror's config gives, without defaults. A local file is recorded by its hash."""

    context: str | int | None = None
    recipe: str | None = None
    eval: MirrorEvaluation | None = None


class MirrorRecord(_Record, frozen=True, kw_only=True):
    """What a mirror's config asks of a copy. A run compares this record with the config without planning anything."""

    settings: MirrorSettings
    card: str = ""  # A hash of the choices for the card.
    may_lack_method: bool = False  # Format 1 recorded `rtn` for a config without a method too.

    def provenance(self, source: Origin, hashes: SourceHashes, is_calibrated: bool) -> Provenance:
        return Provenance(source, hashes, self.settings.to_dict(), self.card, is_calibrated, is_mirrored=True)

    def with_method_of(self, other: "MirrorRecord") -> "MirrorRecord":
        """Return this record with the other's method and that method's settings."""
        method = {key: getattr(other.settings, key) for key in _METHOD_CHOICES}
        return replace(self, settings=replace(self.settings, **method))

    def with_evaluation(self, evaluation: MirrorEvaluation | None) -> "MirrorRecord":
        return replace(self, settings=replace(self.settings, eval=evaluation))


class CardChoices(_Record, frozen=True, kw_only=True):
    """What the publisher has chosen for the card: the flags `--name`, `--license` and so on."""

    name: str | None = None
    base_model: str | None = None
    license: str | None = None
    tags: list[str] = []
    template: str | None = None


class PlanRecord(_Record, frozen=True, kw_only=True):
    """The fields of `PlanReport` that are the same on any machine. It covers all artifacts of the conversion."""

    model_type: str
    format: str
    source_bytes: int
    bpw: float
    disk_bpw: float
    weight_bytes: int
    artifacts: list[ArtifactReport]
    modules: dict[str, Packing]
    dropped: dict[str, list[str]]
    notes: list[str]
    trust_remote_code: bool = False
    run_memory: RunMemory | None = None
    label: str = ""
    derived: str = ""  # How a family without a plugin was checked.
    chat: ChatRecord | None = None  # Only for a GGUF file that generates text.
    companions: dict[str, CompanionReport] = {}


class TextFingerprint(_Record, frozen=True, kw_only=True):
    """Hashes of one in `every` phrases of a calibration text. An evaluation uses the hashes to avoid that text."""

    every: int
    marks: str

    def share_in(self, other: "TextFingerprint") -> float:
        """Return the share of these phrases that the other text has too."""
        ours, theirs = (set(memoryview(base64.b64decode(each.marks)).cast("I")) for each in (self, other))
        return len(ours & theirs) / max(len(ours), 1)


class CalibrationRecord(_Record, frozen=True, kw_only=True):
    """The text that has calibrated a copy."""

    text: str
    tokens: int
    fingerprint: TextFingerprint


@dataclasses.dataclass(frozen=True)
class EvaluationRecord(Evaluation):
    """An evaluation as a manifest stores it."""

    caveat: str = ""  # What the figures include or leave out.
    is_default: bool = False  # Whether a push made this evaluation without being asked.


class Measurements(_Record, frozen=True, kw_only=True):
    """The results of running the model: its calibration, its sensitivity and its evaluation."""

    calibration: CalibrationRecord | None = None
    sensitivity_by_layer: list[float] = []
    evaluation: EvaluationRecord | None = None
    smoothings: list[Smoothing] = []  # `verify` needs them to compare the weights with the source's.


class CompanionRecord(_Record, frozen=True, kw_only=True):
    """A weight file that all variants share, such as the vision projector, with its checksums."""

    file: str
    size: int
    header_checksum: str = ""
    tensors: dict[str, str] = {}
    sha256: str = ""  # Only in a repo.
    source_weights: str = ""  # The hash of the source's weights that gave it.

    def has_content_of(self, other: "CompanionRecord") -> bool:
        return (self.file, self.header_checksum, self.tensors) == (other.file, other.header_checksum, other.tensors)


class Manifest(_Record, frozen=True, kw_only=True):
    """The content of hubquant.json. It has no time, path or host name, so it is the same on any machine.

    In some formats, a model's conversions share a folder and a repo. Each is then a `variant`, named by its preset.
    The latest variant is the file's top-level object. The others are `siblings`, which list only their weight files.
    """

    name: str
    artifact: str
    source: Origin
    source_hashes: SourceHashes
    settings: Settings
    plan: PlanRecord
    versions: dict[str, str]
    measurements: Measurements
    files: dict[str, int]  # The size of each file as it was written.
    file_checksums: dict[str, str]  # Of the small files that a loader reads.
    tensors: dict[str, str]  # The checksum of each tensor.
    header_checksums: dict[str, str] = {}  # Of the weight files, if they hold the config.
    header_terms: str = ""  # The `terms` that such a header states. It is empty if the header states none.
    card_checksums: dict[str, str] = {}  # Of the card, its plot and Ollama's files.
    card: CardChoices = CardChoices()
    chat_template: str | None = None  # The text of `--chat-template`. It is empty if that asked for the source's own.
    is_retokenized: bool = False  # Whether a template or the tokenizer's settings have changed since `measurements`.
    sections: dict[str, str] = {}  # The plugins' Markdown for the card, by heading.
    mirror: MirrorRecord | None = None
    held_back_by: float | None = None  # The limit that the KL divergence is over. A push leaves such a copy out.
    uploaded: dict[str, str] = {}  # In a repo: the SHA-256 of each weight file, which the Hub's file tree also gives.
    pushed_edits: dict[str, str] = {}  # In a repo: the checksums of edited files that came from a folder.
    earlier_templates: list[str] = []  # The hash of each `chat_template` that the folder or repo had before.
    variant: str = ""
    outdated: bool = False  # Whether a later conversion to this folder or repo found that the source had changed.
    siblings: list["Manifest"] = []
    other_files: dict[str, int] = {}  # The sizes of the GGUF files that other tools have added.
    companions: dict[str, CompanionRecord] = {}  # By part, such as `vision`. `files` and `tensors` leave them out.

    @property
    def is_drafter(self) -> bool:
        return self.artifact == DRAFTER

    @property
    def schemes(self) -> dict[str, Scheme]:
        """This artifact's packed modules, by the format's name."""
        prefix = f"{DRAFTER}."
        return {
            name.removeprefix(prefix): Scheme(packing["bits"], packing["group_size"], packing.get("mode", ""))
            for name, packing in self.plan.modules.items()
            if name.startswith(prefix) == self.is_drafter
        }

    @property
    def shards(self) -> dict[str, int]:
        """The sizes of this artifact's weight files, as planned."""
        return next((dict(each.shards) for each in self.plan.artifacts if bool(each.folder) == self.is_drafter), {})

    @property
    def companion_files(self) -> dict[str, int]:
        return {companion.file: companion.size for companion in self.companions.values()}

    def of_companion(self, companion: CompanionRecord) -> "Manifest":
        """Return a manifest that lists only a companion, so that its file can be checked as a variant's is."""
        return replace(
            self.as_sibling,
            files={companion.file: companion.size},
            tensors=companion.tensors,
            header_checksums={companion.file: companion.header_checksum},
            uploaded={companion.file: companion.sha256} if companion.sha256 else {},
        )

    def record_of(self, file: str) -> "Manifest":
        """Return the manifest that has a weight file's checksums: a companion's, or else this one."""
        return next((self.of_companion(each) for each in self.companions.values() if each.file == file), self)

    @property
    def terms(self) -> str:
        """A hash of the licence, base model, task and name, as the source's card and the publisher give them."""
        cards = [*(part.metadata for part in self.source.parts), template_metadata(self.card.template or "")]
        stated = ({key: card[key] for key in _TERMS if key in card} for card in cards)
        return hash_values(*stated, self.card.license, self.card.base_model, self.card.name)

    @property
    def has_old_terms(self) -> bool:
        """Whether a GGUF header states another licence, base model, task or name than the manifest now has."""
        return self.header_terms not in ("", self.terms)

    @property
    def checksums(self) -> dict[str, str]:
        """The checksums of all small files as they were written."""
        return self.file_checksums | self.card_checksums

    @property
    def provenance(self) -> Provenance:
        """What this artifact was made from, for `diff`."""
        settings = {key: value for key, value in self.settings.to_dict().items() if key not in _IGNORED_SETTINGS}
        # Which windows are taken from the bundled text is hubquant's choice, and a later release may choose better.
        text = self.measurements.calibration
        settings["calibration text"] = text if self.settings.calibration else text and text.tokens
        # Measured bits are not known in advance, so the recipe's hash stands in. Under a size, a GGUF file's bits also
        # depend on the length of its header, and a longer template is no reason to convert.
        if not (self.settings.measure or (self.variant and self.settings.size and not self.settings.recipe)):
            settings |= {"widths": self.plan.modules, "recipe": self.settings.recipe and self.settings.recipe.name}
        card = self.name, self.card, self.plan.run_memory and self.plan.run_memory.context
        return self._with_file_facts(Provenance(self.source, self.source_hashes, settings, card, self._has_read_text))

    @property
    def mirror_provenance(self) -> Provenance:
        """The provenance with the settings as a mirror's config gave them."""
        assert self.mirror
        return self._with_file_facts(self.mirror.provenance(self.source, self.source_hashes, self._has_read_text))

    def _with_file_facts(self, provenance: Provenance) -> Provenance:
        """Add what the files hold besides the weights, which decides whether a refresh can update them."""
        return dataclasses.replace(
            provenance,
            embeds_files=self.embeds_files,
            stores_input_scales=any(each.get("mode") == NVFP4_W4A4.mode for each in self.plan.modules.values()),
            chat_template=self.chat_template or "",
        )

    @property
    def is_calibrated(self) -> bool:
        return self._has_read_text or self.settings.imatrix is not None

    @property
    def _has_read_text(self) -> bool:
        """Whether the weights depend on the tokenizer. With a given importance matrix they do not."""
        return self.measurements.calibration is not None

    @property
    def embeds_files(self) -> bool:
        """Whether the weight files hold the config and the tokenizer, as in GGUF."""
        return bool(self.header_checksums)

    @property
    def evaluation(self) -> EvaluationRecord | None:
        return self.measurements.evaluation

    @property
    def asked_measurements(self) -> Measurements:
        """The calibration and the evaluation that the user asked for. The default ones are quick to make again."""
        asked = Measurements() if self.settings.is_default_method else self.measurements
        return replace(asked, evaluation=None if self.evaluation and self.evaluation.is_default else self.evaluation)

    @property
    def description(self) -> str:
        """How the model was made, for a message such as "The folder holds a model that was evaluated"."""
        steps = [f"calibrated with {self.settings.method}"] if self.is_calibrated else []
        if self.evaluation:
            steps.append("evaluated")
        return f"a model that was {' and '.join(steps) or 'rounded plainly'}"

    def changed_settings(self, old: "Manifest") -> list[str]:
        """List the settings that differ from `old`'s and affect the values of the weights."""
        ours, theirs = (each.settings.to_dict() for each in (self, old))
        for settings in (ours, theirs):
            settings.get("recipe", {}).pop("hash", None)
        return [key for key in differing_keys(ours, theirs) if key not in (*_IGNORED_SETTINGS, "shard_size")]

    def changed_choices(self, old: "Manifest") -> list[str]:
        """List the `changed_settings`, without the method's if nobody had chosen `old`'s method."""
        unchosen = _METHOD_SETTINGS if old.settings.is_default_method else ()
        return [key for key in self.changed_settings(old) if key not in unchosen]

    def with_method_of(self, made: "Manifest") -> "Manifest":
        """Return this draft as if it asked for the method, the settings and the text that gave a finished copy."""
        settings = replace(self.settings, **{key: getattr(made.settings, key) for key in _METHOD_SETTINGS})
        if settings.recipe and (recipe := made.settings.recipe) and not recipe.hash:  # Format 1 has only its name.
            settings = replace(settings, recipe=replace(settings.recipe, hash=""))
        return replace(self, settings=settings, measurements=made.measurements)

    def with_header(self, file: str, checksum: str, growth: int) -> "Manifest":
        """Return the manifest with a new header for one weight file. The header makes it `growth` bytes larger."""
        plan = replace(self.plan, weight_bytes=self.plan.weight_bytes + growth)
        for part, old in self.companions.items():
            if old.file == file:
                new = replace(old, size=old.size + growth, header_checksum=checksum, sha256="")
                report = dataclasses.replace(plan.companions[part], size=new.size)
                plan = replace(plan, companions=plan.companions | {part: report})
                return replace(self, plan=plan, companions=self.companions | {part: new})
        model, *others = plan.artifacts
        size = {file: self.files[file] + growth}
        model = dataclasses.replace(model, weight_bytes=model.weight_bytes + growth, shards=model.shards | size)
        plan = replace(plan, artifacts=[model, *others])
        return replace(
            self, plan=plan, files=self.files | size, header_checksums=self.header_checksums | {file: checksum}
        )

    def with_evaluation(self, evaluation: EvaluationRecord | None) -> "Manifest":
        return replace(self, measurements=replace(self.measurements, evaluation=evaluation))

    def without_file(self, name: str) -> "Manifest":
        """Return the manifest without one of its small files."""
        checksums = {file: checksum for file, checksum in self.file_checksums.items() if file != name}
        return replace(self, files={f: size for f, size in self.files.items() if f != name}, file_checksums=checksums)

    @property
    def variants(self) -> list["Manifest"]:
        """This manifest and then its siblings, each with the files that all of them share."""
        listed = [self.as_sibling, *self.siblings]
        return [self.with_variants(each, (other for other in listed if other is not each)) for each in listed]

    def variant_named(self, name: str) -> "Manifest | None":
        return next((each for each in self.variants if each.variant.lower() == name.lower()), None)

    @property
    def as_sibling(self) -> "Manifest":
        """This variant without the files that it shares with others."""
        own = {file: size for file, size in self.files.items() if is_weight_file(file)}
        shared: dict[str, Any] = {field: {} for field in _SHARED_FIELDS}
        return replace(self, files=own, siblings=[], **shared)

    def with_variants(self, latest: "Manifest", siblings: Iterable["Manifest"]) -> "Manifest":
        """Return a manifest with these variants, and with this manifest's shared files."""
        return replace(
            latest,
            files=latest.as_sibling.files | {f: size for f, size in self.files.items() if not is_weight_file(f)},
            siblings=sorted((each.as_sibling for each in siblings), key=lambda each: each.variant),
            **{field: getattr(self, field) for field in _SHARED_FIELDS},
        )

    def to_bytes(self) -> bytes:
        return dump_object({"format_version": FORMAT_VERSION, **self.to_dict()})


def shared_card(choices: Sequence[CardChoices]) -> CardChoices:
    """Merge the choices that were made for a shared card. Where two differ, the first in the list wins."""
    return CardChoices(**{key: value for each in reversed(choices) for key, value in each.to_dict().items()})


def recorded_template(variants: Sequence[Manifest]) -> str | None:
    """Return what `--chat-template` last gave for a folder or a repo with these variants, or None if it never did."""
    current = [each for each in variants if not each.outdated] or variants
    return next((each.chat_template for each in current if each.chat_template is not None), None)


def parse_manifest(data: bytes, file: str) -> Manifest:
    """Parse a manifest of any released format version, or refuse it. `file` names it in errors."""
    record = parse_object(data, file)
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{file} has format_version {version}, which is newer than this hubquant. Update hubquant."
        )
    try:
        manifest = msgspec.convert(from_format_1(record) if version == 1 else record, Manifest)
        if unlisted := manifest.file_checksums.keys() - manifest.files.keys():
            raise ValueError(f"it has a checksum but no size for {abbreviate(sorted(unlisted))}")
        if not all(each.shards for each in (manifest, *manifest.siblings)):
            raise ValueError("its plan has no weight files")
        return manifest
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{file} is damaged ({error}). Convert the model again.") from error


class NewerFormatError(InputError):
    """A later hubquant wrote the manifest. Treating the manifest as damaged would let `--force` destroy its model."""


def manifest_if_sound(data: bytes, file: str) -> Manifest | None:
    """Parse a manifest, and return None if it is damaged."""
    try:
        return parse_manifest(data, file)
    except NewerFormatError:
        raise
    except InputError:
        return None
