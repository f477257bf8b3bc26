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

_FEW = 10  # With more new repos than this, one more listing tells which of them have a manifest.


def take_stock(records: dict[str, RepoRecord], namespaces: Iterable[str], catalog: Catalog, progress: Progress) -> bool:
    """Bring the records of these namespaces' repos up to date. Return whether all of them could be checked."""
    is_complete = True
    for namespace in namespaces:
        try:
            listing = catalog.models_of(namespace)
            changed = [repo for name, repo in listing.items() if not _is_current(records.get(name), repo)]
            with_manifest = _repos_with_manifest(namespace) if len(changed) > _FEW else None
        except HubquantError as error:
            progress.warn(f"The repos of {namespace} could not be listed, so this run may miss orphans. {error}")
            is_complete = False
            continue
        unread = []
        for repo in changed:
            name = repo.id.lower()
            if with_manifest is None or with_manifest.get(name, True) or (name in records and records[name].sources):
                unread.append(repo.id)
            else:
                records[name] = RepoRecord(id=repo.id, commit=repo.commit)
        for name in [name for name in records if author_of(name) == namespace.lower() and name not in listing]:
            if records[name].variants:  # Only the Hub's answer for that very repo shows that it is gone.
                unread.append(records[name].id)
            elif not records[name].sources:
                del records[name]
        for name in unread:
            try:
                read_repo(records, name)
            except HubquantError as error:
                progress.warn(f"{name} could not be read, so this run may miss that it is an orphan. {error}")
                is_complete &= isinstance(error, InputError)  # No later run could read it either.
    return is_complete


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
        records[name.lower()] = replace(old, commit=repo.commit)  # A damaged manifest does not disown the weights.
    else:
        records[name.lower()] = RepoRecord(id=repo.repo, commit=repo.commit, sources=old.sources)


def _is_current(record: RepoRecord | None, repo: Listed) -> bool:
    return bool(record and repo.commit and record.commit == repo.commit)


def _repos_with_manifest(namespace: str) -> dict[str, bool]:
    models = hub_calls.call(lambda: list(hub_calls.api().list_models(author=namespace, expand=["siblings"])), namespace)
    return {
        info.id.lower(): any(file.rfilename == MANIFEST for file in info.siblings)
        for info in models
        if info.siblings is not None
    }
