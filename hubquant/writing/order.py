"""Which shards to write, and in what order their parts are made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

from hubquant.formats.base import Format
from hubquant.sources.read_ahead import Span, spans
from hubquant.sources.source import Source
from hubquant.values.plan import Job, Shard
from hubquant.values.receipt import SUFFIX
from hubquant.writing.codes import CodeStore


@dataclass(frozen=True, eq=False)
class Order:
    """A shard to be made in `folder` and, if there is a `repo`, to be sent there. `key` is for its receipt.

    `position` counts the weights before it in its plan, which makes it comparable between formats.
    """

    shard: Shard
    format: Format
    position: int
    folder: Path
    key: str
    codes: CodeStore | None = None
    repo: str | None = None

    @property
    def path(self) -> Path:
        return self.folder / self.shard.file

    @property
    def receipt_path(self) -> Path:
        return self.folder / f".{self.shard.file}{SUFFIX}"


class Share(NamedTuple):
    """The rows of a job, from `start`, that one piece of the source gives."""

    order: Order
    job: Job
    start: int


def in_reading_order(source: Source, orders: Sequence[Order], room: int) -> Iterator[list[Share]]:
    """Layer by layer, and within a layer as the source has them. Shares of the same source rows come together.

    A stack of experts is one job, but its pieces lie between those of other jobs. Taken job by job, each would be a
    request of its own. The orders may be of several plans, which then share one reading of the source.
    """

    def place(share: Share) -> Span:
        return spans(source, share.job.weight.locate(share.start)[0])[0]

    for turn in _turns(orders, room):
        shares = [
            Share(order, job, number * job.weight.piece_rows)
            for order, job in turn
            for number in range(len(job.weight.pieces))
        ]
        yield from (list(same) for _, same in groupby(sorted(shares, key=place), place))


def _turns(orders: Sequence[Order], room: int) -> Iterator[list[tuple[Order, Job]]]:
    """Runs of jobs of one layer, whose shards fit the room together."""
    placed, ends = [], {}
    for order in orders:
        *starts, ends[order] = accumulate((job.weight.size for job in order.shard.jobs), initial=order.position)
        placed += [(start, order, job) for start, job in zip(starts, order.shard.jobs, strict=True)]
    sizes = {order: order.shard.nbytes for order in orders}
    turn: list[tuple[Order, Job]] = []
    shards: set[Order] = set()
    layer = None
    for position, same in groupby(sorted(placed, key=lambda entry: entry[0]), lambda entry: entry[0]):
        jobs = [(order, job) for _, order, job in same]
        module, needed = jobs[0][1].weight.module, {order for order, _ in jobs}
        if (module and module.layer != layer) or sum(sizes[order] for order in shards | needed) > room:
            yield turn
            turn, shards = [], {order for order in shards if ends[order] > position}
            layer = module.layer if module else layer
        turn += jobs
        shards |= needed
    yield turn
