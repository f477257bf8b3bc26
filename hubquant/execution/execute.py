"""The one path that every conversion takes, whether `convert` or a mirror asks for it, here or on a cluster."""

import time
from collections.abc import Container, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hubquant.errors import InputError
from hubquant.execution.active import ActiveConversion, resume_key
from hubquant.execution.outlet import Ledger
from hubquant.execution.planned import PlannedConversion
from hubquant.execution.preparing import Location
from hubquant.execution.pushing import open_drafts
from hubquant.execution.report import downloads
from hubquant.execution.running import Calibrator, Evaluator, open_session
from hubquant.execution.shards import ShardMaker, left_by_last_run, on_the_hub, send
from hubquant.execution.sinks import FinishedShards, Sink
from hubquant.hub.xet import LEAST_MEMORY, limit_xet
from hubquant.progress import Progress
from hubquant.records.receipt import Receipt
from hubquant.records.reports import Conversion
from hubquant.running.estimates import Workload
from hubquant.sources import read_ahead
from hubquant.sources.side_files import read_side_files
from hubquant.text import format_size, parse_size
from hubquant.writing.blocks import check_copies
from hubquant.writing.disk import download_fits, room_for_shards
from hubquant.writing.resources import Resources, bytes_held, kernel_device, open_backend, pick_backend, spare_memory
from hubquant.writing.staging import staged
from hubquant.writing.tasks import ShardTask


def execute(
    conversions: Sequence[tuple[PlannedConversion, Sink]],
    resources: Resources,
    progress: Progress,
    eval: bool | Location = False,
    deadline: float | None = None,
) -> list[Conversion | Exception]:
    """Takes plans of one source to their sinks, which are of one kind, over one reading of that source.

    Whatever can be refused is refused before any long work. A plan that fails in its sink has the error as its
    result, and does not take the others with it.
    """
    started, plans = time.monotonic(), [planned for planned, _ in conversions]
    maker, memory = _open_shard_maker(plans, [sink for _, sink in conversions], resources, deadline, bool(eval))
    source, backend, origin = maker.source, maker.backend, plans[0].report.source
    for planned, sink in conversions:
        sink.check(planned, backend, progress)
    copies = {copy: original for planned in plans for copy, original in planned.plan.copies.items()}
    if maker.resources.stream:
        check_copies(source, copies)
    else:
        source.store.fetch(downloads(source, set(), origin), progress)
    side_files = read_side_files(source.store, origin)

    with ExitStack() as stack:
        runs, calibrators, endings = [], [], []
        for planned, sink in conversions:
            planned = planned.with_side_files(side_files)
            planned, calibrator, evaluator = _open_runners(planned, eval, maker, memory, progress)
            cleanup, spares = stack.enter_context(ExitStack()), sink.spares_calibration and not calibrator
            key = resume_key(planned, backend)
            staging = cleanup.enter_context(staged(sink.folder, key, progress, spares))
            targets = open_drafts(planned, backend, sink.destination, progress) if sink.destination else []
            runs.append(
                ActiveConversion(planned, backend, sink.folder, staging, key, targets if sink.is_relayed else ())
            )
            calibrators.append(calibrator)
            endings.append((sink, cleanup, targets, evaluator))
        if not maker.resources.stream:
            tensors = {name for planned in plans for name in planned.plan.source_tensors}
            source.store.fetch(downloads(source, tensors, origin), progress)
            check_copies(source, copies)
        runs = [run.measured(each, progress) for run, each in zip(runs, calibrators, strict=True)]
        ledger = Ledger(_finished({task: run for run in runs for task in run.tasks()}, progress))
        runs = [run.calibrated(each, ledger, maker, progress) for run, each in zip(runs, calibrators, strict=True)]
        receipts = ledger.receipts
        if not all(calibrators):
            receipts |= _make_shards(runs, receipts, maker, progress)
        for note in (note for run in runs for note in run.verification(receipts).notes):
            progress.warn(note)

        results: list[Conversion | Exception] = []
        for run, (sink, cleanup, targets, evaluator) in zip(runs, endings, strict=True):
            try:
                with cleanup:  # It must see a failure, to keep the finished work for the next run.
                    outcome = sink.finish(FinishedShards(run, side_files, receipts, targets, evaluator), progress)
            except Exception as error:
                results.append(error)
            else:
                report, seconds, is_kept = run.planned.report, time.monotonic() - started, not sink.is_relayed
                results.append(Conversion(sink.folder, report, run.verification(receipts), *outcome, seconds, is_kept))
    return results


