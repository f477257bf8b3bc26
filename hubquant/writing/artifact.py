"""Writes one artifact's folder."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hubquant.values.checksum import file_checksum
from hubquant.values.files import CARD, CONFIG, INDEX, MANIFEST, PLOT
from hubquant.values.json_text import dump_object
from hubquant.values.manifest import Manifest
from hubquant.values.plan import Artifact
from hubquant.writing.shards import ShardWriter
from hubquant_cards import render_card, render_plot


def write_artifact(
    artifact: Artifact,
    folder: Path,
    writer: ShardWriter,
    side_files: Mapping[str, bytes],
    manifest: Manifest,
    advance: Callable[[int], None],
) -> None:
    folder.mkdir(exist_ok=True)
    checksums: dict[str, str] = {}
    for shard in artifact.shards:
        checksums |= writer.write(shard, folder, advance)
        advance(len(shard.header))

    index = {
        "metadata": {
            "total_size": sum(job.nbytes for job in artifact.jobs),
            "total_parameters": sum(job.weight.size for job in artifact.jobs),
        },
        "weight_map": dict(sorted((tensor.name, tensor.file) for job in artifact.jobs for tensor in job.tensors)),
    }
    files = {
        **side_files,
        **card_files(manifest),
        INDEX: dump_object(index),
        CONFIG: dump_object(dict(artifact.config)),
    }
    if name := writer.format.settings_file:
        files[name] = dump_object(artifact.config["quantization_config"])
    sizes = {shard.file: shard.nbytes for shard in artifact.shards} | {name: len(data) for name, data in files.items()}
    sums = {name: file_checksum(name, data) for name, data in files.items() if name not in (CARD, PLOT)}
    files[MANIFEST] = replace(manifest, files=sizes, file_checksums=sums, tensors=checksums).to_bytes()
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def card_files(manifest: Manifest) -> dict[str, bytes]:
    record = asdict(replace(manifest, tensors={}))
    plot = render_plot(record)
    return {CARD: render_card(record, PLOT if plot else None).encode()} | ({PLOT: plot.encode()} if plot else {})


def record_measurements(folder: Path, manifest: Manifest, **measurements: Any) -> list[str]:
    """Add them to a finished artifact's manifest and card. Returns a note if they could not be added."""
    if (folder / MANIFEST).is_symlink():
        return ["The folder is a part of the Hub cache, so its card is left as it is."]
    measured = replace(manifest, measurements=manifest.measurements | measurements)
    files, notes = card_files(measured), []
    try:
        if (folder / CARD).read_bytes() != card_files(manifest)[CARD]:
            files, notes = {}, [f"{CARD} was edited, so the figures are in {MANIFEST} only."]
        sizes = manifest.files | {name: len(data) for name, data in files.items()}
        for name, data in (files | {MANIFEST: replace(measured, files=sizes).to_bytes()}).items():
            (folder / f".{name}").write_bytes(data)
            (folder / f".{name}").replace(folder / name)
    except OSError as error:
        return [f"The figures could not be saved in the folder ({error.strerror})."]
    return notes
