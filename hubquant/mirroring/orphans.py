"""Accounts for the copies that get no turn, because their source is gone or the config no longer asks for them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from hubquant.errors import HubquantError
from hubquant.mirroring.catalog import Catalog, author_of
from hubquant.mirroring.state import RepoRecord, timestamp
from hubquant.mirroring.wanted import key_of, repo_of, with_drafter
from hubquant.mirroring.watching import GONE, Selection
from hubquant.model.weights import DRAFTER
from hubquant.output.publishing.side_branch import BRANCH, branches
from hubquant.output.publishing.visibility import Access, hide_if_empty, set_private
from hubquant.progress import Progress
from hubquant.records.results import Mirrored

_NOT_ASKED = "The config no longer asks for it."
_NOT_KNOWN = "This mirror has no record of asking for it, so `orphans` does not apply."


def drop_vanished_models(selection: Selection, catalog: Catalog, stock: Mapping[str, RepoRecord]) -> None:
    """Drop each published copy whose source the Hub cannot find. An unpublished copy stays, and fails in its turn."""
    kept = []
    for copy in selection.copies:
        record, is_gone = stock.get(copy.repo.lower()), False
        if record and record.variants and author_of(copy.source) not in selection.unlisted_authors:
            with suppress(HubquantError):  # The source's turn reports the error.
                is_its_copy = copy.source.lower() in map(str.lower, record.sources)
                is_gone = is_its_copy and copy.variant in record.variants and not all(map(catalog.find, record.sources))
        if is_gone:
            selection.dropped.append((copy, GONE))
            selection.withdrawn.add(copy.key)
        else:
            kept.append(copy)
    selection.copies = kept


@dataclass(frozen=True)
class OrphanCheck:
    """Reports the copies that no running mirror asks for. Closes them if their source or `orphans` demands it."""

    selection: Selection
    catalog: Catalog
    ever_asked: frozenset[str]  # The keys of the copies that this mirror has asked for.
    asked_by_others: frozenset[str]
    closes_orphans: bool
    dry_run: bool
    progress: Progress

    def account_for(self, repos: Iterable[RepoRecord]) -> Iterator[Mirrored]:
        """Yield a result for each orphan among the presets of these repos."""
        asked = {copy.key: copy.source.lower() for copy in self.selection.copies}
        claimed = {repo for copy in self.selection.copies for repo in copy.claimed_repos}
        reasons = {copy.key: reason for copy, reason in self.selection.dropped}
        known = {*asked, *reasons, *self.ever_asked, *self.asked_by_others}
        for repo in repos:
            keys = {variant: key_of(repo.id, variant) for variant in repo.variants}
            # A drafter shares the fate of its model, unless a config has asked for the drafter alone.
            model = repo.id.removesuffix(f"-{DRAFTER}")
            keys = {variant: key if key in known else key_of(model, variant) for variant, key in keys.items()}
            # An entry that wants the repo for another source fails, and never checks this copy's source.
            if all(asked.get(key, "") in map(str.lower, repo.sources) for key in keys.values()):
                continue
            unasked = {variant: key for variant, key in keys.items() if key not in asked}
            try:
                yield from self._account_for_repo(repo, unasked, reasons, is_in_use=repo.id.lower() in claimed)
            except HubquantError as error:
                self.progress.warn(f"{repo.id} failed: {error}")
                yield Mirrored(repo.sources[-1], repo.id, "failed", str(error), time=timestamp())

    def _account_for_repo(
        self, repo: RepoRecord, keys: Mapping[str, str], reasons: Mapping[str, str], is_in_use: bool
    ) -> list[Mirrored]:
        """Close the repo if need be, and return its orphans. `keys` has the presets that this mirror does not want."""
        is_unlisted = any(author_of(source) in self.selection.unlisted_authors for source in repo.sources)
        orphans = {
            variant: key
            for variant, key in keys.items()
            if not is_unlisted and (key not in self.asked_by_others or reasons.get(key) == GONE)
        }
        try:
            listed = self.catalog.find(repo.id)
            access = listed.access if listed else Access.PRIVATE
            sources = [] if access is Access.PRIVATE else [self.catalog.find(source) for source in repo.sources]
        except HubquantError:
            if orphans:
                raise
            return []  # The failed listing is reported, or the other mirror will check this copy.

        is_ours = all(key in self.ever_asked or key in self.selection.withdrawn for key in orphans.values())
        is_all_orphaned = len(orphans) == len(repo.variants) and not is_in_use and not self._is_used_by_others(repo)
        cause, remark = "", ""
        if any(source and access < source.access for source in sources):
            cause = "because its source is private or gated"
        elif access is Access.PRIVATE:
            remark = "It is private."
        elif self.closes_orphans and is_all_orphaned and is_ours:
            cause = "as `orphans` asks"
        elif not is_all_orphaned:
            remark = "Its repo stays public, because another preset in it or another mirror needs it."
        else:
            remark = f"It is still public. {_NOT_KNOWN if self.closes_orphans else ''}".strip()
        if cause:
            if not self.dry_run:
                set_private(repo.id)
            remark = f"It {'would be made' if self.dry_run else 'was made'} private, {cause}."
            self.progress.warn(f"{repo.id}{remark.removeprefix('It')}")

        results = []
        for variant, key in orphans.items():
            reason = reasons.get(key) or (_NOT_ASKED if all(sources) else GONE)
            made = repo.variants[variant]
            result = Mirrored(repo.sources[-1], repo.id, "orphaned", f"{reason} {remark}", variant=variant)
            results.append(replace(result, size=made.size, kl=made.kl, time=timestamp()))
        return results

    def _is_used_by_others(self, repo: RepoRecord) -> bool:
        return any(repo_of(key) == repo.id.lower() for key in self.asked_by_others)


def hide_unfinished(repo: str, catalog: Catalog) -> None:
    """Make a repo private if all that it holds is a side branch, whose shards are as public as the repo."""
    for name in with_drafter(repo):
        listed = catalog.in_listing(name)
        if listed and listed.access is Access.PUBLIC and any(b.startswith(BRANCH) for b in branches(listed.id)):
            hide_if_empty(listed.id)
