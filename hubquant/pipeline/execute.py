"""The steps of a conversion, in order. `convert`, a ladder and the mirror all run them through `execute`."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from hubquant import pipeline
from hubquant.checkpoints.side_files import read_side_files
from hubquant.checkpoints.source_hashes import hash_while_reading
from hubquant.errors import InputError, NoRoomError, NotFiniteSourceError, Paused, TooLossy, VerificationError
from hubquant.json_text import dump_object, parse_object
from hubquant.output.generated_files import write_files
from hubquant.output.integrity import check_structure, open_outputs
from hubquant.output.staging import (
    DEFAULT_CALIBRATION,
    SCRATCH,
    claim_folder,
    permission_error,
    staged_receipts,
    staging_folder,
)
from hubquant.pipeline.active_conversion import ActiveConversion, resume_key
from hubquant.pipeline.calibrating import (
    SessionPool,
    importance_windows,
    measure_costs,
    open_calibration,
    open_evaluator,
    with_costs,
)
from hubquant.pipeline.defaults import (
    alternatives_with_less_disk,
    cause_of,
    fall_back_to_imatrix,
    fall_back_to_rtn,
    with_defaults,
)
from hubquant.pipeline.disk_needs import group_by_reading
from hubquant.pipeline.downloading import files_to_download
from hubquant.pipeline.evaluation_request import check_max_kl
from hubquant.pipeline.evaluator import Traces
from hubquant.pipeline.lockstep import CannotCalibrateError, write_in_lockstep
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.shard_maker import ShardMaker, open_shard_maker, recover_shard, resource_notes
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.resources import Resources, model_threads, pick_backend
from hubquant.pipeline.writing.row_blocks import check_tied_copies
from hubquant.pipeline.writing.tasks import ShardTask
from hubquant.progress import Progress
from hubquant.records.files import MANIFEST
from hubquant.records.results import Conversion
from hubquant.text import format_size, group_notes

_ONE_AT_A_TIME = "Converting the presets one at a time, which reads the source once for each. Together: {error}"


def execute(
    conversions: Sequence[tuple[PlannedConversion, Sink]],
    resources: Resources,
    progress: Progress,
    deadline: float | None = None,
    traces: Traces | None = None,
) -> list[Conversion | Exception]:
    """Convert several plans of one source, reading the source once. All sinks must be of one class.

    Return each plan's result, or the error that ended it. One plan's failure does not stop the others. An error that
    concerns all plans is raised. After the `deadline`, which is a `time.time`, the plans end in `Paused`. `traces` lets
    several calls share the source's side of their evaluations.

    If the plans are refused as a group, they are tried one at a time. For example, `--max-disk` may fit each plan but
    not all. Sinks that keep their models get no such retry, because all their models must fit on the disk in the end.
    """
    runs = [ActiveConversion(planned, sink) for planned, sink in conversions]
    try:
        _run_steps(runs, resources, progress, deadline, traces)
    except InputError as error:
        if len(runs) == 1 or not runs[0].sink.is_relayed:
            raise
        progress.warn(_ONE_AT_A_TIME.format(error=error))
        runs = [ActiveConversion(planned, sink) for planned, sink in conversions]
        _run_one_at_a_time(runs, resources, progress, deadline, traces)
    return [run.outcome for run in runs if run.outcome is not None]


def _run_steps(
    runs: Sequence[ActiveConversion],
    resources: Resources,
    progress: Progress,
    deadline: float | None,
    traces: Traces | None,
) -> None:
    """Take the conversions through every step. Whatever can be refused is refused before any long work."""
    started = time.monotonic()

    def for_each(step: Callable[..., None], *arguments: Any) -> None:
        for run in _unfinished(runs):
            with _isolated(run, runs, progress):
                step(run, *arguments)

    for_each(_choose_defaults, resources)
    if not _unfinished(runs):
        return
    maker = _open_maker(_unfinished(runs), resources, deadline)
    threads = model_threads(resources.threads, resources.max_memory, maker.memory.fixed)
    sessions = SessionPool(resources, threads, maker.memory.for_model, {} if traces is None else traces, progress)
    with ExitStack() as locks:
        if traces is None:  # The traces' files would otherwise take disk until the next garbage collection.
            locks.callback(sessions.traces.clear)
        for_each(_check_destination, progress)
        if not _unfinished(runs):
            return
        _read_side_files(runs, maker, progress)
        for_each(_open_model, sessions)
        _warn_of_notes(runs, maker, progress)
        for_each(_claim_folder_and_repos, runs, locks, set(), progress)
        _fetch_weights(runs, maker, progress)
        measured_plans = [run.planned for run in _unfinished(runs) if run.planned.method.settings.measure]
        for_each(_measure, measured_plans, sessions, progress)
        for_each(_resume, progress)
        for group in _in_groups(_unfinished(runs)):
            _write_group(group, runs, sessions, maker, progress)
            for run in _unfinished(group):
                with _isolated(run, runs, progress):
                    _verify(run, progress)
                    _install(run, progress)
                    _publish(run, progress)
                    run.outcome = run.result(seconds=time.monotonic() - started)


# The steps, in their order.


def _choose_defaults(run: ActiveConversion, resources: Resources) -> None:
    """Choose the method behind `auto` and the size of a push's default evaluation. A stopped run's method is kept."""
    planned, sink, earlier = run.planned, run.sink, None
    run.backend = pick_backend(resources.backend)
    if planned.auto:
        key = resume_key(planned, run.backend)
        receipts = staged_receipts(sink.folder, key)
        if sink.is_relayed and sink.destination:
            receipts = chain(receipts, pipeline.pushing.uploaded_receipts(planned, sink.destination))
        earlier = next((receipt.choice for receipt in receipts if receipt.choice.get("key") == key), None)
    run.planned = with_defaults(planned, resources, earlier)


def _open_maker(runs: Sequence[ActiveConversion], resources: Resources, deadline: float | None) -> ShardMaker:
    """Call `open_shard_maker`. If the disk is too small, try cheaper defaults until the plans fit."""

    def attempt(plans: Sequence[PlannedConversion]) -> ShardMaker:
        conversions = [(planned, run.sink) for planned, run in zip(plans, runs, strict=True)]
        maker = open_shard_maker(conversions, resources, deadline)
        for planned, run in zip(plans, runs, strict=True):
            run.planned = planned
        return maker

    wanted = [run.planned for run in runs]
    try:
        return attempt(wanted)
    except NoRoomError as error:
        if len(runs) > 1 and runs[0].sink.is_relayed:  # One at a time, each may fit with its defaults.
            raise
        refusal = error
    for plans in alternatives_with_less_disk(
        wanted, f"running the model needs {format_size(refusal.needed)} of disk", resources
    ):
        try:
            return attempt(plans)
        except NoRoomError as error:
            refusal = error
    raise refusal


def _check_destination(run: ActiveConversion, progress: Progress) -> None:
    """Refuse an output folder that must not be written to."""
    run.sink.check(run.planned, run.backend, progress)


def _read_side_files(runs: Sequence[ActiveConversion], maker: ShardMaker, progress: Progress) -> None:
    """Read the source's tokenizer, card and other small files."""
    source, origin = maker.source, runs[0].planned.report.source
    if maker.resources.stream:  # No download follows, so this check need not wait for one.
        check_tied_copies(source, _tied_copies(runs))
    else:
        source.store.fetch(files_to_download(source, set(), origin), progress)
    side_files = read_side_files(source.store, origin)
    for run in runs:
        run.side_files = side_files


