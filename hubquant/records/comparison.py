"""What `compare` returns. `--json` prints the same fields."""

from dataclasses import asdict, dataclass
from typing import Any

from hubquant.records.reports import Evaluation


@dataclass(frozen=True)
class Compared:
    """One model. `kl` is its evaluation's."""

    model: str
    format: str
    weight_bytes: int
    kl: float
    evaluation: Evaluation


@dataclass(frozen=True)
class Comparison:
    """The `results` are in the order in which the models were given."""

    source: str
    results: list[Compared]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
