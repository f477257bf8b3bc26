"""Converts on the simulated device, and prints what it counted. The argument is a JSON list of jobs.

A job has the arguments of `convert`, and may have those of `Simulation` under "simulation". "batching" replaces
fields of each `Batching`, and "overflows" makes the first expert's inputs in each batch overflow.
"""

import json
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from unittest.mock import patch

import torch

import hubquant
from hubquant import Progress
from hubquant.calibration import grids
from hubquant.calibration.device_decoding import CodedMatrix
from hubquant.calibration.devices import Budget
from hubquant.calibration.grids import Grids
from hubquant.calibration.kl_divergence import Trace
from hubquant.calibration.layer import Layer
from hubquant.calibration.loop import Calibration
from hubquant.calibration.moments import Moments
from hubquant.calibration.resume_state import CalibrationState
from hubquant.calibration.sequential import SequentialRounder
from hubquant.methods import autoround_tuning, gptq_solver
from support.simulated_device import NAME, Simulation, fused_attention

WATCHED = {
    "layers": (Calibration, "round_each_matrix"),
    "sweeps": (gptq_solver, "sweep"),
    "tuning": (autoround_tuning, "tune"),
    "passes": (Layer, "__call__"),
    "downloads": (grids, "start_download"),
    "steps": (Calibration, "step"),
    "evaluated layers": (Trace, "_through_layer"),
    "decoded on the device": (CodedMatrix, "decode_into"),
    "between steps": (CalibrationState, "finish_step"),
}


class Listener(Progress):
    said = ""

    def say(self, message):
        self.said += message + "\n"


def run(simulation, batching=None, overflows=False, **options):
    simulation, counts, progress = Simulation(**simulation), defaultdict(Counter), Listener()

    def watched(label, function):
        @wraps(function)
        def call(*args, **kwargs):
            counts[label]["calls"] += 1
            with simulation.counting(counts[label]):
                return function(*args, **kwargs)

        return call

    def packing(grids, rounded, usual=Grids.start_packing):
        counts["codes"]["stacks"] += 1
        counts["codes"]["count"] += rounded.codes.numel()
        counts["codes"]["packed bytes"] += rounded.codes.numel() * grids.codecs[0].code_bits // 8
        return usual(grids, rounded)

    def changed_batching(*given, usual=Budget.batching):
        return replace(usual(*given), **batching)

    def overflowing(*given, usual=SequentialRounder.moments_of_experts):
        first, *others = usual(*given)
        return [Moments(first.sums * torch.inf, first.tokens), *others]

    def step(*given, usual=Calibration.step):
        downloads = counts["downloads"]["transfers"]
        with simulation.counting(total := Counter()):
            states = usual(*given)
        # On CUDA, the host does not wait for a download.
        waits_by_step.append(total["transfers"] - (counts["downloads"]["transfers"] - downloads))
        return states

    waits_by_step = []
    with ExitStack() as stack:
        stack.enter_context(patch.object(Calibration, "step", step))
        if batching:
            stack.enter_context(patch.object(Budget, "batching", changed_batching))
        if overflows:
            stack.enter_context(patch.object(SequentialRounder, "moments_of_experts", overflowing))
        stack.enter_context(patch.object(Grids, "start_packing", packing))
        stack.enter_context(patch("torch.nn.functional.scaled_dot_product_attention", fused_attention))
        for label, (owner, name) in WATCHED.items():
            stack.enter_context(patch.object(owner, name, watched(label, getattr(owner, name))))
        try:
            with simulation.in_all_threads(), torch.autograd.set_multithreading_enabled(False):
                result = hubquant.convert(device=NAME, threads=1, progress=progress, **options)
        except hubquant.InputError as error:
            return {"error": str(error), "said": progress.said}
    return {
        "said": progress.said,
        "notes": result.plan.notes,
        "kl": result.evaluation and result.evaluation.kl,
        "waits by step": waits_by_step,
        **counts,
    }


if __name__ == "__main__":
    print(json.dumps([run(**{"simulation": {}, **job}) for job in json.loads(sys.argv[1])]))