def _open_model(run: ActiveConversion, sessions: SessionPool) -> None:
    """Build the model and read the texts, if the conversion calibrates or evaluates. No weights are read yet."""
    run.planned = run.planned.with_side_files(run.side_files)
    _read_calibration_texts(run, sessions)
    run.planned, run.evaluator = open_evaluator(run.planned, sessions)
    hash_while_reading(run.planned.source.store, run.planned.weight_files)


def _read_calibration_texts(run: ActiveConversion, sessions: SessionPool) -> None:
    run.planned, run.calibration_windows = open_calibration(run.planned, sessions)
    run.importance_windows = importance_windows(run.planned, run.calibration_windows, sessions)
    run.importances = run.planned.importances


def _warn_of_notes(runs: Sequence[ActiveConversion], maker: ShardMaker, progress: Progress) -> None:
    """Show each of the plans' notes once. A note that applies to only some plans starts with their titles."""
    plans = (run.planned for run in _unfinished(runs))
    notes_by_plan = [(planned.title, [*planned.report.notes, *resource_notes(planned, maker)]) for planned in plans]
    for titles, note in group_notes(notes_by_plan):
        progress.warn(f"{titles}: {note}" if titles else note)


def _claim_folder_and_repos(
    run: ActiveConversion,
    runs: Sequence[ActiveConversion],
    locks: ExitStack,
    locked_folders: set[Path],
    progress: Progress,
) -> None:
    """Lock the output folder, open the staging folder inside it, and create the repos of a push."""
    sink = run.sink
    if sink.folder not in locked_folders:  # The GGUF files of a ladder share one folder.
        sharing = [other for other in _unfinished(runs) if other.sink.folder == sink.folder]
        keys = {resume_key(other.planned, run.backend) for other in sharing}
        spares_calibration = sink.spares_calibration and not run.planned.has_asked_for_calibration
        locks.enter_context(claim_folder(sink.folder, keys, progress, spares_calibration))
        locked_folders.add(sink.folder)
    locks.push(run.cleanup)  # A failure that concerns all conversions must reach each one's cleanup too.
    run.key = resume_key(run.planned, run.backend)
    run.staging = run.cleanup.enter_context(staging_folder(sink.folder, run.key, progress))
    if sink.destination:
        run.targets = pipeline.pushing.open_repos(run.planned, run.backend, sink.destination, progress)


