"""Reads a repo that hubquant may have published."""

from hubquant.sources.hub_repo import HubRepo
from hubquant.sources.store import read_file
from hubquant.values.files import CARD, DRAFTER, MANIFEST
from hubquant.values.manifest import Manifest, manifest_if_sound
from hubquant_cards import without_repos


def published_manifest(repo: HubRepo) -> Manifest | None:
    return manifest_if_sound(read_file(repo, MANIFEST)) if MANIFEST in repo.files else None


def edited_card(repo: HubRepo, manifest: Manifest) -> str | None:
    """The repo's card, if it is not the one that hubquant wrote."""
    if CARD not in repo.files:
        return None
    card = read_file(repo, CARD).decode("utf-8-sig", errors="replace")
    main = repo.repo.removesuffix(f"-{DRAFTER}") if manifest.is_drafter else repo.repo
    as_written = without_repos(card, manifest.name, main, f"{main}-{DRAFTER}")
    return None if manifest.is_own_card(as_written.encode()) else card
