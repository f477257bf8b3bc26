"""Findings are the events of a calibration that become notes on the plan, such as a matrix that fell back to RTN."""

from collections import defaultdict
from collections.abc import Iterable

from hubquant.model.weights import Weight
from hubquant.text import abbreviate

# A weight's id, the event, and the name of the affected matrix. Findings are stored with their shards, so that a
# resumed run has them too.
Finding = tuple[str, str, str]
CALIBRATED = ""  # The event of a weight that saw enough tokens to be calibrated.
NOT_A_MODULE = "Rounded plainly, because the running model does not have them as modules"


def matrix_name(weight: Weight, piece: int) -> str:
    """Return the name by which a finding calls one matrix of a weight."""
    return f"{weight.label} (expert {piece})" if len(weight.shape) == 3 else weight.label


def as_notes(findings: Iterable[Finding], ids: Iterable[str]) -> list[str]:
    """Turn findings into one note per event. Weights are listed in the order of `ids`, even after a resumed run."""
    ranks, names = {id: rank for rank, id in enumerate(ids)}, defaultdict(list)
    for _, event, name in sorted(set(findings), key=lambda item: (ranks[item[0]], item[1], len(item[2]), item[2])):
        if event != CALIBRATED:
            names[event].append(name)
    return [f"{event}: {abbreviate(matrices, 2)}." for event, matrices in names.items()]
