"""Clears a folder for a new model. Only what hubquant wrote, and can cheaply write again, is deleted."""

import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from hubquant.containers.gguf import GgufFiles
from hubquant.containers.safetensors import read_header
from hubquant.errors import InputError
from hubquant.records.checksum import file_checksum
from hubquant.records.files import (
    CARD,
    CONFIG,
    MANIFEST,
    OLD_CARD,
    PLOT,
    REPLACED,
    is_gguf,
    is_model_file,
    is_shard,
    is_weight_file,
)
from hubquant.records.manifest import Manifest, manifest_if_sound
from hubquant.sources.folder import Folder
from hubquant.sources.shards import read_tensors
from hubquant.sources.store import header_checksum, read_file, stored_checksum
from hubquant.text import some

INSTALLING = ".hubquant-installing"  # While the folder has no manifest, this lists the files that are ours.


def manifest_in(folder: Path) -> Manifest | None:
    return manifest_if_sound((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).is_file() else None


def displaced(folder: Path, new: Manifest | None) -> list[Manifest]:
    """The conversions in the folder that must go, to make room for a `new` one or for none."""
    old = manifest_in(folder)
    if not old:
        return []
    return new.displaces(old) if new else old.variants


def backup_folder(output: Path) -> Path:
    named = output if output.name not in ("", "..") else output.resolve()
    if not os.access(named.parent, os.W_OK) or output.is_mount():  # As a container's volume is.
        named = output / REPLACED
    return _unused(named.with_name(f"{named.name}.old{number or ''}") for number in count())


def keep_beside(output: Path, folders: Sequence[str], staging: Path) -> str:
    """Links the files that those of `staging` displace into a folder next to `output`. Returns a note that says so."""
    draft = Path(tempfile.mkdtemp(dir=staging, prefix=".")) / "model"
    for name in folders:
        lost = displaced(output / name, manifest_in(staging / name))
        for file in _model_files(output / name, lost, ()) if (output / name).is_dir() else ():
            (draft / name / file).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(output / name / file, draft / name / file)
            except OSError:  # Some file systems have no hard links.
                shutil.copyfile(output / name / file, draft / name / file)
    return (
        f"The earlier model was calibrated or evaluated, so it is kept as {shutil.move(draft, backup_folder(output))}."
    )


def clear(folder: Path, staged: Path, incoming: Sequence[str], is_kept: bool, force: bool) -> list[str]:
    """Removes the model in `folder`, to make room for the `incoming` files of `staged`. Returns notes.

    `is_kept` says that `keep_beside` has saved it already.
    """
    present, old, new = Folder(folder), manifest_in(folder), manifest_in(staged)
    lost = displaced(folder, new)
    files, ours = _model_files(folder, lost, incoming), _interrupted_files(folder)

    def is_disposable(file: str) -> bool:
        if file in ours or (is_kept and file in _recorded(lost)):
            return True
        if is_shard(file) and force and not (new and new.replaces(old)):
            return True  # The user has asked to replace another model's weights.
        if any(_is_as_written(present, file, each) for each in [*lost, *filter(None, [old])]):
            return True
        return file in incoming and filecmp.cmp(folder / file, staged / file, shallow=False)

    notes = _set_aside(folder, [file for file in files if not is_disposable(file)])
    (folder / INSTALLING).write_text(json.dumps([*files, *incoming]))
    # Loaders start from the config and hubquant from the manifest, so these go first.
    for file in (MANIFEST, CONFIG, *files):
        (folder / file).unlink(missing_ok=True)
    return notes


def set_card_aside(folder: Path) -> str:
    place = _unused(folder / OLD_CARD.format(number or "") for number in count())
    return f"The earlier card is kept as {(folder / CARD).rename(place)}."


def _model_files(folder: Path, lost: Sequence[Manifest], incoming: Sequence[str]) -> list[str]:
    """What the `lost` conversions wrote, whatever else a loader would read, and whatever would be overwritten."""
    named = {*_recorded(lost), *_interrupted_files(folder), *incoming}
    return [file for file in Folder(folder).files if file in named or is_model_file(file)]


def _recorded(manifests: Sequence[Manifest]) -> set[str]:
    return {file for manifest in manifests for file in (MANIFEST, *manifest.files)}


def _interrupted_files(folder: Path) -> set[str]:
    """The files of a run that was killed while it moved them into place."""
    with suppress(OSError, ValueError):
        return set(json.loads((folder / INSTALLING).read_text()))
    return set()


def _is_as_written(folder: Folder, file: str, manifest: Manifest) -> bool:
    if file not in manifest.files:
        return file == MANIFEST
    try:
        if is_weight_file(file):
            parse = GgufFiles().read_header if is_gguf(file) else read_header
            tensors, header = read_tensors(folder, [file], parse=parse).values(), manifest.header_checksums.get(file)
            if header and header_checksum(folder, file, tensors) != header:
                return False
            return all(stored_checksum(folder, tensor) == manifest.tensors.get(tensor.name) for tensor in tensors)
        checksum = file_checksum(file, read_file(folder, file))
    except InputError:
        return False
    if file == PLOT and not manifest.card_checksums:  # The first release recorded only its size.
        return folder.files[file] == manifest.files[file]
    return checksum == (manifest.file_checksums | manifest.card_checksums).get(file)


def _set_aside(folder: Path, files: Sequence[str]) -> list[str]:
    notes = [set_card_aside(folder)] if CARD in files else []
    if others := [file for file in files if file != CARD]:
        place = _unused(folder / f"{REPLACED}{number or ''}" for number in count())
        for file in others:
            (place / file).parent.mkdir(parents=True, exist_ok=True)
            if (folder / file).is_symlink():  # A relative link would point elsewhere from its new place.
                (place / file).symlink_to((folder / file).resolve())
            else:
                (folder / file).rename(place / file)
        notes.append(f"Files that were edited or added are kept in {place}: {some(others, 8)}.")
    return notes


def _unused(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not os.path.lexists(path))
