"""The rules for replacing: what happens to each file of a folder or a repo when a conversion is put there.

A "place" is such a folder or repo. `existing` is what the place contains now, and `wanted` is what it should contain.
A "small file" is any file other than a weight file. An "edit" is a small file that the user has changed or added.

An edit never blocks a conversion: the edited file is kept or set aside. `permission.py` has the checks that do block a
conversion, and `file_rules.py` chooses each file's action. docs/reference/replacing.md states the rules for users.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hubquant.checkpoints.file_store import read_file
from hubquant.errors import InputError, Outdated
from hubquant.output.generated_files import with_card
from hubquant.output.integrity import StoredArtifact
from hubquant.output.reconciling.companions import shared_companions
from hubquant.output.reconciling.contents import Contents, is_unedited
from hubquant.output.reconciling.file_rules import Action, FileRules
from hubquant.output.reconciling.permission import Intent, check_keeps_template, check_permission, is_own_place
from hubquant.output.reconciling.staleness import is_behind
from hubquant.output.reconciling.variants import (
    current_variant,
    inherited_card,
    is_present,
    shared_manifest,
    templates_so_far,
    with_earlier_imatrix,
)
from hubquant.records.files import (
    CARD,
    IMATRIX_FILE,
    MODELFILE,
    OLLAMA_TEMPLATE,
    TEMPLATE_CONFIGS,
    TEMPLATE_FILE,
    is_weight_file,
)
from hubquant.records.manifest import CompanionRecord, Manifest, recorded_template
from hubquant.records.provenance import Provenance, computes_the_same, hash_values, is_outdated_by
from hubquant.records.receipt import Uploaded

Content = bytes | Path | Uploaded


class NewHeader(NamedTuple):
    """The bytes that take the place of the first `old_length` bytes of a weight file."""

    data: bytes
    old_length: int


@dataclass(frozen=True)
class Wanted:
    """The artifact that a folder or a repo should contain.

    `files` maps each small file to its bytes, and each weight file to its location. If the manifest lists a file that
    `files` lacks, the place keeps its existing copy. A manifest without tensors is a draft. A draft serves to predict
    what a conversion would replace, before the conversion begins.
    """

    manifest: Manifest
    files: Mapping[str, Content]
    saw_source: bool = True  # Whether this run has confirmed that the artifact is up to date with its source.
    source_now: Provenance | None = None  # The source's current version on the Hub. Unused with `saw_source`.
    pushed_edits: Collection[str] = ()  # The files that an earlier push of this folder published with edits.
    is_published: bool = False  # Whether the repo already holds this artifact, so that no commit is needed.
    # In a refresh: the place's weight files that get a new header. `with_new_headers` adds their copies to `files`.
    headers: Mapping[str, NewHeader] = field(default_factory=dict)
    coming: Collection[str] = ()  # The variants that this run will bring up to date after this one.

    @staticmethod
    def from_folder(output: StoredArtifact) -> "Wanted":
        """Describe an artifact that is stored in a folder, including the user's edits."""
        folder = output.folder
        files: dict[str, Content] = {
            file: folder.path / file if is_weight_file(file) else read_file(folder, file)
            for file in (*output.manifest.files, *output.manifest.companion_files)
        }
        return Wanted(output.manifest, files)

    @property
    def edits(self) -> set[str]:
        """The small files that the user has edited since hubquant wrote them."""
        small_files = () if self.is_draft else self.files.items()
        return {f for f, data in small_files if isinstance(data, bytes) and not is_unedited(f, data, self.manifest)}

    @property
    def companions(self) -> dict[str, CompanionRecord]:
        """The companions that come with this artifact, by part. A draft knows only their names and sizes."""
        if self.is_draft:
            planned = self.manifest.plan.companions.items()
            return {part: CompanionRecord(file=each.file, size=each.size) for part, each in planned}
        return {part: record for part, record in self.manifest.companions.items() if record.file in self.files}

    @property
    def is_draft(self) -> bool:
        return not self.manifest.tensors

    @property
    def is_refresh(self) -> bool:
        """Whether only small files and headers are to change, so that the place keeps its tensors."""
        return not self.is_draft and (self.files.keys() - self.headers.keys()).isdisjoint(self.manifest.shards)

    @property
    def rewritten_bytes(self) -> int:
        """The size of the files that get a new header."""
        return sum(self.manifest.record_of(file).files[file] for file in self.headers)


