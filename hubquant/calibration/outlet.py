"""The interface between a calibration and the shard writer.

- A `Finding` records an event for the plan's notes, such as a matrix that fell back to RTN.
- `Outlet` is the output as the calibration loop sees it. `pipeline/shard_outlet.py` implements the class.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from hubquant.checkpoints.container import PlacedWeight
from hubquant.model.weights import Key, Weight
from hubquant.quants.codec import GridCodec
from hubquant.text import abbreviate
from hubquant_kernels import Packed

# Something that calibration noticed: a weight's id, the event, and the name of the affected matrix. Findings are stored
# with their shards, so that a resumed run has them too.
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


class Outlet(ABC):
    """The output, as a calibration sees it: which shards are finished, and what codes those hold.

    `shards` maps each shard's name to its contents. `has_deadline` says that the run pauses at a time limit.
    """

    shards: Mapping[str, Sequence[PlacedWeight]]
    has_deadline = False

    @property
    @abstractmethod
    def finished(self) -> Collection[str]:
        """The names of the shards that this run or an earlier one has written."""

    @abstractmethod
    def read(self, shard: str, placed: PlacedWeight, piece: int) -> Packed:
        """Read the codes of one matrix back from a finished shard."""

    def on_grid(self, shard: str) -> Iterator[tuple[Key, PlacedWeight, int]]:
        """Yield the key, weight and piece number of each matrix in the shard that a method can round."""
        for placed in self.shards[shard]:
            if isinstance(placed.codec, GridCodec) and not placed.repacked:
                for number, piece in enumerate(placed.weight.pieces):
                    yield (placed.weight.id, piece), placed, number

    def unfinished(self) -> list[str]:
        """Return the names of the shards that are not written yet."""
        finished = self.finished
        return [shard for shard in self.shards if shard not in finished]

    def unwritten(self) -> dict[Key, PlacedWeight]:
        """Return the matrices that a method can round and that belong to an unfinished shard."""
        return {key: placed for shard in self.unfinished() for key, placed, _ in self.on_grid(shard)}


class NoShards(Outlet):
    """The outlet of a pass that chooses no codes."""

    shards, finished = {}, ()

    def read(self, shard: str, placed: PlacedWeight, piece: int) -> Packed:
        raise KeyError(shard)
