"""Calibration on a simulated accelerator: what it computes, and how often it needs the host."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hubquant
from hubquant.checkpoints.folder import Folder
from hubquant.checkpoints.source import read_tensors
from support.outputs import weight_files
from support.paths import TESTS
from support.tiny import write_tiny

pytestmark = pytest.mark.slow

NARROW = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
SMALL = NARROW | {"head_dim": 64, "moe_intermediate_size": 64}
QUICK = {"samples": 8, "seq_len": 64, "preset": "3bit"}
ONLY_EXPERTS = {"set": ["*attn*=float"]}  # Each simulated operation is slow.
ON_THE_HOST = {"experts": 11, "uploads_layers": False}
IN_TURN = ON_THE_HOST | {"holds_layers": False}
FOR_EVERY_CODEC = {
    "affine": {"method": "gptq"},
    "symmetric": {"method": "autoround", "iters": 6, "format": "gptq"},
    "nvfp4": {"method": "gptq", "format": "compressed-tensors", "preset": "nvfp4", **ONLY_EXPERTS},
    "blocks": {"method": "gptq", "format": "gguf", "preset": "Q4_K_S", "set": ["*=float", "*up*=Q4_K"]},
    "codebook": {"method": "gptq", "format": "gguf", "preset": "Q4_K_S", "set": ["*=float", "*up*=IQ2_XS"]},
    "best": {"method": "best"},
    "searched": {"method": "imatrix", **ONLY_EXPERTS},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The results of all jobs, by name, from one process."""
    folder = tmp_path_factory.mktemp("device")
    words = np.random.default_rng(0).integers(33, 127, 270_000, np.uint8)
    (folder / "text.txt").write_bytes(words.tobytes())
    (folder / "short.txt").write_bytes(words[-1100:].tobytes())

    def layer_with(experts, layers=1):
        sizes = {"num_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": 32, **NARROW}
        source = write_tiny(folder / f"experts-{experts}", "qwen3_moe", **sizes | {"num_hidden_layers": layers})
        return {"source": str(source), "group_size": 32, "calibration": str(folder / "text.txt")}

    wide, few, deep = layer_with(256), layer_with(32), layer_with(16, layers=3)
    mixture, in_blocks = (
        {
            "source": str(write_tiny(folder / f"mixture-{number}", "qwen3_moe", **sizes)),
            "eval": str(folder / "short.txt"),
            **QUICK,
        }
        for number, sizes in enumerate([SMALL, SMALL | {"hidden_size": 256}])
    )
    jobs = {
        name: (in_blocks if name in ("blocks", "codebook") else mixture) | each
        for name, each in FOR_EVERY_CODEC.items()
    }
    jobs |= {
        "256 experts": wide | {"method": "gptq", "samples": 128, "seq_len": 2048},
        "32 experts": few | {"method": "gptq", "samples": 16, "seq_len": 64},
        "256 experts, as short": wide | {"method": "gptq", "samples": 16, "seq_len": 64},
        "three layers": deep | {"method": "gptq", "samples": 16, "seq_len": 64},
        # The 122B has three batches of experts.
        "three batches": few | {"method": "gptq", "samples": 16, "seq_len": 64, "batching": {"experts": 11}},
        # A streamed source, a ladder or a small device takes one of these two ways.
        "layer on the host": few | {"method": "gptq", "samples": 16, "seq_len": 64, "batching": ON_THE_HOST},
        "experts read in turn": few | {"method": "gptq", "samples": 16, "seq_len": 64, "batching": IN_TURN},
        "overflow": few | {"method": "gptq", "samples": 16, "seq_len": 64, "overflows": True},
        "evaluated": mixture | {"method": "rtn", "samples": 2},
        "tuning": wide | {"method": "autoround", "samples": 8, "seq_len": 256, "iters": 2},
        "crowded": mixture | {"method": "gptq", "samples": 64, "simulation": {"largest": 900_000}},
        "too small": mixture | {"method": "gptq", "simulation": {"largest": 30_000}},
        "full": mixture | {"method": "gptq", "simulation": {"largest": 10_000}},
    }
    jobs = {name: job | {"output": str(folder / f"{name}.out")} for name, job in jobs.items()}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    command = [sys.executable, "-m", "support.on_device", json.dumps(list(jobs.values()))]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return {name: result | {"job": jobs[name]} for name, result in zip(jobs, json.loads(done.stdout), strict=True)}


def kl_on_the_cpu(job):
    options = {key: value for key, value in job.items() if key != "simulation"}
    return hubquant.convert(**options | {"output": "cpu", "device": "cpu"}).evaluation.kl


@pytest.mark.parametrize("name", FOR_EVERY_CODEC)
def test_the_device_agrees_with_the_cpu_and_no_sweep_waits_for_it(runs, name):
    assert runs[name]["kl"] == pytest.approx(kl_on_the_cpu(runs[name]["job"]), rel=0.15)
    assert "on simulated" in runs[name]["said"]
    if FOR_EVERY_CODEC[name]["method"] == "gptq":
        assert runs[name]["sweeps"]["operations"] > 0
        assert "copies to the host" not in runs[name]["sweeps"]


