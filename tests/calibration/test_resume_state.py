"""When a calibration records its steps, and what the store of codes promises while it adds in the background."""

import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import hubquant
from hubquant import Progress
from hubquant.calibration import resume_state
from hubquant.calibration.code_store import CodeStore
from hubquant.calibration.loop import Calibration
from hubquant.calibration.workspace import Activations
from hubquant.model.entries import Part
from hubquant.model.weights import Piece, Weight
from hubquant_kernels import Packed
from support.outputs import weight_files

STACK = Weight("stack", "stack", Part.TEXT, (3, 2, 32), "BF16", tuple(Piece(f"expert {n}", 0, 2) for n in range(3)))


class Listener(Progress):
    said = ""

    def say(self, message):
        self.said += message + "\n"


def matrix(number):
    return Packed(np.full((2, 4), number, np.uint32), np.ones((2, 1), np.float16))


@pytest.mark.slow
@pytest.mark.parametrize("shard_size", ["50kB", "1GB"])
def test_an_accelerator_records_once_a_minute_and_resumes_to_the_same_bytes(tiny, monkeypatch, shard_size):
    """Each layer takes 25 seconds. With small shards, some are finished after the last record."""
    source, step, clock, state_files = tiny(num_hidden_layers=5), Calibration.step, [0], []
    options = {"method": "gptq", "samples": 2, "seq_len": 32, "shard_size": shard_size}

    def stopping_at_the_fourth_layer(calibration, states):
        state_files.append(len(list(calibration.state.folder.glob("*.states"))))
        if calibration.state.done == 3:
            raise KeyboardInterrupt
        clock[0] += 25
        return step(calibration, states)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Activations, "is_on_accelerator", True)
        patch.setattr(resume_state, "time", SimpleNamespace(monotonic=lambda: clock[0]))
        patch.setattr(Calibration, "step", stopping_at_the_fourth_layer)
        hubquant.convert(source, output="resumed", **options)
    assert state_files == [0, 1, 1, 2]
    hubquant.convert(source, output="resumed", progress=(progress := Listener()), **options)
    assert "resuming at layer 3 of 5" in progress.said
    assert weight_files("resumed") == weight_files(hubquant.convert(source, output="unbroken", **options).output)


def test_codes_that_arrive_out_of_order_are_stored_in_order():
    store, second_has_arrived = CodeStore(Path()), threading.Event()
    store.begin(0)
    store.add(STACK, [0, 1], lambda: second_has_arrived.wait(10) and [matrix(0), matrix(1)])
    store.add(STACK, [2], lambda: second_has_arrived.set() or [matrix(2)])
    store.wait()
    assert [store.rows(STACK, row, row + 1).words[0, 0] for row in range(6)] == [0, 0, 1, 1, 2, 2]
    assert [place[1].tensor for place in store.state()[0]["places"]] == ["expert 0", "expert 1", "expert 2"]


def test_an_error_in_the_background_is_raised_by_waiting():
    store = CodeStore(Path())
    store.begin(0)
    store.add(STACK, [0], lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        store.wait()


def test_late_codes_of_a_failed_run_do_not_reach_the_next_runs_file():
    failed, store, has_begun = CodeStore(Path()), CodeStore(Path()), threading.Event()
    failed.begin(0)
    failed.add(STACK, [0], lambda: has_begun.wait(10) and [matrix(7)])
    store.begin(0)
    has_begun.set()
    failed.wait()
    store.add(STACK, [0], lambda: [matrix(0)])
    store.wait()
    assert not store.rows(STACK, 0, 2).words.any()
