"""The `convert` command: it plans one conversion, a ladder or a search for a size, and chooses where each goes."""

import time
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Unpack, cast, overload

from hubquant import pipeline
from hubquant.errors import InputError
from hubquant.options import ConvertOptions, Location, Options, document_options
from hubquant.pipeline.checked_options import has_size_option
from hubquant.pipeline.commands.entry_point import entry_point
from hubquant.pipeline.evaluation_request import requested_evaluation
from hubquant.pipeline.execute import execute
from hubquant.pipeline.ladder import convert_ladder, link_and_notify
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.preparing import prepare
from hubquant.pipeline.recorded_choices import with_recorded_choices
from hubquant.pipeline.reusing import refresh_if_changed
from hubquant.pipeline.rungs import OneOrMany, is_ladder, prepare_ladder
from hubquant.pipeline.sinks import Sink, choose_sink
from hubquant.pipeline.size_search import convert_smallest, plan_for_max_kl, starting_options
from hubquant.pipeline.writing.resources import Resources
from hubquant.progress import Progress
from hubquant.records.results import Conversion, Ladder
from hubquant.text import expand_home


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
        ladder = convert_ladder(rungs, expand_home(output or ""), destination, force, resources, progress)
        return replace(ladder, seconds=time.monotonic() - started)

    if is_search:
        choices |= starting_options(choices, progress)
    planned = prepare(source, revision, cast(Options, choices), progress, adapter, evaluation)
    name = (plan_for_max_kl(planned) if is_search else planned).report.name
    folder = expand_home(name if output is None else output)
    destination = pipeline.pushing.destination_from_flags(repo, private, force) if push else None
    if is_search:
        result = convert_smallest(planned, Sink(folder, destination, force), resources, progress)
    else:
        result = _convert_one(planned, choose_sink(folder, destination, force, resources), resources, progress)
    result = replace(result, seconds=time.monotonic() - started)
    link_and_notify(planned.model_name, [result], progress, is_ladder=False)
    return result


def _convert_one(planned: PlannedConversion, sink: Sink, resources: Resources, progress: Progress) -> Conversion:
    """Convert one plan, unless the sink has a copy that only needs to be refreshed."""
    (planned,) = with_recorded_choices([(planned, sink)], progress)
    if refreshed := refresh_if_changed(planned, sink, resources, progress):
        return refreshed
    (outcome,) = execute([(planned, sink)], resources, progress)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _pop_resources(options: dict[str, Any]) -> Resources:
    """Remove the options that are fields of `Resources`, and return them as a `Resources`."""
    values = {field.name: options.pop(field.name, None) for field in fields(Resources)}
    return Resources(**{name: value for name, value in values.items() if value is not None})
