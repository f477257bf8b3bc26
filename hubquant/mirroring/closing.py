"""Makes a copy's repos private if they are more open than its source is, or than its config entry allows."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from hubquant.checkpoints.hub_repo import HubRepo
from hubquant.errors import HubquantError
from hubquant.mirroring.catalog import Catalog
from hubquant.mirroring.upstream import Upstream
from hubquant.mirroring.wanted import Copy
from hubquant.output.publishing.side_branch import has_branch
from hubquant.output.publishing.visibility import Access, access_to, set_private
from hubquant.output.reconciling.contents import repo_contents
from hubquant.progress import Progress
from hubquant.text import listed


class Closing(NamedTuple):
    """The outcome of checking a copy's visibility. `remark` goes into the reason of the copy's result."""

    remark: str = ""
    was_closed: bool = False  # A repo was made private, or would be in a dry run.
    has_failed: bool = False  # A repo may still be too open.


def close_by_listings(
    copies: Sequence[Copy], catalog: Catalog, dry_run: bool, progress: Progress
) -> dict[str, Closing]:
    """Close the copies that the listings show to be too open. Return the outcomes by the copies' keys."""
    closings = {}
    for copy in copies:
        if _looks_too_open(copy, catalog):
            try:
                closings[copy.key] = close_if_too_open(copy, None, dry_run, progress)
            except HubquantError as error:  # The source's turn tries again.
                remark = f"It is more open than it may be, and could not be made private. {error}"
                progress.warn(f"{copy.title}: {remark}")
                closings[copy.key] = Closing(remark, has_failed=True)
    return closings


def close_if_too_open(copy: Copy, upstream: Upstream | None, dry_run: bool, progress: Progress) -> Closing:
    """Ask the Hub for the access to a copy's repos, and make a repo private if it is too open.

    Without `upstream`, the Hub is asked for the source's access too. A source that cannot be found may only be hidden
    from this token, so its copies get a warning and stay public.
    """
    if upstream and upstream.access is Access.PUBLIC and not copy.entry.private:
        return Closing()
    too_open, orphaned = [], []
    for name, (access, sources) in _visible_repos(copy).items():
        source_accesses = [upstream.access] if upstream else [access_to(source) for source in sources]
        strictest = max(source_access or Access.PUBLIC for source_access in source_accesses)
        if access < (Access.PRIVATE if copy.entry.private else strictest):
            too_open.append(name)
        elif None in source_accesses:
            orphaned.append(name)

    sentences = []
    if too_open:
        if not dry_run:
            for name in too_open:
                set_private(name)
        cause = "as `private` asks" if copy.entry.private else "because its source is private or gated"
        sentences.append(f"{listed(too_open)} {'would be made' if dry_run else 'was made'} private, {cause}.")
    if orphaned:
        sentences.append(
            f"{listed(orphaned)} is still public, and its source can no longer be found. Check that you may still "
            "offer the copy."
        )
    for sentence in sentences:
        progress.warn(sentence)
    return Closing(" ".join(sentences), was_closed=bool(too_open))


def _looks_too_open(copy: Copy, catalog: Catalog) -> bool:
    """Return whether the listings show that one of the copy's repos is too open."""
    with suppress(HubquantError):
        repos = [repo for name in copy.claimed_repos if (repo := catalog.in_listing(name))]
        if repos := [repo for repo in repos if repo.access is not Access.PRIVATE]:
            parts = (catalog.find(name) for name in (copy.source, copy.adapter) if name)
            allowed = max((part.access for part in parts if part), default=Access.PUBLIC)
            return copy.entry.private or any(repo.access < allowed for repo in repos)
    return False


def _visible_repos(copy: Copy) -> dict[str, tuple[Access, list[str]]]:
    """Return the copy's repos that a mirror made and that are not private, each with its access and its sources."""
    repos: dict[str, tuple[Access, list[str]]] = {}
    for name in dict.fromkeys((copy.repo, copy.drafter_repo)):
        access = access_to(name)
        if access is not None and access is not Access.PRIVATE and (sources := _mirrored_sources(name, copy)):
            repos[name] = access, sources
    return repos


def _mirrored_sources(repo: str, copy: Copy) -> list[str]:
    """Return the Hub ids that a repo was made from, if a mirror made it from the copy's source, or else []."""
    contents = repo_contents(HubRepo(repo, None))
    # A paused run has left only a side branch, whose shards are as public as the repo.
    if not contents.files and has_branch(repo, copy.variant):
        return [copy.source, *filter(None, [copy.adapter])]
    manifest = next((variant for variant in contents.variants if variant.mirror), None)
    sources = [part.title for part in manifest.source.parts] if manifest else []
    return sources if copy.source.lower() in map(str.lower, sources) else []
