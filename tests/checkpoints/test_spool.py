"""The spool, which holds one step of a streamed source on the disk."""

from dataclasses import replace

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hubquant.checkpoints.file_store import FileStore
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.spool import Spool, most_spooled_bytes
from hubquant.model.tensors import Tensor
from hubquant.model.weights import Piece

ROWS, TENSORS, STEPS = 5, 6, 4
DATA = np.random.default_rng(0).integers(0, 256, TENSORS * ROWS * 4, np.uint8)


class Remote(FileStore):
    path = origin = files = None

    def __init__(self):
        self.times_read = np.zeros(len(DATA), int)

    def read(self, file, offset, length):
        self.times_read[offset : offset + length] += 1
        return DATA[offset : offset + length].copy()

    def is_local(self, file):
        return False


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    lives=st.lists(
        st.lists(st.integers(0, STEPS - 1), min_size=2, max_size=2).map(sorted), min_size=TENSORS, max_size=TENSORS
    ),
    looks_ahead=st.booleans(),
)
def test_each_byte_is_downloaded_once_however_often_it_is_read(tmp_path, monkeypatch, lives, looks_ahead):
    monkeypatch.setattr("hubquant.checkpoints.spool.BATCH_BYTES", 7)
    tensors = {str(n): Tensor(str(n), "U8", (ROWS, 4), "file", n * ROWS * 4) for n in range(TENSORS)}
    source = Source(Remote(), {}, tensors, {}, ())
    rows = [(Piece(name, 0, ROWS), *life) for name, life in zip(tensors, lives, strict=True)]
    spool = Spool(source, rows, tmp_path, looks_ahead)
    spooled, expected, most = replace(source, store=spool), DATA.reshape(TENSORS, ROWS, 4), 0
    for step in range(STEPS):
        spool.begin(step)
        alive = [number for number, (first, last) in enumerate(lives) if first <= step <= last]
        most = max(most, len(alive) * ROWS * 4)
        for number in alive:
            assert (spooled.rows(str(number), 0, ROWS) == expected[number]).all()
            assert (spooled.rows(str(number), 1, 3) == expected[number, 1:3]).all()
    assert (source.store.times_read == 1).all()
    assert most_spooled_bytes(source, rows) == most
    spool.close()
    assert (spooled.rows("0", 0, ROWS) == expected[0]).all()
