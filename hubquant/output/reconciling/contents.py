"""Lists the files in a folder or a repo, and detects the files that have changed since hubquant wrote them.

A "small file" is any file other than a weight file, such as the config, the tokenizer or the card.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from hubquant.checkpoints.file_store import FileStore, header_bytes, read_file, tensor_checksum
from hubquant.checkpoints.folder import Folder
from hubquant.checkpoints.gguf_container import GgufFiles
from hubquant.checkpoints.safetensors_container import read_header
from hubquant.checkpoints.source import read_tensors
from hubquant.errors import InputError
from hubquant.json_text import decode_text, parse_object
from hubquant.model.tensors import Tensor
from hubquant.model.weights import DRAFTER
from hubquant.output.side_file_checks import fault_in
from hubquant.records.checksum import card_without_table, file_checksum
from hubquant.records.files import CARD, CONFIG, INDEX, MANIFEST, PLOT, SETTINGS_FILES, is_gguf, is_model_file, is_shard
from hubquant.records.manifest import Manifest, manifest_if_sound
from hubquant_cards import without_repos

if TYPE_CHECKING:
    from hubquant.checkpoints.hub_repo import HubRepo

# The journal stores the old and the new manifests while files move into a folder. If the run is killed, the next run
# can then still tell which files hubquant wrote.
JOURNAL = ".hubquant-installing"


class FileState(Enum):
    """The state of a small file.

    A file is `DAMAGED` if a loader or `verify` would fail on it. Such a file is set aside and written again, even if
    the user edited it. A card from hubquant's first release also counts as damaged if an edit cannot be ruled out.
    """

    AS_WRITTEN = auto()
    EDITED = auto()  # The user changed or added the file.
    DAMAGED = auto()


@dataclass(frozen=True)
class Contents:
    """The contents of one artifact's folder or repo. A file is read only when a method needs its bytes.

    `files` maps each file to its size. For a repo, `hub_hashes` maps each file to the hash that the Hub lists.
    `interrupted` has the manifests from the journal of a killed run, with that run's new manifest first.
    `reads_tensors` makes `is_intact` read the weight files.
    """

    title: str
    store: FileStore
    files: Mapping[str, int]
    manifest: Manifest | None
    hub_hashes: Mapping[str, str] | None = None
    interrupted: Sequence[Manifest] = ()
    reads_tensors: bool = False
    _checksums: dict[str, str] = field(default_factory=dict)
    _intact: dict[tuple[str, int], bool] = field(default_factory=dict)

    @property
    def is_repo(self) -> bool:
        return self.hub_hashes is not None

    @cached_property
    def variants(self) -> list[Manifest]:
        return self.manifest.variants if self.manifest else []

    def variant_named(self, name: str) -> Manifest | None:
        """Return the manifest of the named variant, if any. In a format without variants, the name is empty."""
        return self.manifest.variant_named(name) if self.manifest else None

    def title_of(self, made: Manifest) -> str:
        """Return the name of one of this place's conversions for a message, such as `org/model-GGUF:Q4_0`."""
        return f"{self.title}:{made.variant}" if made.variant else self.title

    def seems_intact(self, file: str, made: Manifest) -> bool:
        """Whether a weight file has its recorded size, and in a repo its recorded hash. The file is not read."""
        if file not in self.files or self.files[file] != made.files.get(file):
            return False
        return self.hub_hashes is None or made.uploaded.get(file) in (None, self.hub_hashes[file])

    def is_intact(self, file: str, made: Manifest) -> bool:
        """Whether a weight file passes `seems_intact`. With `reads_tensors`, its tensors' checksums must match too."""
        if not self.seems_intact(file, made):
            return False
        if not self.reads_tensors:
            return True
        key = file, id(made.tensors)  # Hashing a large model's table of checksums for each file would be slow.
        if key not in self._intact:
            self._intact[key] = has_checksums(self.store, file, made)
        return self._intact[key]

    def checksum(self, file: str) -> str:
        """Return the checksum of a small file in this folder or repo."""
        if file not in self._checksums:
            self._checksums[file] = self.checksum_of(file, read_file(self.store, file), self.manifest)
        return self._checksums[file]

    def checksum_of(self, file: str, data: bytes, made: Manifest | None) -> str:
        """Return the checksum that a small file with this content would have here, under the manifest `made`."""
        return file_checksum(file, self._as_written(file, data, made))

    def state(self, file: str) -> FileState:
        """Tell whether a small file is as hubquant wrote it, edited or damaged."""
        manifests = [*filter(None, [self.manifest]), *self.interrupted]
        if any(file in each.checksums and each.checksums[file] == self.checksum(file) for each in manifests):
            return FileState.AS_WRITTEN
        data = read_file(self.store, file)
        if file in (CARD, PLOT):
            if not self.manifest or self.manifest.card_checksums:
                return FileState.EDITED
            # hubquant's first release recorded sizes but no checksums for these files. An edit may leave a card's size
            # unchanged, so a card of the recorded size counts as damaged, and is set aside rather than deleted.
            if not is_unedited(file, self._as_written(file, data, self.manifest), self.manifest):
                return FileState.EDITED
            return FileState.DAMAGED if file == CARD else FileState.AS_WRITTEN
        # `verify` rejects a folder whose config or index was changed. In a repo, such a change counts as an edit.
        fails_verify = file in (CONFIG, INDEX, *SETTINGS_FILES) and not self.is_repo
        return FileState.DAMAGED if fails_verify or fault_in(file, data) else FileState.EDITED

    def seems_damaged(self, file: str, made: Manifest) -> bool:
        """Whether a small file is damaged. A repo's file is downloaded only if it lacks its recorded size."""
        is_worth_reading = not (self.is_repo and self.files[file] == made.files[file])
        return is_worth_reading and self.state(file) is FileState.DAMAGED

    def edited_files(self) -> list[str]:
        """List the small files that the user has changed, and the added files that a loader would read."""
        listed = self.manifest.checksums.keys() | {CARD} if self.manifest else set()
        is_shared = bool(self.manifest and self.manifest.variant)
        added = (file for file in self.files if is_model_file(file) and not is_shard(file) and not is_shared)
        files = sorted({*listed, *added} & self.files.keys() - {MANIFEST})
        return [file for file in files if self.state(file) is FileState.EDITED]

    def card(self) -> str:
        """Return the card's text, or an empty string if there is no card."""
        return decode_text(read_file(self.store, CARD), errors="replace") if CARD in self.files else ""

    def _as_written(self, file: str, data: bytes, made: Manifest | None) -> bytes:
        """Return the file as it was before publishing, which replaces a card's placeholders with the repo's name."""
        if not (file == CARD and self.is_repo and made):
            return data
        main = self.title.removesuffix(f"-{DRAFTER}") if made.is_drafter else self.title
        return without_repos(decode_text(data, errors="replace"), made.name, main, f"{main}-{DRAFTER}").encode()


