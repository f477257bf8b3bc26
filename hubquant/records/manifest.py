"""hubquant.json: the record of how an artifact was made, and of what it holds."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NotRequired, TypedDict

import msgspec

from hubquant.codecs.scheme import Packing, Scheme
from hubquant.errors import InputError
from hubquant.json_text import dump_object, parse_object
from hubquant.model.weights import DRAFTER
from hubquant.records.checksum import card_proper, file_checksum
from hubquant.records.files import CARD, is_weight_file
from hubquant.records.reports import Origin
from hubquant.text import some

FORMAT_VERSION = 1
# These are left out of the file where they are empty.
_OPTIONAL = (
    *("mirror", "sections", "card_checksums", "source_rows", "source_config", "source_config_file"),
    *("variant", "header_checksums", "source_tokenizer", "siblings", "other_files", "card"),
)


@dataclass(frozen=True)
class Manifest:
    """The content of hubquant.json. It has no time, path or host name, so it is the same on any machine.

    `plan` covers all artifacts of the conversion. This artifact's own are `files` (sizes), and the checksums of its
    `tensors` and of the other files that a loader reads.

    In some formats, a model's conversions share a folder and a repo. Each is then a `variant`, named by its preset.
    The latest has the others as its `siblings`, which list only their weight files.
    """

    name: str
    artifact: str
    source: Origin
    settings: dict[str, Any]
    plan: dict[str, Any]
    versions: dict[str, str]
    measurements: dict[str, Any] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    file_checksums: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)
    mirror: dict[str, Any] = field(default_factory=dict)  # What a mirror needs to tell whether its copy is up to date.
    sections: dict[str, str] = field(default_factory=dict)  # The plugins' Markdown for the card, by heading.
    card_checksums: dict[str, str] = field(default_factory=dict)  # Of the card and its plot, which users may edit.
    source_rows: dict[str, str] = field(default_factory=dict)  # By weight id, a hash of its first row in the source.
    source_config: str = ""  # A hash of the source's settings that change what its weights compute.
    source_config_file: str = ""  # A hash of all of them.
    variant: str = ""
    header_checksums: dict[str, str] = field(default_factory=dict)  # Of the weight files, if they hold the config.
    source_tokenizer: str = ""  # A hash of the source's files that went into those headers.
    siblings: list["Manifest"] = field(default_factory=list)
    other_files: dict[str, int] = field(default_factory=dict)  # The sizes of the GGUF files that others have added.
    card: dict[str, Any] = field(default_factory=dict)  # The publisher's name, base model, licence, tags and template.

    @property
    def is_drafter(self) -> bool:
        return self.artifact == DRAFTER

    @property
    def schemes(self) -> dict[str, Scheme]:
        """This artifact's packed modules, by the format's name."""
        prefix = f"{DRAFTER}."
        return {
            name.removeprefix(prefix): Scheme(packing["bits"], packing["group_size"], packing.get("mode", ""))
            for name, packing in self.plan["modules"].items()
            if name.startswith(prefix) == self.is_drafter
        }

    @property
    def shards(self) -> dict[str, int]:
        """The sizes of this artifact's shards, as planned."""
        own = [each for each in self.plan.get("artifacts", ()) if bool(each.get("folder")) == self.is_drafter]
        return dict(own[0].get("shards", {})) if own else {}

    @property
    def variants(self) -> list["Manifest"]:
        """This manifest and its siblings, each as it would be if it were the latest."""
        shared = {file: size for file, size in self.files.items() if not is_weight_file(file)}
        listed = [self.as_sibling, *self.siblings]
        return [
            replace(
                each,
                files=each.files | shared,
                file_checksums=self.file_checksums,
                card_checksums=self.card_checksums,
                other_files=self.other_files,
                siblings=by_name(other for other in listed if other is not each),
            )
            for each in listed
        ]

    @property
    def as_sibling(self) -> "Manifest":
        own = {file: size for file, size in self.files.items() if is_weight_file(file)}
        return replace(self, files=own, file_checksums={}, card_checksums={}, other_files={}, siblings=[])

    def variant_named(self, name: str) -> "Manifest | None":
        return next((each for each in self.variants if each.variant.lower() == name.lower()), None)

    def displaces(self, old: "Manifest | None") -> list["Manifest"]:
        """The conversions in a folder or repo that cannot stay beside this one. `old` is the manifest there."""
        if not old:
            return []
        if self.variant and old.variant and self.replaces(old):
            return [each for each in [old.variant_named(self.variant)] if each]
        return old.variants

    def replaces(self, other: "Manifest | None") -> bool:
        """Whether `other` is an earlier conversion of the same thing, which may be overwritten."""
        return other is not None and other._subject == self._subject

    def has_weights_of(self, other: "Manifest") -> bool:
        """Whether both were made from the same version of one source, as far as their hashes tell."""
        has_same_rows = all(other.source_rows.get(id, row) == row for id, row in self.source_rows.items())
        return self.replaces(other) and has_same_rows and self.source_config == other.source_config

    @property
    def _subject(self) -> object:
        return [(part.title, part.fingerprint) for part in self.source.parts], self.artifact

    @property
    def is_calibrated(self) -> bool:
        return "calibration" in self.measurements

    @property
    def evaluation(self) -> dict[str, Any] | None:
        return self.measurements.get("evaluation")

    @property
    def is_costly(self) -> bool:
        """Whether the model had to be run to make this artifact."""
        return bool(self.measurements)

    @property
    def description(self) -> str:
        steps = [f"calibrated with {self.settings['method']}"] if self.is_calibrated else []
        if self.evaluation:
            steps.append("evaluated")
        return f"a model that was {' and '.join(steps) or 'rounded plainly'}"

    def is_lost_to(self, new: "Manifest | None") -> bool:
        """Whether replacing this artifact by `new` would destroy a calibration or an evaluation."""
        is_repeated = new and new.tensors == self.tensors and self.measurements.items() <= new.measurements.items()
        return self.is_costly and not is_repeated

    def changed_settings(self, old: "Manifest") -> list[str]:
        """The settings that differ from those of `old`, of those that bear on the weights."""
        keys = {*self.settings, *old.settings} - {"backend", "shard_size"}
        return sorted(key for key in keys if self.settings.get(key) != old.settings.get(key))

    def is_own_card(self, card: bytes) -> bool:
        """Whether the card is as it was written. The first release recorded only its size, so there this is a guess."""
        if not self.card_checksums:
            return len(card_proper(card)) == self.files.get(CARD)
        return file_checksum(CARD, card) == self.card_checksums.get(CARD)

    def to_bytes(self) -> bytes:
        return dump_object({"format_version": FORMAT_VERSION, **_without_defaults(asdict(self))})


