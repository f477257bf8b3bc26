"""An artifact's files, other than its shards."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hubquant.cards import card_files, with_card
from hubquant.formats.base import Format
from hubquant.json_text import dump_object
from hubquant.planning.plan import Artifact
from hubquant.records.checksum import file_checksum
from hubquant.records.files import CARD, CONFIG, MANIFEST
from hubquant.records.manifest import Manifest
from hubquant.writing.replacing import set_card_aside
from hubquant_cards import sizes_in, with_sizes


def layout_files(artifact: Artifact, format: Format) -> dict[str, bytes]:
    """The config and the index, which tell a loader how to read the shards."""
    if format.container.holds_config:
        return {}
    files = {**format.container.index_files(artifact.shards), CONFIG: dump_object(dict(artifact.config))}
    if format.settings_file:
        files[format.settings_file] = dump_object(artifact.config["quantization_config"])
    return files


def complete(
    manifest: Manifest, side_files: Mapping[str, bytes], layout: Mapping[str, bytes], shards: Mapping[str, int]
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest with the sizes and checksums of all files; and those files, with the card and the manifest."""
    cards = card_files(manifest)
    files = {**side_files, **cards, **layout}
    sizes = {**shards, **{name: len(data) for name, data in files.items()}}
    sums = _checksums({**side_files, **layout})
    manifest = replace(manifest, files=sizes, file_checksums=sums, card_checksums=_checksums(cards))
    return manifest, files | {MANIFEST: manifest.to_bytes()}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Each file is whole at any moment."""
    for name, data in files.items():
        (folder / f".{name}").write_bytes(data)
        (folder / f".{name}").replace(folder / name)


def record_measurements(folder: Path, manifest: Manifest, **measurements: Any) -> list[str]:
    """Add them to a finished artifact's manifest and card. Returns a note if they could not be added."""
    if (folder / MANIFEST).is_symlink():
        return ["The folder is a part of the Hub cache, so its card is left as it is."]
    measured = replace(manifest, measurements=manifest.measurements | measurements)
    notes = []
    try:
        if not manifest.is_own_card((folder / CARD).read_bytes()):
            files = {MANIFEST: measured.to_bytes()}
            notes.append(f"{CARD} was edited, so the figures are in {MANIFEST} only.")
        else:
            files = with_card(measured)[1]
            if sizes := sizes_in((folder / CARD).read_text(encoding="utf-8", errors="replace")):
                files[CARD] = with_sizes(files[CARD].decode(), sizes).encode()
            if not manifest.card_checksums:  # An edit that kept the card's size would have gone unnoticed.
                notes.append(set_card_aside(folder))
        replace_files(folder, files)
    except OSError as error:
        return [f"The figures could not be saved in the folder ({error.strerror})."]
    return notes


def _checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: file_checksum(name, data) for name, data in files.items()}
