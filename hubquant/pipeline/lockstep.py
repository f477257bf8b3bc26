"""Writes conversions that run the model, all over one reading of their source.

The source is read in steps: the embedding, each layer, and the head. In each step:

1. The calibrations run the layer. One pass collects the importances for all conversions, and each method that chooses
   its own codes rounds the layer.
2. The writer puts the layer into every conversion's shards.
3. Each evaluation runs its windows through the source's layer, and through the layer as it lies in the shards.
4. The shards that no later step needs are checked, and in a relayed push uploaded and deleted.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hubquant import threads
from hubquant.calibration.findings import Finding
from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.spool import Spool
from hubquant.errors import InputError, Paused
from hubquant.output.staging import SCRATCH
from hubquant.pipeline.active_conversion import ActiveConversion
from hubquant.pipeline.calibrating import SessionPool, calibration_folder, start_calibration, with_findings
from hubquant.pipeline.defaults import cause_of, is_model_error, without_evaluation
from hubquant.pipeline.disk_needs import needs_spool
from hubquant.pipeline.importance_store import ImportanceStore, importance_findings, importance_key
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.shard_maker import ShardMaker
from hubquant.pipeline.shard_outlet import ShardOutlet
from hubquant.pipeline.writing.input_scaling import InputScaling
from hubquant.pipeline.writing.shard_writer import TIME_IS_UP, ShardWriter
from hubquant.pipeline.writing.steps import Steps
from hubquant.pipeline.writing.tasks import ShardTask
from hubquant.progress import Progress

if TYPE_CHECKING:
    from hubquant.calibration.kl_divergence import TracePair
    from hubquant.calibration.session import Session


class CannotCalibrateError(InputError):
    """A default calibration has failed, and a simpler method may still work."""


@dataclass(eq=False)
class _Lane:
    """One conversion's share of the steps. `tasks` are its main model's unfinished shards."""

    run: ActiveConversion
    steps: Steps
    outlet: ShardOutlet
    tasks: list[ShardTask] = field(default_factory=list)
    findings: set[Finding] = field(default_factory=set)
    scaling: InputScaling | None = None
    traces: "TracePair | None" = None

    @property
    def follows_writer(self) -> bool:
        """Whether the copy can be evaluated while it is written. That fails if its embedding is only written last."""
        return not (self.steps.tied_embedding and self.run.planned.method.calibrated)


def write_in_lockstep(
    runs: Sequence[ActiveConversion], sessions: SessionPool, maker: ShardMaker, progress: Progress
) -> None:
    """Calibrate, write and evaluate the main models of these conversions. At least one of them runs the model."""
    leader = next(run for run in runs if run.planned.runs_model)
    session = sessions.session_for(leader.planned)
    lanes = [_open_lane(run, sessions, session, bool(maker.deadline)) for run in runs]
    with ExitStack() as stack:
        source, spool = maker.source, None
        if maker.disk.spools_peaks or (maker.resources.stream and needs_spool([run.planned for run in runs])):
            rows = (row for lane in lanes for row in lane.steps.source_rows(lane.run.planned.main_weights))
            spool = Spool(source, rows, leader.staging / SCRATCH, maker.disk.spools_ahead)
            stack.callback(spool.close)
            source = replace(source, store=spool)
        stack.callback(sessions.drop_unfinished_traces)
        passes = _start_calibrations(lanes, sessions, source, is_alone=len(runs) == 1 and not spool)
        for lane in lanes:
            _start_evaluation(lane, source, progress)

        task_owner = {task: lane.run for lane in lanes for task in lane.tasks}
        writer = maker.writer(source, progress, lambda task, receipt: task_owner[task].record(task, receipt))
        stack.enter_context(writer.in_steps())
        with session.stage(_title(runs), len(session.runner.layers)) as advance:
            # The model goes on with the next layer while the last is written. A spool would have to hold both for that.
            needs_all_cores = session.device.type == "cpu" and any(run.planned.method.chooses_codes for run in runs)
            overlaps = not (spool or needs_all_cores)
            _Driver(lanes, passes, writer, maker, progress, advance).take_steps(spool, overlaps)
        writer.wait_for_released(0)  # An evaluation that could not follow the writer may read them from the Hub.
        for lane in lanes:
            _finish_evaluation(lane, progress)
        writer.release(task_owner)
    for lane in lanes:
        _record_findings(lane, progress)


@dataclass
class _Driver:
    """Calibrates, writes and evaluates each step in turn. Each `next` of one of the `passes` calibrates one step."""

    lanes: Sequence[_Lane]
    passes: Sequence[tuple[ActiveConversion, Iterator[None]]]
    writer: ShardWriter
    maker: ShardMaker
    progress: Progress
    advance: Callable[[int], None]

    def __post_init__(self) -> None:
        self.head = self.lanes[0].steps.head
        # By step: the weights that it writes, and the shards that no later step needs.
        self.contents = defaultdict[int, list[tuple[ShardTask, PlacedWeight]]](list)
        self.done_after = defaultdict[int, list[ShardTask]](list)
        self.has_released = False
        for lane in self.lanes:
            for task in lane.tasks:
                self.done_after[lane.steps.last_for(task.shard, bool(lane.traces))].append(task)
                for placed in task.shard.contents:
                    self.contents[lane.steps.of_weight[placed.weight.id]].append((task, placed))

    def take_steps(self, spool: Spool | None, overlaps: bool) -> None:
        """With `overlaps`, each step is written in the background while the next step is calibrated."""
        writing: Future[None] | None = None
        for step in range(self.head + 1):
            if spool:
                spool.begin(step)
            for run, calibration in self.passes:
                with _calibrating(run):
                    next(calibration)
            if writing:
                self._end_step(step - 1, writing)
            writing = threads.start(partial(self.writer.write_step, self.contents[step]))
            if not overlaps or step == self.head:
                self._end_step(step, writing)
                writing = None

    def _end_step(self, step: int, writing: Future[None]) -> None:
        threads.result(writing)
        for lane in self.lanes:
            if lane.traces:
                with _evaluating(lane, self.progress):
                    lane.traces.advance(step, with_copy=lane.follows_writer)
        if step == self.head:
            return
        self.writer.release(self.done_after[step])
        self.has_released |= bool(self.done_after[step])
        # The next run may start on an empty disk. It gets further only if this run has finished a shard.
        may_pause = self.has_released or any(lane.run.may_pause for lane in self.lanes)
        has_work_left = any(tasks for last, tasks in self.done_after.items() if last > step)
        if may_pause and has_work_left and self.maker.deadline and time.time() > self.maker.deadline:
            raise Paused(TIME_IS_UP)
        self.writer.wait_for_released(self.maker.disk.waiting_room)
        if step:
            self.advance(1)


def _open_lane(run: ActiveConversion, sessions: SessionPool, leading: "Session", has_deadline: bool) -> _Lane:
    planned = run.planned
    runner = (sessions.session_for(planned) if planned.runs_model else leading).runner
    steps = Steps.of(planned.main_weights, planned.method.calibrated, runner.by_layer)
    return _Lane(run, steps, ShardOutlet(run, has_deadline))


def _start_calibrations(
    lanes: Sequence[_Lane], sessions: SessionPool, source: Source, is_alone: bool
) -> list[tuple[ActiveConversion, Iterator[None]]]:
    """Give each lane its tasks, with the importances or codes that they will be written from. Return the passes."""
    stores: dict[str, ImportanceStore] = {}
    passes, smooths = [], any(lane.run.planned.smooths for lane in lanes)
    for lane in lanes:
        run, method, scratch = lane.run, lane.run.planned.method, lane.run.staging / SCRATCH
        codes = None
        with _calibrating(run):
            if run.importance_windows is not None:
                session = sessions.session_for(run.planned)
                if (key := importance_key(session, run.importance_windows)) not in stores:
                    store = stores[key] = ImportanceStore(session, run.importance_windows, smooths)
                    if store.is_cached:
                        sessions.progress.say("Using the cached importances of this source and text")
                    else:
                        passes.append((run, store.collect(source, _importances_folder(run.planned, scratch))))
                run.importances = stores[key].found
            if run.planned.needs_input_peaks or run.planned.smooths:
                lane.scaling = run.input_scaling()
                passes.append((run, lane.scaling.steps(lane.steps.of_weight, run.importances)))
            if method.chooses_codes:
                assert run.calibration_windows is not None
                session = sessions.session_for(run.planned)
                state, calibration = start_calibration(
                    session, source, run.calibration_windows, run.planned, lane.outlet, scratch, is_alone
                )
                codes, lane.findings = state.store, state.findings
                passes.append((run, calibration))
        importances = run.importances if method.uses_importances else None
        unfinished = (task for task in run.main_tasks() if task.path not in run.receipts)
        lane.tasks = [
            replace(task, codes=codes, importances=importances, findings=lane.findings, scaling=lane.scaling)
            for task in unfinished
        ]
    return passes


def _importances_folder(planned: PlannedConversion, scratch: Path) -> Path:
    """Return the folder for the pass that collects importances. A method that chooses codes needs the usual one."""
    return scratch / "importances" if planned.method.chooses_codes else calibration_folder(planned, scratch)


def _start_evaluation(lane: _Lane, source: Source, progress: Progress) -> None:
    if evaluator := lane.run.evaluator:
        with _evaluating(lane, progress):
            copy = lane.outlet.values(remembered=lane.steps.read_again - {lane.steps.tied_embedding})
            lane.traces = evaluator.start(
                source, copy, lane.outlet.inputs(), lane.run.staging / SCRATCH, is_in_lockstep=True
            )


def _finish_evaluation(lane: _Lane, progress: Progress) -> None:
    """Run what is left of the copy, compare both models' predictions, and put the figures into the plan."""
    if (evaluator := lane.run.evaluator) and lane.traces:
        with _evaluating(lane, progress):
            lane.run.add_evaluation(evaluator.finish(lane.traces))


