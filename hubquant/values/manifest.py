"""hubquant.json: the record of how an artifact was made, and of what it holds."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, NotRequired, TypedDict

import msgspec

from hubquant.errors import InputError
from hubquant.values.files import DRAFTER
from hubquant.values.json_text import dump_object, parse_object
from hubquant.values.plan import Scheme
from hubquant.values.reports import Origin, Packing
from hubquant.values.text import some

FORMAT_VERSION = 1
_OPTIONAL = ("mirror", "sections")  # Left out of the file where they are empty.


@dataclass(frozen=True)
class Manifest:
    """It holds no time, path or host name, so the same conversion gives the same file anywhere.

    `plan` covers all artifacts of the conversion. This artifact's own are `files` (sizes), and the checksums of its
    `tensors` and of the other files that a loader reads.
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

    @property
    def is_drafter(self) -> bool:
        return self.artifact == DRAFTER

    @property
    def schemes(self) -> dict[str, Scheme]:
        """This artifact's packed modules, by the format's name."""
        prefix = f"{DRAFTER}."
        return {
            name.removeprefix(prefix): Scheme(packing["bits"], packing["group_size"], packing.get("mode", Scheme.mode))
            for name, packing in self.plan["modules"].items()
            if name.startswith(prefix) == self.is_drafter
        }

    def replaces(self, other: "Manifest | None") -> bool:
        """Whether `other` is an earlier conversion of the same thing, which may be overwritten."""
        ours = self.source.title, self.source.fingerprint, self.artifact
        return other is not None and (other.source.title, other.source.fingerprint, other.artifact) == ours

    def to_bytes(self) -> bytes:
        record = {key: value for key, value in asdict(self).items() if value or key not in _OPTIONAL}
        return dump_object({"format_version": FORMAT_VERSION, **record})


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
