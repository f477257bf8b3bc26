"""Reads the weights of any tool's quantized model as floats, under the source's names.

This module finds a module's codes, scales and zero points in the layouts of MLX, GPTQ, AWQ and compressed-tensors, and
infers bits and group sizes from their shapes. The arithmetic of decoding is in `quants/decoding.py`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import inf, prod
from typing import Any

import numpy as np

from hubquant.checkpoints.file_store import FileStore, read_rows
from hubquant.checkpoints.gguf_container import TensorRecord, read_records
from hubquant.checkpoints.source import Source, read_tensors
from hubquant.errors import InputError
from hubquant.formats.compressed_tensors import CompressedTensors
from hubquant.formats.compressed_tensors_config import knows_activations
from hubquant.formats.format import Format
from hubquant.model.dtypes import FLOATS
from hubquant.model.entries import Part
from hubquant.model.tensors import Tensor
from hubquant.model.weights import SCORING_HEAD, ValueReader, Weight
from hubquant.output.dequantizing import CopyReader, StoredMatrix
from hubquant.pipeline.foreign.finding import FoundModel
from hubquant.quants.decoding import (
    apply_scales,
    decode_scales,
    to_float32,
    unpack_awq,
    unpack_floats,
    unpack_signed,
    unpack_unsigned,
)
from hubquant.quants.scheme import INPUT_ROUNDINGS, NVFP4_W4A4, InputRounding

_RangeReader = Callable[[range], np.ndarray]  # Reads a range of a tensor's rows as floats.
_SAFETENSORS_HEAD, _GGUF_HEAD = "lm_head", "output"


@dataclass
class ForeignModel:
    """An opened quantized model: a function that reads its weights, and notes for the user.

    `inputs` has, by weight id, how a runtime rounds the activations.
    """

    read: ValueReader
    notes: list[str] = field(default_factory=list)
    inputs: Mapping[str, InputRounding] = field(default_factory=dict)

    def rounding_of(self, weight: Weight) -> InputRounding | None:
        return self.inputs.get(weight.id)


def open_model(found: FoundModel, format: Format, source: Source, weights: Sequence[Weight]) -> ForeignModel:
    """Find each weight of the source's text model in a quantized model. Fail if a weight is missing or misshapen."""
    files = _GgufModel(found) if format.container.holds_config else _SafetensorsModel(found, format)
    matrices: dict[str, list[StoredMatrix]] = {}
    for weight in (weight for weight in weights if weight.part is Part.TEXT and weight.id != SCORING_HEAD):
        try:
            matrices[weight.id] = [_find_matrix(files, format, module) for module in format.split(weight)]
        except KeyError as error:
            if not (unconverted := files.as_source(source, weight)):
                raise InputError(
                    f"{found.title} has no {error.args[0]} in the source's shape. Check that it was made from "
                    f"{source.store.origin.full_title}."
                ) from None
            matrices[weight.id] = [StoredMatrix(weight, partial(_read_source_rows, unconverted, weight))]
    notes = []
    source_has_head = any(weight.name.rpartition(".")[2] in (_SAFETENSORS_HEAD, _GGUF_HEAD) for weight in weights)
    if files.has_separate_head and not source_has_head:
        notes.append("The source ties its head to its embedding, so this model's separate head was not used.")
    inputs = files.input_roundings(format, matrices) if isinstance(files, _SafetensorsModel) else {}
    if inputs is None:
        notes.append("Only the weights were quantized. A runtime also rounds activations, and so loses more.")
    return ForeignModel(CopyReader(matrices), notes, inputs or {})


def _find_matrix(files: "_GgufModel | _SafetensorsModel", format: Format, module: Weight) -> StoredMatrix:
    """Find a module in the files, or raise KeyError.

    The format gives the names and the order of rows that the module would have in floats. The files decode whatever
    they hold under those names.
    """
    placed = format.place(replace(module, dtype="F32") if module.dtype in FLOATS else module, None)
    readers = {tensor.name: files.reader(tensor) for tensor in placed.tensors}

    def read(tensor: Tensor, rows: Sequence[int]) -> np.ndarray:
        span = range(min(rows), max(rows) + 1)
        return np.asarray(readers[tensor.name](span)[np.asarray(rows) - span.start])

    return StoredMatrix(module, partial(format.read_floats, read, placed))


