"""The main job."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from hubquant.errors import InputError
from hubquant.pipeline.evaluate import Evaluator
from hubquant.pipeline.plan import Location, prepare
from hubquant.pipeline.planned import Planned
from hubquant.pipeline.push import open_drafts, publish_all
from hubquant.pipeline.report import downloads
from hubquant.pipeline.running import Calibrator, open_session
from hubquant.pipeline.shards import Workshop
from hubquant.pipeline.stages import Run, make_shards, open_workshop, resume_key, warn
from hubquant.progress import Progress
from hubquant.registry import after_conversion
from hubquant.sources.side_files import read_side_files
from hubquant.values.choices import Options
from hubquant.values.receipt import Receipt
from hubquant.values.reports import Conversion, Evaluation, Published, VerifyReport
from hubquant.verification.integrity import check_structure, open_outputs
from hubquant.writing.artifact import write_files
from hubquant.writing.blocks import check_copies
from hubquant.writing.disk import download_fits
from hubquant.writing.output_folder import check_output, install
from hubquant.writing.resources import Resources
from hubquant.writing.staging import SCRATCH, staged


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
    max_disk: str | int | None = None,
    stream: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Quantize a model, verify the result, write its card and, with `push`, publish it. Goes on where it stopped."""
    started, progress = time.monotonic(), progress or Progress()
    if not push and (repo is not None or private is not None):
        raise InputError("--repo, --private and --public apply to a push. Add --push, or leave them out.")
    planned = prepare(source, revision, options, progress)

    # Whatever can be refused is refused here, before any long work.
    folder = Path(planned.report.name if output is None else output).expanduser()
    relayed = push and not eval and (max_disk is not None or ray is not None)
    workshop = _workshop(
        planned, Resources(backend, device, threads, max_memory, max_disk, stream, ray), folder, relayed
    )
    backend = workshop.resources.backend
    check_output(folder, planned.source.store.path, planned.manifests(backend), force)
    calibrator, evaluator, planned = _runners(planned, eval, workshop, progress)
    warned = warn(planned, bool(eval), max_memory, progress)
    _download(planned, set(), workshop, progress)
    side_files = read_side_files(planned.source.store, planned.report.source)

    with staged(folder, resume_key(planned, backend), progress) as staging:
        targets = open_drafts(planned, backend, repo, private, force, progress) if push else []
        _download(planned, planned.plan.source_tensors, workshop, progress)
        check_copies(planned.source, planned.plan.copies)
        run = Run(planned, backend, folder, staging, targets if relayed else ()).calibrated(calibrator)
        receipts = make_shards([run], workshop, progress)
        for note in (note for note in run.planned.report.notes if note not in warned):
            progress.warn(note)
        if relayed:
            evaluation, published = None, _publish_relayed(run, side_files, receipts)
        else:
            evaluation = _install(run, side_files, receipts, evaluator, progress)
            published = publish_all(targets, folder, progress)

    report, seconds = run.planned.report, time.monotonic() - started
    result = Conversion(folder, report, _verification(run, receipts), evaluation, published, seconds, kept=not relayed)
    after_conversion(result, progress)
    return result


def _workshop(planned: Planned, resources: Resources, folder: Path, relayed: bool) -> Workshop:
    """Also settles whether the source is streamed."""
    report, cache = planned.report, planned.source.store.path
    fits = download_fits(cache, report.download_bytes, folder, report.disk_bytes, resources.max_disk)
    stream = resources.stream or bool(resources.ray) or not fits
    return open_workshop([planned], replace(resources, stream=stream), [folder], relayed)


def _runners(
    planned: Planned, eval: bool | Location, workshop: Workshop, progress: Progress
) -> tuple[Calibrator | None, Evaluator | None, Planned]:
    if not (planned.method.calibrated or eval):
        return None, None, planned
    session = open_session(planned.source, planned.inventory, workshop.resources.device, workshop.threads, progress)
    calibrator, planned = Calibrator.open(session, planned) if planned.method.calibrated else (None, planned)
    evaluator = Evaluator.open(session, None if eval is True else eval, planned.measurements) if eval else None
    return calibrator, evaluator, planned


def _download(planned: Planned, tensors: set[str], workshop: Workshop, progress: Progress) -> None:
    """The side files, and the shards that hold `tensors`."""
    if not workshop.resources.stream:
        planned.source.store.fetch(downloads(planned.source, tensors, planned.report.source), progress)


def _install(
    run: Run,
    side_files: Mapping[str, bytes],
    receipts: Mapping[Path, Receipt],
    evaluator: Evaluator | None,
    progress: Progress,
) -> Evaluation | None:
    small_files = run.small_files(side_files, receipts)
    for name, (_, files) in small_files.items():
        write_files(run.staging / name, files)
    outputs = open_outputs(run.staging)
    for output in outputs:
        check_structure(output)
    evaluation = evaluator.run(outputs[0], run.staging / SCRATCH) if evaluator else None
    for note in install(run.staging, run.output, list(small_files)):
        progress.warn(note)
    return evaluation


def _publish_relayed(run: Run, side_files: Mapping[str, bytes], receipts: Mapping[Path, Receipt]) -> list[Published]:
    from hubquant.pipeline.relay import publish_relayed  # It imports the Hub's client, which is slow.

    return publish_relayed(run, side_files, receipts)


def _verification(run: Run, receipts: Mapping[Path, Receipt]) -> VerifyReport:
    tensors = sum(len(receipt.checksums) for receipt in receipts.values())
    compared = sum(receipt.compared for receipt in receipts.values())
    return VerifyReport(tensors, run.planned.report.weight_bytes, compared, [])