def _record_findings(lane: _Lane, progress: Progress) -> None:
    """Turn what the calibration met, such as matrices without data, into notes of the plan."""
    run, method = lane.run, lane.run.planned.method
    if method.uses_importances:
        findings = set(importance_findings(run.planned.plan.contents, run.importances))
    else:
        findings = lane.findings | lane.outlet.findings
    if lane.scaling:
        findings |= lane.scaling.findings
        run.update_plan(run.planned.with_notes(lane.scaling.notes), progress)
    if method.calibrated:
        run.update_plan(with_findings(run.planned, findings), progress)


def _title(runs: Sequence[ActiveConversion]) -> str:
    methods = dict.fromkeys(run.planned.method.name for run in runs if run.planned.method.calibrated)
    work = f"Calibrating ({', '.join(methods)})" if methods else "Quantizing"
    return f"{work} and evaluating" if any(run.evaluator for run in runs) else work


@contextmanager
def _calibrating(run: ActiveConversion) -> Iterator[None]:
    """If a default calibration fails in the block, raise `CannotCalibrateError`, so that `execute` falls back."""
    try:
        yield
    except Exception as error:
        if run.planned.may_fall_back and is_model_error(error):
            raise CannotCalibrateError(cause_of(error)) from error
        raise


@contextmanager
def _evaluating(lane: _Lane, progress: Progress) -> Iterator[None]:
    """If a default evaluation fails in the block, let the conversion go on without it."""
    run = lane.run
    try:
        yield
    except Exception as error:
        if not (run.planned.evaluation and run.planned.evaluation.is_default and is_model_error(error)):
            raise
        lane.traces = run.evaluator = None
        run.update_plan(without_evaluation(run.planned, cause_of(error)), progress)