def _read_source_rows(source: Source, weight: Weight, rows: range) -> np.ndarray:
    return source.weight_rows(weight, rows.start, rows.stop)


class _GgufModel:
    """A model's GGUF files. llama.cpp has many types that hubquant does not write, so its package decodes them."""

    def __init__(self, found: FoundModel) -> None:
        import gguf

        self._found, self._gguf = found, gguf
        self._tensors: dict[str, tuple[str, TensorRecord]] = {}  # Each tensor's file and record, by name.
        block_sizes = {int(number): sizes for number, sizes in gguf.GGML_QUANT_SIZES.items()}
        for file in found.files:
            records = read_records(file, found.store.files[file], partial(self._read_bytes, file), block_sizes)
            self._tensors |= {record.name: (file, record) for record in records}
        self.has_separate_head = f"{_GGUF_HEAD}.weight" in self._tensors

    def reader(self, wanted: Tensor) -> _RangeReader:
        """Return a reader of the tensor that has this name and size, or raise KeyError."""
        file, record = self._tensors[wanted.name]
        if prod(record.shape) != prod(wanted.shape) or record.nbytes % wanted.rows:
            raise KeyError(wanted.name)
        stored = Tensor(record.name, "U8", (wanted.rows, record.nbytes // wanted.rows), file, record.offset)
        return partial(self._decode, stored, self._gguf.GGMLQuantizationType(record.type_number))

    def as_source(self, source: Source, weight: Weight) -> None:
        """Return None, because a GGUF file never keeps the source's names."""

    def _decode(self, stored: Tensor, ggml_type: Any, rows: range) -> np.ndarray:
        data = read_rows(self._found.store, stored, rows.start, rows.stop)
        try:
            return self._gguf.dequantize(data, ggml_type)
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                f"{self._found.title}: the gguf package cannot decode {stored.name}, of type {ggml_type.name}. "
                "Upgrade that package, or leave this model out."
            ) from error

    def _read_bytes(self, file: str, offset: int, length: int) -> bytes:
        return self._found.store.read(file, offset, length).tobytes()


class _SafetensorsModel:
    """A model's safetensors shards, in any of the layouts below."""

    def __init__(self, found: FoundModel, format: Format) -> None:
        self._found = found
        self._tensors = read_tensors(found.store, found.files, parse=format.container.read_header)
        self._modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self._tensors.items():
            module, _, leaf = name.rpartition(".")
            self._modules[module][leaf] = tensor
        self.has_separate_head = any(
            module.endswith(_SAFETENSORS_HEAD) and _choose_decoder(tensors) for module, tensors in self._modules.items()
        )

    def reader(self, wanted: Tensor) -> _RangeReader:
        """Return a reader of the float tensor or packed module that has this name, or raise KeyError."""
        store = self._found.store
        name, _, leaf = wanted.name.rpartition(".")
        tensors = self._modules.get(name, {})
        if leaf == "weight" and (decoder := _choose_decoder(tensors)):
            module = _PackedModule(store, tensors, wanted.rows, wanted.columns, self._found.settings)
            return partial(self._decode, decoder, module)
        stored = self._tensors[wanted.name]
        if prod(stored.shape) != prod(wanted.shape) or stored.dtype.startswith("F8"):
            raise KeyError(wanted.name)
        return lambda rows: read_rows(store, replace(stored, shape=wanted.shape), rows.start, rows.stop)

    def input_roundings(
        self, format: Format, matrices: Mapping[str, Sequence[StoredMatrix]]
    ) -> dict[str, InputRounding] | None:
        """Return how the weights' inputs are rounded, by id. Return None if hubquant cannot simulate that."""
        settings, found = self._found.settings, {}
        groups = (settings.get("config_groups") or {}).values()
        if not any(group.get("input_activations") for group in groups):
            return None if "activation_scheme" in settings else {}
        if not (isinstance(format, CompressedTensors) and knows_activations(settings)):
            return None
        schemes = format.dialect.declared(settings, [part.weight.name for parts in matrices.values() for part in parts])
        for id, parts in matrices.items():
            scheme, modules = schemes[parts[0].weight.name], [self._modules.get(part.weight.name, {}) for part in parts]
            if scheme in INPUT_ROUNDINGS and _choose_decoder(modules[0]):
                # Some kernels take one scale for all experts: that of the largest inputs.
                stored = [module["input_global_scale"] for module in modules if "input_global_scale" in module]
                scales = [read_rows(self._found.store, tensor, 0, 1).item() for tensor in stored]
                if scheme == NVFP4_W4A4 and not (scales and all(0 < scale < inf for scale in scales)):
                    return None
                found[id] = replace(INPUT_ROUNDINGS[scheme], global_scale=min(scales, default=1.0))
        return found

    def as_source(self, source: Source, weight: Weight) -> Source | None:
        """Return these shards as a source, if they keep the weight in floats under the source's names and shapes."""
        for name in {piece.tensor for piece in weight.pieces}:
            stored = self._tensors.get(name)
            if not stored or stored.dtype not in FLOATS or stored.shape != source.tensors[name].shape:
                return None
        return replace(source, store=self._found.store, tensors=self._tensors)

    def _decode(self, decoder: "_Decoder", module: "_PackedModule", rows: range) -> np.ndarray:
        try:
            values = decoder(module, rows)
            if values.shape != (len(rows), module.columns):
                raise ValueError(f"it has {values.shape[1]} columns")
        except (ValueError, LookupError) as error:
            name = next(iter(module.tensors.values())).name
            raise InputError(
                f"{self._found.title}: {name} cannot be read ({error}). Check that it was made from this source."
            ) from error
        return values


# The layouts of packed modules in safetensors.


@dataclass(frozen=True)
class _PackedModule:
    """A module's tensors by the last part of their names, the shape of its matrix, and the quantization config."""

    store: FileStore
    tensors: Mapping[str, Tensor]
    rows: int
    columns: int
    settings: Mapping[str, Any]

    def read(self, name: str, rows: range | None = None) -> np.ndarray:
        """Read some rows of one of the tensors, by default all."""
        rows = range(self.tensors[name].rows) if rows is None else rows
        return read_rows(self.store, self.tensors[name], rows.start, rows.stop)

    def column_groups(self, index_name: str, group_count: int) -> np.ndarray:
        """Return each column's group: from the tensor `index_name` if it is filled in, or else in natural order."""
        if group_count > 1 and index_name in self.tensors and (groups := self.read(index_name)[0]).min() >= 0:
            return np.asarray(groups)
        return np.arange(self.columns) // self._tile_size(self.columns, group_count)

    def for_rows(self, by_tile: np.ndarray, rows: range) -> np.ndarray:
        """Expand scales or zero points from one row per row of tiles to one row for each of the matrix's `rows`."""
        return np.asarray(by_tile[np.asarray(rows) // self._tile_size(self.rows, len(by_tile))])

    def _tile_size(self, length: int, count: int) -> int:
        """Return the size of `count` tiles that cover `length`. The config decides, as the last may be short."""
        if count in (1, length):
            return length // count
        if fitting := [size for size in self._sizes_in_config if size > 0 and -(-length // size) == count]:
            return min(fitting)
        if length % count:
            raise ValueError(f"{count} groups do not divide {length} weights")
        return length // count

    @cached_property
    def _sizes_in_config(self) -> set[int]:
        return set(_group_and_tile_sizes(self.settings))


def _group_and_tile_sizes(settings: Mapping[str, Any]) -> Iterator[int]:
    """Yield every size of a group or tile that a quantization config states, at any depth."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _group_and_tile_sizes(value)
        elif key in ("group_size", "block_structure", "weight_block_size"):
            yield from (size for size in (value if isinstance(value, list) else [value]) if isinstance(size, int))


_Decoder = Callable[[_PackedModule, range], np.ndarray]


def _choose_decoder(tensors: Mapping[str, Tensor]) -> _Decoder | None:
    """Tell a module's layout from the names of its tensors. Return None for a module that is not packed."""
    if "qweight" in tensors:
        return _decode_gptq_or_awq
    if "scales" in tensors:
        return _decode_mlx
    if "weight_scale" in tensors or "weight_scale_inv" in tensors:
        return _decode_compressed_tensors
    return None


def _decode_mlx(module: _PackedModule, rows: range) -> np.ndarray:
    """Decode rows of MLX's affine integers, MXFP4, MXFP8 or NVFP4."""
    words, scales = module.read("weight", rows), module.read("scales", rows)
    bits, group_size = 32 * words.shape[1] // module.columns, module.columns // scales.shape[1]
    if "biases" in module.tensors:
        return apply_scales(unpack_unsigned(words, bits), scales, group_size, biases=module.read("biases", rows))
    scale_dtype = "F8_E4M3" if group_size == 16 else "F8_E8M0"  # Only NVFP4 has groups of 16.
    return apply_scales(unpack_floats(words, bits), decode_scales(scales, scale_dtype), group_size)


def _decode_gptq_or_awq(module: _PackedModule, rows: range) -> np.ndarray:
    """Decode rows of a transposed matrix. GPTQ packs consecutive inputs into a word, and AWQ consecutive outputs."""
    words, scales, wanted = module.read("qweight"), module.read("scales"), slice(rows.start, rows.stop)
    stated = (module.settings.get(key) for key in ("packing_format", "checkpoint_format", "format", "backend"))
    layout = str(next(filter(None, stated), "gptq"))
    if len(words) == module.columns:
        if (version := str(module.settings.get("version", "gemm")).lower()) != "gemm":
            raise ValueError(f"it has AWQ's {version} layout, and hubquant reads only gemm")
        codes = unpack_awq(words).T[wanted]
        zero_points = unpack_awq(module.read("qzeros")).reshape(len(scales), -1)
    elif layout in ("gptq", "gptq_v2") or layout.startswith("auto_round"):
        bits = 32 * len(words) // module.columns
        codes = unpack_unsigned(words.T[wanted], bits)
        zero_points = unpack_unsigned(module.read("qzeros"), bits)
        if re.search("gptq(?!model|_v2)", layout):  # The original GPTQ layout stores each zero point minus one.
            zero_points = (zero_points + 1) & (2**bits - 1)
    else:
        raise ValueError(f"it has the {layout} layout, which hubquant cannot read")
    groups = module.column_groups("g_idx", len(scales))
    return apply_scales(codes, scales.T[wanted], groups, zero_points=zero_points.T[wanted])


def _decode_compressed_tensors(module: _PackedModule, rows: range) -> np.ndarray:
    """Decode rows of compressed-tensors' integers, FP4 or FP8, or of plain FP8."""
    name = "weight_packed" if "weight_packed" in module.tensors else "weight"
    stored, dtype = module.read(name, rows), module.tensors[name].dtype
    scales = module.for_rows(_read_compressed_scales(module), rows)
    has_zero_points = "weight_zero_point" in module.tensors and dtype in ("I8", "I32")
    zero_points = module.read("weight_zero_point") if has_zero_points else None
    if dtype == "I32":
        bits = 32 * stored.shape[1] // module.columns
        numbers = unpack_signed(stored, bits)[:, : module.columns]
        if zero_points is not None and zero_points.dtype == np.int32:  # These are packed along the rows.
            zero_points = unpack_signed(zero_points.T, bits).T[: module.rows]
    elif dtype == "U8":
        numbers = unpack_floats(stored, 4)
    else:
        numbers = to_float32(stored, dtype)
    if zero_points is not None:
        zero_points = np.broadcast_to(module.for_rows(zero_points, rows), scales.shape)
    groups = module.column_groups("weight_g_idx", scales.shape[1])
    return apply_scales(numbers, scales, groups, zero_points=zero_points)


def _read_compressed_scales(module: _PackedModule) -> np.ndarray:
    """Read a compressed-tensors module's scales as a float32 matrix, with an element for each tile or group."""
    name = "weight_scale" if "weight_scale" in module.tensors else "weight_scale_inv"
    scales = decode_scales(module.read(name), module.tensors[name].dtype)
    if len(module.tensors[name].shape) < 2:
        scales = scales.reshape(-1, 1)
    if "weight_global_scale" in module.tensors:
        scales /= module.read("weight_global_scale").item()
    return scales
