"""Puts the table of a model's sizes on the cards of its folders."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from hubquant.cards import sizes_files
from hubquant.records.files import CARD, MANIFEST
from hubquant.records.manifest import Manifest
from hubquant.writing.artifact import replace_files
from hubquant.writing.replacing import manifest_in
from hubquant_cards import sizes_in

_BACKUP = re.compile(r"\.old\d*$")


def link_folders(made: Collection[Path], is_ladder: bool = False) -> None:
    """The folders that a run has `made` lie side by side. Neighbours join them if they already have such a table.

    A ladder also takes in the neighbours that have their default names.
    """
    folders = {folder.resolve() for folder in made}
    with suppress(OSError):  # The models are whole without it.
        latest = manifest_in(min(folders))
        family = {}
        for folder in (file.parent for file in sorted(min(folders).parent.glob(f"*/{MANIFEST}"))):
            if (folder / MANIFEST).is_symlink() or _BACKUP.search(folder.name) or not (folder / CARD).is_file():
                continue
            is_linked = folder in folders or sizes_in(_card_in(folder))
            manifest = manifest_in(folder) if is_linked or is_ladder else None
            if (
                latest
                and manifest
                and manifest.source.title == latest.source.title
                and (is_linked or folder.name == manifest.name)
            ):
                family[folder] = manifest
        for folder in family if len(family) > 1 or is_ladder else ():
            _renew(folder, family)


def _renew(folder: Path, family: dict[Path, Manifest]) -> None:
    card = _card_in(folder)
    if sizes_in(card) or family[folder].is_own_card((folder / CARD).read_bytes()):
        linked = {_link(each): manifest for each, manifest in family.items()}
        replace_files(folder, sizes_files(card, _link(folder), linked))


def _card_in(folder: Path) -> str:
    """Its owner's bytes are kept, whatever their encoding and line ends."""
    return (folder / CARD).read_bytes().decode(errors="surrogateescape")


def _link(folder: Path) -> str:
    return f"../{quote(folder.name)}"
