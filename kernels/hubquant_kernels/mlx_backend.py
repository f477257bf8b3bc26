"""The backend that runs round-to-nearest in MLX."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np

from .array_backend import ArrayBackend, round_and_pack
from .interface import BFLOAT16, GridKind

# MLX starts a worker for each calling thread, and never ends a worker. So all calls share one long-lived pool.
_THREADS = ThreadPoolExecutor(thread_name_prefix="mlx")


class MlxBackend(ArrayBackend):
    """The `Backend` for one MLX device. It is also the `ArrayLibrary` that `round_and_pack` computes with."""

    xp = mx

    def __init__(self, device: str | None = None) -> None:
        self.device = _find_device(device)

    def compute(self, groups: np.ndarray, grid: GridKind, bits: int, scale_dtype: np.dtype) -> list[np.ndarray]:
        return _THREADS.submit(self._compute, groups, grid, bits, scale_dtype).result()

    def _compute(self, groups: np.ndarray, grid: GridKind, bits: int, scale_dtype: np.dtype) -> list[np.ndarray]:
        # A stream belongs to the thread that made it, so every array is made and evaluated within this call.
        with mx.stream(self.device):
            array = mx.array(groups.view(np.uint16)).view(mx.bfloat16) if groups.dtype == BFLOAT16 else mx.array(groups)
            if grid is GridKind.AFFINE:
                # Quantizing from float32 rounds the scales only once, to the dtype that the caller wants.
                results = tuple(mx.quantize(array.astype(mx.float32), groups.shape[1], bits))
            else:
                # mx.quantize has no symmetric grid. In mxfp4 and mxfp8, it wraps a scale below 2^-127 to a huge one.
                results = round_and_pack(self, array, grid, bits, scale_dtype.name)
            mx.eval(*results)
            return [np.array(result) for result in results]

    def cast(self, array: mx.array, dtype: mx.Dtype) -> mx.array:
        return array.astype(dtype)

    def extremes(self, groups: mx.array) -> tuple[mx.array, mx.array]:
        return groups.min(1, keepdims=True), groups.max(1, keepdims=True)


def _find_device(name: str | None) -> mx.Device:
    has_gpu = mx.is_available(mx.Device(mx.gpu))
    if name not in (None, "cpu", "gpu"):
        raise ValueError(f"the mlx backend has no device {name!r}; choose cpu or gpu")
    if name == "gpu" and not has_gpu:
        raise ValueError("mlx finds no device 'gpu' on this machine; it finds cpu")
    return mx.Device(mx.gpu if has_gpu and name != "cpu" else mx.cpu)
