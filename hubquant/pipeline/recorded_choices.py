"""Gives a conversion the choices that a model's earlier copies have on record, unless the options override them.

A GGUF header holds the chat template and the licence. So this step comes before anything is written or compared.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from glob import escape
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from hubquant import pipeline
from hubquant.checkpoints.chat_templates import OF_THE_SOURCE
from hubquant.errors import InputError
from hubquant.output.reconciling.contents import folder_contents
from hubquant.output.reconciling.variants import has_later_template, has_unknown_template, inherited_card
from hubquant.pipeline.planned import PlannedConversion, model_name
from hubquant.pipeline.preparing import plan_with
from hubquant.pipeline.sinks import Sink
from hubquant.progress import Progress
from hubquant.records.manifest import Manifest, recorded_template
from hubquant.records.provenance import is_same_model

_Place = Path | str  # A folder, or a repo's id.


class _Record(NamedTuple):
    """A chat template, and the place that has it on record."""

    template: str
    place: _Place


def with_recorded_choices(
    conversions: Sequence[tuple[PlannedConversion, Sink]], progress: Progress
) -> list[PlannedConversion]:
    """Return each plan with the chat template on record and, in a shared folder or repo, the choices for its card.

    A conversion takes the template of its own folder or repo, whichever is later. If it has neither yet, it takes that
    of the ladder's other rungs, or else of the model's other sizes beside its folder or its repo.
    """
    source = conversions[0][0].report.source
    own_places = [_own_places(planned, sink) for planned, sink in conversions]

    @cache
    def variants_at(place: _Place) -> list[Manifest]:
        with suppress(InputError, OSError):  # If the place is written to, a later step reports the fault.
            manifest = (
                folder_contents(place).manifest if isinstance(place, Path) else pipeline.pushing.manifest_of(place)
            )
            return manifest.variants if manifest and is_same_model(manifest.source, source) else []
        return []

    @cache
    def other_sizes(start: _Place) -> list[_Place]:
        """List the places that are named as `start` and a size. A copy with another `--name` has its own template."""
        places = (place for place in _places_beginning_with(start) if variants_at(place))
        return [p for p in places if str(p).lower() == f"{start}{_size_and_format(variants_at(p)[0])}".lower()]

    def records_at(places: Iterable[_Place]) -> list[_Record]:
        found = ((recorded_template(variants_at(place)), place) for place in places)
        return [_Record(template, place) for template, place in found if template is not None]

    def record_for(planned: PlannedConversion, places: Sequence[_Place]) -> _Record | None:
        if any(map(variants_at, places)):
            in_folder, in_repo = variants_at(places[0]), variants_at(places[-1])
            own = records_at(places[-1:] if has_later_template(in_repo, in_folder) else places)
            if has_unknown_template(in_repo, in_folder):  # Nothing tells which of two templates is the later one.
                return _sole_record(own)
            for other in (each for each in own if each.template != own[0].template):
                progress.warn(f"{other.place} has another chat template on record, which this push replaces.")
            return next(iter(own), None)
        ending = planned.report.name.removeprefix(planned.model_name)  # The preset and the format.
        starts = (type(place)(f"{str(place).removesuffix(ending)}-") for place in places if str(place).endswith(ending))
        of_rungs = [record for rung in own_places for record in records_at(rung)[:1]]
        nearest = next(filter(None, chain([of_rungs], (records_at(other_sizes(start)) for start in starts))), None)
        return _sole_record(nearest) if nearest else None

    plans, announced = [], {""}
    for (planned, sink), places in zip(conversions, own_places, strict=True):
        card, template = planned.card, planned.chat_template
        for place in places if planned.variant and not sink.force else ():
            card = inherited_card(card, variants_at(place))
        if template is None and (record := record_for(planned, places)):
            template = record.template
            if template not in announced:
                announced.add(template)
                progress.say(
                    f"Using the chat template that {record.place} has on record. For the source's own, give "
                    f"--chat-template {OF_THE_SOURCE}"
                )
        plans.append(plan_with(planned, card, template))
    return plans


def _own_places(planned: PlannedConversion, sink: Sink) -> list[_Place]:
    with suppress(InputError):  # A later step reports a bad name or token.
        if sink.destination:
            return [sink.folder, sink.destination.repo_for(planned.report.name)]
    return [sink.folder]


def _size_and_format(made: Manifest) -> str:
    """Return what follows the model's name in a copy's usual name, such as `4bit-mlx`."""
    return made.name.removeprefix(f"{made.card.name or model_name(made.source)}-")


def _places_beginning_with(start: _Place) -> Sequence[_Place]:
    """List the folders, or else the repos, whose paths begin with `start`."""
    if isinstance(start, str):
        return pipeline.pushing.repos_beginning_with(start)
    return sorted(start.parent.glob(f"{escape(start.name)}*"))


def _sole_record(records: Sequence[_Record]) -> _Record:
    """Return the template that these records agree on. Refuse to choose between different ones."""
    if other := next((each for each in records if each.template != records[0].template), None):
        raise InputError(
            f"{records[0].place} and {other.place} have different chat templates on record. Choose one with "
            f"--chat-template FILE, which may be a copy's hubquant.json, or give --chat-template {OF_THE_SOURCE}."
        )
    return records[0]
