"""A checkpoint: its config and headers, and its tensors by range of rows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from hubquant.errors import InputError, UnsupportedError
from hubquant.sources.folder import Folder
from hubquant.sources.scaled import decode_rows, pair_scales, repack_rows
from hubquant.sources.shards import find_shards, read_tensors
from hubquant.sources.store import Store, open_store, read_file, read_rows
from hubquant.values.files import CONFIG, INDEX, is_shard
from hubquant.values.json_text import parse_object
from hubquant.values.plan import Scaled, SourceTensor, Tensor, Weight
from hubquant.values.text import some

_INTEGER_CODES = (".qweight", ".scales", ".weight_packed")


@dataclass(frozen=True)
class Source:
    store: Store
    config: Mapping[str, Any]
    tensors: Mapping[str, SourceTensor]
    absent: Mapping[str, str]  # The shard of each tensor that is not at hand.
    notes: tuple[str, ...]

    @property
    def identity(self) -> object:
        """Changes whenever the weights may have."""
        if self.store.origin.commit or not isinstance(self.store, Folder):
            return self.store.origin.commit
        files = sorted({file for tensor in self.tensors.values() for file in tensor.files})
        stamps = (self.store.stamps[file] for file in files)
        return self.config, [(stamp.inode, stamp.size, stamp.modified) for stamp in stamps]

    def fingerprint(self) -> str:
        """A hash of the first bytes of some matrices."""
        stored = (tensor.codes if isinstance(tensor, Scaled) else tensor for _, tensor in sorted(self.tensors.items()))
        matrices = [tensor for tensor in stored if len(tensor.shape) > 1]
        samples = (self.store.read(t.file, t.offset, min(t.nbytes, 256)) for t in matrices[:: len(matrices) // 64 + 1])
        return xxhash.xxh3_64_hexdigest(b"".join(sample.tobytes() for sample in samples))

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """FP8 and FP4 come decoded, in float32."""
        tensor = self.tensors[name]
        if isinstance(tensor, Scaled):
            return decode_rows(self.store, tensor, start, stop)
        return read_rows(self.store, tensor, start, stop)

    def repacked_rows(self, weight: Weight, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows of a weight in its `native` scheme."""
        piece = weight.source_rows(start, stop)
        tensor = self.tensors[piece.tensor]
        assert isinstance(tensor, Scaled)
        words, scales = repack_rows(self.store, tensor, piece.start, piece.stop)
        mine = weight.row_stride.indices
        return np.ascontiguousarray(words[mine]), np.ascontiguousarray(scales[mine])

    def weight_rows(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        """Rows of a weight as the output has them, but unquantized. They must lie within one of its pieces."""
        rows = self.rows(*weight.source_rows(start, stop))[weight.row_stride.indices, weight.column_stride.indices]
        if weight.axes:
            shape, first = np.take(weight.shape[-len(weight.axes) :], np.argsort(weight.axes)), weight.locate(start)[1]
            rows = rows.reshape(shape).transpose(weight.axes).reshape(-1, weight.columns)[first : first + stop - start]
        return rows.astype(np.float32) + weight.shift if weight.shift else np.ascontiguousarray(rows)


def open_source(location: str | os.PathLike[str], revision: str | None = None, whole: bool = True) -> Source:
    """Reads headers only. Unless it must be `whole`, shards may be missing, and are known by the index alone."""
    store = open_store(location, revision)
    shards, indexed = find_shards(store)
    if CONFIG not in store.files:
        raise InputError(f"{store.origin.title} has no {CONFIG}. Copy it from the model's repo.")
    config = parse_object(read_file(store, CONFIG), CONFIG)
    missing = [file for file in shards if file not in store.files]
    if missing and whole:
        raise InputError(f"{INDEX} names shards that are missing: {some(missing)}. Download them.")
    tensors = read_tensors(store, [file for file in shards if file not in missing])
    absent = {name: file for name, file in indexed.items() if name not in tensors}
    if lost := [f"{name} (in {file})" for name, file in absent.items() if file not in missing]:
        raise InputError(f"{INDEX} names tensors that are missing: {some(lost)}. Download the model again.")
    _refuse_integer_codes(config, tensors)
    stale = [file for file in store.files if is_shard(file) and file not in shards]
    notes = (
        [f"Ignored as stale, because {INDEX if indexed else shards[0]} is the model: {some(stale)}."] if stale else []
    )
    return Source(store, config, pair_scales(tensors, config, absent), absent, tuple(notes))


def _refuse_integer_codes(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    packed = next((name for name in tensors if name.endswith(_INTEGER_CODES) or ".weight.absmax" in name), None)
    if packed:
        settings = config.get("quantization_config")
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        kind = method or ("MLX" if "quantization" in config else "integer codes")
        raise UnsupportedError(
            f"The source is already quantized ({kind}: see {CONFIG} and {packed}), and rounding twice loses quality. "
            "Convert the model that it was made from."
        )
