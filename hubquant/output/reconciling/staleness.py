"""Works out whether the copy in a folder or a repo is current, needs a refresh, or needs a new conversion."""

from collections.abc import Sequence

from hubquant.checkpoints.file_store import read_file
from hubquant.checkpoints.scrubbing import credentials_in
from hubquant.output.reconciling.companions import lost_companions
from hubquant.output.reconciling.contents import Contents, FileState
from hubquant.output.reconciling.variants import current_variant, has_later_template
from hubquant.records.files import CARD, is_weight_file
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import Change, Provenance, Work, diff, is_outdated_by, is_same_commit, source_change
from hubquant.text import abbreviate


def needed_work(existing: Contents, variant: str, wanted: Provenance) -> Change:
    """Return the work that a copy needs: compare its provenance with `wanted`, and check that its files are intact."""
    if not (made := existing.variant_named(variant)):
        return Change(Work.CONVERT, "There is no copy yet.")
    change = diff(made.mirror_provenance if wanted.is_mirrored else made.provenance, wanted)
    if change.work is Work.CONVERT:
        return change
    if lost := [file for file in made.shards if not existing.seems_intact(file, made)]:
        return Change(Work.CONVERT, f"Missing or changed in {existing.title}: {abbreviate(lost)}.")
    if lost := list(lost_companions(made, existing).values()):
        return Change(Work.REFRESH, f"Missing or changed in {existing.title}: {abbreviate(lost)}.")
    if change.work is Work.REFRESH:
        return change
    if made.has_old_terms:  # Another variant has brought the new terms into the shared manifest.
        return Change(Work.REFRESH, "The licence, the base model or the task changed.")

    def is_lost(file: str) -> bool:
        return file not in existing.files or (file != CARD and existing.seems_damaged(file, made))

    if lost := [file for file in made.files if not is_weight_file(file) and is_lost(file)]:
        return Change(Work.REFRESH, f"Missing or damaged in {existing.title}: {abbreviate(lost)}.")
    if leaking := _files_with_credentials(existing, made):
        return Change(Work.REFRESH, f"An earlier release left a credential in {abbreviate(leaking)}.")
    if made.outdated:
        return Change(Work.REFRESH, "The source has changed back, so the copy is no longer marked as outdated.")
    if existing.interrupted:
        return Change(Work.REFRESH, f"A run was stopped while it wrote to {existing.title}.")
    return change


def is_behind(incoming: Manifest, existing: Contents, source_now: Provenance | None) -> bool:
    """Whether the `incoming` manifest was made from an older version of the source than the existing copy was.

    Manifests have no timestamps, so the first of these rules that applies decides:

    1. An outdated variant is older than an existing variant of the same name that has been brought up to date.
    2. A copy from before the existing copy's `--chat-template` is older.
    3. The copy that matches `source_now` is newer.
    4. The copy that marks the other's version as outdated is newer.
    """
    ours, theirs = current_variant(incoming.variants), current_variant(existing.variants)
    namesake = existing.variant_named(incoming.variant) if incoming.outdated else None
    if ours and namesake and not is_outdated_by(namesake.provenance, ours.provenance):
        return True
    if has_later_template(existing.variants, incoming.variants):
        return True
    if not (ours and theirs) or is_same_commit(ours.source, theirs.source):
        return False

    def is_made_from(made: Manifest, version: Provenance) -> bool:
        return source_change(made.provenance, version) is Work.KEEP

    def marks_as_outdated(variants: Sequence[Manifest], other: Manifest) -> bool:
        return any(each.outdated and not is_outdated_by(each.provenance, other.provenance) for each in variants)

    if source_now and (is_made_from(ours, source_now) or is_made_from(theirs, source_now)):
        return not is_made_from(ours, source_now)
    return marks_as_outdated(existing.variants, ours) and not marks_as_outdated(incoming.variants, theirs)


def _files_with_credentials(existing: Contents, made: Manifest) -> list[str]:
    """List the configs in which an earlier release of hubquant left a credential."""
    # Every release that records `uploaded` also removes credentials.
    configs = () if made.uploaded else (file for file in made.file_checksums if file.endswith("config.json"))
    leaking = (file for file in configs if credentials_in(file, read_file(existing.store, file)))
    return [file for file in leaking if existing.state(file) is FileState.AS_WRITTEN]
