"""The GPTQ and AutoRound formats: their tensors, and what their runtimes load. `gptq_configs.py` has their configs.

Both use the packing of AutoGPTQ's `QuantLinear`. The matrix is stored transposed. In `qweight` each int32 holds the
codes of consecutive inputs, and in `qzeros` the zero points of consecutive outputs. AutoRound has no `g_idx`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any

import numpy as np

from hubquant.calibration.method import Method
from hubquant.checkpoints.container import PlacedWeight
from hubquant.formats.arranging import RowReader, Write
from hubquant.formats.format import Assembler, Format
from hubquant.formats.gptq_configs import AutoRoundDialect, GptqDialect, expert_schemes, record_method
from hubquant.formats.recipes.dialect import NOT_LINEAR, Dialect
from hubquant.formats.runtimes import Runtime
from hubquant.formats.served import VLLM, ServedFormat
from hubquant.hooks import hookimpl
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding, Difference, TransformersBinding
from hubquant.model.dtypes import DTYPES
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import SourceQuantization, Tensor
from hubquant.model.weights import Weight
from hubquant.quants.codec import Codec
from hubquant.quants.integers import Symmetric
from hubquant.quants.scheme import Scheme, Schemes
from hubquant_cards import FormatWording
from hubquant_kernels import Packed

_BYTES_PER_READ = 1 << 22
_VOCABULARY_MULTIPLE = 64  # vLLM pads the head to this, and pads a transposed head on the wrong side.
_loader = partial(Runtime, multiple=32, float_roles=NOT_LINEAR)
_vllm = partial(replace, VLLM, check="vLLM")
_VLLM_FOR_GPTQ = _vllm(supported_bits=(4, 8))
_OPTIMUM = _loader("transformers", package="optimum", float_roles=(*NOT_LINEAR, Role.HEAD))
_MISREADS_EXPERTS = (
    "it can misread experts of several bit widths or group sizes in this format, and then gives wrong results without "
    "an error (the auto-round format has no such limit)"
)
_wording = partial(
    FormatWording,
    stored_beside_codes="scales, zero points",
    plain_remark="Only the file format is that of the tool of this name",
)


class GptqFormat(ServedFormat):
    """The GPTQ format, as GPTQModel writes it."""

    name = "gptq"
    supported_bits = (2, 3, 4, 8)
    runtimes: tuple[Runtime, ...] = (
        _loader("GPTQModel", package="gptqmodel", check="GPTQModel"),
        _OPTIMUM,
        _VLLM_FOR_GPTQ,
    )
    wording = _wording("in the GPTQ format", library="gptqmodel", packages="gptqmodel")
    dialects: tuple[Dialect, ...] = (GptqDialect(),)
    settings_file = "quantize_config.json"
    packed_suffix = ".qweight"

    def obstacles(self, runtime: Runtime, binding: Binding, weights: Sequence[Weight], schemes: Schemes) -> list[str]:
        obstacles = []
        if runtime is _OPTIMUM and len({schemes[weight.id] for weight in weights if weight.id in schemes}) > 1:
            obstacles.append("it ignores per-module rules, and this model mixes bit widths or group sizes")
        if runtime is _OPTIMUM and any(weight.expert_name for weight in weights):
            obstacles.append("it does not know this format's experts, and may fill them with random weights")
        obstacles += super().obstacles(runtime, binding, weights, schemes)
        if runtime is _OPTIMUM and _differs_by_layer(weights, schemes):
            obstacles.append("it needs the same modules packed in every layer")
        heads = [weight for weight in weights if weight.role is Role.HEAD and weight.id in schemes]
        if runtime.name == VLLM.name and any(head.shape[0] % _VOCABULARY_MULTIPLE for head in heads):
            obstacles.append(f"it loads a packed head only if the vocabulary is a multiple of {_VOCABULARY_MULTIPLE}")
        if any(schemes[head.id].bits in runtime.nvidia_bits for head in heads):
            obstacles.append("it loads a packed head only at 4 or 8 bits")
        # vLLM's MoeWNA16 kernel ignores per-module rules. It runs on AMD GPUs, and where Marlin's shapes do not fit.
        if runtime is _VLLM_FOR_GPTQ and len(expert_schemes(weights, schemes)) > 1:
            obstacles.append(Difference(_MISREADS_EXPERTS))
        return obstacles

    def notes(self, inventory: Inventory, schemes: Schemes) -> list[str]:
        binding, loader = inventory.binding, self.runtimes[0]
        sizes = {weight.id: weight.size for weight in inventory.weights if weight.module and weight.part is Part.TEXT}
        barred_size = sum(size for weight_id, size in sizes.items() if loader.is_barred(binding, weight_id))
        share = barred_size / max(1, sum(sizes.values()))
        if share < 0.5:
            return super().notes(inventory, schemes)
        note = f"{share:.0%} of this model's weights stay float, as {loader.name} does not load them packed."
        if loader.name != "transformers" and "transformers" in binding.runtimes:
            note += " --format auto-round packs them."
        return [*super().notes(inventory, schemes), note]

    def codec(self, scheme: Scheme, dtype: str, quantization: SourceQuantization | None = None) -> Codec:
        return Symmetric(scheme, "F16")

    def tensors(self, weight: Weight, codec: Codec) -> tuple[Tensor, ...]:
        (outputs, inputs), scheme = weight.shape, codec.scheme
        groups = inputs // scheme.group_size
        return (
            Tensor(f"{weight.name}.qweight", "I32", (inputs * scheme.bits // 32, outputs)),
            Tensor(f"{weight.name}.scales", "F16", (groups, outputs)),
            Tensor(f"{weight.name}.qzeros", "I32", (groups, outputs * scheme.bits // 32)),
            # transformers leaves this buffer uninitialised if it is missing.
            Tensor(f"{weight.name}.g_idx", "I32", (inputs,)),
        )

    def assembler(self) -> Assembler:
        return _Transposer()

    def buffered_bytes(self, placed: PlacedWeight) -> int:
        return placed.nbytes if placed.codec else 0

    def read_rows(self, read: RowReader, placed: PlacedWeight, rows: Sequence[int]) -> Packed:
        words, scales = (_read_columns(read, tensor, rows) for tensor in placed.tensors[:2])
        return Packed(words.view(np.uint32), scales)

    def with_method(self, config: Mapping[str, Any], method: Method) -> Mapping[str, Any]:
        return {**config, "quantization_config": record_method(config["quantization_config"], method)}

    def matrix_shape(self, codes: Tensor, scheme: Scheme) -> tuple[int, int]:
        return codes.columns, codes.rows * 32 // scheme.bits


class AutoRoundFormat(GptqFormat):
    """The AutoRound format, which has GPTQ's tensors without `g_idx`, and a config of its own."""

    name = "auto-round"
    runtimes = (
        _loader("transformers", package="auto_round", check="transformers"),
        _vllm(nvidia_bits=(2, 3)),
    )
    wording = _wording("in the AutoRound format", library="transformers", packages="transformers auto-round")
    dialects = (AutoRoundDialect(),)
    settings_file = "quantization_config.json"

    def tensors(self, weight: Weight, codec: Codec) -> tuple[Tensor, ...]:
        return super().tensors(weight, codec)[:3]


