"""Finds and reads the side files, which are copied along with the weights: tokenizer, templates and licence."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from hubquant.checkpoints.file_store import FileStore, read_file, read_object
from hubquant.checkpoints.generation_config import parse_numbers
from hubquant.checkpoints.scrubbing import scrubbed_file
from hubquant.checkpoints.source_card import read_origin
from hubquant.errors import InputError
from hubquant.json_text import (
    as_utf8,
    decode_text,
    dump_object,
    parse_json,
    parse_object,
    refuse_lfs_pointer,
)
from hubquant.records.files import (
    CARD,
    CONFIG,
    EMBEDDING_STEPS,
    GENERATION_CONFIG,
    INDEX,
    has_legal_word,
    is_document,
    is_embedding_file,
    is_legal_file,
    is_loaded_as_text,
    is_read_by_runtimes,
    is_side_file,
)
from hubquant.records.results import Origin
from hubquant.text import abbreviate, matches, printable

_FILE_URL = re.compile(r"https://[^?#]+?/(?:blob|resolve|raw)/[^/]+/([^?#]+).*")
_USUAL_MODULE_FOLDER = re.compile(r"\d+_(Pooling|Dense(_\d+)?)/")
_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")  # The Hub's cache, DVC and git-annex name a link's target by its hash.
_AUTO_MAP_FILES = (
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
_COMMENT_OR_ALIAS = re.compile(rb"[#;].*|\bas\s+\w+")  # A word in a comment must not be taken for an imported file.


def licence_warning(store: FileStore) -> str | None:
    """Return a warning about documents that may be a licence but are not copied, or None.

    These documents may be private, so the warning must not go on a card.
    """
    suspects = [file for file in store.files if "/" not in file and has_legal_word(file) and not is_legal_file(file)]
    if not suspects:
        return None
    linked = _linked_licence(read_origin(store))
    if not (not_copied := [file for file in suspects if file != linked]):
        return None
    return (
        f"Not copied, because the name is not that of a model's licence: {abbreviate(not_copied)}. If the model's "
        f"licence is among these files, give its name as license_link in the metadata of the source's {CARD}."
    )


def side_file_names(store: FileStore, origin: Origin) -> list[str]:
    """List the source's files that are copied to the output. Of its Python files, only a tokenizer's are copied."""
    linked = _linked_licence(origin)
    usual = [file for file in store.files if is_side_file(file) or file == linked]
    return list(dict.fromkeys([*usual, *_embedding_files(store), *tokenizer_code_files(store)]))


def _linked_licence(origin: Origin) -> str | None:
    """Return the file that the card's `license_link` names by a path or a repo URL, or None."""
    link = str(origin.metadata.get("license_link", ""))
    address = _FILE_URL.fullmatch(link)
    file = unquote(address[1] if address else link).removeprefix("./")
    return file if is_document(file) and file != CARD and printable(file) == file else None


def _embedding_files(store: FileStore) -> list[str]:
    """List the files of a sentence-transformers model's modules.

    A module's folder is listed in modules.json or has a usual name such as 1_Pooling. Other numbered folders, such as
    500_steps, are training checkpoints.
    """
    if EMBEDDING_STEPS not in store.files:
        return []
    steps = parse_json(read_file(store, EMBEDDING_STEPS), EMBEDDING_STEPS)
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise InputError(f"{EMBEDDING_STEPS} does not hold a list of modules. Mend it, or download it again.")
    folders = {PurePosixPath(), *(PurePosixPath(str(step.get("path"))) for step in steps)}
    files = filter(is_embedding_file, store.files)
    return [file for file in files if PurePosixPath(file).parent in folders or _USUAL_MODULE_FOLDER.match(file)]


def left_out_files(store: FileStore, copied: Collection[str]) -> list[str]:
    """List the source's files that are neither copied nor rewritten. `copied` must include the shards."""
    return sorted(store.files.keys() - {*copied, CARD, CONFIG, INDEX})


def read_side_files(store: FileStore, origin: Origin, *globs: str) -> dict[str, bytes]:
    """Return the content of each file that is copied to the output, by name. With `globs`, read only their matches."""
    names = (file for file in side_file_names(store, origin) if not globs or matches(file, *globs))
    return {file: _read_side_file(store, file) for file in names}


def _read_side_file(store: FileStore, file: str) -> bytes:
    """Read a side file, remove its private data, and mend an encoding or a quoted number that loaders fail on."""
    _refuse_link_to_other_file(store, file)
    data = read_file(store, file)
    refuse_lfs_pointer(data, file)
    if is_loaded_as_text(file):
        data = as_utf8(data, file)
    if file == GENERATION_CONFIG:
        settings = parse_object(data, file)
        if (mended := dump_object(parse_numbers(settings, file))) != dump_object(settings):
            data = mended
    # Parsing a large tokenizer would take more memory than the conversion, so it is parsed only if it looks truncated.
    is_tokenizer = file.startswith("tokenizer") and file.endswith(".json")
    if is_tokenizer and (len(data) < 1 << 20 or not data[-9:].rstrip().endswith(b"}")):
        parse_object(data, file)
    return scrubbed_file(file, data)


def _refuse_link_to_other_file(store: FileStore, file: str) -> None:
    """Raise InputError if a side file is a symbolic link to an unrelated file.

    Otherwise a link in a cloned repo could get any file on this machine published.
    """
    if not (path := store.local_path(file)):
        return
    target, name = path.resolve(), PurePosixPath(file)
    is_same_name = target.parts[-len(name.parts) :] == name.parts
    is_same_kind = is_same_name or is_legal_file(target.name) or _CONTENT_HASH.search(target.name)
    if not is_same_kind and not (is_read_by_runtimes(file) and target.suffix == name.suffix):
        raise InputError(
            f"{path} is a link to {target}, which may be private and would be published with the model. Remove the "
            "link, or put a copy of the file in its place."
        )


def tokenizer_code_files(store: FileStore) -> list[str]:
    """List the Python files of a custom tokenizer or processor. The files are searched as text, and never run.

    They are the modules that an `auto_map` names, and the sibling modules that those import.
    """
    if not any(file.endswith(".py") for file in store.files):
        return []
    pending, code_files = [reference.partition(".")[0] for reference in _auto_map_classes(store)], set()
    while pending:
        file = f"{pending.pop()}.py"
        if file in store.files and file not in code_files and "/" not in file:
            code_files.add(file)
            for module, names in _RELATIVE_IMPORT.findall(read_file(store, file)):
                imported = re.findall(rb"\w+", module or _COMMENT_OR_ALIAS.sub(b"", names))
                pending += map(decode_text, imported)
    return sorted(code_files)


def _auto_map_classes(store: FileStore) -> Iterator[str]:
    """Yield each `module.Class` that the `auto_map` of a tokenizer or processor names."""
    for file in _AUTO_MAP_FILES:
        with suppress(InputError):  # A broken config is reported when it is copied.
            yield from _class_names(read_object(store, file).get("auto_map"))


def _class_names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.rpartition("--")[2]  # transformers may have put the id of the repo in front.
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _class_names(item)
