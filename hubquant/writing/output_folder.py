"""Guards the output folder, and moves verified work into it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from hubquant.errors import InputError
from hubquant.sources.folder import Folder
from hubquant.values.files import CARD, CONFIG, DRAFTER, MANIFEST, is_model_file
from hubquant.values.manifest import Manifest, manifest_if_sound
from hubquant.values.text import some
from hubquant.writing.staging import STAGING


def check_output(output: Path, source: Path, manifests: Mapping[str, Manifest], force: bool) -> None:
    """`manifests` describes what is to be written, by artifact folder."""
    for name, manifest in manifests.items():
        folder = output / name
        if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
            raise InputError(f"{blocker} is a file, so {folder} cannot be a folder. Choose another with -o.")
        if folder.resolve() == source.resolve():
            raise InputError(f"{folder} is the source itself. Choose another folder with -o.")
        # A run that was killed while it moved its files has left its manifest behind, as that moves last.
        places = (folder, *(staging / name for staging in output.glob(f"{STAGING}/*")))
        ours = any(manifest.replaces(_manifest_in(path)) for path in places)
        held = (
            []
            if ours or not folder.exists()
            else [p for p in folder.iterdir() if p.name[0] != "." and not _is_drafter(p)]
        )
        # The model and its drafter may come from two runs, but not from two sources.
        others = [output / other for other in ("", DRAFTER) if other not in manifests]
        held += [p / MANIFEST for p in others if (m := _manifest_in(p)) and m.source.title != manifest.source.title]
        if held and not force:
            raise InputError(
                f"{output} holds something else ({some(sorted(path.relative_to(output) for path in held))}). Choose "
                "another folder with -o, or add --force to replace the model files in it."
            )


def install(staging: Path, output: Path, folders: Sequence[str]) -> list[str]:
    """Move the artifacts into place, the main model last. Returns a note on each edited card that it has set aside."""
    drafter, notes = output / DRAFTER, []
    if DRAFTER not in folders and _is_drafter(drafter):
        notes += _remove_model(drafter)
        with suppress(OSError):
            drafter.rmdir()
    for name in sorted(folders, reverse=True):
        folder = output / name
        folder.mkdir(exist_ok=True)
        notes += _remove_model(folder)
        for file in sorted(Folder(staging / name).files, key=_is_marker):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (staging / name / file).replace(folder / file)
    return notes


def _manifest_in(folder: Path) -> Manifest | None:
    return manifest_if_sound((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).is_file() else None


def _is_drafter(folder: Path) -> bool:
    return folder.name == DRAFTER and (folder / MANIFEST).is_file()


def _is_marker(file: str) -> tuple[bool, bool]:
    """Loaders start from the config and hubquant from the manifest. These come last and go first."""
    return file == MANIFEST, file == CONFIG


def _remove_model(folder: Path) -> list[str]:
    """Removes what the last conversion wrote, and whatever else a loader would read."""
    present, written = Folder(folder).files, old.files if (old := _manifest_in(folder)) else {}
    notes = []
    if CARD in present and present.pop(CARD) != written.get(CARD):
        names = (folder / f"README.old{number or ''}.md" for number in count())
        notes.append(f"The earlier card is kept as {(folder / CARD).rename(next(n for n in names if not n.exists()))}.")
    (folder / CARD).unlink(missing_ok=True)
    for file in sorted(
        (file for file in present if file in written or is_model_file(file)), key=_is_marker, reverse=True
    ):
        (folder / file).unlink()
    return notes
