"""Finds the quantized models at a location that the user has typed: a folder, a file, a repo or a URL."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubquant.checkpoints.file_store import FileStore, open_store, read_file
from hubquant.checkpoints.folder import Folder
from hubquant.checkpoints.source import find_shards
from hubquant.errors import InputError
from hubquant.json_text import parse_object
from hubquant.records.files import CONFIG, IMATRIX_FILE, INDEX, MANIFEST, SETTINGS_FILES, is_gguf, is_set_aside
from hubquant.records.manifest import Manifest, manifest_if_sound
from hubquant.text import abbreviate, expand_home

_SPLIT_SUFFIX = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf|(^|/)imatrix_[a-z]+\.gguf")
# For each `quant_method`, the format that names modules as it does. AWQ and plain FP8 differ only in their tensors.
_FORMAT_BY_METHOD = {
    **dict.fromkeys(("gptq", "awq"), "gptq"),
    "auto-round": "auto-round",
    **dict.fromkeys(("compressed-tensors", "fp8"), "compressed-tensors"),
}


@dataclass(frozen=True)
class FoundModel:
    """The files of a quantized model. `settings` is its quantization config. Other tools write no `manifest`."""

    title: str
    store: FileStore
    format: str
    files: list[str]
    settings: Mapping[str, Any]
    manifest: Manifest | None

    @property
    def weight_bytes(self) -> int:
        return sum(self.store.files[file] for file in self.files)


def find_models(location: str | os.PathLike[str]) -> list[FoundModel]:
    """Return the quantized models at a location.

    A folder or repo may hold many GGUF models. A file's name, or a preset after a colon, chooses among them.
    """
    title = os.fspath(location)
    store, wanted = open_location(location)
    manifest = manifest_if_sound(read_file(store, MANIFEST), MANIFEST) if MANIFEST in store.files else None
    models = defaultdict(list)
    for file in sorted(store.files):
        if is_gguf(file) and not is_set_aside(file) and not _NOT_A_MODEL.search(file):
            models[_SPLIT_SUFFIX.sub("", file)].append(file)
    has_shards = any(file.endswith(".safetensors") for file in store.files)
    if not wanted and (has_shards or not models):
        return [_safetensors_model(title, store, manifest)]
    chosen = {
        name: files for name, files in models.items() if not wanted or wanted in files or _has_preset(name, wanted)
    }
    if not chosen:
        raise InputError(
            f"{title} names none of the GGUF models there ({abbreviate(models, 8) or 'none'}). Name one of them."
        )
    variants = manifest.variants if manifest else []
    return [
        FoundModel(
            title if wanted and len(chosen) == 1 else f"{title.rstrip('/')}/{name}",
            store,
            "gguf",
            files,
            {},
            next((variant for variant in variants if files[0] in variant.files), None),
        )
        for name, files in chosen.items()
    ]


def open_location(location: str | os.PathLike[str]) -> tuple[FileStore, str]:
    """Open the location's store. Also return the GGUF file or preset that the location names, if any."""
    text, path = os.fspath(location), expand_home(location)
    if text.endswith(IMATRIX_FILE):
        raise InputError(f"{text} is an importance matrix, and no model. Give another .gguf file, a folder or a repo.")
    if path.is_file() and is_gguf(path.name):
        return Folder(path.parent), path.name
    in_repo = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|/(.+\.gguf))", text) if not path.exists() else None
    if in_repo and not Path(in_repo[1]).exists():
        return open_store(in_repo[1]), in_repo[2] or in_repo[3]
    in_url = re.search(r"^https?://.*/(?:blob|resolve)/[^/]+/([^?#]+\.gguf)", text)
    if is_gguf(text) and not (in_url or path.exists()):
        raise InputError(f"{text} does not exist. Give a .gguf file, a folder or a repo.")
    return open_store(location), in_url[1] if in_url else ""


def _has_preset(file: str, preset: str) -> bool:
    return bool(re.search(rf"[-.]{re.escape(preset)}\.gguf$", file, re.IGNORECASE))


def _safetensors_model(title: str, store: FileStore, manifest: Manifest | None) -> FoundModel:
    """Describe the safetensors model in a store, or refuse one that hubquant cannot read."""
    if CONFIG not in store.files:
        raise InputError(f"{title} has neither a {CONFIG} nor a .gguf file. Give a quantized model's folder or repo.")
    config = parse_object(read_file(store, CONFIG), CONFIG)
    in_side_files = (parse_object(read_file(store, file), file) for file in SETTINGS_FILES if file in store.files)
    settings = config.get("quantization") or config.get("quantization_config") or next(in_side_files, None)
    if not isinstance(settings, dict):
        raise InputError(f"{title} is not quantized, by its {CONFIG}. If it is the source, give it as --source.")
    method = "mlx" if "quantization" in config else str(settings.get("quant_method", "gptq"))
    if method != "mlx" and method not in _FORMAT_BY_METHOD:
        raise InputError(
            f"{title} is quantized with {method}, which hubquant cannot read. It reads MLX, GGUF, GPTQ, AWQ, "
            "AutoRound, FP8 and compressed-tensors."
        )
    if settings.get("transform_config") or settings.get("rotation") or settings.get("rotation_config"):
        raise InputError(f"{title} has rotations that a runtime applies, and hubquant cannot. Leave it out.")
    shards, _ = find_shards(store)
    if missing := [file for file in shards if file not in store.files]:
        raise InputError(f"{title} lacks shards that its {INDEX} names: {abbreviate(missing)}. Download it again.")
    return FoundModel(title, store, _FORMAT_BY_METHOD.get(method, method), shards, settings, manifest)