class _Transposer:
    """The assembler of these formats. It transposes blocks of rows, and writes a module after its last block."""

    def __init__(self) -> None:
        self._lock = Lock()
        # By module: its tensors so far, and the number of rows that are still missing.
        self._waiting: dict[str, tuple[list[np.ndarray], int]] = {}

    def __call__(self, placed: PlacedWeight, start: int, packed: Packed) -> list[Write]:
        columns = np.ascontiguousarray(packed.words.T).view(np.int32), np.ascontiguousarray(packed.scales.T)
        name, count = placed.weight.name, len(packed.words)
        with self._lock:
            if name not in self._waiting:
                self._waiting[name] = _empty_tensors(placed), placed.weight.shape[0]
            arrays, missing = self._waiting.pop(name)
            for array, part in zip(arrays, columns, strict=False):
                array[:, start : start + count] = part
            if missing > count:
                self._waiting[name] = arrays, missing - count
                return []
        return [(tensor, 0, array) for tensor, array in zip(placed.tensors, arrays, strict=False)]


def _empty_tensors(placed: PlacedWeight) -> list[np.ndarray]:
    """Return a module's `qweight` and `scales` uninitialised, and its `qzeros` and `g_idx` filled in."""
    assert placed.scheme
    bits = placed.scheme.bits
    words, scales, zeros = (np.empty(tensor.shape, DTYPES[tensor.dtype]) for tensor in placed.tensors[:3])
    # `bits` words hold 32 symmetric zero points. Both formats store each zero point minus one.
    stored_zero = 2 ** (bits - 1) - 1
    stream = sum(stored_zero << (bits * position) for position in range(32))
    zeros.reshape(-1, bits)[:] = np.frombuffer(stream.to_bytes(4 * bits, "little"), np.int32)
    return [words, scales, zeros, np.arange(placed.weight.columns, dtype=np.int32) // placed.scheme.group_size]


def _read_columns(read: RowReader, tensor: Tensor, columns: Sequence[int]) -> np.ndarray:
    """Read some columns of a stored tensor, and return them as rows."""
    rows, step = range(tensor.rows), max(1, _BYTES_PER_READ * tensor.rows // tensor.nbytes)
    bands = [read(tensor, rows[start : start + step]).take(columns, axis=1) for start in rows[::step]]
    return np.ascontiguousarray(np.concatenate(bands).T)


def _differs_by_layer(weights: Sequence[Weight], schemes: Schemes) -> bool:
    """Return whether some kind of module is packed in one layer and float in another."""
    modules = [weight.module for weight in weights if weight.module and weight.part is Part.TEXT]
    is_packed_by_kind = {
        (module.name.replace(f".{module.layer}.", ".", 1), module.name in schemes) for module in modules
    }
    return len(is_packed_by_kind) > len({kind for kind, _ in is_packed_by_kind})


@hookimpl
def hubquant_formats() -> list[Format]:
    return [GptqFormat(), AutoRoundFormat()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    formats = (format for format in (GptqFormat, AutoRoundFormat) if format.runtimes[0].name in architecture.runtimes)
    return [TransformersBinding(architecture, format.name, architecture.runtimes) for format in formats]
