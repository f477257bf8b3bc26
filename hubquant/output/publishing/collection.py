"""Groups a model's published sizes in a collection, and puts the table of all sizes on each card.

The collection is the only record of which repos are siblings. Through it, a later run on any machine finds them all.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from huggingface_hub import Collection, CommitOperationAdd, HfApi

from hubquant.checkpoints import hub_calls
from hubquant.checkpoints.file_store import read_file
from hubquant.checkpoints.hub_repo import HubRepo
from hubquant.errors import HubquantError, InputError
from hubquant.output.generated_files import sizes_files
from hubquant.output.publishing.visibility import Access, access_to
from hubquant.output.reconciling.contents import Contents, FileState, repo_contents
from hubquant.progress import Progress
from hubquant.records.files import CARD
from hubquant.records.manifest import Manifest
from hubquant_cards import sizes_in

_LONGEST_TITLE = 60  # The Hub's limit.
_TITLE_ENDING = ", quantized"
_WEBSITE = "https://huggingface.co"  # HF_ENDPOINT may be a proxy, which a card's readers cannot reach.


class Links(NamedTuple):
    """The URLs of a model's collections, and whether every collection and card was brought up to date."""

    urls: list[str]
    is_complete: bool


def link_published(model: str, repos: Sequence[str], creates_collection: bool, progress: Progress) -> Links:
    """Add repos to the model's collection in each of their namespaces, and renew their tables of sizes.

    A missing collection is created only if `creates_collection`. A failure is only a warning, because the models are
    already published.
    """
    by_namespace = defaultdict(list)
    for repo in dict.fromkeys(repos):
        by_namespace[repo.partition("/")[0]].append(repo)
    links = [_link_in_namespace(model, group, creates_collection, progress) for group in by_namespace.values()]
    return Links([url for each in links for url in each.urls], all(each.is_complete for each in links))


def _link_in_namespace(model: str, repos: Sequence[str], creates_collection: bool, progress: Progress) -> Links:
    api, namespace = hub_calls.api(), repos[0].partition("/")[0]
    title, collection = model[: _LONGEST_TITLE - len(_TITLE_ENDING)] + _TITLE_ENDING, None
    is_complete = True
    try:
        collection = hub_calls.call(lambda: _find_collection(api, namespace, title), namespace)
        if creates_collection and not collection:
            is_private = all(access_to(repo) is Access.PRIVATE for repo in repos)
            create = partial(api.create_collection, title, namespace=namespace, private=is_private, exists_ok=True)
            collection = hub_calls.call(create, namespace)
        members = [item.item_id for item in collection.items if item.item_type == "model"] if collection else []
        for repo in repos:
            if collection and repo not in members:
                hub_calls.call(partial(api.add_collection_item, collection.slug, repo, "model", exists_ok=True), repo)
    except HubquantError as error:
        members, is_complete = [], False
        if creates_collection or collection:
            progress.warn(f"The collection {title!r} was not updated. {error}")
    if creates_collection or collection:
        own = [repo for repo in (*members, *repos) if repo.startswith(f"{namespace}/")]
        is_complete &= _renew_cards(api, list(dict.fromkeys(own)), collection, progress)
    return Links([collection.url] if collection else [], is_complete)


def _find_collection(api: HfApi, namespace: str, title: str) -> Collection | None:
    """Find a collection by its title. The collection is then fetched, because a listing has only its first items."""
    slug = next((each.slug for each in api.list_collections(owner=namespace) if each.title == title), None)
    return api.get_collection(slug) if slug else None


def _renew_cards(api: HfApi, names: Sequence[str], collection: Collection | None, progress: Progress) -> bool:
    """Renew the table of sizes on the card of each named repo. Return whether that has worked."""
    found: list[tuple[HubRepo, Contents, Manifest]] = []
    try:
        for name in names:
            with suppress(InputError):  # The repo may have been deleted.
                existing = repo_contents(repo := HubRepo(name, None))
                if existing.manifest and not existing.manifest.is_drafter:
                    found.append((repo, existing, existing.manifest))
        for repo, existing, _ in found:
            # A public card must not name a private repo or collection.
            shown = {_link(other): manifest for other, _, manifest in found if other.is_public or not repo.is_public}
            address = ""
            if collection and not (collection.private and repo.is_public):
                address = f"{_WEBSITE}/collections/{collection.slug}"
            _renew_card(api, repo, existing, shown, address, progress)
    except HubquantError as error:
        progress.warn(f"The cards' tables of sizes are not up to date. The next push renews them. {error}")
        return False
    return True


def _renew_card(
    api: HfApi, repo: HubRepo, existing: Contents, family: Mapping[str, Manifest], collection: str, progress: Progress
) -> None:
    card = existing.card()
    if not sizes_in(card) and (not card or existing.state(CARD) is FileState.EDITED):
        progress.say(f"The card of {repo.repo} was edited and has no marks for a table of sizes, so it gets none")
        return
    files = sizes_files(card, _link(repo), family, collection)
    changed = {file: data for file, data in files.items() if file not in repo.files or read_file(repo, file) != data}
    if changed:
        # `parent_commit` keeps this commit from overwriting an edit that the user has made in the meantime.
        commit = partial(api.create_commit, repo.repo, commit_message="List all sizes", parent_commit=repo.commit)
        hub_calls.call(lambda: commit([CommitOperationAdd(file, data) for file, data in changed.items()]), repo.repo)
        progress.say(f"Renewed the table of sizes of {repo.repo}")


def _link(repo: HubRepo) -> str:
    return f"{_WEBSITE}/{repo.repo}"