def by_name(variants: Iterable[Manifest]) -> list[Manifest]:
    return sorted(variants, key=lambda each: each.variant)


def _without_defaults(record: dict[str, Any]) -> dict[str, Any]:
    del (record["source"]["adapter"] or record["source"])["adapter"]
    record["siblings"] = [_without_defaults(each) for each in record["siblings"]]
    return {key: value for key, value in record.items() if value or key not in _OPTIONAL}


class _Settings(TypedDict):
    format: str
    method: str
    drop: NotRequired[list[str]]


class _Plan(TypedDict):
    modules: dict[str, Packing]
    artifacts: NotRequired[list[dict[str, Any]]]


class _Relied(TypedDict):
    """What the commands rely on, within the fields that may hold anything."""

    settings: _Settings
    plan: _Plan
    siblings: NotRequired[list["_Relied"]]


def parse_manifest(data: bytes, file: str) -> Manifest:
    record = parse_object(data, file)
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{file} has format_version {version}, which is newer than this hubquant. Update hubquant.")
    try:
        if lacking := [item.name for item in fields(Manifest) if item.name not in (*record, *_OPTIONAL)]:
            raise ValueError(f"it lacks {some(lacking)}")
        msgspec.convert(record, _Relied)
        manifest = msgspec.convert(record, Manifest)
        if unlisted := manifest.file_checksums.keys() - manifest.files.keys():
            raise ValueError(f"it has a checksum but no size for {some(sorted(unlisted))}")
        return manifest
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{file} is damaged ({error}). Convert the model again.") from error


def manifest_if_sound(data: bytes) -> Manifest | None:
    try:
        return parse_manifest(data, "")
    except InputError:
        return None
