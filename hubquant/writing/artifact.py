"""Writes one artifact's folder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from hubquant.values.files import CONFIG, INDEX, MANIFEST
from hubquant.values.json_text import dump_object
from hubquant.values.manifest import Manifest
from hubquant.values.plan import Artifact
from hubquant.writing.shards import ShardWriter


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
    files = {**side_files, INDEX: dump_object(index), CONFIG: dump_object(dict(artifact.config))}
    if name := writer.format.settings_file:
        files[name] = dump_object(artifact.config["quantization_config"])
    sizes = {shard.file: shard.nbytes for shard in artifact.shards} | {name: len(data) for name, data in files.items()}
    files[MANIFEST] = replace(manifest, files=sizes, tensors=checksums).to_bytes()
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
