"""hubquant.json: the record of how an artifact was made, and of what it holds."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hubquant.errors import InputError
from hubquant.values.files import DRAFTER
from hubquant.values.json_text import dump_object, parse_object
from hubquant.values.plan import Scheme
from hubquant.values.reports import Origin

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    """It holds no time, path or host name, so the same conversion gives the same file anywhere.

    `plan` covers all artifacts of the conversion. `files` (sizes) and `tensors` (checksums) are this artifact's.
    """

    name: str
    artifact: str
    source: Origin
    settings: dict[str, Any]
    plan: dict[str, Any]
    versions: dict[str, str]
    measurements: dict[str, Any] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)

    @property
    def is_drafter(self) -> bool:
        return self.artifact == DRAFTER

    @property
    def schemes(self) -> dict[str, Scheme]:
        """This artifact's packed modules, by the format's name."""
        prefix = f"{DRAFTER}."
        modules = self.plan["modules"].items()
        return {n.removeprefix(prefix): Scheme(**v) for n, v in modules if n.startswith(prefix) == self.is_drafter}

    def replaces(self, data: bytes) -> bool:
        """Whether `data` is the manifest of an earlier conversion of the same thing, which may be overwritten."""
        try:
            other = parse_manifest(data, "")
        except InputError:
            return False
        return (other.source.title, other.artifact) == (self.source.title, self.artifact)

    def to_bytes(self) -> bytes:
        return dump_object({"format_version": FORMAT_VERSION, **asdict(self)})


def parse_manifest(data: bytes, file: str) -> Manifest:
    record = parse_object(data, file)
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{file} has format_version {version}, which is newer than this hubquant. Update hubquant.")
    try:
        values = {item.name: record[item.name] for item in fields(Manifest)}
        for name, value in values.items():
            if not isinstance(value, str if name in ("name", "artifact") else dict):
                raise TypeError(f"{name} is of the wrong kind")
        return Manifest(source=Origin(**values.pop("source")), **values)
    except (KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error!r}). Convert the model again.") from error
