"""Decides which companions a shared folder or repo holds after a write.

A companion is a weight file that all variants share, such as the vision projector. Every conversion that includes
that part of the model brings the file, and the file stays as long as one of those conversions does.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hubquant.output.reconciling.contents import Contents
from hubquant.output.reconciling.permission import Intent, is_own_place
from hubquant.records.manifest import CompanionRecord, Manifest


class SharedCompanions(NamedTuple):
    """A place's companions after a write, by part. `written` and `kept` are the files to write and to leave alone."""

    records: dict[str, CompanionRecord]
    written: set[str]
    kept: set[str]


def shared_companions(
    new: Manifest,
    brought: Mapping[str, CompanionRecord],
    staying: Sequence[Manifest],
    existing: Contents,
    intent: Intent,
) -> SharedCompanions:
    """Choose between the companions that are `brought` with `new` and the ones that the place already has."""
    earlier = existing.manifest.companions if existing.manifest and is_own_place(new, existing) else {}
    records = {
        part: old
        for part, old in earlier.items()
        if old.file in existing.files and any(part in each.plan.companions for each in (new, *staying))
    }
    written, foreign = set(), set()
    for part, companion in brought.items():
        old = earlier.get(part)
        is_ours = bool(old and old.file == companion.file and existing.is_intact(old.file, new.of_companion(old)))
        if old and is_ours and old.has_content_of(companion):
            records[part] = replace(companion, sha256=old.sha256)
        elif intent is Intent.MIRROR and companion.file in existing.files and not is_ours:
            records.pop(part, None)  # The repo's owner has added this file, and a mirror replaces only its own.
            foreign.add(companion.file)
        else:
            records[part] = companion
            written.add(companion.file)
    kept = {record.file for record in records.values()} - written
    return SharedCompanions(dict(sorted(records.items())), written, kept | foreign)


def recorded_companions(existing: Contents) -> list[Manifest]:
    """Return a manifest for each companion that hubquant has written to the place, also in an interrupted run."""
    manifests = (*existing.variants[:1], *existing.interrupted)
    return [each.of_companion(companion) for each in manifests for companion in each.companions.values()]


def lost_companions(made: Manifest, existing: Contents) -> dict[str, str]:
    """Return the files, by part, that a variant was converted with and that its place no longer has.

    A lost file is missing, has been changed, or was replaced by a companion from another version of the source.
    """

    def is_lost(part: str, file: str) -> bool:
        if not (held := made.companions.get(part)):
            return file not in existing.files
        is_intact = existing.seems_intact(held.file, made.of_companion(held))
        return not is_intact or held.source_weights != made.source_hashes.weights

    return {part: planned.file for part, planned in made.plan.companions.items() if is_lost(part, planned.file)}
