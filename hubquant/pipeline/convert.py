"""The `convert` command: it plans one conversion, a ladder or a search for a size, and chooses where each goes."""

import time
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast, overload

from hubquant import pipeline
from hubquant.calibration.method import AUTO, IMATRIX
from hubquant.errors import InputError, TooLossy
from hubquant.model.entries import DEFAULT_FORMAT
from hubquant.options import ConvertOptions, Location, Options, document_options
from hubquant.pipeline.checked_options import check_options, format_named, has_size_option
from hubquant.pipeline.entry_point import entry_point
from hubquant.pipeline.evaluator import requested_evaluation
from hubquant.pipeline.execute import execute
from hubquant.pipeline.inheriting import with_choices_on_record
from hubquant.pipeline.ladder import convert_missing, link_and_notify, plan_for_max_kl, refresh_chosen, search_smallest
from hubquant.pipeline.preparing import (
    OneOrMany,
    Rungs,
    describe_failure,
    is_ladder,
    plan_with,
    prepare,
    prepare_ladder,
)
from hubquant.pipeline.reusing import refresh_if_changed
from hubquant.pipeline.sinks import HubSink, Sink
from hubquant.pipeline.writing.resources import Resources
from hubquant.progress import Progress
from hubquant.records.results import Conversion, Ladder
from hubquant.registry import load_plugins

if TYPE_CHECKING:
    from hubquant.output.publishing.targets import Destination


@overload
def convert(
    source: Location, *, preset: str | None = None, format: str | None = None, **options: Unpack[ConvertOptions]
) -> Conversion: ...
@overload
def convert(
    source: Location, *, preset: OneOrMany = None, format: OneOrMany = None, **options: Unpack[ConvertOptions]
) -> Ladder: ...
@entry_point
@document_options
def convert(
    source: Location, *, preset: OneOrMany = None, format: OneOrMany = None, **options: Unpack[ConvertOptions]
) -> Conversion | Ladder:
    """Quantize a model, verify the result, write its card and, with `push`, publish it. A stopped run is resumed.

    With several presets or formats, convert the sizes that are not finished yet, and return a `Ladder`. A copy
    whose template, tokenizer settings, licence or card has changed is refreshed, and keeps its weights.
    """
    started = time.monotonic()
    choices: dict[str, Any] = {"preset": preset, "format": format, **options}
    revision, adapter, output = (choices.pop(key, None) for key in ("revision", "adapter", "output"))
    push, repo, private = (choices.pop(key, None) for key in ("push", "repo", "private"))
    force, progress = bool(choices.pop("force", None)), choices.pop("progress")
    resources = _pop_resources(choices)
    if not push and (repo is not None or private is not None):
        raise InputError("--repo, --private and --public apply to a push. Add --push, or leave them out.")
    if resources.stream and Path(source).is_dir() and adapter is None:
        progress.warn("--stream has no effect: the source is a folder.")
    evaluation = requested_evaluation(choices.pop("eval", None), choices.pop("max_kl", None), choices, bool(push))
    is_search = bool(evaluation and evaluation.max_kl and not has_size_option(choices) and not choices.get("recipe"))

    if is_ladder(choices):
        if is_search:
            raise InputError("--max-kl without --preset finds the size for one format. Give one format, or presets.")
        rungs = prepare_ladder(source, revision, adapter, choices, progress, evaluation)
        destination = pipeline.pushing.destination_from_flags(repo, private, force) if push else None
        ladder = _convert_ladder(rungs, Path(output or "").expanduser(), destination, force, resources, progress)
        return replace(ladder, seconds=time.monotonic() - started)

    if is_search:
        choices |= _start_of_search(choices, progress)
    planned = prepare(source, revision, cast(Options, choices), progress, adapter, evaluation)
    name = (plan_for_max_kl(planned) if is_search else planned).report.name
    folder = Path(name if output is None else output).expanduser()
    destination = pipeline.pushing.destination_from_flags(repo, private, force) if push else None
    if is_search:
        sink = Sink(folder, destination, force)
        (draft,) = with_choices_on_record([(plan_for_max_kl(planned), sink)], progress)
        planned = plan_with(planned, draft.card, draft.chat_template)
        result = refresh_chosen(planned, sink, resources, progress) or search_smallest(
            planned, sink, resources, progress
        )
    else:
        sink = _choose_sink(folder, destination, force, resources)
        (planned,) = with_choices_on_record([(planned, sink)], progress)
        refreshed = refresh_if_changed(planned, sink, resources, progress)
        (outcome,) = [refreshed] if refreshed else execute([(planned, sink)], resources, progress)
        if isinstance(outcome, Exception):
            raise outcome
        result = outcome
    result = replace(result, seconds=time.monotonic() - started)
    link_and_notify(planned.model_name, [result], progress, is_ladder=False)
    return result


def _start_of_search(choices: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Return the options that give the smallest measured plan which the format and the method allow."""
    registry = load_plugins(progress)
    format = format_named(choices["format"] or DEFAULT_FORMAT, registry)
    # All trials must have one method, whatever their bits.
    method = IMATRIX if choices.get("method") in (None, AUTO) else choices["method"]
    start = {"preset": f"{format.supported_bits[0]}bpw", "measure": True, "method": method}
    checked = check_options(cast(Options, choices | start), registry, Progress(), evaluates=True)
    return start | {"preset": f"{format.least_bpw:g}bpw"} if checked.method.rounds_codebooks else start


def _pop_resources(options: dict[str, Any]) -> Resources:
    """Remove the options that are fields of `Resources`, and return them as a `Resources`."""
    values = {field.name: options.pop(field.name, None) for field in fields(Resources)}
    return Resources(**{name: value for name, value in values.items() if value is not None})


def _choose_sink(folder: Path, destination: "Destination | None", force: bool, resources: Resources) -> Sink:
    """Relay the shards of a push under `--max-disk` or `--ray`."""
    if destination and (resources.max_disk is not None or resources.ray is not None):
        return HubSink(folder, destination, force)
    return Sink(folder, destination, force)


def _convert_ladder(
    rungs: Rungs, parent: Path, destination: "Destination | None", force: bool, resources: Resources, progress: Progress
) -> Ladder:
    """Convert each rung into its own folder under `parent`. If no rung succeeds, raise the first error."""
    conversions = []
    for planned in rungs.plans:
        name, rung_destination = planned.report.name, destination
        if destination and destination.repo and not destination.repo.endswith("/"):
            rung_destination = replace(destination, repo=destination.repo + name.removeprefix(planned.model_name))
        conversions.append((planned, _choose_sink(parent / name, rung_destination, force, resources)))
    plans = with_choices_on_record(conversions, progress)
    conversions = [(planned, sink) for planned, (_, sink) in zip(plans, conversions, strict=True)]
    outcomes = convert_missing(conversions, resources, progress, {})

    results, failures = [outcome for outcome in outcomes if isinstance(outcome, Conversion)], list(rungs.failures)
    for planned, outcome in zip(rungs.plans, outcomes, strict=True):
        if isinstance(outcome, Exception):
            if not results and not isinstance(outcome, TooLossy):
                raise outcome
            failures.append(describe_failure(planned.choices.label, planned.format.name, outcome))
    collections = link_and_notify(rungs.plans[0].model_name, results, progress, is_ladder=True)
    return Ladder(results, failures, 0.0, collections)
