"""The main job."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Unpack

from hubquant.errors import InputError
from hubquant.formats import FORMATS
from hubquant.pipeline.plan import Location, Planned, prepare
from hubquant.pipeline.push import open_targets, publish_all
from hubquant.pipeline.report import downloads
from hubquant.pipeline.verify import check_outputs
from hubquant.progress import Progress
from hubquant.sources.side_files import read_side_file, side_file_names
from hubquant.values.choices import Options
from hubquant.values.files import CARD
from hubquant.values.manifest import Manifest
from hubquant.values.reports import Conversion
from hubquant.verification.integrity import open_outputs
from hubquant.writing.artifact import write_artifact
from hubquant.writing.output_folder import check_output, install, staged
from hubquant.writing.resources import bytes_held, check_disk, open_backend, pick_backend, pick_threads
from hubquant.writing.shards import ShardWriter, check_copies
from hubquant_cards import render_card


def convert(
    source: Location,
    *,
    output: Location | None = None,
    revision: str | None = None,
    push: bool = False,
    repo: str | None = None,
    private: bool | None = None,
    force: bool = False,
    backend: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    max_memory: str | int | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Quantize a model, verify the result, write its card and, with `push`, publish it."""
    started, progress = time.monotonic(), progress or Progress()
    if not push and (repo is not None or private is not None):
        raise InputError("--repo, --private and --public apply to a push. Add --push, or leave them out.")
    backend = pick_backend(backend, device)
    kernels = open_backend(backend, device)

    planned = prepare(source, revision, options, progress)
    report, store = planned.report, planned.source.store
    for note in report.notes:
        progress.warn(note)
    manifests = planned.manifests(backend)
    cards = {name: render_card(asdict(manifest)) for name, manifest in manifests.items()}

    # Whatever can be refused is refused here, before any long work.
    folder = Path(report.name if output is None else output).expanduser()
    format = FORMATS[report.format]
    threads = pick_threads(backend, threads, max_memory, bytes_held(planned.plan, format, len(planned.source.tensors)))
    check_output(folder, store.path, manifests, force)
    check_disk([(folder, report.disk_bytes), (store.path, report.download_bytes)])
    with staged(folder) as staging:
        targets = open_targets([(manifests[n], cards[n]) for n in manifests], repo, private, force) if push else []

        store.fetch(downloads(planned.source, planned.plan, report.source), progress)
        writer = ShardWriter(planned.source, format, kernels, threads)
        _write(planned, writer, staging, manifests, cards, progress)
        verification = check_outputs(
            open_outputs(staging), lambda _: (planned.source, planned.inventory), threads, progress
        )
        install(staging, folder, manifests)

        published = publish_all(targets, folder, progress)
    return Conversion(folder, report, verification, published, time.monotonic() - started)


def _write(
    planned: Planned,
    writer: ShardWriter,
    folder: Path,
    manifests: dict[str, Manifest],
    cards: dict[str, str],
    progress: Progress,
) -> None:
    check_copies(planned.source, planned.plan.copies)
    store = planned.source.store
    side_files = {file: read_side_file(store, file) for file in side_file_names(store, planned.report.source)}
    with progress.stage(f"Quantizing {planned.report.source.title}", planned.report.weight_bytes) as advance:
        for artifact in planned.plan.artifacts:
            name = artifact.folder
            files = side_files | {CARD: cards[name].encode()}
            write_artifact(artifact, folder / name, writer, files, manifests[name], advance)
