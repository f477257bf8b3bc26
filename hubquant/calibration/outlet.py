"""`Outlet` is the calibration loop's interface to the output. `pipeline/shard_outlet.py` implements it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence

from hubquant.checkpoints.container import PlacedWeight
from hubquant.model.weights import Key
from hubquant.quants.codec import GridCodec
from hubquant_kernels import Packed


class Outlet(ABC):
    """The output, as a calibration sees it: which shards are finished, and what codes they hold.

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
