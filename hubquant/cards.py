"""Renders a manifest's card, in the wording of its format and method."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from hubquant.records.checksum import file_checksum
from hubquant.records.files import CARD, MANIFEST, PLOT, SIZES_PLOT
from hubquant.records.manifest import Manifest
from hubquant.records.variants import of_other_versions
from hubquant.registry import load_plugins
from hubquant_cards import Sibling, render_card, render_plot, render_shared_card, render_sizes, sizes_in, with_sizes


def card_files(manifest: Manifest) -> dict[str, bytes]:
    wording = load_plugins().formats[manifest.settings["format"]].wording
    if manifest.variant:
        variants = [(_record(each), _method_title(each)) for each in (manifest, *manifest.siblings)]
        return {CARD: render_shared_card(variants, manifest.other_files, of_other_versions(manifest), wording).encode()}
    plot = render_plot(record := _record(manifest))
    card = render_card(record, wording, _method_title(manifest), PLOT if plot else None)
    return {CARD: card.encode()} | ({PLOT: plot.encode()} if plot else {})


def with_card(manifest: Manifest) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest with the record of a new card; and the files of both."""
    cards = card_files(manifest)
    sizes = manifest.files | {name: len(data) for name, data in cards.items()}
    checksums = {name: file_checksum(name, data) for name, data in cards.items()}
    manifest = replace(manifest, files=sizes, card_checksums=checksums)
    return manifest, cards | {MANIFEST: manifest.to_bytes()}


def sizes_files(card: str, here: str, family: Mapping[str, Manifest], collection: str = "") -> dict[str, bytes]:
    """The card with the table of its siblings, and its plot. `family` has each place's manifest, by the link to it.

    A model that has no siblings, and never had, gets neither.
    """
    siblings = [
        Sibling(_record(each), link, link == here)
        for link, latest in family.items()
        for each in latest.variants
        if each.has_weights_of(family[here])
    ]
    if len(siblings) < 2 and not sizes_in(card):
        return {}
    section, plot = render_sizes(siblings, SIZES_PLOT, collection)
    return {CARD: with_sizes(card, section).encode(errors="surrogateescape")} | (
        {SIZES_PLOT: plot.encode()} if plot else {}
    )


def _record(manifest: Manifest) -> dict[str, Any]:
    return asdict(replace(manifest, tensors={}, siblings=[]))


def _method_title(manifest: Manifest) -> str:
    """A folder can be evaluated where the plugin of its method is not installed."""
    settings = manifest.settings
    if not (method := load_plugins().methods.get(settings["method"])):
        return str(settings["method"])
    title = method.with_settings(**{key: settings[key] for key in method.own_settings if key in settings}).title
    return f"{title} ({'; '.join(settings['steps'])})" if "steps" in settings else title
