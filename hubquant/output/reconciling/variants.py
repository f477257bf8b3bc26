"""Builds the manifest of a folder or a repo that several variants share, and marks the outdated variants."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from hubquant.output.reconciling.contents import Contents
from hubquant.records.files import IMATRIX_FILE, is_gguf, is_set_aside
from hubquant.records.manifest import CardChoices, Manifest, recorded_template, shared_card
from hubquant.records.provenance import hash_values, is_outdated_by
from hubquant.records.results import Origin
from hubquant.text import abbreviate


def shared_manifest(
    new: Manifest, staying: Sequence[Manifest], existing: Contents, current: Manifest | None
) -> Manifest:
    """Return the manifest of a folder or a repo that holds `new` and the `staying` variants.

    The shared small files come from `new`. `current` is a variant that was made from the newest version of the source.
    """
    previous = existing.variant_named(new.variant)
    own, *others = (_marked_if_outdated(each, current) if current else each for each in (new, *staying))
    # Evaluating a variant or pushing it again does not make it the latest variant.
    is_new = not previous or (previous.tensors, previous.card) != (own.tensors, own.card)
    was_latest = existing.manifest and existing.manifest.variant
    latest = own if is_new and not own.outdated else next((e for e in others if e.variant == was_latest), own)
    foreign = foreign_files(sorted(existing.files), [new, *staying, *filter(None, [previous]), *existing.interrupted])
    shared = replace(new, other_files={file: existing.files[file] for file in foreign})
    return shared.with_variants(latest, (each for each in (own, *others) if each is not latest))


def with_earlier_imatrix(new: Manifest, staying: Sequence[Manifest], existing: Contents) -> Manifest:
    """Return the manifest of a variant that brings no importance matrix, with the existing matrix if there is one.

    That matrix stays as long as some calibrated variant does. Only a calibration can make a matrix again, so a lost or
    damaged one is just dropped from the manifest.
    """
    old, new = existing.manifest, new.without_file(IMATRIX_FILE)
    is_there = old and IMATRIX_FILE in old.file_checksums and IMATRIX_FILE in existing.files
    if not (old and is_there and any(each.is_calibrated for each in (new, *staying))):
        return new
    if existing.seems_damaged(IMATRIX_FILE, old):
        return new
    sizes, checksums = ({IMATRIX_FILE: old.files[IMATRIX_FILE]}, {IMATRIX_FILE: old.file_checksums[IMATRIX_FILE]})
    return replace(new, files=new.files | sizes, file_checksums=new.file_checksums | checksums)


def inherited_card(choices: CardChoices, existing: Iterable[Manifest]) -> CardChoices:
    """Return the choices for a shared card. Missing choices, except the name, come from the existing variants."""
    return replace(shared_card([choices, *(each.card for each in existing)]), name=choices.name)


def templates_so_far(variants: Sequence[Manifest]) -> set[str]:
    """Return the hash of each `--chat-template` that a folder or a repo with these variants has or has had."""
    given = {hash_values(each.chat_template) for each in variants if each.chat_template is not None}
    return given.union(*(each.earlier_templates for each in variants))


def has_later_template(repo: Sequence[Manifest], folder: Sequence[Manifest]) -> bool:
    """Whether the repo has been given a `--chat-template` since it had the folder's template."""
    theirs, ours = recorded_template(repo), recorded_template(folder)
    return bool(theirs) if ours is None else ours != theirs and hash_values(ours) in templates_so_far(repo)


def has_unknown_template(repo: Sequence[Manifest], folder: Sequence[Manifest]) -> bool:
    """Whether the repo has a `--chat-template` that the folder has never had, which may thus be the later one."""
    theirs = recorded_template(repo)
    return bool(theirs) and hash_values(theirs) not in templates_so_far(folder)


def current_variant(variants: Iterable[Manifest]) -> Manifest | None:
    """Return the first variant that is not outdated."""
    return next((each for each in variants if not each.outdated), None)


def _marked_if_outdated(variant: Manifest, current: Manifest) -> Manifest:
    """Mark the variant as outdated if the source has changed. Copy the source's card metadata from `current`."""
    is_outdated = is_outdated_by(variant.provenance, current.provenance)
    hashes = variant.source_hashes
    if not is_outdated and current.source_hashes.weight_config:  # A version 1 manifest may hash files differently.
        hashes = replace(hashes, files=current.source_hashes.files, weight_config=current.source_hashes.weight_config)
    source = _with_card_of(variant.source, current.source)
    return replace(variant, outdated=is_outdated, source=source, source_hashes=hashes)


def _with_card_of(origin: Origin, current: Origin) -> Origin:
    """Return the origin with the facts that the current source's card states, such as its licence."""
    adapter = origin.adapter and current.adapter and _with_card_of(origin.adapter, current.adapter)
    return dataclasses.replace(
        origin, metadata=current.metadata, restricted=current.restricted, card_fault=current.card_fault, adapter=adapter
    )


def is_present(variant: Manifest, existing: Contents) -> bool:
    """Whether at least one of the variant's weight files still exists, and every existing one seems intact."""
    found = [file for file in variant.shards if file in existing.files]
    return bool(found) and all(existing.seems_intact(file, variant) for file in found)


def foreign_files(files: Iterable[str], ours: Collection[Manifest]) -> list[str]:
    """List the GGUF files that none of these manifests lists."""
    known = {file for each in ours for file in (*each.shards, *each.companion_files)}
    return [file for file in files if is_gguf(file) and file not in known and not is_set_aside(file)]


def label_advice(old: Manifest, changed_settings: Collection[str]) -> str:
    """Return a sentence to follow the warning that `--set` replaces a variant, or "" for any other change."""
    return " To keep both, name the new mix with --label." if old.variant and "set" in changed_settings else ""


def outdated_notes(manifest: Manifest, place: str, coming: Collection[str]) -> list[str]:
    """Return a warning about the outdated variants, apart from those `coming` later in this run."""
    if not (outdated := [each.variant for each in manifest.variants if each.outdated and each.variant not in coming]):
        return []
    return [
        f"The card of {place} marks {abbreviate(outdated, 8)} as outdated, because the source or its chat template has "
        "changed. Repeat the command that made each such preset, or delete its files. If only the template has "
        "changed, that keeps the weights."
    ]
