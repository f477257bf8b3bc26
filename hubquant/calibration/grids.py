"""Quantization grids on torch tensors. On every grid, a value is code × scale + bias.

`Grids` rounds a stack of matrices on their own device. On a CPU, each thread runs the compiled kernels on one
matrix, or on some of its rows. Other devices take the whole stack at once. `Grid` is the view of one matrix that
plugins get.

In GGUF's K-quants, each group's scale and bias are integer multiples of its super-block's two super-scales.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import ModuleType
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hubquant.calibration.torch_threads import on_all_threads
from hubquant.calibration.transfers import start_download, upload
from hubquant.current_call import current_call
from hubquant.model.dtypes import DTYPES
from hubquant.quants.codec import GridArrays, GridCodec
from hubquant.quants.integers import Affine, IntegerGrid
from hubquant.quants.scheme import Scheme
from hubquant.quants.small_floats import LARGEST_FP8
from hubquant_kernels import Packed, load_backend, stacks, sweep_group, unpack_codes, updated_weights
from hubquant_kernels.array_backend import pack_eights, round_to_grid
from hubquant_kernels.interface import GridKind
from hubquant_kernels.stacks import ScaleFormat, StackGrid
from hubquant_kernels.torch_backend import TorchLibrary

_WEIGHTS_PER_THREAD = 1 << 16  # Fewer weights are not worth a thread.

_TINY = 2.0**-100
_SCALE_FORMATS = {  # By the dtype in which a scale is stored.
    "F32": ScaleFormat(23, _TINY),
    "BF16": ScaleFormat(7, _TINY),
    "F16": ScaleFormat(10, 2.0**-24),
    "F8_E4M3": ScaleFormat(3, 2.0**-9, least=0, most=LARGEST_FP8),
}


@dataclass(frozen=True)
class Rounded:
    """A quantized matrix. `codes` is (rows, groups, group size), and `scales` and `biases` are (rows, groups, 1).

    For a stack of matrices, each tensor has the matrices as an extra first axis.
    """

    codes: Tensor
    scales: Tensor
    biases: Tensor

    def values(self) -> Tensor:
        """Return the dequantized weights, as (rows, columns)."""
        return torch.addcmul(self.biases, self.codes, self.scales).flatten(-2)

    @staticmethod
    def stack(matrices: Sequence["Rounded"]) -> "Rounded":
        """Combine single matrices into a stack."""
        codes, scales, biases = zip(*((matrix.codes, matrix.scales, matrix.biases) for matrix in matrices), strict=True)
        return Rounded(stacked(codes), stacked(scales), stacked(biases))

    def __getitem__(self, matrix: int) -> "Rounded":
        return Rounded(self.codes[matrix], self.scales[matrix], self.biases[matrix])


@dataclass(frozen=True)
class ColumnGroup:
    """One group of columns in each matrix of a stack, which is one block of GPTQ's sweep.

    - `indices` (matrices): which group of each matrix this is.
    - `updated` (matrices, rows, group size): the weights that the scales are fitted to.
    - `importance` (matrices, group size): what a squared error costs in each column.
    - `weights` (matrices, group size, rows): the original weights, transposed.
    - `lazy_update` (matrices, group size, rows): the corrections for the errors of all earlier groups.
    - `feedback` (matrices, group size, group size): how much each column takes of each earlier column's error.
    """

    indices: Tensor
    updated: Tensor
    importance: Tensor
    weights: Tensor
    lazy_update: Tensor
    feedback: Tensor


@dataclass(frozen=True)
class Grids:
    """The grids of a stack of matrices: one codec for each matrix, all of one scheme.

    Weights are float32 tensors of the shape (matrices, rows, columns), on the `device`.
    """

    codecs: Sequence[GridCodec]
    device: torch.device

    @property
    def group(self) -> int:
        """The group size."""
        return self.codecs[0].scheme.group_size

    @cached_property
    def on_device(self) -> StackGrid:
        """The grids in the form that the device's kernels take."""
        return device_grid(self.codecs, self.device)

    def for_matrices(self, weights: Tensor, importance: Tensor | None) -> "Grids":
        """Fix the super-scales for these weights, if the grid has any, so that each group can then be fitted alone.

        Without `importance`, the super-scales are those of RTN.
        """
        if not self.codecs[0].has_super_scales:
            return self
        if self.device.type == "cpu" or importance is None:
            rows = _as_array(weights)
            importances = [None] * len(weights) if importance is None else _as_array(importance)
            return self._with_each(lambda n: self.codecs[n].fit_super_scales(rows[n], importances[n]))
        scales, biases = _as_array(torch.stack(self._search_ranges(weights, importance))[..., 0])
        return self._with_each(lambda n: self.codecs[n].fix_super_scales(scales[n], biases[n]))

    def for_rows(self, rows: np.ndarray) -> "Grids":
        """Return the grids of the rows with these numbers, in each matrix."""
        return self._with([codec.slice_super_scales(rows, slice(None)) for codec in self.codecs])

    def for_part(self, matrix: int, rows: slice) -> Self:
        """Return the grids of some rows of one matrix."""
        return self._with([self.codecs[matrix].slice_super_scales(rows, slice(None))])

    def rtn(self, weights: Tensor) -> Rounded:
        """Round to nearest with the shard writer's kernels, so that the codes are the same as with `--method rtn`."""
        if self.device.type != "cpu" and isinstance(self.codecs[0], IntegerGrid):
            return self._rtn_on_device(weights)
        rows, codecs, backend = _as_array(weights), self.codecs, load_backend("cpu")
        arrays = on_all_threads(lambda n: codecs[n].to_grid(codecs[n].encode(rows[n], backend)), range(len(rows)))
        return self._rounded(arrays, weights)

    def search(self, weights: Tensor, importance: Tensor) -> Rounded:
        """Search each group's range for the least squared error, with each column weighted by its importance."""
        if self.device.type != "cpu":
            scales, biases = self._search_ranges(weights, importance)
            codes = self.on_device.nearest((weights.unflatten(-1, (-1, self.group)) - biases).div_(scales))
            return Rounded(codes.to(torch.uint8), scales, biases)
        rows, importances = _as_array(weights), _as_array(importance)

        def search_part(part: tuple[int, slice]) -> GridArrays:
            matrix, span = part
            codec = self.codecs[matrix].slice_super_scales(span, slice(None))
            return codec.search_grid(rows[matrix, span], importances[matrix])

        return self._rounded(on_all_threads(search_part, _split_for_threads(weights)), weights)

    def updated_weights(self, weights: Tensor, lazy_update: Tensor, feedback: Tensor) -> Tensor:
        """Return GPTQ's W as a block begins, as (matrices, rows, columns). The arguments are as in `ColumnGroup`.

        These are the values that the sweep would give if rounding were exact, so a range should be fitted to them.
        """
        if self.device.type == "cpu":  # A CPU sweeps one matrix at a time.
            arrays = (tensor.numpy()[0] for tensor in (weights, lazy_update, feedback))
            return torch.from_numpy(updated_weights(*arrays)[None])
        # Both operands are copied, because older torch misreads a strided view here on MPS.
        moves: Tensor = torch.linalg.solve_triangular(
            feedback.mT.contiguous(), lazy_update.mT.contiguous(), upper=True, left=False, unitriangular=True
        )
        return moves.add_(weights.mT)

    def sweep(self, group: ColumnGroup) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Search a group's range, and round its columns one by one with error feedback: GPTQ's inner loop.

        Return the codes and the errors, both shaped like `group.weights`, and each row's scale and bias.
        """
        if self.device.type == "cpu":
            return self._sweep_on_cpu(group)
        kernels, grid = device_kernels(self.device), self.on_device
        if self.codecs[0].has_super_scales:
            indices = group.indices.view(-1, 1, 1, 1).expand(-1, group.updated.shape[1], 1, 1)
            grid = replace(
                grid,
                super_scales=grid.super_scales.gather(2, indices),
                super_biases=grid.super_biases.gather(2, indices),
            )
        ranges = kernels.search(group.updated[:, :, None], group.importance[:, None], grid)
        scales, biases = (tensor.flatten(1) for tensor in ranges)
        codes, errors = kernels.sweep_group(group.weights, group.lazy_update, group.feedback, scales, biases, grid)
        return codes, errors, scales, biases

    def start_packing(self, rounded: Rounded) -> Callable[[], list[Packed]]:
        """Start to pack each matrix's codes, scales and biases as its codec stores them.

        This does not wait for the device. The returned function waits, and finishes the packing on the host.
        Codes leave a device as a bit stream. On a grid with uneven levels, the stream has each level's index.
        """
        codec, is_on_host = self.codecs[0], self.device.type == "cpu"
        codes = rounded.codes.flatten(2).to(torch.uint8).contiguous()
        highest = codes.amax()
        if not is_on_host:
            if codec.levels:
                levels = _constant(codec.levels, rounded.codes.device)
                codes = torch.bucketize(codes, ((levels[1:] + levels[:-1]) / 2).byte(), out_int32=True).byte()
            codes = pack_eights(TorchLibrary(), codes, codec.code_bits).view(*codes.shape[:2], -1)
        scales_and_biases = torch.stack([rounded.scales, rounded.biases])[..., 0].float().contiguous()
        download = start_download(highest, codes, scales_and_biases)
        codecs = self.codecs  # The function below must not keep any tensor of the device alive.

        def finish() -> list[Packed]:
            highest, codes, (scales, biases) = (tensor.numpy() for tensor in download())
            if highest > codec.top:  # Such a code would spill into its neighbours' bits.
                raise ValueError(f"a method gave a code outside 0 to {codec.top}")

            def pack_matrix(n: int) -> Packed:
                if is_on_host:
                    return codecs[n].from_grid(codes[n], scales[n], biases[n])
                return _from_bit_stream(codecs[n], codes[n].view(np.uint32), scales[n], biases[n])

            return on_all_threads(pack_matrix, range(len(codes)))

        return finish

    def _rtn_on_device(self, weights: Tensor) -> Rounded:
        codec, groups = self.codecs[0], weights.unflatten(-1, (-1, self.group))
        kind, dtype = GridKind.SYMMETRIC if codec.is_symmetric else GridKind.AFFINE, DTYPES[codec.dtype].name
        codes, *ranges = round_to_grid(TorchLibrary(), groups.flatten(0, 2), kind, codec.scheme.bits, dtype)
        scales, *stored = (tensor.to(getattr(torch, dtype)).float().view(*groups.shape[:3], 1) for tensor in ranges)
        biases = -codec.zero * scales if codec.is_symmetric else stored[0]
        return Rounded(codes.to(torch.uint8).view(groups.shape), scales, biases)

    def _sweep_on_cpu(self, group: ColumnGroup) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Sweep one matrix on this thread. `indices` may have a row of several groups, each of which gets a range."""
        tensors = group.indices, group.updated, group.importance, group.weights, group.lazy_update, group.feedback
        indices, updated, importance, weights, lazy_update, feedback = (tensor.numpy().squeeze(0) for tensor in tensors)
        codec = self.codecs[0].slice_super_scales(slice(None), indices)  # type: ignore[arg-type]
        _, scales, biases = codec.search_grid(updated, importance)
        swept = sweep_group(codec.scheme.bits, weights, lazy_update, feedback, scales.T, biases.T, codec.levels)
        codes, errors, *ranges = (torch.from_numpy(array[None]) for array in (*swept, scales.T, biases.T))
        return codes, errors, ranges[0], ranges[1]

    def _search_ranges(self, weights: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        by_group = (tensor.unflatten(-1, (-1, self.group)) for tensor in (weights, importance))
        scales, biases = device_kernels(self.device).search(*by_group, self.on_device)
        return scales, biases

    def _rounded(self, parts: Sequence[GridArrays], weights: Tensor) -> Rounded:
        """Join the results for consecutive rows of the `weights`, and put them on the device."""
        joined = (torch.from_numpy(np.concatenate(arrays)).to(self.device) for arrays in zip(*parts, strict=True))
        return Rounded(*(tensor.view(*weights.shape[:2], weights.shape[2] // self.group, -1) for tensor in joined))

    def _with(self, codecs: Sequence[GridCodec]) -> Self:
        return replace(self, codecs=codecs)

    def _with_each(self, new_codec: Callable[[int], GridCodec]) -> Self:
        """Replace the codec of each matrix, on all threads. `new_codec` gets the matrix's index."""
        return self._with(on_all_threads(new_codec, range(len(self.codecs))))


@dataclass(frozen=True)
class Grid:
    """The grid of one matrix, as a plugin's method sees it. `rows` are float32, of the shape (rows, columns)."""

    codec: GridCodec
    device: torch.device

    @property
    def group(self) -> int:
        """The group size."""
        return self.codec.scheme.group_size

    def plain(self, rows: torch.Tensor) -> Rounded:
        """Round to nearest (RTN)."""
        return self._as_stack.rtn(rows[None])[0]

    def search(self, rows: torch.Tensor, importance: torch.Tensor) -> Rounded:
        """Search each group's range for the least squared error, with each column weighted by its importance."""
        return self._as_stack.search(rows[None], importance[None])[0]

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        """Return the nearest code to each position, which is (value - bias) / scale."""
        return self._as_stack.on_device.nearest(positions)

    @cached_property
    def _as_stack(self) -> Grids:
        return Grids([self.codec], self.device)


def device_grid(codecs: Sequence[GridCodec], device: torch.device) -> StackGrid:
    """Describe codecs of one scheme to the device's kernels. Until super-scales are fixed, scales are any float32."""
    codec, one = codecs[0], torch.ones((), device=device)
    zero = codec.zero if codec.is_symmetric else None
    steps = len(codec.levels) - 1 if codec.levels else codec.top
    trials = [(place, place) for place in codec.peak_places] or stacks.usual_trials(codec.top, zero, steps)
    levels = _constant(codec.levels, device) if codec.levels else None
    scale_format = bias_format = _SCALE_FORMATS["F32" if codec.has_super_scales else codec.scale_storage[0]]
    smallest_scale, super_scales, super_biases = scale_format.gap, one, one
    if codec.has_super_scales:
        bias_format = bias_format._replace(most=0)
    else:
        smallest_scale = max(smallest_scale, codec.smallest_step)
    scale_format = scale_format._replace(floor=smallest_scale)
    if codec.multiples:  # The super-scales are fixed, so scales and biases are integer multiples of them.
        least, most = codec.multiples[1]
        scale_format, bias_format = ScaleFormat(23, 1, 1, least, most), ScaleFormat(23, 1, 0, -most, 0)
        fixed = np.stack([matrix_codec.multiples[0] for matrix_codec in codecs if matrix_codec.multiples], 1)
        super_scales, super_biases = upload(fixed[..., None], torch.float32, device)
    elif codec.needs_peak:  # NVFP4's global scale acts as one super-scale for a whole matrix.
        factors = [matrix_codec.scale_storage[1] for matrix_codec in codecs]
        super_scales = upload(factors, torch.float32, device).view(-1, 1, 1, 1)
    trial_table = _constant(tuple(trials), device)
    return StackGrid(codec.top, zero, levels, trial_table, scale_format, bias_format, super_scales, super_biases)


@cache
def _constant(values: tuple, device: torch.device) -> Tensor:
    """Upload values only once, because each such upload waits until the device has finished all earlier work."""
    return torch.tensor(values, dtype=torch.float32, device=device)


@cache
def device_kernels(device: torch.device) -> ModuleType:
    """Return the Triton kernels if they run on this device, and otherwise the torch ones.

    Triton comes with torch on Linux, but it also needs a C compiler.
    """
    if device.type != "cuda":
        return stacks
    try:
        from hubquant_kernels import stacks_triton

        ones, grid = torch.ones(1, 32, 32, device=device), device_grid([Affine(Scheme(4, 32), "F32")], device)
        stacks_triton.search(ones[:, :, None], ones[:, :1], grid)
        stacks_triton.sweep_group(ones, ones, ones, ones[:, 0], ones[:, 0], grid)
    except Exception as error:  # Triton's compiler can raise any exception.
        current_call().warn(f"Triton does not run here ({error!r}), so calibration is slower.")
        return stacks
    return stacks_triton


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors along a new first axis. A single tensor is not copied, because it may be very large."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def _from_bit_stream(codec: GridCodec, words: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> Packed:
    if isinstance(codec, IntegerGrid):  # These codecs store the stream as it is, and need only pack the scales.
        return replace(codec.from_grid(np.empty((len(words), 0), np.uint8), scales, biases), words=words)
    codes = unpack_codes(words, codec.code_bits)
    return codec.from_grid(np.array(codec.levels, np.uint8).take(codes) if codec.levels else codes, scales, biases)


def _split_for_threads(weights: Tensor) -> list[tuple[int, slice]]:
    """Return (matrix, rows) pairs. Matrices are split by rows only if there are more threads than matrices."""
    matrices, rows, columns = weights.shape
    cuts = max(1, min(-(-torch.get_num_threads() // matrices), rows * columns // _WEIGHTS_PER_THREAD))
    step = -(-rows // cuts)
    return [(matrix, slice(row, row + step)) for matrix in range(matrices) for row in range(0, rows, step)]


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.float().contiguous().cpu().numpy()
