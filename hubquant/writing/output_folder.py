"""Guards the output folder, and moves verified work into it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hubquant.errors import InputError
from hubquant.model.weights import DRAFTER
from hubquant.records.files import CONFIG, MANIFEST, is_gguf
from hubquant.records.manifest import Manifest
from hubquant.sources.folder import Folder
from hubquant.text import some
from hubquant.writing.replacing import INSTALLING, backup_folder, clear, displaced, keep_beside, manifest_in

_MOST_LINKS = 40  # The system follows no more.


def check_output(output: Path, sources: Iterable[Path], manifests: Mapping[str, Manifest], force: bool) -> list[str]:
    """Refuses a folder that must not be written to, and returns warnings about what it holds.

    `sources` are the source's files on this machine. `manifests` describes what is to be written, by artifact folder.
    """
    source_folders = {folder for file in sources for folder in _folders_on_the_way(file)}
    notes = []
    for name, manifest in manifests.items():
        folder = output / name
        if manifest.variant and is_gguf(folder.name) and not folder.is_dir():
            raise InputError(
                f"-o names the folder, and the preset names the file in it. Give one such as {folder.with_suffix('')}."
            )
        if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
            raise InputError(f"{blocker} is a file, so {folder} cannot be a folder. Choose another with -o.")
        if folder.resolve() in source_folders:
            raise InputError(f"{folder} is the source itself, or holds its files. Choose another folder with -o.")
        if not force and (held := _foreign_content(output, name, manifests)):
            raise InputError(
                f"{output} holds something else ({some(sorted(path.relative_to(output) for path in held))}). Choose "
                "another folder with -o, or add --force to replace the model files in it."
            )
        for old in manifest.displaces(manifest_in(folder)):
            place = folder / next(iter(old.shards), "") if old.variant else folder
            if old.is_costly:
                backup = backup_folder(output)
                notes.append(f"{place} holds {old.description}. Unless this run gives the same, it moves to {backup}.")
            elif old.variant and not manifest.replaces(old):
                notes.append(f"{place} was made from another source, and cannot stay.")
            elif (old.variant or not notes) and (changes := manifest.changed_settings(old)):
                notes.append(f"{place} holds a conversion with other settings ({some(changes)}), which is replaced.")
    return notes


def install(staging: Path, output: Path, folders: Sequence[str], force: bool) -> list[str]:
    """Moves the artifacts into place, the main model last. Returns a note on everything that it has kept aside."""
    drafter = output / DRAFTER
    stale = [DRAFTER] if DRAFTER not in folders and _is_drafter(drafter) else []
    replaced = [*stale, *sorted(folders, reverse=True)]
    notes = []
    new = {name: manifest_in(staging / name) for name in replaced}
    if any(old.is_lost_to(new[name]) for name in replaced for old in displaced(output / name, new[name])):
        notes.append(keep_beside(output, replaced, staging))
    is_kept = bool(notes)
    for name in replaced:
        folder = output / name
        folder.mkdir(exist_ok=True)
        incoming = sorted(Folder(staging / name).files, key=_is_marker) if name in folders else []
        notes += clear(folder, staging / name, incoming, is_kept, force)
        for file in incoming:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (staging / name / file).replace(folder / file)
        (folder / INSTALLING).unlink()
    if stale:
        with suppress(OSError):
            drafter.rmdir()
    return notes


def _foreign_content(output: Path, name: str, manifests: Mapping[str, Manifest]) -> list[Path]:
    folder, manifest = output / name, manifests[name]
    held = []
    present = manifest_in(folder)
    # Variants take each other's place one at a time, but another format would take that of all.
    is_replaced = present and manifest.replaces(present) and (manifest.variant or not present.variant)
    if folder.exists() and not is_replaced and not (folder / INSTALLING).exists():
        held = [path for path in folder.iterdir() if not path.name.startswith(".") and not _is_drafter(path)]
    # The model and its drafter may come from two runs, but not from two sources.
    for other in (output / each for each in ("", DRAFTER) if each not in manifests):
        if (old := manifest_in(other)) and old.source.full_title != manifest.source.full_title:
            held.append(other / MANIFEST)
    return held


def _folders_on_the_way(file: Path) -> Iterator[Path]:
    """The folder of a file, and of each link by which it is reached. Writing to any of them would destroy it."""
    for _ in range(_MOST_LINKS):
        yield file.parent.resolve()
        if not file.is_symlink():
            return
        file = file.parent / file.readlink()


def _is_drafter(folder: Path) -> bool:
    return folder.name == DRAFTER and (folder / MANIFEST).is_file()


def _is_marker(file: str) -> tuple[bool, bool]:
    """Loaders start from the config and hubquant from the manifest, so these come last."""
    return file == MANIFEST, file == CONFIG
