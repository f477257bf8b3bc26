"""The main job."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from hubquant.errors import InputError
from hubquant.pipeline.evaluate import Evaluator
from hubquant.pipeline.plan import Location, prepare
from hubquant.pipeline.planned import Planned
from hubquant.pipeline.push import open_drafts, publish_all
from hubquant.pipeline.report import downloads
from hubquant.pipeline.shards import Workshop
from hubquant.pipeline.stages import Run, make_shards, open_runners, open_workshop, resume_key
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

if TYPE_CHECKING:
    from hubquant.publishing.targets import Target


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
    resources = Resources(backend, device, threads, max_memory, max_disk, stream, ray)
    relayed = push and not eval and (max_disk is not None or ray is not None)
    planned = prepare(source, revision, options, progress)

    # Whatever can be refused is refused here, before any long work.
    folder = Path(planned.report.name if output is None else output).expanduser()
    workshop = _workshop(planned, resources, folder, relayed, bool(eval))
    _check_folder(planned, workshop.backend, folder, force, progress if not relayed else Progress())
    side_files = _side_files(planned, workshop, progress)
    planned, calibrator, evaluator = open_runners(planned.with_side_files(side_files), eval, workshop, progress)

    with staged(folder, resume_key(planned, workshop.backend), progress, not planned.method.calibrated) as staging:
        targets = _targets(planned, workshop.backend, repo, private, force, progress) if push else []
        _fetch_weights(planned, workshop, progress)
        run = Run(planned, workshop.backend, folder, staging, targets if relayed else ())
        run = run.calibrated(calibrator, progress)
        receipts = make_shards([run], workshop, progress)
        if relayed:
            evaluation, published = None, _publish_relayed(run, side_files, receipts, progress)
        else:
            evaluation = _install(run, side_files, receipts, evaluator, force, progress)
            published = publish_all(targets, folder, progress)

    report, seconds = run.planned.report, time.monotonic() - started
    result = Conversion(folder, report, _verification(run, receipts), evaluation, published, seconds, kept=not relayed)
    after_conversion(result, progress)
    return result


def _workshop(planned: Planned, resources: Resources, folder: Path, relayed: bool, evaluates: bool) -> Workshop:
    """Also settles whether the source is streamed."""
    report, store = planned.report, planned.source.store.path
    fits = download_fits(store, report.download_bytes, folder, report.disk_bytes, resources.max_disk)
    stream = resources.stream or bool(resources.ray) or not fits
    return open_workshop([planned], replace(resources, stream=stream), [folder], relayed, evaluates=evaluates)


def _check_folder(planned: Planned, backend: str, folder: Path, force: bool, progress: Progress) -> None:
    source = planned.source
    files = {file for tensor in source.tensors.values() for file in tensor.files}
    paths = map(source.store.local_path, files | {file for file in source.store.files if "/" not in file})
    for note in check_output(folder, filter(None, paths), planned.manifests(backend), force):
        progress.warn(note)


def _targets(
    planned: Planned, backend: str, repo: str | None, private: bool | None, force: bool, progress: Progress
) -> list["Target"]:
    from hubquant.publishing.targets import Destination

    return open_drafts(planned, backend, Destination(repo, private, force), progress)


def _side_files(planned: Planned, workshop: Workshop, progress: Progress) -> dict[str, bytes]:
    _download(planned, set(), workshop, progress)
    return read_side_files(planned.source.store, planned.report.source)


def _fetch_weights(planned: Planned, workshop: Workshop, progress: Progress) -> None:
    _download(planned, planned.plan.source_tensors, workshop, progress)
    check_copies(planned.source, planned.plan.copies)


def _download(planned: Planned, tensors: set[str], workshop: Workshop, progress: Progress) -> None:
    if not workshop.resources.stream:
        planned.source.store.fetch(downloads(planned.source, tensors, planned.report.source), progress)


def _install(
    run: Run,
    side_files: Mapping[str, bytes],
    receipts: Mapping[Path, Receipt],
    evaluator: Evaluator | None,
    force: bool,
    progress: Progress,
) -> Evaluation | None:
    small_files = run.small_files(side_files, receipts)
    for name, (_, files) in small_files.items():
        write_files(run.staging / name, files)
    outputs = open_outputs(run.staging)
    for output in outputs:
        check_structure(output)
    evaluation = evaluator.run(outputs[0], run.staging / SCRATCH) if evaluator else None
    for note in install(run.staging, run.output, list(small_files), force):
        progress.warn(note)
    return evaluation


def _publish_relayed(
    run: Run, side_files: Mapping[str, bytes], receipts: Mapping[Path, Receipt], progress: Progress
) -> list[Published]:
    from hubquant.pipeline.relay import publish_relayed  # It imports the Hub's client, which is slow.

    return publish_relayed(run, side_files, receipts, progress)


def _verification(run: Run, receipts: Mapping[Path, Receipt]) -> VerifyReport:
    tensors = sum(len(receipt.checksums) for receipt in receipts.values())
    compared = sum(receipt.compared for receipt in receipts.values())
    return VerifyReport(tensors, run.planned.report.weight_bytes, compared, run.weight_notes(receipts))
