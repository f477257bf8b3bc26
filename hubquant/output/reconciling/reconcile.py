"""The rules for replacing: what happens to each file of a folder or a repo when a conversion is put there.

A "place" is such a folder or repo. `existing` is what the place contains now, and `wanted` is what it should contain.
A "small file" is any file other than a weight file. An "edit" is a small file that the user has changed or added.

An edit never blocks a conversion: the edited file is kept or set aside. `permission.py` has the checks that do block a
conversion. docs/reference/replacing.md states the rules for users.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hubquant.checkpoints.file_store import read_file
from hubquant.errors import InputError, Outdated
from hubquant.output.generated_files import with_card
from hubquant.output.integrity import StoredArtifact
from hubquant.output.reconciling.companions import recorded_companions, shared_companions
from hubquant.output.reconciling.contents import Contents, FileState, is_unedited
from hubquant.output.reconciling.permission import Intent, check_permission, is_own_place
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
    MANIFEST,
    MODELFILE,
    OLLAMA_TEMPLATE,
    TEMPLATE_CONFIGS,
    TEMPLATE_FILE,
    is_model_file,
    is_shard,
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
    is_published: bool = False  # Whether the repo has this artifact as it should be, so that no commit is needed.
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


class Action(Enum):
    """What happens to one file."""

    KEEP = auto()
    KEEP_EDIT = auto()  # The user's edited or added file stays, and hubquant's version is not written.
    ADD = auto()
    REPLACE = auto()
    REMOVE = auto()
    SET_ASIDE = auto()  # Like REPLACE or REMOVE, but the file is first moved to a subfolder, or its commit is tagged.


@dataclass(frozen=True)
class Reconciliation:
    """The changes to make to a place.

    `manifest` is the place's manifest afterwards, and `writes` has the content of each other file that changes.
    `displaced` lists the old conversions that leave the manifest. `lost` lists the displaced conversions that need a
    backup, because the new conversion does not repeat a calibration or an evaluation that the user had asked for.
    `not_updated` lists the files that have a new version, but keep the user's edit instead. `is_refresh` and
    `coming` are those of `Wanted`.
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
    if is_own and not (force or wanted.saw_source) and is_behind(new, existing, wanted.source_now):
        wanted, current = _without_older_files(wanted, existing, displaced), current_variant(existing.variants)
        new = wanted.manifest

    # A "twin" is a displaced conversion with identical tensors. Its weight files, evaluation and edits are still valid.
    twin = next((old for old in displaced if is_own and _has_same_tensors(wanted, old, existing)), None)
    if wanted.is_refresh and not twin:
        raise Outdated(f"The weight files of {existing.title} have changed.")
    if twin and existing.is_repo and _has_better_figures(twin, new):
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
    earlier_templates = templates_so_far(existing.variants) if is_own and existing.is_repo else set()
    new = replace(new, earlier_templates=sorted(earlier_templates - {hash_values(new.chat_template)}))
    if new.variant:
        if is_own and intent is Intent.CAREFUL:  # A mirror takes its card choices from its config alone.
            new = replace(new, card=inherited_card(new.card, existing.variants))
        # The default's matrix is from a short text, and must not take the place of one that the user asked for.
        defers = new.settings.is_default_method and any(each.settings.has_asked_for_calibration for each in staying)
        if IMATRIX_FILE not in wanted.files or defers:
            earlier = with_earlier_imatrix(new, staying, existing)
            if IMATRIX_FILE in earlier.files or IMATRIX_FILE not in wanted.files:
                new, files = earlier, {file: data for file, data in wanted.files.items() if file != IMATRIX_FILE}
                wanted = dataclasses.replace(wanted, files=files)
        new = shared_manifest(new, staying, existing, current)
    edits = wanted.edits
    manifest, small_files = _with_small_files(new, wanted, edits, existing)

    # Edits are kept as long as some old weights stay, whether a twin's or another preset's.
    only_adds_a_preset = bool(siblings) and not displaced
    old_weights_stay = twin is not None or bool(staying) or only_adds_a_preset
    template = recorded_template(manifest.variants)
    has_new_template = template is not None and template != (recorded_template(existing.variants) or "")
    rules = _Rules(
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
        overruled_edits=_hiding_template(manifest) if has_new_template else (),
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
    return Reconciliation(None, _Rules(existing, existing.variants).actions(), {}, existing.variants)


@dataclass(frozen=True)
class _Rules:
    """Chooses each file's action, after `reconcile` has decided which old conversions stay."""

    existing: Contents
    displaced: Sequence[Manifest]
    weights: Collection[str] = ()  # The wanted weight files.
    new_companions: Collection[str] = ()  # The wanted companions that the place does not have yet.
    kept_companions: Collection[str] = ()
    checksums: Mapping[str, str] = field(default_factory=dict)  # The checksum of each wanted small file.
    inherited: Collection[str] = ()  # Listed files that come without content, so that their existing copies stay.
    edits: Collection[str] = ()  # The wanted small files that the user has edited in the folder being pushed.
    undone_edits: Collection[str] = ()  # The files that were pushed with an edit, which the user has since reverted.
    is_shared: bool = False  # Whether the place holds GGUF variants, whose loaders ignore separate config files.
    kept_weights: Collection[str] = ()  # The wanted weight files that the place has already.
    overruled_edits: Collection[str] = ()  # The files whose edits must give way to a new `--chat-template`.
    keeps_edits: bool = False  # Whether the user's edits in the place stay, because their weights stay.
    keeps_unlisted_shards: bool = False  # Whether safetensors shards that no manifest lists may stay.
    is_backed_up: bool = False  # Whether the displaced files get a backup, so that none need be set aside.
    replaces_another_model: bool = False  # Whether --force allows deleting another model's shards.

    @property
    def last_pushed(self) -> Mapping[str, str]:
        """The checksum of each edited file as it was last pushed from a folder."""
        return self.existing.manifest.pushed_edits if self.existing.manifest else {}

    def actions(self) -> dict[str, Action]:
        actions = dict.fromkeys([*self.weights, *self.new_companions, *self.checksums], Action.ADD)
        for file in self.existing.files.keys() - {MANIFEST}:
            actions[file] = self._weight_file(file) if is_weight_file(file) else self._small_file(file)
        return dict(sorted(actions.items()))

    @cached_property
    def _owners(self) -> dict[str, list[Manifest]]:
        """The displaced or interrupted conversions that list each weight file. Files that stay are left out."""
        owners = defaultdict(list)
        for old in (*self.displaced, *self.existing.interrupted):
            for file in old.shards:
                owners[file].append(old)
        for companion in recorded_companions(self.existing):
            for file in companion.files:
                owners[file].append(companion)
        staying = {file for each in self.existing.variants if each not in self.displaced for file in each.shards}
        return {file: listing for file, listing in owners.items() if file not in staying}

    def _weight_file(self, file: str) -> Action:
        is_wanted, owners = file in self.weights or file in self.new_companions, self._owners.get(file, [])
        if file in self.kept_weights or file in self.kept_companions:
            return Action.KEEP
        if not (is_wanted or owners) and (self.keeps_unlisted_shards or not is_shard(file)):
            return Action.KEEP  # The file belongs to another variant, or another tool made it.
        is_disposable = (owners and self.is_backed_up) or (is_shard(file) and self.replaces_another_model)
        if is_disposable or any(self.existing.is_intact(file, old) for old in owners):
            return Action.REPLACE if is_wanted else Action.REMOVE
        return Action.SET_ASIDE

    def _small_file(self, file: str) -> Action:
        existing, wanted_checksum = self.existing, self.checksums.get(file)
        is_listed = any(file in each.files for each in (*existing.variants[:1], *existing.interrupted))
        # A file that hubquant does not manage and that no loader reads, such as the user's notes, is left alone.
        is_unrelated = not (wanted_checksum or is_listed) and (self.is_shared or not is_model_file(file))
        if is_unrelated or file in self.inherited or existing.checksum(file) == wanted_checksum:
            return Action.KEEP
        state, overwrite = existing.state(file), Action.REPLACE if wanted_checksum else Action.REMOVE
        last_pushed = self.last_pushed.get(file)
        if state is FileState.AS_WRITTEN or (file in self.edits and existing.checksum(file) == last_pushed):
            return overwrite
        is_newly_edited = file in self.edits and wanted_checksum != last_pushed
        is_undone = file in self.undone_edits and existing.checksum(file) == last_pushed
        is_overruled = is_newly_edited or is_undone or file in self.overruled_edits
        if state is FileState.EDITED and self.keeps_edits and not is_overruled:
            return Action.KEEP_EDIT
        return overwrite if is_listed and self.is_backed_up else Action.SET_ASIDE


def _hiding_template(made: Manifest) -> list[str]:
    """List the files in which an edit would hide the wanted template. Loaders prefer its own file to the configs."""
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


def _has_better_figures(twin: Manifest, new: Manifest) -> bool:
    """Whether the twin's figures hold for `new`, which has none, or only the default's where the twin has more."""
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