@pytest.mark.parametrize("name", ["blocks", "codebook"])
def test_a_sweep_uploads_its_super_scales_without_waiting(runs, name):
    assert runs[name]["sweeps"]["bytes to the device"] > 0
    assert "transfers" not in runs[name]["sweeps"]


@pytest.mark.parametrize("name", ["affine", "symmetric", "nvfp4", "blocks", "codebook", "best", "256 experts"])
def test_no_unpacked_code_reaches_the_host(runs, name):
    codes = runs[name]["codes"]
    # With each stack comes its highest code, to be checked.
    assert runs[name]["steps"]["uint8 to the host"] == codes["packed bytes"] + codes["stacks"] < 0.6 * codes["count"]


def test_little_but_packed_codes_and_their_scales_reaches_the_host(runs):
    codes = runs["256 experts"]["codes"]
    scales_and_biases = 8 * codes["count"] // 32
    assert runs["256 experts"]["steps"]["bytes to the host"] < 1.05 * (codes["packed bytes"] + scales_and_biases)


def test_later_layers_are_uploaded_in_the_background_and_hidden_states_stay_on_the_device(runs):
    run = runs["three layers"]
    layer_bytes = 2 * 16 * 3 * 32 * 64  # The experts alone.
    assert layer_bytes < run["layers"]["bytes to the device"] < 1.5 * layer_bytes
    assert run["between steps"] == {"calls": 4}


@pytest.mark.parametrize(
    "name", ["256 experts", "three layers", "three batches", "layer on the host", "experts read in turn"]
)
def test_the_host_seldom_waits_for_the_device_in_a_layer_of_gptq(runs, name):
    *layers, head = runs[name]["waits by step"]
    assert 0 < max(layers) <= 16
    assert 0 < head <= 4


@pytest.mark.parametrize("name", ["layer on the host", "experts read in turn"])
def test_the_way_in_which_weights_reach_the_device_changes_no_byte(runs, name):
    assert weight_files(runs[name]["job"]["output"]) == weight_files(runs["three batches"]["job"]["output"])


def test_inputs_that_overflow_are_still_noticed(runs):
    (note,) = (note for note in runs["overflow"]["notes"] if "Rounded plainly" in note)
    assert "their inputs overflowed" in note
    assert "(expert 0)" in note


@pytest.mark.parametrize("name", ["affine", "symmetric", "nvfp4", "blocks", "codebook", "evaluated"])
def test_an_evaluation_decodes_on_the_device_and_gives_the_cpus_figure(runs, name):
    job = runs[name]["job"]
    sizes = {"samples": job["samples"], "seq_len": job["seq_len"]}
    on_the_cpu = hubquant.evaluate(job["output"], source=job["source"], text=job["eval"], device="cpu", **sizes)
    assert runs[name]["kl"] == pytest.approx(on_the_cpu.kl, rel=1e-3)
    assert runs[name]["decoded on the device"]["operations"] > 0
    assert "transfers" not in runs[name]["decoded on the device"]


def test_an_evaluation_uploads_a_copy_in_its_packed_size(runs):
    run = runs["evaluated"]
    tensors = read_tensors(Folder(Path(run["job"]["output"])), ["model.safetensors"]).values()
    stems = {tensor.name.removesuffix(".scales") for tensor in tensors if tensor.name.endswith(".scales")}
    packed = [tensor for tensor in tensors if tensor.name.rpartition(".")[0] in stems and "layers" in tensor.name]
    in_the_layer = sum(tensor.nbytes for tensor in packed)
    assert in_the_layer <= run["decoded on the device"]["bytes to the device"] < 1.5 * in_the_layer
    # The source's layer takes 16 bits for each weight, and the copy's 3.5. In float32, the copy's would take 32.
    assert run["evaluated layers"]["bytes to the device"] < 1.1 * in_the_layer * (16 + 3.5) / 3.5


def test_gptq_takes_few_operations_for_256_experts_at_full_length(runs):
    layer = runs["256 experts"]["layers"]
    assert layer["calls"] == 1
    assert 256 < layer["operations"] <= 50_000
    assert "copies to the host" not in runs["256 experts"]["sweeps"]


def test_eight_times_the_experts_take_the_same_passes(runs):
    assert runs["256 experts, as short"]["passes"]["calls"] == runs["32 experts"]["passes"]["calls"] > 0


def test_a_step_of_autoround_takes_few_operations_for_256_experts(runs):
    assert 100 < runs["tuning"]["tuning"]["operations"] / 2 <= 3000


def test_running_out_of_memory_halves_the_batches_and_goes_on(runs):
    crowded = runs["crowded"]
    assert "ran out of memory, so this step starts again" in crowded["said"]
    assert crowded["kl"] == pytest.approx(kl_on_the_cpu(crowded["job"]), rel=0.15)


def test_if_one_matrix_does_not_fit_the_error_says_how_much_is_needed(runs):
    assert "ran out of memory for one sample and one matrix" in runs["too small"]["error"]
    assert re.search(r"needs about [\d.]+ [kM]B", runs["too small"]["error"])


def test_a_full_device_is_not_taken_for_a_family_that_cannot_run(runs):
    assert "ran out of memory before any weight was read" in runs["full"]["error"]
