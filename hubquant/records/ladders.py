"""What the commands return for several presets or formats. `--json` prints the same fields."""

from dataclasses import asdict, dataclass, field
from typing import Any

from hubquant.records.reports import Conversion, PlanReport


@dataclass(frozen=True)
class Failure:
    """A rung that was refused or has failed, with the exit status that it would have had alone."""

    preset: str
    format: str
    error: str
    status: int

    @property
    def title(self) -> str:
        return " in ".join(filter(None, (self.preset, self.format)))


@dataclass(frozen=True)
class LadderPlan:
    plans: list[PlanReport]
    failures: list[Failure]

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


@dataclass(frozen=True)
class Ladder:
    """`conversions` includes the rungs that an earlier run has made. `collections` has the addresses on the Hub."""

    conversions: list[Conversion]
    failures: list[Failure]
    seconds: float
    collections: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "conversions": [conversion.to_dict() for conversion in self.conversions],
            "failures": [asdict(failure) for failure in self.failures],
            "seconds": self.seconds,
            "collections": self.collections,
        }
