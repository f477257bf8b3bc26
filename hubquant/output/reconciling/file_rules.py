"""Chooses what happens to each file of a folder or a repo, once `reconcile` has decided which conversions stay."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from hubquant.output.reconciling.companions import recorded_companions
from hubquant.output.reconciling.contents import Contents, FileState
from hubquant.records.files import MANIFEST, is_model_file, is_shard, is_weight_file
from hubquant.records.manifest import Manifest


class Action(Enum):
    """What happens to one file."""

    KEEP = auto()
    KEEP_EDIT = auto()  # The user's edited or added file stays, and hubquant's version is not written.
    ADD = auto()
    REPLACE = auto()
    REMOVE = auto()
    SET_ASIDE = auto()  # Like REPLACE or REMOVE, but the file is first moved to a subfolder, or its commit is tagged.


@dataclass(frozen=True)
class FileRules:
    """The facts that decide each file's action. `displaced` lists the conversions that leave the folder or repo."""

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
        """Return the action for each wanted or existing file, apart from the manifest."""
        actions = dict.fromkeys([*self.weights, *self.new_companions, *self.checksums], Action.ADD)
        for file in self.existing.files.keys() - {MANIFEST}:
            actions[file] = self._weight_file_action(file) if is_weight_file(file) else self._small_file_action(file)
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

    def _weight_file_action(self, file: str) -> Action:
        is_wanted, owners = file in self.weights or file in self.new_companions, self._owners.get(file, [])
        if file in self.kept_weights or file in self.kept_companions:
            return Action.KEEP
        if not (is_wanted or owners) and (self.keeps_unlisted_shards or not is_shard(file)):
            return Action.KEEP  # The file belongs to another variant, or another tool made it.
        is_disposable = (owners and self.is_backed_up) or (is_shard(file) and self.replaces_another_model)
        if is_disposable or any(self.existing.is_intact(file, old) for old in owners):
            return Action.REPLACE if is_wanted else Action.REMOVE
        return Action.SET_ASIDE

    def _small_file_action(self, file: str) -> Action:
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