@dataclass(frozen=True)
class Reconciliation:
    """The changes to make to a place.

    `manifest` is the place's manifest afterwards, and `writes` has the content of each other file that changes.
    `displaced` lists the old conversions that leave the manifest. `lost` lists the displaced conversions that need a
    backup, because the new conversion does not repeat a calibration or an evaluation that the user had asked for.
    `not_updated` lists the files that have a new version, but keep the user's edit instead. `is_refresh` and
    `coming` are copied from `Wanted`.
    """

    manifest: Manifest | None
    actions: Mapping[str, Action]
    writes: Mapping[str, Content]
    displaced: Sequence[Manifest]
    lost: Sequence[Manifest] = ()
    not_updated: Sequence[str] = ()
    is_refresh: bool = False
    coming: Collection[str] = ()

    def files(self, *actions: Action) -> list[str]:
        """List the files that get one of these actions."""
        return [file for file, action in self.actions.items() if action in actions]


def reconcile(wanted: Wanted, existing: Contents, intent: Intent) -> Reconciliation:
    """Choose an action for each file, or raise an InputError if the write is not allowed.

    hubquant deletes the files that it wrote and can cheaply write again. With --force, it also deletes another model's
    shards. The user's edits stay as long as the weights that they were made for. When the weights are replaced, or with
    --force, the edits are set aside.
    """
    new, is_own, force = wanted.manifest, is_own_place(wanted.manifest, existing), intent is Intent.FORCE

    # Where variants share a place, the same model's other presets stay. Every other old conversion is displaced.
    siblings, displaced = list[Manifest](), list[Manifest]()
    for old in existing.variants:
        is_sibling = is_own and new.variant and old.variant and old.variant.lower() != new.variant.lower()
        (siblings if is_sibling else displaced).append(old)
    check_permission(new, existing, displaced, intent)
    current = new if wanted.saw_source else current_variant([*new.variants, *existing.variants])
    if is_own and not (force or wanted.saw_source):
        if is_behind(new, existing, wanted.source_now):
            wanted, current = _without_older_files(wanted, existing, displaced), current_variant(existing.variants)
            new = wanted.manifest
        else:
            check_keeps_template(new, existing)

    # A "twin" is a displaced conversion with identical tensors. Its weight files, evaluation and edits are still valid.
    twin = next((old for old in displaced if is_own and _has_same_tensors(wanted, old, existing)), None)
    if wanted.is_refresh and not twin:
        raise Outdated(f"The weight files of {existing.title} have changed.")
    if twin and existing.is_repo and _has_better_evaluation(twin, new):
        new = new.with_evaluation(twin.evaluation)  # The weights are the same, so the card keeps its figures.
    lost = [] if wanted.is_refresh else [old for old in displaced if _loses_measurements(old, new)]
    is_backed_up = bool(lost) and not existing.is_repo  # In a folder, the backup takes the whole model with its edits.
    twin = None if is_backed_up else twin
    staying = [each for each in siblings if is_present(each, existing)]
    keeps_weights = twin is not None and (wanted.is_refresh or _has_same_files(new, twin, existing))
    kept_weights = new.shards.keys() - (wanted.headers.keys() & wanted.files.keys()) if keeps_weights else set()

    # Build the place's new manifest and small files.
    companions = shared_companions(new, wanted.companions, staying, existing, intent)
    new = replace(new, uploaded=twin.uploaded if twin and keeps_weights else {}, companions=companions.records)
    earlier_templates = templates_so_far(existing.variants) if is_own else set()
    new = replace(new, earlier_templates=sorted(earlier_templates - {hash_values(new.chat_template)}))
    if new.variant:
        if is_own and intent is Intent.CAREFUL:  # A mirror takes its card choices from its config alone.
            new = replace(new, card=inherited_card(new.card, existing.variants))
        new, wanted = _with_better_imatrix(new, wanted, staying, existing)
        new = shared_manifest(new, staying, existing, current)
    edits = wanted.edits
    manifest, small_files = _with_small_files(new, wanted, edits, existing)

    # Edits are kept as long as some old weights stay, whether a twin's or another preset's.
    only_adds_a_preset = bool(siblings) and not displaced
    old_weights_stay = twin is not None or bool(staying) or only_adds_a_preset
    template = recorded_template(manifest.variants)
    has_new_template = template is not None and template != (recorded_template(existing.variants) or "")
    rules = FileRules(
        existing,
        displaced,
        weights=wanted.manifest.shards,
        new_companions=companions.written,
        kept_companions=companions.kept,
        checksums={file: existing.checksum_of(file, data, manifest) for file, data in small_files.items()},
        inherited=manifest.files.keys() - small_files.keys(),
        edits=edits,
        undone_edits={*wanted.pushed_edits} - edits,
        is_shared=bool(new.variant),
        kept_weights=kept_weights,
        overruled_edits=_files_that_could_hide_template(manifest) if has_new_template else (),
        keeps_edits=is_own and not force and old_weights_stay,
        keeps_unlisted_shards=bool(new.variant) or wanted.is_refresh,
        is_backed_up=is_backed_up,
        replaces_another_model=force and not is_own,
    )
    actions = rules.actions()

    unwritten = (Action.KEEP, Action.KEEP_EDIT)
    weights = {file: location for file, location in wanted.files.items() if not isinstance(location, bytes)}
    writes = {file: data for file, data in {**weights, **small_files}.items() if actions[file] not in unwritten}
    kept_edits = [file for file, action in actions.items() if action is Action.KEEP_EDIT]
    if existing.is_repo:
        pushed = {file: rules.last_pushed[file] for file in kept_edits if file in rules.last_pushed}
        manifest = replace(manifest, pushed_edits=pushed | {file: rules.checksums[file] for file in sorted(edits)})
    before = existing.manifest.checksums if existing.manifest else {}
    not_updated = [file for file in kept_edits if before.get(file) != manifest.checksums.get(file)]
    return Reconciliation(manifest, actions, writes, displaced, lost, not_updated, wanted.is_refresh, wanted.coming)