def _fetch_weights(runs: Sequence[ActiveConversion], maker: ShardMaker, progress: Progress) -> None:
    """Download the weight files that the plans read, unless the source is streamed."""
    if _unfinished(runs) and not maker.resources.stream:
        source, origin = maker.source, runs[0].planned.report.source
        tensors = {name for run in _unfinished(runs) for name in run.planned.plan.source_tensors}
        source.store.fetch(files_to_download(source, tensors, origin), progress)
        check_tied_copies(source, _tied_copies(runs))


def _tied_copies(runs: Sequence[ActiveConversion]) -> dict[str, str]:
    """Return the tensors that the plans leave out as copies, each with the name of its original."""
    return {copy: original for run in _unfinished(runs) for copy, original in run.planned.plan.copies.items()}


def _measure(
    run: ActiveConversion, measured_plans: Sequence[PlannedConversion], sessions: SessionPool, progress: Progress
) -> None:
    """With `--measure`, measure what each module loses in each scheme, and plan again by those costs."""
    planned, windows = run.planned, run.calibration_windows
    if windows is None or not planned.method.settings.measure:
        return

    def measure() -> dict[str, Any]:
        return measure_costs(sessions.session_for(planned), windows, planned, run.staging / SCRATCH, measured_plans)

    if run.sink.is_relayed:
        # Another machine would measure slightly different costs, and its plan could not use the uploaded shards.
        file = f"costs-{run.key}.json"
        costs = parse_object(pipeline.pushing.cached_on_hub(run, file, lambda: dump_object(measure())), file)
    else:
        costs = measure()
    run.update_plan(with_costs(planned, costs), progress)


def _resume(run: ActiveConversion, progress: Progress) -> None:
    """Collect the receipts of the shards that earlier runs finished, and delete all other files that they left."""
    tasks = run.tasks()
    uploaded = pipeline.pushing.find_uploaded(tasks) if run.sink.is_relayed else {}
    receipts = {task.path: receipt for task, (receipt, _) in uploaded.items()}
    kept_files = set()
    for task in tasks:
        task.folder.mkdir(exist_ok=True)
        installed_path = run.sink.folder / task.path.relative_to(run.staging)
        if task not in uploaded and (receipt := recover_shard(task, installed_path)):
            receipts[task.path] = receipt
            kept_files |= {task.path, task.receipt_path}
            if task.repo:
                pipeline.pushing.relay_shard(task, receipt, progress)
    for folder in {task.folder for task in tasks}:
        for path in set(folder.iterdir()) - kept_files:
            if path.is_file():
                path.unlink()
    if receipts:
        progress.say(f"Resuming: {len(receipts)} of {len(tasks)} shards are finished")
    run.receipts |= receipts


