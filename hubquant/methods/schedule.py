"""Takes a model through a calibrated method, and has each shard written as soon as its own layers are done.

A run on another machine has no hidden states to go on from. It runs the finished layers with the weights that the
finished shards hold, and solves only what they lack.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from hubquant.methods.base import Method
from hubquant.methods.calibration import Calibration
from hubquant.methods.outlet import Outlet
from hubquant.methods.rounding import Rounder
from hubquant.methods.state import CalibrationState
from hubquant.model.weights import Key
from hubquant.running.budget import Pace
from hubquant.running.reading import Reader
from hubquant.running.session import Session
from hubquant.sources.peaks import Peaks


def calibrate(
    session: Session, windows: torch.Tensor, method: Method, outlet: Outlet, folder: Path, key: object
) -> CalibrationState:
    """Goes on from what a run of this `key` left. The state has the codes of the shards that wait for the last step."""
    runner, layers, wanted = session.runner, len(session.runner.layers), outlet.unwritten()
    codecs = [(placed.weight.label, placed.codec) for contents in outlet.shards.values() for placed in contents]
    state = CalibrationState(folder, (key, codecs, method, windows.tolist(), runner.dtype, session.device), outlet)
    steps = {weight.id: index for index, weights in enumerate([*runner.by_layer, [runner.head]]) for weight in weights}
    solved = {steps[id] for id, _ in wanted if id in steps}
    last_steps = {
        shard: max((steps.get(key[0], -1) for key, _, _ in outlet.on_grid(shard)), default=-1)
        for shard in outlet.unfinished()
    }
    end = max(solved, default=-1) + 1
    if state.done >= end:
        if state.done:
            session.progress.say("Using the finished calibration of an earlier run")
        return state

    finished = _finished_matrices(outlet, lambda key: key not in wanted and steps.get(key[0], layers) < layers)
    if state.done:
        place = f"layer {state.done + 1} of {layers}" if state.done < layers else "the head"
        session.progress.say(f"An earlier calibration was stopped: resuming at {place}")
    if rerun := len({steps[id] for id, _ in finished} - solved - set(range(state.done))):
        session.progress.say(f"Finished shards hold {rerun} of {layers} layers, which are run but not solved again")
    title, left = f"Calibrating ({method.name})", min(end, layers) - state.done
    work = session.workspace(title, method.estimate, runner, windows, folder, left / layers)
    rounder = Rounder(method, wanted, Peaks(session.source), state.store, windows.numel())
    calibration = Calibration(runner, work, Reader(session.source, finished), rounder, state)

    with session.stage(title, left) as advance:
        states = [work.states(runner.layout.width, file) for file in state.states]
        states = states or [work.attempt(partial(runner.inputs, work, calibration.reader))]
        pace = Pace(session.device, session.progress)
        for step in range(state.done, end):
            outlet.write([each for each in outlet.unfinished() if last_steps[each] < step], state.store, state.findings)
            state.store.keep_only(outlet.unwritten())
            pace.start()
            states = work.attempt(partial(calibration.step, states))
            for each in states:
                each.save()
            state.finish_step([each.place for each in states], rounder.findings)
            if step < layers:
                advance(1)
            if step in solved:
                pace.finish(min(end, layers) - step - 1)
    return state


def _finished_matrices(outlet: Outlet, is_needed: Callable[[Key], bool]) -> dict[Key, Callable[[], np.ndarray]]:
    return {
        key: partial(outlet.read, shard, placed, piece)
        for shard in outlet.finished
        for key, placed, piece in outlet.on_grid(shard)
        if is_needed(key)
    }
