"""Receipts: the proof that a shard is finished, by which a later run can skip that shard."""

from dataclasses import asdict, dataclass, field
from typing import Any

from hubquant.errors import InputError
from hubquant.json_text import dump_object, parse_object

SUFFIX = ".receipt"


@dataclass(frozen=True)
class Receipt:
    """A finished shard's record.

    `key` is a hash of all that the shard's bytes depend on. `compared` counts the weights that were checked against the
    source.
    """

    key: str
    checksums: dict[str, str]
    compared: int
    sha256: str = ""  # Known once the shard is uploaded.
    notes: list[str] = field(default_factory=list)
    findings: list[list[str]] = field(default_factory=list)  # Calibration events: [weight id, event, matrix name].
    choice: dict[str, Any] = field(default_factory=dict)  # The method that `auto` chose, with the run's resume `key`.
    # What the shard shares with other shards, if the runtime rounds activations. See `input_scaling.py`.
    input_peaks: dict[str, float] = field(default_factory=dict)
    smoothings: list[dict[str, Any]] = field(default_factory=list)

    def to_bytes(self) -> bytes:
        return dump_object(asdict(self))


@dataclass(frozen=True)
class Uploaded:
    """A file that the repo already has, so that a commit can take it without sending it again."""

    commit: str
    path: str
    sha256: str


def parse_receipt(data: bytes) -> Receipt | None:
    """Parse a receipt. Return None if it was cut short."""
    try:
        return Receipt(**parse_object(data, SUFFIX))
    except (InputError, TypeError):
        return None


def receipt_for(key: str, data: bytes) -> Receipt | None:
    """Parse a receipt. Return None if it belongs to another conversion, or was cut short."""
    receipt = parse_receipt(data)
    return receipt if receipt and receipt.key == key else None
