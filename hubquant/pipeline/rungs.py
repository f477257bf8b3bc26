"""Plans the rungs of a ladder. A ladder has one rung for each pair of a preset and a format."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from hubquant.checkpoints.adapters.open_adapter import open_with_adapter
from hubquant.errors import HubquantError, InputError
from hubquant.formats.format import Format
from hubquant.options import Location, Options
from hubquant.pipeline.checked_options import check_options, format_named, format_specific_preset
from hubquant.pipeline.evaluation_request import EvaluationRequest
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.preparing import prepare
from hubquant.progress import Progress
from hubquant.records.results import Failure
from hubquant.registry import load_plugins
from hubquant.text import split_list

OneOrMany = str | Sequence[str] | None  # One name, names with commas between them, or a list of names.


@dataclass
class Rungs:
    """The planned rungs of a ladder, and the reason for each rung that could not be planned."""

    plans: list[PlannedConversion] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


def is_ladder(options: Mapping[str, Any]) -> bool:
    """Return whether the options list presets or formats. A list of one, such as `4bit,`, counts too."""
    values = options.get("preset"), options.get("format")
    return any(isinstance(value, list | tuple) or "," in str(value) for value in values)


def rung_failure(preset: str, format: str, error: Exception) -> Failure:
    """Return the record of a rung that failed with this error, without any secret that the error holds."""
    if isinstance(error, HubquantError):
        return Failure(preset, format, str(error), error.exit_status)
    return Failure(preset, format, str(HubquantError(str(error) if isinstance(error, OSError) else repr(error))), 1)


def prepare_ladder(
    location: Location,
    revision: str | None,
    adapter: Location | None,
    options: Mapping[str, Any],
    progress: Progress,
    evaluation: EvaluationRequest | None = None,
) -> Rungs:
    """Plan every rung from one opening of the source. If no rung is possible, raise the first rung's error."""
    registry, rung_options = load_plugins(progress), _options_by_rung(options, progress)
    errors: dict[int, InputError] = {}  # By the rung's number.
    for number, one_rung in enumerate(rung_options):
        try:
            check_options(one_rung, registry, Progress())
        except InputError as error:
            errors[number] = error
    rungs = Rungs()
    if len(errors) < len(rung_options):  # Wrong options alone are refused without opening the source.
        source = open_with_adapter(location, revision, adapter, progress, bool(options.get("no_adapter")))
        for number, one_rung in enumerate(rung_options):
            if number in errors:
                continue
            try:
                planned = prepare(source, None, one_rung, progress, evaluation=evaluation)
                if planned.title in (earlier.title for earlier in rungs.plans):
                    progress.warn(f"{one_rung.get('preset')} gives {planned.title} again, and is left out.")
                else:
                    rungs.plans.append(planned)
            except InputError as error:
                errors[number] = error
    if not rungs.plans:
        raise errors[0]
    for number, reason in sorted(errors.items()):
        one_rung = rung_options[number]
        failure = rung_failure(one_rung.get("preset") or "", one_rung.get("format") or "", reason)
        rungs.failures.append(failure)
        progress.warn(f"{failure.title} failed: {reason}")
    return rungs


def _options_by_rung(options: Mapping[str, Any], progress: Progress) -> list[Options]:
    """Return the options of each rung. A word that names no preset or format is refused at once.

    A format-specific preset, such as `Q4_K_M`, is paired only with the listed formats that have it. Such a format gets
    a general preset, such as `4bit`, only if none of the other listed formats takes that.
    """
    registry, rung_options = load_plugins(progress), []
    formats = [format_named(name, registry) for name in split_list(options.get("format"))]
    presets = {word: format_specific_preset(word, registry) for word in split_list(options.get("preset"))}
    for key, listed in (("preset", presets), ("format", formats)):
        if options.get(key) is not None and not listed:
            raise InputError(f"--{key} lists nothing. Name one, or several with commas between them.")
    if options.get("label") is not None and len(presets) > 1:
        raise InputError("--label names one mix, and --preset lists several. Convert that mix in a run of its own.")
    without_own = [format for format in formats if format.presets.keys().isdisjoint(presets.values())]

    def takes(format: Format, word: str | None) -> bool:
        with suppress(InputError):
            return bool(check_options({"preset": word, "format": format.name}, registry, Progress()))
        return False

    rung_formats: Sequence[Format | None] = formats
    for format in rung_formats or [None]:
        for word, specific in presets.items() or [(None, "")]:
            if format and specific not in format.presets and any(specific in other.presets for other in formats):
                progress.say(f"The {format.name} format has no {word}, so that pair is left out")
            elif format and format not in without_own and not specific and any(takes(f, word) for f in without_own):
                progress.say(f"The {format.name} format has presets of its own in the list, so it gets no {word}")
            else:
                rung_options.append(cast(Options, {**options, "preset": word, "format": format and format.name}))
    return rung_options