def is_unedited(file: str, data: bytes, made: Manifest) -> bool:
    """Whether a small file's content matches the manifest. A card's table of sizes is ignored."""
    if file in made.checksums:
        return file_checksum(file, data) == made.checksums[file]
    return len(card_without_table(data) if file == CARD else data) == made.files.get(file)


def manifest_in(folder: Path) -> Manifest | None:
    """Return the folder's manifest, or None if the manifest is missing or damaged."""
    path = folder / MANIFEST
    return manifest_if_sound(path.read_bytes(), str(path)) if path.is_file() else None


def folder_contents(path: Path, reads_tensors: bool = False) -> Contents:
    """List a folder, which need not exist. A drafter's subfolder is left out, because it is reconciled by itself."""
    folder = Folder(path, listed=path.is_dir())
    has_drafter = any((path / DRAFTER / file).is_file() for file in (MANIFEST, JOURNAL))
    files = {file: size for file, size in folder.files.items() if not (has_drafter and file.startswith(f"{DRAFTER}/"))}
    manifest, journal = manifest_in(path), _read_journal(path)
    if manifest and manifest.variant and journal:
        manifest = _with_replaced_headers(manifest, journal, folder)
    return Contents(str(path), folder, files, manifest, None, journal, reads_tensors)


def repo_contents(repo: "HubRepo") -> Contents:
    """List a repo, and read its manifest."""
    found = MANIFEST in repo.files
    manifest = manifest_if_sound(read_file(repo, MANIFEST), f"{MANIFEST} of {repo.repo}") if found else None
    return Contents(repo.repo, repo, repo.files, manifest, repo.hashes)


def _read_journal(folder: Path) -> list[Manifest]:
    with suppress(OSError, InputError, KeyError, msgspec.ValidationError):
        return msgspec.convert(parse_object((folder / JOURNAL).read_bytes(), JOURNAL)["manifests"], list[Manifest])
    return []


def _with_replaced_headers(manifest: Manifest, journal: Sequence[Manifest], folder: Folder) -> Manifest:
    """Return the manifest with the journal's record of each weight file whose header a killed run has already replaced.

    Otherwise the file would not match its record, and its weights would be converted again.
    """

    def has_replaced(new: Manifest, old: Manifest) -> bool:
        changed = [file for file, _ in new.header_checksums.items() - old.header_checksums.items()]
        is_twin = (new.variant, new.tensors) == (old.variant, old.tensors)
        return is_twin and any(file in folder.files and recorded_header(folder, file, new) for file in changed)

    latest, *siblings = (next((new for new in journal if has_replaced(new, old)), old) for old in manifest.variants)
    companions = {
        part: new
        for each in journal
        for part, new in each.companions.items()
        if (old := manifest.companions.get(part)) and has_replaced(*map(manifest.of_companion, (new, old)))
    }
    manifest = msgspec.structs.replace(manifest, companions=manifest.companions | companions)
    return manifest.with_variants(latest, siblings)


def recorded_header(store: FileStore, file: str, made: Manifest) -> bytes | None:
    """Return a GGUF file's header, or None if it differs from the header that `made` records."""
    with suppress(InputError):
        header = header_bytes(store, file, _tensors_in(store, file))
        return header if file_checksum(file, header) == made.header_checksums.get(file) else None
    return None


def has_checksums(store: FileStore, file: str, made: Manifest) -> bool:
    """Read a weight file, and return whether its header and its tensors have the checksums that `made` records."""
    if file in made.header_checksums and not recorded_header(store, file, made):
        return False
    try:
        return all(tensor_checksum(store, each) == made.tensors.get(each.name) for each in _tensors_in(store, file))
    except InputError:
        return False


def _tensors_in(store: FileStore, file: str) -> Collection[Tensor]:
    return read_tensors(store, [file], parse=GgufFiles().read_header if is_gguf(file) else read_header).values()
