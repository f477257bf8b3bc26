"""Finds every repo that a mirror has made in a namespace. A manifest is read only if its repo has a new commit."""

from collections.abc import Iterable

from msgspec.structs import replace

from hubquant.checkpoints import hub_calls
from hubquant.checkpoints.hub_repo import find_repo
from hubquant.errors import HubquantError, InputError
from hubquant.mirroring.catalog import Catalog, Listed, author_of
from hubquant.mirroring.state import RepoRecord, Variant
from hubquant.output.reconciling.contents import repo_contents
from hubquant.progress import Progress
from hubquant.records.files import MANIFEST
from hubquant.records.results import Mirrored

_MIN_REPOS_TO_LIST = 11  # With this many changed repos, one more listing tells which of them have a manifest.


def take_stock(
    records: dict[str, RepoRecord], namespaces: Iterable[str], catalog: Catalog, progress: Progress
) -> list[Mirrored]:
    """Bring the records of these namespaces' repos up to date.

    Return a failed result for each namespace or repo that could not be checked, because it may hide an orphan.
    """
    failures = []
    for namespace in namespaces:
        try:
            unread = _repos_to_read(records, namespace, catalog)
        except HubquantError as error:
            reason = f"The repos of {namespace} could not be listed, so this run may miss orphans. {error}"
            progress.warn(reason)
            failures.append(Mirrored(f"{namespace}/*", None, "failed", reason))
            continue
        for name in unread:
            try:
                read_repo(records, name)
            except HubquantError as error:
                reason = f"{name} could not be read, so this run may miss that it is an orphan. {error}"
                progress.warn(reason)
                if not isinstance(error, InputError):  # A repo that no run can read must not fail every run.
                    failures.append(Mirrored(name, None, "failed", reason))
    return failures


def _repos_to_read(records: dict[str, RepoRecord], namespace: str, catalog: Catalog) -> list[str]:
    """Renew the records that the namespace's listing settles. Return the repos whose manifests must be read."""
    listing, unread = catalog.models_of(namespace), []
    changed = {name: repo for name, repo in listing.items() if not _is_current(records.get(name), repo)}
    has_manifest = _list_manifests(namespace) if len(changed) >= _MIN_REPOS_TO_LIST else {}
    for name, repo in changed.items():
        if has_manifest.get(name, True) or (name in records and records[name].sources):
            unread.append(repo.id)
        else:
            records[name] = RepoRecord(id=repo.id, commit=repo.commit)
    for name in [name for name in records if author_of(name) == namespace.lower() and name not in listing]:
        if records[name].variants:  # A listing may be incomplete, so the Hub is asked for the repo by name.
            unread.append(records[name].id)
        elif not records[name].sources:
            del records[name]
    return unread


def read_repo(records: dict[str, RepoRecord], name: str) -> None:
    """Renew one repo's record from its manifest."""
    repo, old = find_repo(name), records.get(name.lower(), RepoRecord(id=name))
    if not repo or repo.repo.lower() != name.lower():  # The Hub redirects the old name of a repo that was renamed.
        records[name.lower()] = RepoRecord(id=old.id, sources=old.sources)
        return
    manifest = repo_contents(repo).manifest
    if manifest and (made := [each for each in manifest.variants if each.mirror]):
        records[name.lower()] = RepoRecord(
            id=repo.repo,
            commit=repo.commit,
            sources=tuple(part.title for part in made[0].source.parts),
            variants={
                each.variant: Variant(
                    size=sum(each.shards.values()), kl=each.evaluation.kl if each.evaluation else None
                )
                for each in made
            },
            shared_size=sum(manifest.companion_files.values()),
        )
    elif not manifest and MANIFEST in repo.files:
        records[name.lower()] = replace(old, commit=repo.commit)  # A damaged manifest leaves the weights ours.
    else:
        records[name.lower()] = RepoRecord(id=repo.repo, commit=repo.commit, sources=old.sources)


def _is_current(record: RepoRecord | None, repo: Listed) -> bool:
    return bool(record and repo.commit and record.commit == repo.commit)


def _list_manifests(namespace: str) -> dict[str, bool]:
    """Return whether each of the namespace's repos has a manifest, by its id in lower case."""
    models = hub_calls.call(lambda: list(hub_calls.api().list_models(author=namespace, expand=["siblings"])), namespace)
    return {
        info.id.lower(): any(file.rfilename == MANIFEST for file in info.siblings)
        for info in models
        if info.siblings is not None
    }
