"""Records what an output was made from. `diff` compares two such records without reading any file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import xxhash
from msgspec import Struct

from hubquant.records.files import CARD, CONFIG, is_read_by_runtimes, is_vocabulary
from hubquant.records.results import Origin
from hubquant.text import abbreviate


class SourceHashes(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Hashes of a source's content. A hash that is empty is unknown."""

    weights: str = ""  # Of every byte of the weight files and of the adapter.
    files: dict[str, str] = {}  # Of config.json and of each side file, by name.
    weight_config: str = ""  # Of the keys of config.json that may affect how a weight is read or rounded.
    run_config: str = ""  # Of the keys that change what the same weights compute, such as RoPE's.
    # The Hub and a folder hash files differently. The last two hashes recognise a source in either place.
    runtime_files: str = ""  # Of config.json and the side files that a runtime reads, together.
    rows: dict[str, str] = {}  # Of the first row of some weights, by weight id.


@dataclass(frozen=True)
class Provenance:
    """What an output was made from, or would be made from now.

    `settings` has each setting that affects the weights, by name. `card` has the choices for the card. A wanted output
    `is_calibrated` only if the user asks for that, so a new vocabulary only refreshes a copy for the default method.
    """

    source: Origin
    hashes: SourceHashes
    settings: Mapping[str, object]
    card: object
    is_calibrated: bool = False
    embeds_files: bool = False  # Whether the weight files hold the config and the tokenizer, as in GGUF.
    is_mirrored: bool = False  # Whether `settings` and `card` are as a mirror's config gives them.
    stores_input_scales: bool = False  # Whether the weight files hold scales that were measured on activations.
    chat_template: str = ""  # The template that takes the place of the source's, if any.


class Work(IntEnum):
    """What an output needs. A refresh rewrites the small files and a GGUF file's header, and keeps every tensor."""

    KEEP = 0
    REFRESH = 1
    CONVERT = 2


class Change(NamedTuple):
    """The work that an output needs, and a sentence that says why."""

    work: Work
    reason: str = ""


def diff(old: Provenance, new: Provenance) -> Change:
    """Say what has changed since an output was made from `old`, and how much work would bring it up to `new`."""
    if not is_same_model(old.source, new.source):
        return Change(Work.CONVERT, "The source is another model.")
    if _weights_differ(old, new):
        return Change(Work.CONVERT, "The source's weights changed.")
    if settings := differing_keys(old.settings, new.settings):
        return Change(Work.CONVERT, f"Settings changed: {abbreviate(settings)}.")

    files = changed_files(old, new)
    is_calibrated = old.is_calibrated and new.is_calibrated
    if CONFIG in files and old.hashes.weight_config != new.hashes.weight_config:
        return Change(Work.CONVERT, f"The source's {CONFIG} changed in a way that may alter values.")
    # GGUF orders the rows of some matrices by RoPE's settings. Stale activation scales would clip the new activations.
    depends_on_run_config = is_calibrated or old.embeds_files or old.stores_input_scales
    if CONFIG in files and old.hashes.run_config != new.hashes.run_config and depends_on_run_config:
        return Change(Work.CONVERT, f"The source's {CONFIG} changed what the model computes.")
    if is_calibrated and (vocabularies := [file for file in files if is_vocabulary(file)]):
        return Change(Work.CONVERT, f"The source changed {abbreviate(vocabularies)}, which calibration reads.")

    if old.chat_template != new.chat_template:
        return Change(Work.REFRESH, "The chat template changed.")
    if _card_facts(old.source) != _card_facts(new.source):
        files.append(f"the metadata in {CARD}")
    if files:
        return Change(Work.REFRESH, f"The source changed {abbreviate(files)}.")
    if old.card != new.card:
        return Change(Work.REFRESH, "The choices for the card changed.")
    return Change(Work.KEEP)


def changed_files(old: Provenance, new: Provenance) -> list[str]:
    """List the source's small files that have changed."""
    files = differing_keys(old.hashes.files, new.hashes.files)
    if old.hashes.runtime_files and old.hashes.runtime_files == new.hashes.runtime_files:
        return [file for file in files if not _is_needed_to_run(file)]
    return files


def runs_with_other_files(old: Provenance, new: Provenance) -> bool:
    """Whether the config, the tokenizer, a chat template or another file that a runtime reads has changed."""
    return old.chat_template != new.chat_template or any(map(_is_needed_to_run, changed_files(old, new)))


def source_change(old: Provenance, new: Provenance) -> Work:
    """Return the work that changes to the source call for. The user's settings and choices do not count."""
    return diff(old, replace(old, source=new.source, hashes=new.hashes)).work


def is_outdated_by(old: Provenance, new: Provenance) -> bool:
    """Whether the source or the chat template has changed so that `old`'s weight files must be written again."""
    return source_change(old, new) is Work.CONVERT or (old.embeds_files and runs_with_other_files(old, new))


def computes_the_same(one: Provenance, other: Provenance) -> bool:
    """Whether both sources have the same weights and run them alike, so that their copies' evaluations compare."""
    is_same = is_same_model(one.source, other.source) and not _weights_differ(one, other)
    return is_same and one.hashes.run_config == other.hashes.run_config


def is_same_model(one: Origin, other: Origin) -> bool:
    """Whether both origins name one model, in any version. A copy may replace only copies of the same model."""
    first, second = ([(part.title.lower(), part.fingerprint) for part in each.parts] for each in (one, other))
    return first == second


def is_same_commit(one: Origin, other: Origin) -> bool:
    """Whether both are the same commits of Hub repos."""
    commits = [part.commit for part in one.parts]
    return all(commits) and commits == [part.commit for part in other.parts]


def differing_keys(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return sorted(key for key in {*old, *new} if old.get(key) != new.get(key))


def side_files_hash(checksums: Mapping[str, str]) -> str:
    """Hash the checksums of the side files that a runtime reads."""
    return hash_values(*sorted((file, value) for file, value in checksums.items() if is_read_by_runtimes(file)))


def hash_values(*values: object) -> str:
    """Hash the values by their `repr`. Manifests store these hashes, so the method must never change."""
    return xxhash.xxh3_64_hexdigest(repr(values).encode())


def _is_needed_to_run(file: str) -> bool:
    return file == CONFIG or is_read_by_runtimes(file)


def _card_facts(origin: Origin) -> object:
    """Return the metadata of the source's card. Gating counts only for a local source, as each push asks the Hub."""
    return [(part.metadata, part.card_fault, not part.repo and part.restricted) for part in origin.parts]


def _weights_differ(old: Provenance, new: Provenance) -> bool:
    """Compare the hashes of all weights, or the sampled rows where one side has no such hash."""
    if old.hashes.weights and new.hashes.weights:
        return old.hashes.weights != new.hashes.weights
    return any(new.hashes.rows.get(id, row) != row for id, row in old.hashes.rows.items())
