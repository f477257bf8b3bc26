"""Runs the kernels for a device, by default on the CPU's tensors, and compares them with the compiled ones."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from hubquant.calibration.codebook_grids import CodebookGrids, grids_of
from hubquant.calibration.device_decoding import coded_matrix
from hubquant.calibration.grids import Grids, device_grid
from hubquant.calibration.method import MethodSettings
from hubquant.calibration.moments import Moments, importance_of
from hubquant.methods.gptq_solver import factorize, sweep
from hubquant.quants.block_codecs import Blocks
from hubquant.quants.block_types import BLOCK_TYPES
from hubquant.quants.codebook_codec import CodebookBlocks
from hubquant.quants.codebook_types import CODEBOOK_TYPES
from hubquant.quants.int8 import Int8
from hubquant.quants.integers import Affine, Symmetric
from hubquant.quants.scheme import FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, Scheme
from hubquant.quants.small_floats import Fp8, Microscaled, Nvfp4
from hubquant_kernels import load_backend

CPU = torch.device("cpu")
CODECS = {
    "affine-2": Affine(Scheme(2, 128), "BF16"),
    "affine-4": Affine(Scheme(4, 64), "F16"),
    "affine-8": Affine(Scheme(8, 32), "F32"),
    "symmetric-3": Symmetric(Scheme(3, 128), "F16"),
    "symmetric-4": Symmetric(Scheme(4, 32), "BF16"),
    "nvfp4": Nvfp4(Scheme(4, 16, "nvfp4"), "BF16"),
    **{name: Blocks(Scheme(kind.bits, kind.grid.size, name), "F16") for name, kind in BLOCK_TYPES.items()},
    **{name: CodebookBlocks(kind.scheme, "F16") for name, kind in CODEBOOK_TYPES.items()},
}
DECODED_CODECS = CODECS | {
    **{f"affine-{bits}": Affine(Scheme(bits, 64), "BF16") for bits in (3, 5, 6)},
    "symmetric-7": Symmetric(Scheme(7, 32), "F16"),
    **{scheme.mode: Microscaled(scheme, "BF16") for scheme in (MXFP4, MXFP8)},
    **{scheme.mode: Fp8(scheme, "BF16") for scheme in (FP8, FP8_BLOCK)},
    "int8": Int8(INT8, "BF16"),
}
INTERPRETED = ("affine-4", "symmetric-4", "nvfp4", "Q4_K")  # One for each way through the kernels.


class DeviceGrids(Grids):
    """Takes a device's way, although its tensors are on the CPU."""

    device = SimpleNamespace(type="device")

    def __init__(self, codecs):
        object.__setattr__(self, "codecs", codecs)

    @property
    def on_device(self):
        return device_grid(self.codecs, CPU)

    def _rounded(self, parts, weights):
        return Grids(self.codecs, CPU)._rounded(parts, weights)

    def _with(self, codecs):
        return type(self)(codecs)


class DeviceCodebookGrids(DeviceGrids, CodebookGrids):
    @property
    def super_scales(self):
        return CodebookGrids(self.codecs, CPU).super_scales


def grids_on(codecs, device):
    if device != CPU:
        return grids_of(codecs, device)
    return (DeviceCodebookGrids if codecs[0].is_codebook else DeviceGrids)(codecs)


