"""The format of mlx-lm and mlx-vlm."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from hubquant.formats.base import Format, RowReader
from hubquant.values.architecture import Architecture
from hubquant.values.dtypes import CONFIG_NAMES, DTYPES
from hubquant.values.entries import Checkpoint, Part
from hubquant.values.files import DRAFTER
from hubquant.values.plan import Job, Scheme, Tensor, Weight
from hubquant_kernels import Backend, Packed, unpack_affine, unpack_microscaled

# These describe the source's storage, or name code that is not copied.
_SOURCE_ONLY_KEYS = ("quantization", "quantization_config", "auto_map", "model_file", "_name_or_path")


class Mlx(Format):
    name = "mlx"
    widths = (2, 3, 4, 5, 6, 8)
    group_size = 64
    microscaling = True
    header_metadata = {"format": "mlx"}

    def folder(self, part: Part) -> str:
        # Not in the main shards: older loaders shift the norms a second time when they see an `mtp.` key.
        return DRAFTER if part is Part.MTP else ""

    def tensors(self, weight: Weight, scheme: Scheme) -> tuple[Tensor, ...]:
        groups = (*weight.shape[:-1], weight.columns // scheme.group_size)
        words = Tensor(f"{weight.name}.weight", "U32", (*weight.shape[:-1], weight.columns * scheme.bits // 32))
        if scheme.mode != "affine":
            return words, Tensor(f"{weight.name}.scales", "U8", groups)
        return words, *(Tensor(f"{weight.name}.{kind}", weight.dtype, groups) for kind in ("scales", "biases"))

    def pack(self, backend: Backend, rows: np.ndarray, job: Job) -> tuple[np.ndarray, ...]:
        assert job.scheme
        if job.scheme.mode == "affine":
            packed = backend.affine(rows, job.scheme.bits, job.scheme.group_size, DTYPES[job.weight.dtype])
        else:
            packed = backend.microscaled(rows, job.scheme.bits)
        return tuple(array for array in (packed.words, packed.scales, packed.biases) if array is not None)

    def unpack(self, read: RowReader, job: Job, start: int, stop: int) -> np.ndarray:
        assert job.scheme
        packed = Packed(*(read(tensor, start, stop) for tensor in job.tensors))
        if job.scheme.mode != "affine":
            return unpack_microscaled(packed, job.scheme.bits)
        return unpack_affine(packed, job.scheme.bits, job.scheme.group_size)

    def config(self, architecture: Architecture, checkpoint: Checkpoint, jobs: Sequence[Job]) -> dict[str, Any]:
        is_drafter = jobs[0].weight.part is Part.MTP
        config = architecture.mlx_drafter_config(checkpoint) if is_drafter else architecture.mlx_config(checkpoint)
        config = _cleaned(config, next(job.weight.dtype for job in jobs if job.weight.module))
        # Every module gets an entry: only the newest mlx-lm infers a missing one from its shapes.
        if schemes := {job.weight.name: job.scheme for job in jobs if job.scheme}:
            commonest = Counter(schemes.values()).most_common(1)[0][0]
            entries = {name: asdict(scheme) for name, scheme in schemes.items()}
            config["quantization"] = config["quantization_config"] = asdict(commonest) | entries
        return config

    def notes(self, architecture: Architecture, checkpoint: Checkpoint) -> list[str]:
        return list(architecture.mlx_notes(checkpoint))

    def runtimes(self, architecture: Architecture, jobs: Sequence[Job]) -> tuple[str, ...]:
        return ("mlx-vlm",) if jobs[0].weight.part is Part.MTP else architecture.mlx_runtimes

    def declared(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Scheme | None]:
        def fitting(name: str, scheme: Scheme) -> Scheme | None:
            words, scales = tensors.get(f"{name}.weight"), tensors.get(f"{name}.scales")
            fits = words and scales and words.columns * 32 == scales.columns * scheme.group_size * scheme.bits
            return scheme if fits else None

        packed = dict.fromkeys(name.removesuffix(".scales") for name in tensors if name.endswith(".scales"))
        entries = config.get("quantization", {}).items()
        return packed | {name: fitting(name, Scheme(**entry)) for name, entry in entries if isinstance(entry, dict)}


def _cleaned(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    cleaned = {key: value for key, value in config.items() if key not in _SOURCE_ONLY_KEYS}
    cleaned |= {key: CONFIG_NAMES[dtype] for key in ("dtype", "torch_dtype") if key in cleaned}
    nested = [key for key, value in cleaned.items() if key.endswith("_config") and isinstance(value, Mapping)]
    return cleaned | {key: _cleaned(cleaned[key], dtype) for key in nested}
