"""Puts the table of a model's sizes on the cards of its local folders. `collection.py` does so on the Hub."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from hubquant.errors import InputError
from hubquant.output.generated_files import sizes_files
from hubquant.output.reconciling.contents import is_unedited, manifest_in
from hubquant.output.staging import lock_folder
from hubquant.records.files import CARD, MANIFEST
from hubquant.records.manifest import Manifest
from hubquant_cards import sizes_in


def link_folders(made: Collection[Path], is_ladder: bool = False) -> None:
    """Update the table of sizes on the cards in the `made` folders, which all have one parent folder.

    A neighbouring folder of the same model is listed too if its card already has a table. For a ladder, neighbouring
    folders that still have their default names are listed as well.
    """
    folders = {folder.resolve() for folder in made}
    with suppress(OSError, InputError):  # The table is optional, so a failure must not end the run.
        family = _find_family(folders, is_ladder)
        for folder in family if len(family) > 1 or is_ladder else ():
            _renew_table(folder, family)


def _find_family(made: Collection[Path], is_ladder: bool) -> dict[Path, Manifest]:
    """Return the manifest of each folder that belongs in the table, as `link_folders` describes."""
    if not (first := manifest_in(min(made))):
        return {}
    family = {}
    for file in sorted(min(made).parent.glob(f"*/{MANIFEST}")):
        folder = file.parent
        is_backup = re.search(r"\.old\d*$", folder.name)
        if is_backup or file.is_symlink() or not (folder / CARD).is_file():
            continue
        is_linked = folder in made or sizes_in(_card_in(folder))
        manifest = manifest_in(folder) if is_linked or is_ladder else None
        if manifest and manifest.source.title == first.source.title and (is_linked or folder.name == manifest.name):
            family[folder] = manifest
    return family


def _renew_table(folder: Path, family: dict[Path, Manifest]) -> None:
    # A locked folder is skipped, because the run that holds the lock updates the table when it ends.
    with suppress(InputError), lock_folder(folder):
        card = _card_in(folder)
        if sizes_in(card) or is_unedited(CARD, (folder / CARD).read_bytes(), family[folder]):
            linked = {_link(each): manifest for each, manifest in family.items()}
            for name, data in sizes_files(card, _link(folder), linked).items():
                (folder / f".{name}").write_bytes(data)  # Writing and then renaming is atomic.
                (folder / f".{name}").replace(folder / name)


def _card_in(folder: Path) -> str:
    """Read the card so that writing it back keeps the user's bytes, whatever their encoding and line endings."""
    return (folder / CARD).read_bytes().decode(errors="surrogateescape")


def _link(folder: Path) -> str:
    return f"../{quote(folder.name)}"
