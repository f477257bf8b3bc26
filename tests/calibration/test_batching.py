"""How much a pass holds at once, and what it gives up, step by step, when memory runs out."""

from concurrent.futures import wait
from pathlib import Path
from weakref import WeakSet, ref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hubquant
from hubquant import Progress
from hubquant.calibration import devices
from hubquant.calibration.batching import Batching
from hubquant.calibration.kl_divergence import Trace
from hubquant.calibration.memory_estimates import Workload, holds_heads
from hubquant.calibration.weight_reader import Portion, WeightReader
from hubquant.calibration.workspace import Workspace
from hubquant.pipeline.preparing import prepare
from support.outputs import weight_files
from support.real_headers import real_checkpoint

CPU = torch.device("cpu")


def workspace(batching, **more):
    return Workspace(torch.zeros(2, 8, dtype=torch.int64), Path(), torch.float32, CPU, batching, **more)


def failing_once(function, is_due=lambda *_: True):
    """Return a stand-in that runs out of memory in the first call that is due, and the list of its failures."""
    failures = []

    def call(*given):
        if not failures and is_due(*given):
            failures.append(given)
            raise torch.OutOfMemoryError("out of memory")
        return function(*given)

    return call, failures


@given(st.builds(Batching, st.integers(1, 512), st.integers(1, 512), *[st.booleans()] * 4))
def test_halving_ends_only_at_the_batching_that_takes_the_least_memory(batching):
    while (smaller := batching.halved()) != batching:
        batching = smaller
    assert batching == Batching()


@pytest.mark.parametrize(("device_gb", "host_gb", "is_held"), [(80, 32, True), (24, 64, True), (6, 64, False)])
def test_a_gpu_that_cannot_hold_the_122bs_layers_still_holds_its_heads(monkeypatch, device_gb, host_gb, is_held):
    source = real_checkpoint("source", "Qwen3.5-122B-A10B")
    workload = Workload(prepare(str(source), None, {}, Progress()).inventory, 32, 512)
    monkeypatch.setattr(devices, "free_memory", lambda device: 10**9 * (host_gb if device == CPU else device_gb))
    monkeypatch.setattr(devices, "has_own_memory", lambda device: device != CPU)
    budget = devices.Budget(torch.device("cuda:0"), None)
    batching = budget.batching(workload, lambda batching: workload.run_with(batching, 4).evaluating())
    assert not batching.holds_layers
    assert holds_heads(workload.embedding.size, batching) == is_held


def test_the_importance_pass_goes_on_if_a_layers_outputs_do_not_fit(tiny, monkeypatch):
    source, options = tiny(), {"method": "imatrix", "samples": 1, "seq_len": 32}
    usual = hubquant.convert(source, output="usual", **options).output
    allocate, failures = failing_once(Workspace.new_activations, lambda *given: len(given) == 3)
    monkeypatch.setattr(Workspace, "new_activations", allocate)
    monkeypatch.setenv("HUBQUANT_CACHE", str(Path("other cache").resolve()))
    assert weight_files(hubquant.convert(source, output="crowded", **options).output) == weight_files(usual)
    assert failures


def test_an_evaluation_goes_on_if_the_windows_for_the_drift_do_not_fit(tiny, monkeypatch):
    source, options = tiny(), {"samples": 2, "seq_len": 32}
    output = hubquant.convert(source).output
    usual = hubquant.evaluate(output, source=source, **options)
    fetch, failures = failing_once(Trace._hidden_states_for_drift)
    monkeypatch.setattr(Trace, "_hidden_states_for_drift", fetch)
    assert hubquant.evaluate(output, source=source, **options).kl == pytest.approx(usual.kl, rel=1e-3)
    assert failures


def test_shrinking_frees_a_layer_that_another_reader_has_uploaded(tiny):
    prepared = prepare(str(tiny()), None, {}, Progress())
    work, reader = workspace(Batching(holds_layers=True, uploads_layers=True)), WeightReader(prepared.source)
    work.readers.add(reader)
    reader.prefetch([Portion.whole(prepared.inventory.weights[0])], CPU)
    wait([reader._prefetched[1]])
    uploaded = ref(reader._prefetched[1].result()()[0])
    assert work.retry_on_oom(failing_once(uploaded)[0]) is None


def test_a_pass_at_its_smallest_makes_the_others_leave_the_device_before_it_gives_up():
    neighbours = WeakSet()
    other, work = (workspace(each, neighbours=neighbours) for each in (Batching(2, holds_states=True), Batching()))
    states = other.new_activations(4)
    states[range(2)] = values = torch.arange(64.0).view(2, 8, 4)
    assert work.retry_on_oom(failing_once(lambda: states._on_device)[0]) is None
    assert other.batching == Batching(2)
    assert torch.equal(states[range(2)], values)
    with pytest.raises(hubquant.InputError, match="one sample and one matrix"):
        work.retry_on_oom(failing_once(list)[0])
