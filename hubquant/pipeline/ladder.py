"""Converts the rungs of a ladder, and links their cards to each other.

`rungs.py` plans the rungs, and `reusing.py` decides whether a rung from an earlier run is kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hubquant import pipeline
from hubquant.errors import HubquantError, TooLossy
from hubquant.output.folder_tables import link_folders
from hubquant.pipeline.calibrating import SessionPool
from hubquant.pipeline.evaluator import Traces
from hubquant.pipeline.execute import execute
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.recorded_choices import with_recorded_choices
from hubquant.pipeline.reusing import reuse_finished
from hubquant.pipeline.rungs import Rungs, rung_failure
from hubquant.pipeline.sinks import Sink, choose_sink
from hubquant.pipeline.writing.resources import Resources
from hubquant.progress import Progress
from hubquant.records.results import Conversion, Ladder
from hubquant.registry import after_conversion

if TYPE_CHECKING:
    from hubquant.output.publishing.targets import Destination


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


def convert_ladder(
    rungs: Rungs, parent: Path, destination: "Destination | None", force: bool, resources: Resources, progress: Progress
) -> Ladder:
    """Convert each rung into its own folder under `parent`. If no rung succeeds, raise the first error."""
    conversions = []
    for planned in rungs.plans:
        name, rung_destination = planned.report.name, destination
        if destination and destination.repo and not destination.repo.endswith("/"):
            rung_destination = replace(destination, repo=destination.repo + name.removeprefix(planned.model_name))
        conversions.append((planned, choose_sink(parent / name, rung_destination, force, resources)))
    plans = with_recorded_choices(conversions, progress)
    conversions = [(planned, sink) for planned, (_, sink) in zip(plans, conversions, strict=True)]
    outcomes = convert_missing(conversions, resources, progress, {})

    results, failures = [outcome for outcome in outcomes if isinstance(outcome, Conversion)], list(rungs.failures)
    for planned, outcome in zip(rungs.plans, outcomes, strict=True):
        if isinstance(outcome, Exception):
            if not results and not isinstance(outcome, TooLossy):
                raise outcome
            failures.append(rung_failure(planned.choices.label, planned.format.name, outcome))
    collections = link_and_notify(rungs.plans[0].model_name, results, progress, is_ladder=True)
    return Ladder(results, failures, 0.0, collections)
