"""Counts the requests that streaming a real model takes, with the product's own planning and without its bytes."""

import re
from bisect import bisect
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from hubquant import Progress
from hubquant.checkpoints.read_ahead import batch_requests
from hubquant.pipeline.active_conversion import ActiveConversion
from hubquant.pipeline.preparing import prepare
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.row_blocks import cut_into_blocks, pieces_read_by
from hubquant.pipeline.writing.tasks import in_reading_order
from support.real_configs import real_config
from support.real_headers import tensor_table, write_sparse
from support.sampling import ROWS_PER_WEIGHT, WEIGHTS_PER_SHARD, most_hashed_rows

WINDOW_BYTES = 300 * 10**9 // 8  # Five minutes at 1 Gbit/s.
# The order of the tensors in the releases' files is not known, so there are two likely ones.
LAYOUTS = {
    "by name": lambda name, dtype: name,
    "by layer and dtype": lambda name, dtype: (re.match(r"\D*\d*", name)[0], dtype, name),
}


@dataclass
class Count:
    busiest: int  # In any five minutes.
    total: int
    share_read: float


def count_requests(folder, model, layout, room, **options):
    table = sorted(tensor_table(model).items(), key=lambda item: LAYOUTS[layout](item[0], item[1][0]))
    write_sparse(folder, real_config(model), dict(table))
    (folder / "tokenizer.json").write_text("{}")  # V4.1 is refused without one.
    planned = prepare(folder, None, options, Progress())
    source, tasks = planned.source, ActiveConversion(planned, Sink(Path())).tasks()
    source.store.is_local = lambda file: False
    room = max(room, planned.report.min_disk_bytes)

    sizes, begun = [0] * 2 * len(source.store.files), set()  # A header takes at most two.
    for groups, requests in batch_requests(
        source, cut_into_blocks(in_reading_order(source, tasks, room), source, are_large=False), pieces_read_by
    ):
        new = {block.task for blocks in groups for block in blocks} - begun
        begun |= new
        sizes += [span.stop - span.start for span in requests]
        sizes += [0] * len(new) * WEIGHTS_PER_SHARD * ROWS_PER_WEIGHT * 2  # The sampled rows, with their scales.
    sizes += [0] * most_hashed_rows(planned.report.modules) * 2
    ends = list(accumulate(sizes))
    busiest = max(bisect(ends, end + WINDOW_BYTES) - number for number, end in enumerate(ends))
    return Count(busiest, len(sizes), ends[-1] / planned.report.source_bytes)
