"""hubquant.json: the record of how an artifact was made, and of what it holds."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hubquant.errors import InputError
from hubquant.values.files import DRAFTER
from hubquant.values.json_text import dump_object, parse_object
from hubquant.values.plan import Scheme
from hubquant.values.reports import Origin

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
        modules = self.plan["modules"].items()
        return {n.removeprefix(prefix): Scheme(**v) for n, v in modules if n.startswith(prefix) == self.is_drafter}

    def replaces(self, other: "Manifest | None") -> bool:
        """Whether `other` is an earlier conversion of the same thing, which may be overwritten."""
        ours = self.source.title, self.source.fingerprint, self.artifact
        return other is not None and (other.source.title, other.source.fingerprint, other.artifact) == ours

    def to_bytes(self) -> bytes:
        record = {key: value for key, value in asdict(self).items() if value or key not in _OPTIONAL}
        return dump_object({"format_version": FORMAT_VERSION, **record})


def parse_manifest(data: bytes, file: str) -> Manifest:
    record = parse_object(data, file)
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{file} has format_version {version}, which is newer than this hubquant. Update hubquant.")
    try:
        record = {key: {} for key in _OPTIONAL} | record
        values = {item.name: record[item.name] for item in fields(Manifest)}
        for name, value in values.items():
            if not isinstance(value, str if name in ("name", "artifact") else dict):
                raise TypeError(f"{name} is of the wrong kind")
        manifest = Manifest(source=Origin(**values.pop("source")), **values)
        texts = (manifest.settings["format"], manifest.settings["method"], *manifest.settings.get("drop", ()))
        numbers = (*manifest.files.values(), *(scheme.bits for scheme in manifest.schemes.values()))
        if not all(isinstance(text, str) for text in texts) or not all(isinstance(number, int) for number in numbers):
            raise TypeError("a setting, a size or a width is of the wrong kind")
        return manifest
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({error!r}). Convert the model again.") from error


def manifest_if_sound(data: bytes) -> Manifest | None:
    try:
        return parse_manifest(data, "")
    except InputError:
        return None