def _in_groups(runs: Sequence[ActiveConversion]) -> list[list[ActiveConversion]]:
    """Group the conversions that are written over one reading of the source."""
    run_of = {id(run.planned): run for run in runs}
    return [[run_of[id(planned)] for planned in group] for group in group_by_reading([run.planned for run in runs])]


def _write_group(
    group: Sequence[ActiveConversion],
    runs: Sequence[ActiveConversion],
    sessions: SessionPool,
    maker: ShardMaker,
    progress: Progress,
) -> None:
    """Write the `group`, which is some of the `runs`, in one pass. If that fails, write each conversion alone."""
    if len(group) > 1:
        try:
            return _write(group, sessions, maker, progress)
        except Exception as error:
            if isinstance(error, Paused | OSError):
                raise
            tensors = group[0].planned.plan.source_tensors
            reads_alike = all(run.planned.plan.source_tensors == tensors for run in group)
            if isinstance(error, NotFiniteSourceError) and reads_alike:  # Each alone would meet the same value.
                for run in group:
                    with _isolated(run, runs, progress):
                        raise
                return None
            progress.warn(_ONE_AT_A_TIME.format(error=error))
        for run in group:
            with _isolated(run, runs, progress):
                _resume(run, progress)
    for run in _unfinished(group):
        with _isolated(run, runs, progress):
            if pause := _pause_among(runs):
                raise pause
            if len(runs) > 1 and run.planned.runs_model:
                progress.say(f"Converting {run.planned.title}")
            run.may_pause = any(other.may_pause for other in runs)
            _write_alone(run, sessions, maker, progress)


def _write_alone(run: ActiveConversion, sessions: SessionPool, maker: ShardMaker, progress: Progress) -> None:
    """Write one conversion. If its default calibration fails, start again with the next simpler method."""
    while True:
        try:
            return _write([run], sessions, maker, progress)
        except (CannotCalibrateError, VerificationError) as error:
            if not (planned := run.planned).may_fall_back:
                raise
            cheaper = fall_back_to_imatrix(planned, cause_of(error), maker.resources)
            run.update_plan(fall_back_to_rtn(planned, cause_of(error)) if cheaper is planned else cheaper, progress)
        _read_calibration_texts(run, sessions)
        shutil.rmtree(run.staging / SCRATCH / DEFAULT_CALIBRATION, ignore_errors=True)
        if run.sink.is_relayed:  # A later run must not take the failed method's shards for a reason to keep it.
            pipeline.pushing.discard_uploaded(run)
        run.receipts = {}
        _resume(run, progress)


def _write(runs: Sequence[ActiveConversion], sessions: SessionPool, maker: ShardMaker, progress: Progress) -> None:
    """Write the conversions' missing shards from one reading of the source. Calibrate and evaluate on the way."""
    in_lockstep = [run for run in runs if not run.planned.plan.artifacts[0].folder]  # A drafter is never run.
    if not any(run.planned.runs_model for run in in_lockstep):
        in_lockstep = []
    elif maker.resources.ray:  # Only an evaluation gets here. It reads the shards that the cluster has written.
        _write_shards({task: run for run in runs for task in run.tasks()}, maker, progress)
    deferred = {task.path for run in in_lockstep for task in run.main_tasks()}
    _write_shards({task: run for run in runs for task in run.tasks() if task.path not in deferred}, maker, progress)
    if in_lockstep:
        write_in_lockstep(in_lockstep, sessions, maker, progress)


def _write_shards(run_by_task: Mapping[ShardTask, ActiveConversion], maker: ShardMaker, progress: Progress) -> None:
    """Write the shards that have no receipt yet, without running the model, here or on a Ray cluster."""
    if not (tasks := [task for task, run in run_by_task.items() if task.path not in run.receipts]):
        return
    total_bytes = sum(task.weight_bytes for task in tasks)
    with progress.stage(run_by_task[tasks[0]].stage_title("Quantizing"), total_bytes) as advance:
        if address := maker.resources.ray:
            receipts = maker.make_on_cluster(tasks, address, progress, advance)
        else:
            receipts = maker.make(tasks, progress, advance)
    for task, receipt in receipts.items():
        run_by_task[task].record(task, receipt)


