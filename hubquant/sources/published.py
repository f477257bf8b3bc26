"""Reads a repo that hubquant may have published."""

from hubquant.model.weights import DRAFTER
from hubquant.records.checksum import file_checksum
from hubquant.records.files import CARD, MANIFEST, is_model_file
from hubquant.records.manifest import Manifest, manifest_if_sound
from hubquant.sources.hub_repo import HubRepo
from hubquant.sources.store import read_file
from hubquant_cards import sizes_in, without_repos, without_sizes

_LARGEST_READ = 1 << 20  # A larger file, such as a tokenizer, is compared by its size.


def published_manifest(repo: HubRepo) -> Manifest | None:
    return manifest_if_sound(read_file(repo, MANIFEST)) if MANIFEST in repo.files else None


def published_card(repo: HubRepo) -> str:
    return read_file(repo, CARD).decode("utf-8-sig", errors="replace") if CARD in repo.files else ""


def edited_card(repo: HubRepo, manifest: Manifest) -> str | None:
    """The repo's card, if it is not the one that hubquant wrote. The table of its siblings is left out."""
    if CARD not in repo.files:
        return None
    card = without_sizes(published_card(repo))
    main = repo.repo.removesuffix(f"-{DRAFTER}") if manifest.is_drafter else repo.repo
    as_written = without_repos(card, manifest.name, main, f"{main}-{DRAFTER}")
    return None if manifest.is_own_card(as_written.encode()) else card


def outlasts(card: str, old: Manifest, new: Manifest) -> bool:
    """Whether an edited card stays when `new` is pushed: its weights stay, and a rung is added or measured."""
    displaced = new.displaces(old)
    return not displaced or (bool(sizes_in(card)) and all(each.tensors == new.tensors for each in displaced))


def edited_files(repo: HubRepo, manifest: Manifest) -> list[str]:
    """The files, other than the card, that were changed or added in the repo and that a push would replace."""

    def is_edited(file: str) -> bool:
        if repo.files[file] > _LARGEST_READ:
            return repo.files[file] != manifest.files[file]
        return file_checksum(file, read_file(repo, file)) != manifest.file_checksums[file]

    added = [file for file in repo.files if is_model_file(file) and file not in (*manifest.files, MANIFEST)]
    added = [] if manifest.variant else added  # No loader of such a format reads them, so a push leaves them.
    return [*added, *filter(is_edited, sorted(repo.files.keys() & manifest.file_checksums.keys()))]
