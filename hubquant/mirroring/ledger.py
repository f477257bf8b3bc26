"""Reads a mirror's state during a run, and writes each turn's outcome back to the state."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from hubquant.errors import HubquantError
from hubquant.mirroring.catalog import Catalog, author_of
from hubquant.mirroring.orphans import hide_unfinished
from hubquant.mirroring.stamps import find_sources, stamp_of
from hubquant.mirroring.state import CopyRecord, Identity, RepoRecord
from hubquant.mirroring.state_repo import StateRepo
from hubquant.mirroring.stock import read_repo
from hubquant.mirroring.turn import SourceUpdate, Turn, result_for
from hubquant.mirroring.wanted import Copy, key_of, repo_of, with_drafter
from hubquant.mirroring.watching import Selection
from hubquant.records.results import Mirrored

_SECONDS_BETWEEN_SAVES = 300


class Ledger:
    """One mirror's part of the state. `stock` has the repos of all mirrors, and `records` this mirror's copies."""

    def __init__(self, store: StateRepo, catalog: Catalog, identity: Identity, selection: Selection) -> None:
        self._store, self._catalog, self._saved_at = store, catalog, time.monotonic()
        self._copies = {copy.key: copy for copy in selection.copies}
        mirror = store.state.check_in(identity, [*self._copies, *(copy.key for copy, _ in selection.dropped)])
        self.stock, self.records = store.state.repos, store.state.copies[mirror]
        self.asked_by_others = frozenset(store.state.asked_by_others(mirror))

    @property
    def ever_asked(self) -> frozenset[str]:
        """The keys of the copies that this mirror has asked for, in this run or an earlier one."""
        return frozenset(key for key, record in self.records.items() if record.was_ever_asked)

    def save(self) -> None:
        self._store.save()
        self._saved_at = time.monotonic()

    def record_asked_copies(self, unlisted_authors: set[str], dry_run: bool) -> None:
        """Record the copies that the config asks for. Forget a dropped copy once nothing of it is published."""
        for key, copy in self._copies.items():
            record = self.records.get(key) or CopyRecord(source=copy.source)
            self.records[key] = structs.replace(record, source=copy.source, is_asked=True, was_ever_asked=True)
        for key, record in list(self.records.items()):
            if key in self._copies or author_of(record.source) in unlisted_authors:
                continue
            repo = repo_of(key)
            self.records[key] = structs.replace(record, is_asked=False, stamp="")
            if not any(name in self.stock and self.stock[name].variants for name in with_drafter(repo)):
                with suppress(HubquantError):
                    is_wanted = repo in map(repo_of, (*self._copies, *self.asked_by_others))
                    if record.was_ever_asked and not (dry_run or is_wanted):
                        hide_unfinished(repo, self._catalog)
                    if record.fault is None:
                        del self.records[key]

    def forget(self, copies: Iterable[Copy]) -> None:
        """Forget that these copies were deleted or have failed, so that later runs finish what this one begins."""
        for copy in copies:
            self.records[copy.key] = CopyRecord(source=copy.source)
            if (repo := self.stock.get(copy.repo.lower())) and not repo.variants:
                del self.stock[copy.repo.lower()]

    def known_results(self, copies: Sequence[Copy]) -> list[Mirrored] | None:
        """Return the results of a source's copies if nothing has changed since their last full check."""
        results = []
        for copy in copies:
            record = self.records[copy.key]
            if not (record.status and record.stamp) or record.stamp != stamp_of(copy, record.status, self._catalog, {}):
                return None
            source = self._catalog.find(copy.source, copy.revision)
            results.append(
                replace(result_for(copy, record.status, record.reason), commit=source.commit if source else None)
            )
        return list(map(self._with_figures, results))

    def with_state(self, update: SourceUpdate) -> SourceUpdate:
        """Return the update with what the state knows of its copies."""
        # A stamp must have the source's commit from before the turn, so the catalog is made to remember it now.
        for copy in update.copies:
            with suppress(HubquantError):
                find_sources(copy, self._catalog)
        repos = (copy.repo.lower() for copy in update.copies)
        return replace(
            update,
            previously_made={repo for repo in repos if repo in self.stock and self.stock[repo].sources},
            read_error=self._store.read_error,
            save_error=self._store.save_error,
            faults={copy.key: fault for copy in update.copies if (fault := self.records[copy.key].fault)},
        )

    def record(self, turn: Turn) -> list[Mirrored]:
        """Record a turn, and return its results with their sizes. A new copy or a failure is saved at once."""
        published = {each.repo: each.commit for result in turn.results for each in result.published}
        seen = {repo: commit for verdict in turn.verdicts.values() for repo, commit in verdict.commits.items()}
        for repo, commit in (published | seen).items():
            if repo.lower() not in self.stock or self.stock[repo.lower()].commit != commit:
                with suppress(HubquantError):  # The next run reads the repo.
                    read_repo(self.stock, repo)
        results = list(map(self._with_figures, turn.results))
        for result in results:
            self._record_result(result, turn)
        if published or turn.faults or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()
        return results

    def _with_figures(self, result: Mirrored) -> Mirrored:
        """Add the size and the KL divergence of the copy that is published now."""
        if result.status not in ("converted", "refreshed", "would-refresh", "up-to-date"):
            return result
        repos = map(self.stock.get, with_drafter(str(result.repo).lower()))
        made = [repo.variants[result.variant] for repo in repos if repo and result.variant in repo.variants]
        return replace(result, size=sum(each.size for each in made), kl=made[0].kl) if made else result

    def managed_repos(self, namespace: str) -> list[RepoRecord]:
        """Return the copies in the mirror's namespace, and those elsewhere that it has asked for.

        Another namespace may have mirrors of its own, of which this state knows nothing.
        """
        own = _repos_of(self.ever_asked)
        repos = (repo for name, repo in self.stock.items() if author_of(name) == namespace.lower() or name in own)
        return [repo for repo in repos if repo.variants]

    def stored_bytes(self, namespace: str) -> int:
        """Return the size of the weight files in all copies, except those that only other mirrors ask for."""
        theirs = _repos_of(self.asked_by_others) - _repos_of(self._copies)
        return sum(repo.size for repo in self.managed_repos(namespace) if repo.id.lower() not in theirs)

    def _record_result(self, result: Mirrored, turn: Turn) -> None:
        key = key_of(result.repo or "", result.variant)
        if result.status == "deferred":
            return
        old = self.records.get(key) or CopyRecord(source=result.source, is_asked=False, was_ever_asked=False)
        status, reason, commits = turn.verdicts.get(key, (result.status, result.reason, {}))
        fault = turn.faults.get(key, None if result.published else old.fault)
        is_lasting = key in turn.verdicts and not (fault and fault.retry_at)
        stamp = stamp_of(self._copies[key], status, self._catalog, commits) if is_lasting else ""
        self.records[key] = structs.replace(old, status=status, reason=reason, stamp=stamp, fault=fault)
        is_news = (result.status, result.reason) != (old.status, old.reason) and result.status != "up-to-date"
        if result.published or is_news:
            self._store.add_to_history(result)


def _repos_of(keys: Iterable[str]) -> set[str]:
    return {repo for key in keys for repo in with_drafter(repo_of(key))}