def check(name, kernels, rows, device=CPU):
    """Two matrices of different sizes of weight, one with a dead group and a group of zeros."""
    rng = torch.Generator().manual_seed(0)
    columns = 256 if name in BLOCK_TYPES | CODEBOOK_TYPES else max(64, 2 * CODECS[name].scheme.group_size)
    weights = torch.randn(2, rows, columns, generator=rng) * torch.tensor([0.02, 3.0]).view(2, 1, 1)
    weights[0, 0, : columns // 2] = 0
    inputs = torch.randn(2, 1024, columns, generator=rng) @ torch.randn(2, columns, columns, generator=rng)
    inputs *= torch.rand(2, 1, columns, generator=rng) + 0.2
    inputs[0, :, 32:64] = 0
    codecs = [CODECS[name].with_peak(float(each.abs().max())) for each in weights]

    def losses(grids, weights, inputs):
        moments = [Moments(each.T @ each, 10_000, experts_per_token=2) for each in inputs]
        importance, factors = importance_of(moments), factorize(moments, grids.group, MethodSettings())
        grids = grids.for_matrices(weights, importance)
        searched, swept = grids.search(weights, importance), sweep(weights, factors, grids)
        for rounded in (searched, swept):
            stored = np.stack(
                [c.decode(packed) for c, packed in zip(grids.codecs, grids.start_packing(rounded)(), strict=True)]
            )
            np.testing.assert_allclose(stored, rounded.values().cpu(), rtol=1e-4, atol=1e-5)
        by_column = ((searched.values() - weights).square() * importance[:, None]).sum((1, 2))
        return torch.stack([by_column, (inputs @ (swept.values() - weights).mT).square().sum((1, 2))]).cpu()

    grids = grids_on(codecs, device)
    with patch("hubquant.calibration.grids.device_kernels", lambda _: kernels):
        ratios = losses(grids, weights.to(device), inputs.to(device)) / losses(grids_of(codecs, CPU), weights, inputs)
    assert ratios.max() < 1.08, ratios


def check_packing(name, device=CPU):
    weights = torch.randn(3, 5, 256, generator=torch.Generator().manual_seed(0))
    codecs = [CODECS[name].with_peak(float(each.abs().max())) for each in weights]
    on_host = grids_of(codecs, CPU).for_matrices(weights, None)
    grids = grids_on(on_host.codecs, device)
    rounded, moved = on_host.rtn(weights), grids.rtn(weights.to(device))
    assert torch.equal(moved.codes.cpu(), rounded.codes)
    torch.testing.assert_close(moved.values().cpu(), rounded.values(), rtol=1e-6, atol=1e-6)
    for ours, expected in zip(grids.start_packing(moved)(), on_host.start_packing(rounded)(), strict=True):
        for field, array in vars(expected).items():
            np.testing.assert_array_equal(getattr(ours, field), array, strict=True)
    if codecs[0].top < 255:
        moved.codes[2, 4, 1, 3] = codecs[0].top + 1
        with pytest.raises(ValueError, match="outside 0 to"):
            grids.start_packing(moved)()


def check_decoding(name, device=CPU):
    columns = 256 + 32 * (name == "fp8-block")  # Its last tile may be short.
    rows = np.random.default_rng(0).normal(0, 1, (7, columns)).astype(np.float32)
    codec = DECODED_CODECS[name].with_peak(float(np.abs(rows).max()))
    packed = codec.encode(rows, load_backend("cpu"))
    coded, values = coded_matrix(codec, packed), torch.full(rows.shape, torch.nan, device=device)
    coded.staged(device).decode_into(values)
    np.testing.assert_allclose(values.cpu(), codec.decode(packed), rtol=0, atol=1e-4 if codec.is_codebook else 0)


def compile_for_hopper(name):
    import triton
    from triton.backends.compiler import GPUTarget

    from hubquant_kernels import stacks_triton as ours

    grid, size = device_grid([CODECS[name]], CPU), CODECS[name].scheme.group_size
    kinds = {"count": "i32", "per_matrix": "i32", "per_row": "i32", "rows": "i32", "codes_at": "*u8"}
    for kernel, constants in ((ours._search, ours.search_constants), (ours._sweep, ours.sweep_constants)):
        given = constants(grid, size)
        signature = {key: "constexpr" if key in given else kinds.get(key, "*fp32") for key in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, given)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


if __name__ == "__main__":
    from hubquant_kernels import stacks_triton

    for name in INTERPRETED:
        if sys.argv[1] == "compile":
            compile_for_hopper(name)
        else:
            with np.errstate(all="ignore"):
                check(name, stacks_triton, rows=50)
        print(name, "passed")
