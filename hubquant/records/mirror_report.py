"""What `mirror` returns. `--json` prints the same fields."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from hubquant.records.reports import Published

Status = Literal[
    "converted",
    "refreshed",
    "would-convert",
    "would-refresh",
    "up-to-date",
    "paused",
    "deferred",
    "skipped",
    "held-back",
    "failed",
]


@dataclass(frozen=True)
class Mirrored:
    """What became of one source in one preset. A watch that could not be listed has its pattern and no `repo`."""

    source: str
    repo: str | None
    status: Status
    reason: str = ""
    published: list[Published] = field(default_factory=list)
    variant: str = ""  # Its preset, if several share the repo.


@dataclass(frozen=True)
class MirrorReport:
    results: list[Mirrored]
    dry_run: bool
    seconds: float

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(result.status for result in self.results))

    @property
    def ok(self) -> bool:
        return "failed" not in self.counts

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "counts": self.counts, **asdict(self)}
