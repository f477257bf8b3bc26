"""What runs on a real GPU gives what the CPU gives. `make test-cuda` runs these."""

import gc
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import hubquant
from hubquant import Progress
from hubquant.calibration import resume_state
from hubquant.calibration.devices import Budget
from hubquant.calibration.grids import Grids, device_kernels
from hubquant.calibration.layer import Layer
from hubquant.calibration.resume_state import CalibrationState
from hubquant_kernels import stacks
from support import device_kernels as kernel_checks
from support import tiny_dense, tiny_hybrids
from support.outputs import weight_files
from support.tiny import KINDS, OTHER_KINDS, write_off_the_grid, write_tiny
from support.tiny_deepseek import write_deepseek

pytestmark = pytest.mark.skipif(not os.environ.get("HUBQUANT_TEST_CUDA"), reason="`make test-cuda` runs these")

GPU = torch.device("cuda:0")
QUICK = {"samples": 16, "seq_len": 64}
METHODS = {
    "imatrix": {"method": "imatrix", "measure": True},
    "gptq": {"method": "gptq"},
    "autoround": {"method": "autoround", "iters": 10},
    "best": {"method": "best"},
}
FORMATS = {
    "mlx": {"preset": "3bit"},
    "gptq": {"format": "gptq", "preset": "3bit"},
    "nvfp4": {"format": "compressed-tensors", "preset": "nvfp4"},
    "gguf": {"format": "gguf", "preset": "Q3_K_M"},
}


FAMILIES = {
    **dict.fromkeys(KINDS + OTHER_KINDS, write_tiny),
    **dict.fromkeys(tiny_dense.CONFIGS, partial(write_off_the_grid, tiny_dense.write_dense)),
    **dict.fromkeys(tiny_hybrids.CONFIGS, partial(write_off_the_grid, tiny_hybrids.write_hybrid)),
    "V3": write_deepseek,
    # With few heads, an indexer gives many tokens a score of exactly 0, and each device breaks such ties differently.
    "V4-Flash": partial(write_deepseek, index_n_heads=32),
}


class Listener(Progress):
    said = ""

    def say(self, message):
        self.said += message + "\n"


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """Other workers need the other cores."""
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def kl_of(output, device="cpu", seq_len=64):
    kl = hubquant.evaluate(output, source="source", samples=8, seq_len=seq_len, device=device).kl
    assert kl > 1e-4, "rounding loses too little here for a comparison"
    return kl


def converted(output, device=GPU, **options):
    """Each output has a cache of its own, so that it does not get another run's costs or importances."""
    with patch.dict(os.environ, HUBQUANT_CACHE=str(Path(f"{output}.cache").resolve())):
        return hubquant.convert("source", output=output, device=str(device), **QUICK | options).output


def assert_both_devices_lose_the_same(**options):
    on_the_gpu, on_the_cpu = kl_of(converted("gpu", **options)), kl_of(converted("cpu", "cpu", **options))
    assert on_the_gpu == pytest.approx(on_the_cpu, rel=0.25)  # Other codes alone move a tiny model's by this much.


def test_triton_runs():
    assert device_kernels(GPU) is not stacks


@pytest.mark.parametrize("name", kernel_checks.CODECS)
def test_the_kernels_lose_about_as_little_as_the_compiled_ones(name):
    for kernels in (device_kernels(GPU), stacks):
        kernel_checks.check(name, kernels, rows=200, device=GPU)


@pytest.mark.parametrize("name", kernel_checks.CODECS)
def test_the_gpu_rounds_and_packs_to_the_hosts_bytes(name):
    kernel_checks.check_packing(name, GPU)


@pytest.mark.parametrize("name", kernel_checks.DECODED_CODECS)
def test_the_gpu_decodes_as_the_codec_does(name):
    kernel_checks.check_decoding(name, GPU)


@pytest.mark.parametrize("method", METHODS)
def test_copies_beside_the_work_change_no_byte(method, monkeypatch):
    """The GPU is kept far behind the host, so that a copy which did not wait for its turn would take stale memory."""
    write_tiny("source", "qwen3_moe", num_hidden_layers=4)
    options, batching = METHODS[method] | {"preset": "3bit"}, Budget.batching

    def late(function):
        def call(*given):
            torch.cuda._sleep(10**7)
            return function(*given)

        return call

    with monkeypatch.context() as patches:
        patches.setattr(Grids, "start_packing", late(Grids.start_packing))
        patches.setattr(Layer, "__call__", late(Layer.__call__))
        converted("beside", **options)
        with torch.cuda.stream(torch.cuda.Stream(GPU)):
            converted("on a stream", **options)
        patches.setattr(Budget, "batching", lambda *given: replace(batching(*given), uploads_layers=False))
        converted("from the host", **options)
    monkeypatch.setattr(Budget, "batching", lambda *given: replace(batching(*given), uploads_layers=False))
    monkeypatch.setattr("hubquant.calibration.layer.to_device", torch.Tensor.to)
    monkeypatch.setattr("hubquant.calibration.grids.start_download", lambda *on_gpu: [t.cpu() for t in on_gpu].copy)
    in_turn = weight_files(converted("in turn", **options))
    assert [weight_files(output) for output in ("beside", "on a stream", "from the host")] == [in_turn] * 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    "options",
    [
        *({"preset": preset} for preset in ("2bit", "3bit", "5bit", "8bit", "mxfp4", "mxfp8")),
        *({"format": "gptq", "preset": preset} for preset in ("3bit", "4bit")),
    ],
    ids=str,
)
def test_the_torch_backend_writes_the_same_bytes(dtype, options):
    write_tiny("source", "qwen3_moe", dtype=dtype)
    options = options | {"method": "rtn"}
    on_the_gpu = hubquant.convert("source", output="gpu", backend="torch", device=str(GPU), **options).output
    assert weight_files(on_the_gpu) == weight_files(hubquant.convert("source", output="cpu", **options).output)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_agrees_with_the_cpu_in_every_format(method, format):
    write_tiny("source", "qwen3_moe", hidden_size=256)
    assert_both_devices_lose_the_same(**METHODS[method], **FORMATS[format])


