"""`--max-kl` without a size: searches for the smallest output whose KL divergence is under the limit."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hubquant import pipeline
from hubquant.calibration.method import AUTO, IMATRIX
from hubquant.errors import InputError, TooLossy
from hubquant.model.entries import DEFAULT_FORMAT
from hubquant.options import Options
from hubquant.output.staging import claim_folder
from hubquant.pipeline.calibrating import SessionPool, allocator_for, costs_by_scheme, measure_before_converting
from hubquant.pipeline.checked_options import (
    check_options,
    format_named,
)
from hubquant.pipeline.evaluator import Traces
from hubquant.pipeline.ladder import convert_missing
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.preparing import output_naming, plan_with
from hubquant.pipeline.recorded_choices import with_recorded_choices
from hubquant.pipeline.reusing import find_finished, refresh_if_changed
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.resources import Resources
from hubquant.planning.planner import make_plan
from hubquant.progress import Progress
from hubquant.records.results import Conversion
from hubquant.registry import load_plugins
from hubquant.text import format_size, parse_size

_TRIALS_FOLDER = ".hubquant-trials"
_MAX_TRIALS = 3
_HEADER_MARGIN = 1024  # In bytes. Headers grow a little with the schemes and the label.
# These three are fractions of `--max-kl`.
_AIM = 0.92  # What a trial aims at.
_SAFE_AIM = 0.75  # What the last trial aims at if none has passed.
_CLOSE_ENOUGH = 0.8  # A trial between this fraction and the limit ends the search.


def convert_smallest(smallest: PlannedConversion, sink: Sink, resources: Resources, progress: Progress) -> Conversion:
    """Convert to the smallest size that measures under `--max-kl`, or refresh what an earlier search has chosen.

    `smallest` is the plan for the `starting_options`.
    """
    (draft,) = with_recorded_choices([(plan_for_max_kl(smallest), sink)], progress)
    smallest = plan_with(smallest, draft.card, draft.chat_template)
    return _refresh_earlier_choice(smallest, sink, resources, progress) or _search(smallest, sink, resources, progress)


def plan_for_max_kl(smallest: PlannedConversion, size: int | None = None) -> PlannedConversion:
    """Return the plan within `size` bytes, with a label such as `kl0.1`. The size defaults to that of `smallest`."""
    assert smallest.evaluation
    limit = f"{smallest.evaluation.max_kl:g}"
    size = size or smallest.plan.artifacts[0].nbytes + _HEADER_MARGIN
    choices = replace(
        smallest.choices, label=f"kl{limit}", size=size, goal=f"--max-kl {limit}", bpw=None, bits=None, named=""
    )
    label = smallest.own_label or choices.label
    naming = output_naming(smallest.source, smallest.card, label)
    with smallest.plugin.blamed():
        plan = make_plan(smallest.inventory, smallest.format, choices, smallest.requested, naming)
    return replace(smallest, choices=choices, plan=plan, naming=naming, variant=label if smallest.variant else "")


def _refresh_earlier_choice(
    smallest: PlannedConversion, sink: Sink, resources: Resources, progress: Progress
) -> Conversion | None:
    """Refresh the output that an earlier search has chosen, if only its small files or its card have changed."""
    draft = plan_for_max_kl(smallest)
    places = find_finished(draft, sink)
    if not (places and (made := places[0].variant_named(draft.variant)) and made.settings.size):
        return None
    chosen = plan_for_max_kl(smallest, parse_size(made.settings.size, "--size"))
    return refresh_if_changed(chosen, sink, resources, progress)


def _search(smallest: PlannedConversion, sink: Sink, resources: Resources, progress: Progress) -> Conversion:
    """Find the smallest output that measures under `--max-kl`, install it in the sink, and publish it if asked.

    The trials stay in a hidden folder until one is chosen.
    """
    draft = plan_for_max_kl(smallest)
    assert smallest.evaluation
    limit = smallest.evaluation.max_kl
    assert limit
    if not draft.method.settings.measure:
        raise InputError("--max-kl has no size to choose, because --set fixes every bit width.")
    sink.check(draft, "cpu", progress)
    targets = pipeline.pushing.open_repos(draft, "cpu", sink.destination, progress) if sink.destination else []

    trials_folder = sink.folder / f"{_TRIALS_FOLDER}-{draft.choices.label}"
    trials = _run_trials(smallest, draft, limit, trials_folder, resources, progress)
    if not (passing_sizes := [size for size, (kl, _) in trials.items() if kl <= limit]):
        kl, nearest = min(trials.values(), key=lambda trial: trial[0])
        raise TooLossy(
            f"No trial measured under --max-kl {limit:g}. The nearest has {kl:.4f} in "
            f"{format_size(nearest.plan.weight_bytes)}, and is kept as {nearest.output}. "
            "Raise the limit, or use --method best."
        )
    _, chosen = trials[min(passing_sizes)]
    with claim_folder(sink.folder, (), progress, spares_calibration=True):
        sink.install_from(chosen.output, progress)
        shutil.rmtree(trials_folder)
    published = pipeline.pushing.publish_converted(targets, sink.folder, progress) if targets else []
    return replace(chosen, output=sink.folder, published=published, reused=False, refreshed=False)


def _run_trials(
    smallest: PlannedConversion,
    draft: PlannedConversion,
    limit: float,
    folder: Path,
    resources: Resources,
    progress: Progress,
) -> dict[int, tuple[float, Conversion]]:
    """Convert and evaluate a few sizes near the limit. Return each trial's KL divergence and result, by its size.

    The measured costs predict the KL divergence up to a factor. Each trial's evaluation corrects that factor.
    """
    assert smallest.evaluation
    request = replace(smallest.evaluation, max_kl=None)  # A trial over the limit is no failure.
    traces: Traces = {}
    costs = costs_by_scheme(*measure_before_converting(draft, SessionPool.with_all_memory(resources, traces, progress)))
    trials: dict[int, tuple[float, Conversion]] = {}
    kl_per_cost = 1.0
    for number in range(1, _MAX_TRIALS + 1):
        is_last_chance = number == _MAX_TRIALS and all(kl > limit for kl, _ in trials.values())
        max_cost = (_SAFE_AIM if is_last_chance else _AIM) * limit / kl_per_cost
        size, cost = allocator_for(draft, costs).size_for_cost(max_cost)
        size = max(size + _HEADER_MARGIN, draft.choices.size or 0)
        if size in trials:
            break
        progress.say(f"Trial {number} of at most {_MAX_TRIALS}: {format_size(size)}")
        planned = replace(plan_for_max_kl(smallest, size), evaluation=request)
        sink = Sink(folder / f"{draft.format.name}-{size}")
        (outcome,) = convert_missing([(planned, sink)], resources, progress, traces)
        if isinstance(outcome, Exception):
            raise outcome
        assert outcome.evaluation
        kl = outcome.evaluation.kl
        trials[size] = kl, outcome
        progress.say(f"Trial {number} has a KL divergence of {kl:.4f}")
        if _CLOSE_ENOUGH * limit <= kl <= limit or not (kl and cost):
            break
        kl_per_cost = kl / cost
    return trials


def starting_options(choices: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Return the options that give the smallest measured plan which the format and the method allow."""
    registry = load_plugins(progress)
    format = format_named(choices["format"] or DEFAULT_FORMAT, registry)
    # All trials must have one method, whatever their bits.
    method = IMATRIX if choices.get("method") in (None, AUTO) else choices["method"]
    start = {"preset": f"{format.supported_bits[0]}bpw", "measure": True, "method": method}
    checked = check_options(cast(Options, choices | start), registry, Progress(), evaluates=True)
    return start | {"preset": f"{format.least_bpw:g}bpw"} if checked.method.rounds_codebooks else start
