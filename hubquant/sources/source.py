"""A checkpoint: its config and headers, and its tensors by range of rows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hubquant.errors import InputError
from hubquant.sources.shards import find_shards, read_tensors
from hubquant.sources.store import Store, open_store, read_file
from hubquant.values.dtypes import DTYPES
from hubquant.values.files import CONFIG, INDEX, is_shard
from hubquant.values.json_text import parse_object
from hubquant.values.plan import Tensor, Weight
from hubquant.values.text import some

_INTEGER_CODES = (".qweight", ".scales", ".weight_packed")


@dataclass(frozen=True)
class Source:
    store: Store
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    notes: tuple[str, ...]

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        return read_rows(self.store, self.tensors[name], start, stop)

    def weight_rows(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        """Rows of a weight as the output has them, but unquantized. They must lie within one of its pieces."""
        index, first = divmod(start, weight.piece_rows)
        piece = weight.pieces[index]
        if weight.axes:
            shape = np.take(weight.shape[-len(weight.axes) :], np.argsort(weight.axes))
            whole = self.rows(*piece).reshape(shape).transpose(weight.axes).reshape(-1, weight.columns)
            rows = np.ascontiguousarray(whole[first : first + stop - start])
        else:
            rows = self.rows(piece.tensor, piece.start + first, piece.start + first + stop - start)
        return rows.astype(np.float32) + weight.shift if weight.shift else rows


def read_rows(store: Store, tensor: Tensor, start: int, stop: int) -> np.ndarray:
    """A tensor's rows run along its last axis, whatever its rank."""
    dtype = DTYPES[tensor.dtype]
    width = tensor.columns * dtype.itemsize
    data = store.read(tensor.file, tensor.offset + start * width, (stop - start) * width)
    return data.view(dtype).reshape(stop - start, tensor.columns)


def open_source(location: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Reads headers only."""
    store = open_store(location, revision)
    shards, indexed = find_shards(store)
    if CONFIG not in store.files:
        raise InputError(f"{store.origin.title} has no {CONFIG}. Copy it from the model's repo.")
    config = parse_object(read_file(store, CONFIG), CONFIG)
    tensors = read_tensors(store, shards)
    if absent := [f"{name} (in {file})" for name, file in indexed.items() if name not in tensors]:
        raise InputError(f"{INDEX} names tensors that are missing: {some(absent)}. Download the model again.")
    _refuse_integer_codes(config, tensors)
    stale = [file for file in store.files if is_shard(file) and file not in shards]
    notes = (
        [f"Ignored as stale, because {INDEX if indexed else shards[0]} is the model: {some(stale)}."] if stale else []
    )
    return Source(store, config, tensors, tuple(notes))


def _refuse_integer_codes(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    packed = next((name for name in tensors if name.endswith(_INTEGER_CODES) or ".weight.absmax" in name), None)
    if packed:
        settings = config.get("quantization_config")
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        kind = method or ("MLX" if "quantization" in config else "integer codes")
        raise InputError(
            f"The source is already quantized ({kind}: see {CONFIG} and {packed}), and rounding twice loses quality. "
            "Convert the model that it was made from."
        )
