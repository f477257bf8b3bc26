"""The main job."""

import time
from pathlib import Path
from typing import Unpack

from hubquant.errors import InputError
from hubquant.pipeline.evaluate import Evaluator
from hubquant.pipeline.plan import Location, prepare
from hubquant.pipeline.planned import Planned
from hubquant.pipeline.push import open_targets, publish_all
from hubquant.pipeline.report import downloads
from hubquant.pipeline.running import Calibrator, open_session
from hubquant.pipeline.verify import check_outputs
from hubquant.planning.needs import estimate
from hubquant.progress import Progress
from hubquant.sources.side_files import read_side_files
from hubquant.values.choices import Options
from hubquant.values.files import CARD
from hubquant.values.manifest import Manifest
from hubquant.values.method import Method
from hubquant.values.reports import Conversion
from hubquant.values.text import format_size, parse_size
from hubquant.verification.integrity import open_outputs
from hubquant.writing.artifact import card_files, write_artifact
from hubquant.writing.output_folder import check_output, install, staged
from hubquant.writing.resources import bytes_held, check_disk, open_backend, pick_backend, pick_threads
from hubquant.writing.shards import ShardWriter, check_copies


def convert(
    source: Location,
    *,
    output: Location | None = None,
    revision: str | None = None,
    push: bool = False,
    repo: str | None = None,
    private: bool | None = None,
    eval: bool | Location = False,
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
    opened, inventory, format = planned.source, planned.inventory, planned.format

    # Whatever can be refused is refused here, before any long work.
    folder = Path(planned.report.name if output is None else output).expanduser()
    threads = pick_threads(backend, threads, max_memory, bytes_held(planned.plan, format, len(opened.tensors)))
    check_output(folder, opened.store.path, planned.manifests(backend), force)
    calibrator = evaluator = None
    if planned.method.calibrated or eval:
        session = open_session(opened, inventory, device, threads, progress)
        calibrator, planned = Calibrator.open(session, planned) if planned.method.calibrated else (None, planned)
        evaluator = Evaluator.open(session, None if eval is True else eval, planned.measurements) if eval else None
    check_disk([(folder, planned.report.disk_bytes), (opened.store.path, planned.report.download_bytes)])
    warned = _warn(planned, bool(eval), max_memory, progress)
    opened.store.fetch(downloads(opened, set(), planned.report.source), progress)
    side_files = read_side_files(opened.store, planned.report.source)

    with staged(folder) as (staging, scratch):
        targets = open_targets(_drafts(planned, backend), repo, private, force, progress) if push else []

        opened.store.fetch(downloads(opened, planned.plan.source_tensors, planned.report.source), progress)
        check_copies(opened, planned.plan.copies)
        planned = calibrator.measure(planned, scratch) if calibrator and planned.method.measure else planned
        codes, planned = calibrator.calibrate(planned, scratch) if calibrator else (None, planned)
        _write(planned, ShardWriter(opened, format, kernels, threads, codes), side_files, staging, backend, progress)
        outputs = open_outputs(staging)
        verification = check_outputs(outputs, lambda _: (opened, inventory), threads, progress)
        evaluation = evaluator.run(outputs[0], scratch) if evaluator else None
        moved = install(staging, folder, [artifact.folder for artifact in planned.plan.artifacts])
        for note in (*(note for note in planned.report.notes if note not in warned), *moved):
            progress.warn(note)
        published = publish_all(targets, folder, progress)
    return Conversion(folder, planned.report, verification, evaluation, published, time.monotonic() - started)


def _drafts(planned: Planned, backend: str) -> list[tuple[Manifest, str]]:
    return [(manifest, card_files(manifest)[CARD].decode()) for manifest in planned.manifests(backend).values()]


def _warn(planned: Planned, evaluated: bool, max_memory: str | int | None, progress: Progress) -> list[str]:
    notes, needed = list(planned.report.notes), planned.report.memory_bytes * planned.method.calibrated
    if evaluated:
        needed = max(needed, estimate("eval", planned.inventory, Method()).memory)
    if max_memory and needed > parse_size(max_memory, "--max-memory"):
        notes.append(f"One layer of this model, or its head, may take {format_size(needed)}: more than --max-memory.")
    for note in notes:
        progress.warn(note)
    return notes


def _write(
    planned: Planned, writer: ShardWriter, side_files: dict[str, bytes], folder: Path, backend: str, progress: Progress
) -> None:
    report, manifests = planned.report, planned.manifests(backend)
    verb = "Writing" if planned.method.calibrated else "Quantizing"
    with progress.stage(f"{verb} {report.source.title}", report.weight_bytes) as advance:
        for artifact in planned.artifacts:
            write_artifact(artifact, folder / artifact.folder, writer, side_files, manifests[artifact.folder], advance)
