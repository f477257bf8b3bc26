"""A device's way of decoding gives the codec's own values. Here it runs on the CPU, and in test_cuda.py on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hubquant.calibration import device_decoding
from hubquant.calibration.device_decoding import coded_matrix
from hubquant.calibration.transfers import copy_on_host
from hubquant.model.dtypes import DTYPES
from hubquant.quants.integers import Affine
from hubquant.quants.scheme import Scheme
from hubquant_kernels import load_backend
from hubquant_kernels.torch_backend import as_tensor
from support.device_kernels import DECODED_CODECS, check_decoding


@pytest.mark.parametrize("name", DECODED_CODECS)
def test_a_device_decodes_as_the_codec_does(name, monkeypatch):
    monkeypatch.setattr(device_decoding, "_WEIGHTS_AT_ONCE", 1000)
    check_decoding(name)


def test_an_unknown_subclass_and_a_damaged_scale_are_left_to_the_host():
    class Reordered(Affine):
        pass

    codec = Affine(Scheme(4, 32), "F32")
    packed = codec.encode(np.ones((2, 32), np.float32), load_backend("cpu"))
    assert coded_matrix(codec, packed)
    assert coded_matrix(Reordered(codec.scheme, "F32"), packed) is None
    assert coded_matrix(codec, replace(packed, scales=np.full_like(packed.scales, np.nan))) is None


@pytest.mark.parametrize("dtype", ["U8", "BF16", "F32", "I64"])
def test_scales_that_were_stored_by_column_can_be_staged_with_one_group_in_a_row(dtype):
    # numpy and torch both take this column for contiguous, and leave its last stride at 8.
    scales = as_tensor(np.ascontiguousarray(np.arange(8).reshape(1, 8).astype(DTYPES[dtype]).T))
    copy_on_host(staged := torch.empty(scales.shape, dtype=scales.dtype), scales)
    assert staged.flatten().tolist() == list(range(8))