def _verify(run: ActiveConversion, progress: Progress) -> None:
    """Add the config, card and manifest to the staged shards, and check the structure of the whole model.

    Each shard was read back and compared with the source when it was written. A relayed model has no folder, so its
    structure is checked just before its commit.
    """
    run.planned = run.planned.with_weights_hash(progress)
    for note in run.verification().notes:
        progress.warn(note)
    if run.sink.is_relayed:
        return
    for folder, (manifest, files) in run.small_files().items():
        write_files(run.staging / folder, files | {MANIFEST: manifest.to_bytes()})
    for output in open_outputs(run.staging):
        for each in (output, *output.companions.values()):
            check_structure(each)


def _install(run: ActiveConversion, progress: Progress) -> None:
    """Move the staged model into the output folder."""
    if not run.sink.is_relayed:
        run.sink.install_from(run.staging, progress)


def _publish(run: ActiveConversion, progress: Progress) -> None:
    """Raise `TooLossy` if the model loses too much. Otherwise commit it to the repos of a push, if any."""
    name = run.planned.title if run.sink.is_relayed else run.sink.folder
    try:
        check_max_kl(run.evaluation, run.planned.evaluation, name)
    except TooLossy:
        shutil.rmtree(run.staging)  # The model is finished, so nothing is left to resume.
        if run.sink.is_relayed:
            pipeline.pushing.discard_uploaded(run)
        raise
    if run.sink.is_relayed:
        run.published = pipeline.pushing.publish_relayed(run, progress)
    elif run.targets:
        run.published = pipeline.pushing.publish_converted(run.targets, run.sink.folder, progress)


# Helpers that keep one conversion's failure from stopping the others.


def _unfinished(runs: Sequence[ActiveConversion]) -> list[ActiveConversion]:
    return [run for run in runs if run.outcome is None]


def _pause_among(runs: Sequence[ActiveConversion]) -> Paused | None:
    return next((run.outcome for run in runs if isinstance(run.outcome, Paused)), None)


@contextmanager
def _isolated(run: ActiveConversion, runs: Sequence[ActiveConversion], progress: Progress) -> Iterator[None]:
    """Make an error in the block the outcome of this conversion, so that the other `runs` go on."""
    try:
        yield
    except Exception as error:
        # The staging folder keeps its finished work for the next run only if it sees the error.
        run.cleanup.__exit__(type(error), error, error.__traceback__)
        run.outcome = permission_error(error) if isinstance(error, PermissionError) else error
        if len(runs) > 1 and not isinstance(error, Paused):
            progress.warn(f"{run.planned.title} failed: {run.outcome}")
            if run.sink.is_relayed and run.targets:  # The other conversions need the disk space of these shards.
                for task in run.tasks():
                    task.receipt_path.unlink(missing_ok=True)
                    task.path.unlink(missing_ok=True)
    if run.outcome is not None:
        run.cleanup.close()


def _run_one_at_a_time(
    runs: Sequence[ActiveConversion],
    resources: Resources,
    progress: Progress,
    deadline: float | None,
    traces: Traces | None,
) -> None:
    """Take each conversion through all steps before the next begins, so that each has all of the resources."""
    for run in runs:
        if pause := _pause_among(runs):  # The paused conversion keeps its work, and with that its share of the disk.
            run.outcome = pause
            continue
        try:
            _run_steps([run], resources, progress, deadline, traces)
        except Exception as error:
            run.outcome = error
        if isinstance(run.outcome, Exception) and not isinstance(run.outcome, Paused):
            progress.warn(f"{run.planned.title} failed: {run.outcome}")
            if run.targets and run is not runs[-1] and resources.max_disk is not None:
                shutil.rmtree(run.staging, ignore_errors=True)  # The next conversion needs all of `--max-disk`.