def _open_shard_maker(
    plans: Sequence[PlannedConversion],
    sinks: Sequence[Sink],
    resources: Resources,
    deadline: float | None,
    evaluates: bool,
) -> tuple[ShardMaker, int | None]:
    """Settles the backend and whether the source is streamed, and refuses what this machine cannot do.

    Also returns what `--max-memory` leaves for running the model.
    """
    source, reports = plans[0].source, [planned.report for planned in plans]
    folders, is_relayed = [sink.folder for sink in sinks], sinks[0].is_relayed
    download, output = reports[0].download_bytes, sum(report.disk_bytes for report in reports)
    stream = resources.stream or bool(resources.ray)
    stream = stream or not download_fits(source.store.path, download, folders[0], output, resources.max_disk)
    resources = replace(resources, backend=pick_backend(resources.backend, resources.device), stream=stream)
    held = sum(bytes_held(planned.plan, planned.format, len(source.tensors)) for planned in plans)
    if stream:
        held += min(read_ahead.MEMORY, download)
    calibrated = [planned for planned in plans if planned.method.calibrated]
    device = kernel_device(resources.backend, resources.device, evaluates or bool(calibrated))
    if not resources.ray:
        open_backend(resources.backend, device)
    elif calibrated:
        method = calibrated[0].method.name
        raise InputError(f"--method {method} takes the layers one after the other, so --ray cannot help. Leave it out.")
    room = room_for_shards(reports, [] if resources.ray and is_relayed else folders, resources.max_disk, is_relayed)
    model_memory = max(_model_memory(planned, evaluates) for planned in plans)
    shards = [shard for planned in plans for artifact in planned.plan.artifacts for shard in artifact.shards]
    for_transfers, for_model = spare_memory(resources, held, model_memory), None
    if for_transfers is not None and model_memory:  # Larger batches take what transfers can do without.
        for_transfers = min(for_transfers, max(for_transfers // 4, LEAST_MEMORY))
        for_model = parse_size(resources.max_memory or 0, "--max-memory") - held - for_transfers
    limit_xet(for_transfers, max(shard.nbytes for shard in shards))
    return ShardMaker(source, resources, device, held, room, deadline), for_model


def _model_memory(planned: PlannedConversion, evaluates: bool) -> int:
    """What running the model takes, if it is run."""
    calibrating = planned.report.memory_bytes if planned.method.calibrated else 0
    return max(calibrating, Workload(planned.inventory).evaluating().memory) if evaluates else calibrating


def _open_runners(
    planned: PlannedConversion, eval: bool | Location, maker: ShardMaker, memory: int | None, progress: Progress
) -> tuple[PlannedConversion, Calibrator | None, Evaluator | None]:
    """What runs the model, if anything does. The plan is then complete, so its warnings are given."""
    calibrator = evaluator = None
    if planned.method.calibrated or eval:
        session = open_session(
            planned.source, planned.inventory, maker.resources.device, maker.threads, progress, memory
        )
        calibrator, planned = Calibrator.open(session, planned) if planned.method.calibrated else (None, planned)
        evaluator = Evaluator.open(session, None if eval is True else eval, planned.measurements) if eval else None
    elif maker.resources.device not in (None, "cpu", maker.kernel_device):
        progress.warn("--device has no effect: the cpu backend has no other device, and nothing here runs the model.")
    for note in planned.report.notes:
        progress.warn(note)
    needed = _model_memory(planned, bool(evaluator))
    if (limit := maker.resources.max_memory) and needed > parse_size(limit, "--max-memory"):
        progress.warn(f"One layer of this model, or its head, may take {format_size(needed)}: more than --max-memory.")
    return planned, calibrator, evaluator


def _make_shards(
    runs: Sequence[ActiveConversion], finished: Container[Path], maker: ShardMaker, progress: Progress
) -> dict[Path, Receipt]:
    """Makes the missing shards of all runs from one reading of their source. Returns their receipts, by path."""
    missing = [task for run in runs for task in run.tasks() if task.path not in finished]
    total = sum(placed.nbytes for task in missing for placed in task.shard.contents)
    with progress.stage(runs[0].title("Quantizing"), total) as advance:
        if address := maker.resources.ray:
            receipts = maker.make_on_cluster(missing, address, progress, advance)
        else:
            receipts = maker.make(missing, progress, advance)
    return {task.path: receipt for task, receipt in receipts.items()}


def _finished(tasks: Mapping[ShardTask, ActiveConversion], progress: Progress) -> dict[Path, Receipt]:
    """What earlier runs have finished, by path. Whatever else they left in the artifacts' folders is removed."""
    receipts = {task: receipt for task, (receipt, _) in on_the_hub(list(tasks)).items()}
    kept = set()
    for task, run in tasks.items():
        task.folder.mkdir(exist_ok=True)
        installed = run.output / task.path.relative_to(run.staging)
        if task not in receipts and (receipt := left_by_last_run(task, installed)):
            receipts[task] = receipt
            kept |= {task.path, task.receipt_path}
            send(task, receipt, progress)
    for folder in {task.folder for task in tasks}:
        for path in set(folder.iterdir()) - kept:
            if path.is_file():
                path.unlink()
    if receipts:
        progress.say(f"Resuming: {len(receipts)} of {len(tasks)} shards are finished")
    return {task.path: receipt for task, receipt in receipts.items()}
