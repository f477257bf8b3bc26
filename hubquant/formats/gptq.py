"""The GPTQ and AutoRound formats. They share their tensors, but for `g_idx`, and differ in their configs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from hubquant.errors import InputError
from hubquant.formats.base import Arrays, Format, RowReader, cleaned_config
from hubquant.formats.configs import has_own_head, without_absent_drafter
from hubquant.formats.runtimes import formats_for, is_barred
from hubquant.recipes.matching import declared_schemes
from hubquant.recipes.torch_rules import auto_round_settings, gptq_settings
from hubquant.values.architecture import Architecture
from hubquant.values.dtypes import DTYPES
from hubquant.values.entries import Checkpoint, Linear, Part
from hubquant.values.plan import Job, Scheme, Schemes, Tensor, Weight
from hubquant_kernels import Backend, Packed, unpack_symmetric

_READ_BYTES = 1 << 22


class Gptq(Format):
    name = "gptq"
    widths = (2, 3, 4, 8)
    group_size = 128
    header_metadata = {"format": "pt"}
    served = transposed = symmetric = True
    settings_file = "quantize_config.json"
    settings = staticmethod(gptq_settings)

    def must_stay_float(self, architecture: Architecture, weight: Weight) -> str | None:
        if weight.part is not Part.TEXT:
            return f"the {self.name} format keeps the drafter as it is"
        if len(weight.shape) > 2 and not weight.each:
            return f"the {self.name} format packs no stack of matrices but experts"
        return super().must_stay_float(architecture, weight)

    def notes(self, architecture: Architecture, checkpoint: Checkpoint) -> list[str]:
        notes, loader = super().notes(architecture, checkpoint), self.runtimes(architecture)[0]
        sizes = {entry.name: prod(entry.shape) for entry in architecture.text(checkpoint) if isinstance(entry, Linear)}
        share = sum(size for name, size in sizes.items() if is_barred(loader, architecture, name)) / sum(sizes.values())
        if share < 0.5:
            return notes
        others = [name for name in formats_for(architecture) if name not in (self.name, "mlx")]
        remedy = "".join(f" --format {name} packs them." for name in others)
        note = f"{share:.0%} of this model's weights stay float, as {loader.name} does not load them packed.{remedy}"
        return [*notes, note]

    def split(self, weight: Weight) -> Sequence[Weight]:
        """Experts are stored one by one, also in float: the loaders would fill a fused tensor's place with noise."""
        if not weight.module:
            return (weight,)
        if not weight.each:  # Any other stack lies end to end, as in the releases.
            return (replace(weight, shape=(weight.size // weight.columns, weight.columns)),)
        return [
            replace(weight, name=name, each="", shape=weight.shape[1:], pieces=(piece,))
            for name, piece in zip(weight.torch_names, weight.pieces, strict=True)
        ]

    def tensors(self, weight: Weight, scheme: Scheme) -> tuple[Tensor, ...]:
        outputs, inputs = weight.shape
        groups = inputs // scheme.group_size
        return (
            Tensor(f"{weight.name}.qweight", "I32", (inputs * scheme.bits // 32, outputs)),
            Tensor(f"{weight.name}.scales", "F16", (groups, outputs)),
            Tensor(f"{weight.name}.qzeros", "I32", (groups, outputs * scheme.bits // 32)),
            # transformers leaves this buffer uninitialised if it is missing.
            Tensor(f"{weight.name}.g_idx", "I32", (inputs,)),
        )

    def pack(self, backend: Backend, rows: np.ndarray, job: Job) -> Packed:
        assert job.scheme
        return backend.symmetric(rows, job.scheme.bits, job.scheme.group_size)

    def arrange(self, packed: Packed) -> Arrays:
        return np.ascontiguousarray(packed.words.T).view(np.int32), np.ascontiguousarray(packed.scales.T)

    def blank(self, job: Job) -> Arrays:
        assert job.scheme
        words, scales, zeros = (np.empty(tensor.shape, DTYPES[tensor.dtype]) for tensor in job.tensors[:3])
        zeros.reshape(-1, job.scheme.bits)[:] = _zero_words(job.scheme.bits)
        groups = np.arange(job.weight.columns, dtype=np.int32) // job.scheme.group_size
        return (words, scales, zeros, groups)[: len(job.tensors)]

    def unpack(self, read: RowReader, job: Job, rows: Sequence[int]) -> np.ndarray:
        assert job.scheme
        words, scales = (_columns(read, tensor, rows) for tensor in job.tensors[:2])
        return unpack_symmetric(Packed(words.view(np.uint32), scales), job.scheme.bits, job.scheme.group_size)

    def rounding_bound(self, low: np.ndarray, high: np.ndarray, scheme: Scheme) -> np.ndarray:
        # The grid is a step short on the side opposite to the largest weight.
        return np.asarray(np.maximum(-low, high) * (1.01 / 2 ** (scheme.bits - 1) + 1 / 512))

    def config(
        self, architecture: Architecture, checkpoint: Checkpoint, weights: Sequence[Weight], schemes: Schemes
    ) -> dict[str, Any]:
        if not schemes:
            raise InputError(f"These choices leave nothing packed, which the {self.name} format cannot describe.")
        config = without_absent_drafter(architecture.torch_config(checkpoint), weights)
        return cleaned_config(config, weights) | {
            "tie_word_embeddings": not has_own_head(weights),
            "quantization_config": self.settings(weights, schemes, architecture.fused),
        }

    def declared(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Scheme | None]:
        stored: dict[str, Scheme | None] = {}
        for name, tensor in tensors.items():
            module, _, kind = name.rpartition(".")
            if kind == "qweight":
                bits = 32 * tensors[f"{module}.qzeros"].columns // tensor.columns
                stored[module] = Scheme(bits, tensor.rows * 32 // bits // tensors[f"{module}.scales"].rows)
            elif kind == "weight" and len(tensor.shape) == 2:
                stored[module] = None
        said = declared_schemes(config["quantization_config"], list(stored))
        return {n: scheme if scheme == said[n] else None for n, scheme in stored.items() if scheme or said[n]}


class AutoRound(Gptq):
    name = "auto-round"
    settings_file = "quantization_config.json"
    settings = staticmethod(auto_round_settings)

    def tensors(self, weight: Weight, scheme: Scheme) -> tuple[Tensor, ...]:
        return super().tensors(weight, scheme)[:3]


def _zero_words(bits: int) -> np.ndarray:
    """32 symmetric zero points. Both formats store a zero point less one."""
    stream = sum(2 ** (bits - 1) - 1 << bits * position for position in range(32))
    return np.frombuffer(stream.to_bytes(4 * bits, "little"), np.int32)


def _columns(read: RowReader, tensor: Tensor, columns: Sequence[int]) -> np.ndarray:
    """Some columns of a stored tensor, as rows."""
    rows, step = range(tensor.rows), max(1, _READ_BYTES * tensor.rows // tensor.nbytes)
    bands = [read(tensor, rows[start : start + step]).take(columns, axis=1) for start in rows[::step]]
    return np.ascontiguousarray(np.concatenate(bands).T)
