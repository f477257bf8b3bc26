"""The format of mlx-lm and mlx-vlm."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from hubquant.formats.base import Arrays, Format, RowReader, cleaned_config
from hubquant.formats.configs import with_stop_tokens
from hubquant.formats.runtimes import Runtime
from hubquant.values.architecture import Architecture
from hubquant.values.dtypes import DTYPES
from hubquant.values.entries import Checkpoint, Part
from hubquant.values.files import DRAFTER
from hubquant.values.plan import Job, Scheme, Schemes, Tensor, Weight
from hubquant_kernels import Backend, Packed, unpack_affine, unpack_microscaled


class Mlx(Format):
    name = "mlx"
    widths = (2, 3, 4, 5, 6, 8)
    group_size = 64
    header_metadata = {"format": "mlx"}
    microscaling = True

    def folder(self, part: Part) -> str:
        # Not in the main shards: older loaders shift the norms a second time when they see an `mtp.` key.
        return DRAFTER if part is Part.MTP else ""

    def runtimes(self, architecture: Architecture, folder: str = "") -> list[Runtime]:
        return [runtime for runtime in super().runtimes(architecture) if not folder or runtime.name == "mlx-vlm"]

    def check_family(self, architecture: Architecture, model_type: str) -> None:
        if not self.runtimes(architecture):
            super().check_family(architecture, model_type)

    def notes(self, architecture: Architecture, checkpoint: Checkpoint) -> list[str]:
        return [*super().notes(architecture, checkpoint), *architecture.mlx_notes(checkpoint)]

    def tensors(self, weight: Weight, scheme: Scheme) -> tuple[Tensor, ...]:
        groups = (*weight.shape[:-1], weight.columns // scheme.group_size)
        words = Tensor(f"{weight.name}.weight", "U32", (*weight.shape[:-1], weight.columns * scheme.bits // 32))
        if scheme.mode != "affine":
            return words, Tensor(f"{weight.name}.scales", "U8", groups)
        return words, *(Tensor(f"{weight.name}.{kind}", weight.dtype, groups) for kind in ("scales", "biases"))

    def pack(self, backend: Backend, rows: np.ndarray, job: Job) -> Packed:
        assert job.scheme
        if job.scheme.mode == "affine":
            return backend.affine(rows, job.scheme.bits, job.scheme.group_size, DTYPES[job.weight.dtype])
        return backend.microscaled(rows, job.scheme.bits)

    def arrange(self, packed: Packed) -> Arrays:
        return tuple(array for array in (packed.words, packed.scales, packed.biases) if array is not None)

    def unpack(self, read: RowReader, job: Job, rows: Sequence[int]) -> np.ndarray:
        assert job.scheme
        packed = Packed(*(read(tensor, rows) for tensor in job.tensors))
        if job.scheme.mode != "affine":
            return unpack_microscaled(packed, job.scheme.bits)
        return unpack_affine(packed, job.scheme.bits, job.scheme.group_size)

    def rounding_bound(self, low: np.ndarray, high: np.ndarray, scheme: Scheme) -> np.ndarray:
        largest = np.maximum(-low, high)
        if scheme.mode != "affine":
            return np.asarray(
                largest / {4: 3.9, 8: 15}[scheme.bits]
            )  # Half of the widest gap between two of its values.
        # Putting zero on the grid can cost the far end a whole step. The rest is for scales stored in bf16.
        step = (high - low) / (2**scheme.bits - 1)
        return np.asarray(1.05 * step + largest / 64)

    def config(
        self, architecture: Architecture, checkpoint: Checkpoint, weights: Sequence[Weight], schemes: Schemes
    ) -> dict[str, Any]:
        is_drafter = weights[0].part is Part.MTP
        config = architecture.mlx_drafter_config(checkpoint) if is_drafter else architecture.mlx_config(checkpoint)
        config = cleaned_config(config, weights)
        if not is_drafter and "generation_config.json" not in checkpoint.files:  # That file wins in every loader.
            config = with_stop_tokens(config)
        # Every module gets an entry: only the newest mlx-lm infers a missing one from its shapes.
        if named := {weight.name: schemes[weight.id] for weight in weights if weight.id in schemes}:
            commonest = Counter(named.values()).most_common(1)[0][0]
            entries = {name: asdict(scheme) for name, scheme in named.items()}
            config["quantization"] = config["quantization_config"] = asdict(commonest) | entries
        return config

    def declared(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Scheme | None]:
        def fitting(name: str, scheme: Scheme) -> Scheme | None:
            words, scales = tensors.get(f"{name}.weight"), tensors.get(f"{name}.scales")
            fits = words and scales and words.columns * 32 == scales.columns * scheme.group_size * scheme.bits
            return scheme if fits else None

        packed = dict.fromkeys(name.removesuffix(".scales") for name in tensors if name.endswith(".scales"))
        entries = config.get("quantization", {}).items()
        return packed | {name: fitting(name, Scheme(**entry)) for name, entry in entries if isinstance(entry, dict)}
