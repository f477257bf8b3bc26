"""Makes an artifact's small files: the config, the index, the card and its plots. `hubquant_cards` has the wording."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hubquant.checkpoints.container import Shard
from hubquant.formats.format import Format
from hubquant.json_text import dump_object
from hubquant.model.weights import SCORING_HEAD
from hubquant.output.ollama_files import ollama_files
from hubquant.planning.planner import Artifact
from hubquant.records.checksum import file_checksum
from hubquant.records.files import CARD, CONFIG, PLOT, SIZES_PLOT
from hubquant.records.manifest import CompanionRecord, Manifest, shared_card
from hubquant.records.provenance import SourceHashes, computes_the_same
from hubquant.registry import load_plugins
from hubquant_cards import Sibling, render_card, render_plot, render_shared_card, render_sizes, sizes_in, with_sizes


def layout_files(artifact: Artifact, format: Format) -> dict[str, bytes]:
    """Return the config and the index, which tell a loader how to read the shards."""
    if format.container.holds_config:
        return {}
    files = {**format.container.index_files(artifact.shards), CONFIG: dump_object(dict(artifact.config))}
    if format.settings_file:
        files[format.settings_file] = dump_object(artifact.config["quantization_config"])
    return files


def with_files(manifest: Manifest, files: Mapping[str, bytes]) -> tuple[Manifest, dict[str, bytes]]:
    """Record the small files and a new card in the manifest. Return that manifest, and the files with the card."""
    sizes = manifest.shards | {name: len(data) for name, data in files.items()}
    checksums = {name: file_checksum(name, data) for name, data in files.items()}
    manifest, cards = with_card(replace(manifest, files=sizes, file_checksums=checksums))
    return manifest, {**files, **cards}


def companion_record(shard: Shard, checksums: Mapping[str, str], source: SourceHashes) -> CompanionRecord:
    """Return the manifest's record of a companion whose tensors have these checksums."""
    header = file_checksum(shard.file, shard.header)
    return CompanionRecord(
        file=shard.file,
        size=shard.nbytes,
        header_checksum=header,
        tensors=dict(checksums),
        source_weights=source.weights,
    )


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def card_files(manifest: Manifest) -> dict[str, bytes]:
    """Render a manifest's card, with its plot if anything was measured, or with Ollama's files if it needs those."""
    wording = load_plugins().formats[manifest.settings.format].wording
    if manifest.variant:
        variants = _current_first(manifest)
        shared = {"name": manifest.name, "card": shared_card([each.card for each in variants]).to_dict()}
        records = [(_template_data(each) | shared, _method_title(each)) for each in variants]
        card, for_ollama = render_shared_card(records, manifest.other_files, wording)
        ollama = next((each for each in variants if each.variant == for_ollama), None)
        files = ollama_files(next(iter(ollama.shards)), ollama.plan.chat) if ollama and ollama.plan.chat else {}
        return {CARD: card.encode(), **files}
    plot = render_plot(record := _template_data(manifest))
    card = render_card(record, wording, _method_title(manifest), PLOT if plot else None)
    return {CARD: card.encode()} | ({PLOT: plot.encode()} if plot else {})


def with_card(manifest: Manifest) -> tuple[Manifest, dict[str, bytes]]:
    """Render the card and its plot, and return them with a manifest that records them."""
    cards = card_files(manifest)
    sizes = {file: size for file, size in manifest.files.items() if file not in (PLOT, *manifest.card_checksums)}
    sizes |= {file: len(data) for file, data in cards.items()}
    checksums = {file: file_checksum(file, data) for file, data in cards.items()}
    return replace(manifest, files=sizes, card_checksums=checksums), cards


def sizes_files(card: str, here: str, family: Mapping[str, Manifest], collection: str = "") -> dict[str, bytes]:
    """Return the card with the table of its siblings, and the table's plot. Return no files if the table is current.

    `family` maps the link of each folder or repo to its manifest, and `here` is this card's link. A model that never
    had siblings gets no table. The table recommends a size, so it leaves out outdated files.
    """
    own = _current_first(family[here])[0]
    siblings = [
        Sibling(_template_data(each), link, link == here)
        for link, manifest in family.items()
        for each in manifest.variants
        if not each.outdated and computes_the_same(each.provenance, own.provenance)
    ]
    if len(siblings) < 2 and not sizes_in(card):
        return {}
    if not (rendered := render_sizes(siblings, card, SIZES_PLOT, collection)):
        return {}
    section, plot = rendered
    # The card comes last, because a current table is taken to mean that its plot is current too.
    files = {SIZES_PLOT: plot.encode()} if plot else {}
    return files | {CARD: with_sizes(card, section).encode(errors="surrogateescape")}


def _current_first(manifest: Manifest) -> list[Manifest]:
    return sorted(manifest.variants, key=lambda each: each.outdated)


def _template_data(manifest: Manifest) -> dict[str, Any]:
    """Return the manifest as plain data for the card's templates, without the large tables that they do not use."""
    tensors = {name: checksum for name, checksum in manifest.tensors.items() if name == SCORING_HEAD}
    return replace(manifest, tensors=tensors, siblings=[], plan=replace(manifest.plan, modules={})).to_dict()


def _method_title(manifest: Manifest) -> str:
    """Return the method's name for the card. The method's plugin need not be installed."""
    settings = manifest.settings
    if not (method := load_plugins().methods.get(settings.method)):
        return settings.method
    own = {key: value for key, value in settings.to_dict().items() if key in method.own_settings}
    title = method.with_settings(**own).title
    return f"{title} ({'; '.join(settings.steps)})" if settings.steps else title