@pytest.mark.parametrize(
    ("preset", "method"), [("nvfp4-w4a4", "gptq"), ("int8", "imatrix"), ("fp8", "rtn"), ("IQ2_M", "gptq")]
)
def test_rounded_activations_and_codebooks_agree_with_the_cpu(preset, method):
    write_tiny("source", "qwen3_moe", hidden_size=256)
    format = "gguf" if preset == "IQ2_M" else "compressed-tensors"
    assert_both_devices_lose_the_same(preset=preset, format=format, method=method)
    # Round-off moves a few activations to the next code, so the evaluations agree less than they do for weights alone.
    assert kl_of("gpu", str(GPU)) == pytest.approx(kl_of("gpu"), rel=0.1)


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_agrees_with_the_cpu(kind):
    """`best` measures, takes gradients and runs the experts both together and apart."""
    FAMILIES[kind](Path("source"), kind)
    assert_both_devices_lose_the_same(method="best", preset="3bit", group_size=32)
    assert kl_of("gpu", str(GPU)) == pytest.approx(kl_of("gpu"), rel=0.01)


@pytest.mark.defaults
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_defaults_find_the_gpu_and_agree_with_the_cpu(kind):
    write_tiny("source", kind, hidden_size=256, tied=False)
    options, progress = {"preset": "3bit,4bit", "eval": True, "samples": 8, "seq_len": 64}, Listener()
    on_the_gpu = hubquant.convert("source", output="gpu", progress=progress, **options).conversions
    on_the_cpu = hubquant.convert("source", output="cpu", device="cpu", **options).conversions
    assert "on cuda" in progress.said
    assert [rung.plan.method for rung in on_the_gpu] == ["gptq", "imatrix"]
    for rung, expected in zip(on_the_gpu, on_the_cpu, strict=True):
        assert rung.evaluation.kl == pytest.approx(kl_of(rung.output), rel=0.01)
        assert rung.evaluation.kl == pytest.approx(expected.evaluation.kl, rel=0.25)


@pytest.mark.parametrize("method", ["gptq", "autoround", "best"])
def test_a_stopped_run_ends_with_the_bytes_of_an_unbroken_one(method, monkeypatch):
    write_tiny("source", "qwen3_moe", num_experts=16, num_experts_per_tok=8)
    options, finish_step, progress = METHODS[method] | {"preset": "3bit"}, CalibrationState.finish_step, Listener()

    def finish_and_stop(*given):
        finish_step(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(CalibrationState, "finish_step", finish_and_stop)
        patches.setattr(resume_state, "UNSAVED_SECONDS", 0)
        converted("resumed", **options)
    converted("resumed", progress=progress, **options)
    assert "resuming at layer 2" in progress.said
    assert weight_files("resumed") == weight_files(converted("unbroken", **options))


@pytest.mark.parametrize("method", METHODS)
def test_running_out_of_memory_halves_the_batches_and_goes_on(method):
    """The limit is the allocator's, so the batches are sized for more memory than there is."""
    write_tiny("source", "qwen3_moe", hidden_size=256)
    Path("text.txt").write_bytes(np.random.default_rng(0).integers(33, 127, 140_000, np.uint8).tobytes())
    options = METHODS[method] | {"preset": "3bit", "samples": 256, "seq_len": 512, "calibration": "text.txt"}
    options |= {"batch_size": 256, "iters": 2} if method == "autoround" else {}
    gc.collect()
    torch.cuda.init()  # The statistics do not start CUDA by themselves.
    torch.cuda.reset_peak_memory_stats(GPU)
    converted("roomy", **options)
    progress = Listener()
    share = torch.cuda.max_memory_allocated(GPU) / torch.cuda.mem_get_info(GPU)[1]
    torch.cuda.set_per_process_memory_fraction(0.6 * share, GPU)
    try:
        converted("crowded", progress=progress, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)
    assert "ran out of memory, so this step starts again" in progress.said
    # Only long windows can be told from so long a calibration text.
    assert kl_of("crowded", seq_len=256) == pytest.approx(kl_of("roomy", seq_len=256), rel=0.25)
