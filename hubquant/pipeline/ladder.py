"""Several conversions of one source: the rungs of a ladder, and the trials of the search that `--max-kl` starts.

A ladder has one rung for each pair of a preset and a format. `preparing.prepare_ladder` plans the rungs, and
`reusing.reuse_finished` decides whether a rung from an earlier run is kept.
"""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hubquant import pipeline
from hubquant.errors import HubquantError, InputError, TooLossy
from hubquant.output.folder_tables import link_folders
from hubquant.output.staging import claim_folder
from hubquant.pipeline.calibrating import SessionPool, costs_by_scheme, measure_before_converting
from hubquant.pipeline.evaluator import Traces
from hubquant.pipeline.execute import execute
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.preparing import plan_within_size
from hubquant.pipeline.reusing import find_finished, refresh_if_changed, reuse_finished
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.resources import Resources
from hubquant.planning.allocation import size_for_cost
from hubquant.progress import Progress
from hubquant.records.results import Conversion
from hubquant.registry import after_conversion
from hubquant.text import format_size, parse_size

_TRIALS_FOLDER = ".hubquant-trials"
_MAX_TRIALS = 3
_HEADER_MARGIN = 1024  # In bytes. Headers grow a little with the schemes and the label.
# These three are fractions of `--max-kl`.
_AIM = 0.92  # What a trial aims at.
_SAFE_AIM = 0.75  # What the last trial aims at if none has passed.
_CLOSE_ENOUGH = 0.8  # A trial between this fraction and the limit ends the search.


def convert_missing(
    conversions: Sequence[tuple[PlannedConversion, Sink]], resources: Resources, progress: Progress, traces: Traces
) -> list[Conversion | Exception]:
    """Keep the rungs that an earlier run finished, and `execute` the others. Return each one's result or error."""
    sessions = SessionPool.with_all_memory(resources, traces, progress)
    outcomes: dict[int, Conversion | Exception] = {}
    for number, (planned, sink) in enumerate(conversions):
        try:
            coming = [later.variant for later, _ in conversions[number + 1 :]]
            if earlier_result := reuse_finished(planned, sink, sessions, progress, coming):
                outcomes[number] = earlier_result
        except Exception as error:
            progress.warn(f"{planned.title}: {error}")
            outcomes[number] = error
    if missing := [number for number in range(len(conversions)) if number not in outcomes]:
        try:
            new_outcomes = execute([conversions[number] for number in missing], resources, progress, traces=traces)
            outcomes |= dict(zip(missing, new_outcomes, strict=True))
        except HubquantError as error:
            outcomes |= dict.fromkeys(missing, error)
    return [outcomes[number] for number in range(len(conversions))]


def link_siblings(
    model: str, folders: Sequence[Path], repos: Sequence[str], progress: Progress, is_ladder: bool
) -> list[str]:
    """Update the table of sizes on the cards of these folders and repos. Return the URLs of the Hub's collections.

    `repos` has each conversion's main repo. A single conversion only joins siblings that a ladder has linked before.
    """
    if folders:
        link_folders(folders, is_ladder)
    return pipeline.pushing.link_repos(model, repos, progress, is_ladder) if repos else []


def link_and_notify(model: str, results: Sequence[Conversion], progress: Progress, is_ladder: bool) -> list[str]:
    """Link the results' cards, and tell the plugins of each new result. Return the URLs of the Hub's collections."""
    folders = [result.output for result in results if result.kept]
    # A drafter that was converted alone has no `run_memory`, and belongs in no table of sizes.
    repos = [result.published[-1].repo for result in results if result.published and result.plan.run_memory]
    collections = link_siblings(model, folders, repos, progress, is_ladder)
    for result in results:
        if not result.reused:
            after_conversion(result, progress)
    return collections


def plan_for_max_kl(smallest: PlannedConversion, size: int | None = None) -> PlannedConversion:
    """Return the plan within `size` bytes, with a label such as `kl0.1`. The size defaults to that of `smallest`."""
    assert smallest.evaluation
    limit = f"{smallest.evaluation.max_kl:g}"
    size = size or smallest.plan.artifacts[0].nbytes + _HEADER_MARGIN
    return plan_within_size(smallest, size, f"kl{limit}", f"--max-kl {limit}")


def search_smallest(smallest: PlannedConversion, sink: Sink, resources: Resources, progress: Progress) -> Conversion:
    """Find the smallest output that measures under `--max-kl`, install it in the sink, and publish it if asked.

    `smallest` is the plan with the format's fewest bits. The trials stay in a hidden folder until one is chosen.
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


def refresh_chosen(
    smallest: PlannedConversion, sink: Sink, resources: Resources, progress: Progress
) -> Conversion | None:
    """Refresh the output that an earlier search has chosen, if only small things have changed since."""
    draft = plan_for_max_kl(smallest)
    places = find_finished(draft, sink)
    if not (places and (made := places[0].variant_named(draft.variant)) and made.settings.size):
        return None
    return refresh_if_changed(
        plan_for_max_kl(smallest, parse_size(made.settings.size, "--size")), sink, resources, progress
    )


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
        size, cost = size_for_cost(
            draft.inventory, draft.format, draft.choices, draft.requested, draft.plan, costs, max_cost
        )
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
