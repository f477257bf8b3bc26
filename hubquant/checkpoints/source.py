"""`Source`, the checkpoint to convert: finds its shards, reads their headers, and reads its tensors by rows."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import xxhash

from hubquant.checkpoints.adapters.lora_merge import merged_rows
from hubquant.checkpoints.adapters.overlay import Overlay
from hubquant.checkpoints.file_store import FileStore, download_advice, open_store, read_file, read_object, read_rows
from hubquant.checkpoints.quantized_sources import decode_rows, join_integers, pair_scales, stored_codes
from hubquant.checkpoints.safetensors_container import read_header, weight_map
from hubquant.errors import InputError, UnsupportedError, already_quantized
from hubquant.model.dtypes import DTYPES
from hubquant.model.tensors import Adapted, Scaled, SourceTensor, Tensor
from hubquant.model.weights import Weight, apply_recoding, is_recoded
from hubquant.records.files import ADAPTER_CONFIG, CONFIG, INDEX, MANIFEST, SINGLE_SHARD, is_shard
from hubquant.text import abbreviate, matches

_PACKED_SUFFIXES = (".qweight", ".scales", ".weight_packed")
_WEIGHTS_KEY = "transformers_weights"  # With this key, config.json names the weights' file or their index.
_UNSUPPORTED_LAYOUTS = (  # Each entry has globs, a description of the matching files, and the remedy.
    ((ADAPTER_CONFIG,), "only an adapter", "Give its base as SOURCE, and it as --adapter."),
    (
        ("consolidated*.safetensors",),
        "only weights in Mistral's own layout",
        "Their names and the order of their rows differ from transformers'. Use the release with model*.safetensors.",
    ),
    (
        (f"*/{SINGLE_SHARD}", f"*/{INDEX}", f"*/{ADAPTER_CONFIG}"),
        "weights only in subfolders",
        "{download}Give the subfolder that you mean.",
    ),
    (("adapter*",), f"an adapter without its {ADAPTER_CONFIG}", "Copy that file from where the adapter was trained."),
    (("*.gguf",), "only GGUF weights", "Convert the model that they were made from."),
    (
        ("*.bin", "*.pt", "*.pth", "*.ckpt"),
        "only pickled weights",
        "Loading those can run code. If you trust the model, load it with transformers and call save_pretrained, "
        "which writes safetensors.",
    ),
)


@dataclass(frozen=True)
class Source:
    """A checkpoint's config and tensor headers. Tensor data is read only on request, by ranges of rows."""

    store: FileStore
    config: Mapping[str, Any]
    tensors: Mapping[str, SourceTensor]
    unreadable: Mapping[str, InputError]  # Tensors that cannot be read, each with the error to raise if it is needed.
    notes: tuple[str, ...]

    @property
    def identity(self) -> object:
        """A value that changes whenever the weights may have changed."""
        if isinstance(self.store, Overlay):
            return self.store.identity
        files = sorted({file for tensor in self.tensors.values() for file in tensor.files})
        return self.config, [self.store.version(file) for file in files]

    def renamed(self, rename: Callable[[str], str]) -> "Source":
        """Return a copy of the source in which `rename` has been applied to every tensor's name."""
        tensors: dict[str, SourceTensor] = {}
        for old, tensor in self.tensors.items():
            if (name := rename(old)) in tensors:
                raise InputError(f"The source has {name} twice, under two prefixes. Remove one, or --drop it.")
            if name == old:
                tensors[name] = tensor
            elif isinstance(tensor, Scaled):
                tensors[name] = replace(tensor, codes=replace(tensor.codes, name=name))
            else:
                tensors[name] = replace(tensor, name=name)
        return replace(
            self, tensors=tensors, unreadable={rename(name): error for name, error in self.unreadable.items()}
        )

    def fingerprint(self) -> str:
        """Return a quick hash that tells models apart, from the first 256 bytes of up to 64 matrices."""
        unadapted = (
            tensor.stored if isinstance(tensor, Adapted) else tensor for _, tensor in sorted(self.tensors.items())
        )
        stored = (tensor.codes if isinstance(tensor, Scaled) else tensor for tensor in unadapted)
        matrices = [tensor for tensor in stored if len(tensor.shape) > 1]
        samples = (
            self.store.read(matrix.file, matrix.offset, min(matrix.nbytes, 256))
            for matrix in matrices[:: len(matrices) // 64 + 1]
        )
        return xxhash.xxh3_64_hexdigest(b"".join(sample.tobytes() for sample in samples))

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """Return the rows `start:stop` of a tensor. Quantized rows are decoded and adapters are merged, in float32."""
        tensor = self.tensors[name]
        if isinstance(tensor, Adapted):
            return merged_rows(self.store, tensor, self._stored_rows(tensor.stored, start, stop), start)
        return self._stored_rows(tensor, start, stop)

    def _stored_rows(self, tensor: Tensor | Scaled, start: int, stop: int) -> np.ndarray:
        if isinstance(tensor, Scaled):
            return decode_rows(self.store, tensor, start, stop)
        return read_rows(self.store, tensor, start, stop)

    def weight_codes(self, weight: Weight, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes (as bytes) and the scales of some rows of a weight that the source stores quantized."""
        piece = weight.source_rows(start, stop)
        tensor = self.tensors[piece.tensor]
        assert isinstance(tensor, Scaled)
        codes, scales = stored_codes(self.store, tensor, piece.start, piece.stop)
        selected = weight.row_stride.indices
        return np.ascontiguousarray(codes[selected]), np.ascontiguousarray(scales[selected])

    def weight_rows(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        """Return rows of a weight in the output's arrangement, unquantized. The rows must lie within one piece."""
        rows = self.rows(*weight.source_rows(start, stop))[weight.row_stride.indices, weight.column_stride.indices]
        if weight.axes:
            shape = np.take(weight.shape[-len(weight.axes) :], np.argsort(weight.axes))
            first = weight.locate(start)[1]
            rows = rows.reshape(shape).transpose(weight.axes).reshape(-1, weight.columns)[first : first + stop - start]
        return apply_recoding(rows, weight) if is_recoded(weight) else np.ascontiguousarray(rows)


def open_source(location: str | os.PathLike[str], revision: str | None = None, whole: bool = True) -> Source:
    """Open the checkpoint in a folder or Hub repo. See `read_source` for `whole`."""
    return read_source(open_store(location, revision), whole)


def read_source(store: FileStore, whole: bool) -> Source:
    """Read a checkpoint's config and headers.

    A tensor may be unreadable, for example because its shard is missing. With `whole` that is an error. Otherwise the
    tensor is listed in `Source.unreadable`.
    """
    shards, indexed = find_shards(store)
    if CONFIG not in store.files:
        raise InputError(f"{store.origin.title} has no {CONFIG}. Copy it from the model's repo.")
    config = read_object(store, CONFIG)
    named = config.pop(_WEIGHTS_KEY, None)  # Drop the key, because an output's files have the usual names.
    missing = [file for file in shards if file not in store.files]
    faults = dict.fromkeys(
        missing, InputError(f"{INDEX} names shards that are missing: {abbreviate(missing)}. Download them.")
    )
    stored = read_tensors(store, [file for file in shards if file not in missing], faults if indexed else None)
    absent = {
        name: faults.get(file) or InputError(f"{INDEX} names {name}, which is missing from {file}. Download it again.")
        for name, file in indexed.items()
        if name not in stored
    }
    integers, stored = join_integers(stored, config)
    tensors, unpaired = pair_scales(stored, config, absent)
    tensors |= integers
    unreadable = {**absent, **_unreadable_tensors(store, config, stored), **unpaired}
    if whole and unreadable:
        raise next(iter(unreadable.values()))
    tensors = {name: tensor for name, tensor in tensors.items() if name not in unreadable}
    notes = _notes_on_stale_files(store, shards, named or (INDEX if indexed else abbreviate(shards, 1)))
    return Source(store, config, tensors, unreadable, tuple(notes))


def _unreadable_tensors(
    store: FileStore, config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, InputError]:
    """Return an error for each tensor that is packed by another quantizer or has an unknown dtype."""
    packed = [name for name in tensors if name.endswith(_PACKED_SUFFIXES) or ".weight.absmax" in name]
    errors: dict[str, InputError] = {}
    if packed:
        errors = dict.fromkeys(packed, already_quantized(config, packed[0], _mending_advice(store)))
    for name, tensor in tensors.items():
        if tensor.dtype not in DTYPES:
            errors[name] = UnsupportedError(
                f"{name} in {tensor.file} is stored as {tensor.dtype}, which hubquant cannot read. Use a bf16 release."
            )
    return errors


def _mending_advice(store: FileStore) -> str:
    """Return a sentence for a user who gave one of hubquant's copies as the source, or "" for any other source."""
    if MANIFEST not in store.files:
        return ""
    return (
        " To change this copy's chat template or card, repeat the command that made it, with --chat-template or "
        "--card-template. Its card has that command."
    )


def _notes_on_stale_files(store: FileStore, shards: Sequence[str], main_file: str) -> Iterator[str]:
    """Yield a note on the weight files that are ignored. `main_file` is the index or shard that was used instead."""
    stale = [file for file in store.files if (is_shard(file) or file == INDEX) and file not in (*shards, main_file)]
    if stale:
        yield f"Ignored as stale, because {main_file} is the model: {abbreviate(stale)}."


def find_shards(store: FileStore) -> tuple[list[str], dict[str, str]]:
    """Return the checkpoint's shards, and the file of each tensor if there is an index.

    As in transformers, the file that config.json names takes precedence, then model.safetensors, then the index.
    """
    if named := _named_by_config(store):
        return _read_index(store, named) if named.endswith(".json") else ([named], {})
    if INDEX not in store.files:
        return _unindexed_shards(store), {}
    indexed, places = _read_index(store, INDEX)
    missing = [file for file in indexed if file not in store.files]
    if missing == indexed and (saved_later := _complete_shard_set(store)):
        return saved_later, {}
    # If the index lists model.safetensors, the index still applies. It may add other files, such as a drafter's.
    if SINGLE_SHARD in store.files and SINGLE_SHARD not in indexed:
        if missing:  # The shards may still be downloading, and then model.safetensors is the stale file.
            raise InputError(
                f"{INDEX} names shards that are missing ({abbreviate(missing)}), and {SINGLE_SHARD} lies beside "
                "them. If that file is the model, remove the index. Otherwise remove that file, and download the "
                "shards."
            )
        return [SINGLE_SHARD], {}
    return indexed, places


def _named_by_config(store: FileStore) -> str | None:
    """Return the weight file or index that config.json names, or None if it names none."""
    named = read_object(store, CONFIG).get(_WEIGHTS_KEY)
    if named is None:
        return None
    if not isinstance(named, str) or not named.endswith((".safetensors", ".index.json")) or named not in store.files:
        raise InputError(
            f"{_WEIGHTS_KEY} in {CONFIG} is {named!r:.200}, and {store.origin.title} has no such safetensors file. "
            "Download the file, or remove the key."
        )
    return named


def _read_index(store: FileStore, index: str) -> tuple[list[str], dict[str, str]]:
    """Return the shards that an index lists, and the file of each tensor."""
    places = weight_map(read_file(store, index))
    shards = {file: PurePosixPath(file) for file in sorted(set(places.values()))}
    for file, path in shards.items():
        if path.is_absolute() or ".." in path.parts or "\\" in file:
            raise InputError(f"{index} points outside the model's folder, at {file}. Use a source that you trust.")
    return sorted({str(path) for path in shards.values()}), places


def read_tensors(
    store: FileStore,
    shards: list[str],
    faults: dict[str, InputError] | None = None,
    parse: Callable[..., list[Tensor]] = read_header,
) -> dict[str, Tensor]:
    """Read the shards' headers, and return the tensors by name.

    If `faults` is given, a shard with a broken header is skipped, and its error is recorded in `faults`.
    """

    def header(file: str) -> list[Tensor]:
        try:
            return parse(file, store.files[file], lambda start, size: store.read(file, start, size).tobytes())
        except InputError as error:
            if faults is None:
                raise
            faults[file] = error
            return []

    tensors: dict[str, Tensor] = {}
    context = copy_context()  # The threads need the call's token.
    with ThreadPoolExecutor(1 if all(map(store.is_local, shards)) else 8) as pool:
        for shard_tensors in pool.map(lambda shard: context.copy().run(header, shard), shards):
            for tensor in shard_tensors:
                if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                    remedy = "Remove the shard that is stale."
                    if faults is not None:  # The index needs both shards.
                        remedy = "Download the model again, or load it with transformers and call save_pretrained."
                    raise InputError(f"{tensor.name} is in both {first.file} and {tensor.file}. {remedy}")
    return tensors


def _complete_shard_set(store: FileStore) -> list[str]:
    """Return the shards that are present if they form a complete set, or else an empty list.

    Saving a model again into its folder removes the old shards, but can leave the old index.
    """
    shards = [file for file in store.files if is_shard(file)]
    if SINGLE_SHARD in shards:
        return [SINGLE_SHARD]
    return shards if all(file.endswith(f"-of-{len(shards):05}.safetensors") for file in shards) else []


def _unindexed_shards(store: FileStore) -> list[str]:
    """Return the shards of a checkpoint without an index. Raises UnsupportedError if there are none."""
    if SINGLE_SHARD in store.files:
        return [SINGLE_SHARD]
    if shards := [file for file in store.files if is_shard(file)]:
        return shards
    weights = [file for file in store.files if file.endswith(".safetensors") and "/" not in file]
    is_only_large_file = len(weights) == 1 and store.files[weights[0]] == max(store.files.values())
    if is_only_large_file and not weights[0].startswith(("adapter", "consolidated")):
        return weights
    for globs, fault, remedy in _UNSUPPORTED_LAYOUTS:
        if matching := [file for file in store.files if matches(file, *globs)]:
            advice = remedy.format(download=download_advice(store)) + _mending_advice(store)
            raise UnsupportedError(f"{store.origin.title} holds {fault} ({abbreviate(matching)}). {advice}")
    raise UnsupportedError(
        f"{store.origin.title} has neither {SINGLE_SHARD} nor {INDEX}. Give a model with its weights."
    )