def removal(existing: Contents) -> Reconciliation:
    """Choose an action for each file when the artifact is removed without a replacement."""
    return Reconciliation(None, FileRules(existing, existing.variants).actions(), {}, existing.variants)


def _files_that_could_hide_template(made: Manifest) -> list[str]:
    """List the files in which an edit would hide the wanted template. Loaders read TEMPLATE_FILE before any config."""
    if made.embeds_files:
        return [MODELFILE, OLLAMA_TEMPLATE]
    return [TEMPLATE_FILE, "chat_template.json"] if TEMPLATE_FILE in made.files else [TEMPLATE_FILE, *TEMPLATE_CONFIGS]


def _without_older_files(wanted: Wanted, existing: Contents, displaced: Sequence[Manifest]) -> Wanted:
    """Handle a push from a folder that was made from an older version of the source than its repo was.

    Return only the variant's weight files, so that the repo keeps its newer small files. Refuse the push if the format
    has no variants, or if the push would replace different weights.
    """
    new = wanted.manifest
    replaces_weights = any(
        (old.tensors, old.header_checksums) != (new.tensors, new.header_checksums) for old in displaced
    )
    if not (new.variant and existing.manifest) or replaces_weights:
        raise InputError(
            f"{existing.title} was made from a newer version of {new.source.full_title} or of its chat template than "
            "this folder. Convert the model again, or add --force to go back to the older version."
        )
    weights = {file: content for file, content in wanted.files.items() if file in new.shards}
    return Wanted(existing.manifest.with_variants(new, []), weights, saw_source=False)


