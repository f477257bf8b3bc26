"""The kernels for a device, in plain torch and in Triton's interpreter, beside the compiled ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hubquant.calibration.grids import _SCALE_FORMATS
from hubquant_kernels import stacks
from support import device_kernels


@pytest.mark.slow
@pytest.mark.parametrize("name", device_kernels.CODECS)
def test_plain_torch_loses_about_as_little_as_the_compiled_kernels_and_its_grid_can_be_stored(name):
    device_kernels.check(name, stacks, rows=48)


@given(st.sampled_from(["BF16", "F16", "F32"]), st.floats(-60000, 60000, width=32).filter(lambda x: abs(x) > 1e-20))
def test_a_number_is_stored_as_torch_casts_it(name, number):
    dtype, number = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}[name], torch.tensor([number])
    assert _SCALE_FORMATS[name](number, torch.ones(())) == number.to(dtype).float()


@pytest.mark.parametrize("name", device_kernels.CODECS)
def test_a_device_rounds_and_packs_to_the_hosts_bytes_and_refuses_a_code_beyond_the_grid(name):
    device_kernels.check_packing(name)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["interpret", "compile"])
def test_tritons_kernels_do_the_same_in_its_interpreter_and_compile_for_a_gpu(task, tmp_path):
    """Triton chooses its interpreter as it is imported, so each task has a process of its own."""
    pytest.importorskip("triton")
    settings = {"TRITON_INTERPRET": str(int(task == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    settings["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-m", "support.device_kernels", task]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("passed") == len(device_kernels.INTERPRETED)