def _with_better_imatrix(
    new: Manifest, wanted: Wanted, staying: Sequence[Manifest], existing: Contents
) -> tuple[Manifest, Wanted]:
    """Keep the place's importance matrix if the new variant brings none, or brings a worse one.

    The default method's matrix is from a short text, and must not replace one that the user has asked for.
    """
    brings_one = IMATRIX_FILE in wanted.files
    is_worse = new.settings.is_default_method and any(each.settings.has_asked_for_calibration for each in staying)
    if brings_one and not is_worse:
        return new, wanted
    with_earlier = with_earlier_imatrix(new, staying, existing)
    if brings_one and IMATRIX_FILE not in with_earlier.files:
        return new, wanted
    files = {file: data for file, data in wanted.files.items() if file != IMATRIX_FILE}
    return with_earlier, dataclasses.replace(wanted, files=files)


def _with_small_files(
    new: Manifest, wanted: Wanted, edits: Set[str], existing: Contents
) -> tuple[Manifest, dict[str, bytes]]:
    """Return the manifest and the small files. The card is rendered again if the manifest may have changed."""
    files = {file: data for file, data in wanted.files.items() if isinstance(data, bytes)}
    if wanted.is_draft:
        return new, files
    if new.variant or new.evaluation != wanted.manifest.evaluation or CARD not in files:
        new, cards = with_card(new)
        # The new card may need fewer files. A Modelfile, for one, must not name a preset that was not pushed.
        files = {
            file: data for file, data in files.items() if file in edits or file not in wanted.manifest.card_checksums
        }
        files |= {file: data for file, data in cards.items() if file not in edits}
    # A card template may spell out the repo's name. `checksum_of` reads that name as a placeholder, so the recorded
    # checksum must be computed in the same way.
    if new.card_checksums and CARD not in edits:
        new = replace(new, card_checksums=new.card_checksums | {CARD: existing.checksum_of(CARD, files[CARD], new)})
    return new, files


def _has_same_tensors(wanted: Wanted, old: Manifest, existing: Contents) -> bool:
    """Whether `old` has the wanted tensors, in intact files. For a draft, the settings and the source decide."""
    new = wanted.manifest
    if wanted.is_draft:
        is_same = not new.changed_settings(old) and not is_outdated_by(old.provenance, new.provenance)
    else:
        is_same = new.tensors == old.tensors
    return is_same and all(existing.is_intact(file, old) for file in old.shards)


def _has_same_files(new: Manifest, old: Manifest, existing: Contents) -> bool:
    """Whether `old`'s weight files have the same names, sizes and headers as `new`'s.

    In a repo, `old` must also record each file's SHA-256. A version 1 manifest does not, so its files are sent again.
    """
    is_verifiable = not existing.is_repo or old.uploaded.keys() == old.shards.keys()
    return is_verifiable and (new.shards, new.header_checksums) == (old.shards, old.header_checksums)


def _has_better_evaluation(twin: Manifest, new: Manifest) -> bool:
    """Whether the twin's evaluation holds for `new`, and `new` has either none or only the shorter default one."""
    is_better = not new.evaluation or (new.evaluation.is_default and twin.asked_measurements.evaluation)
    return bool(is_better) and computes_the_same(twin.provenance, new.provenance)


def _loses_measurements(old: Manifest, new: Manifest) -> bool:
    """Whether `old` has a calibration or an evaluation that the user asked for, and that `new` does not repeat."""
    if old.settings.imatrix:  # The file may be gone, and nothing here could make it again.
        is_repeated = new.tensors == old.tensors or new.settings.imatrix_hash == old.settings.imatrix_hash
        if not is_repeated:
            return True
    measured = old.asked_measurements.to_dict()
    return bool(measured) and not (
        new.tensors == old.tensors and measured.items() <= new.measurements.to_dict().items()
    )
