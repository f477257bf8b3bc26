"""Groups a model's published sizes in a collection, and puts the table of all sizes on each card.

The collection is the only record of which repos are siblings. Through it, a later run on any machine finds them all.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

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


def link_published(model: str, repos: Sequence[str], creates_collection: bool, progress: Progress) -> str | None:
    """Add repos of one namespace to the model's collection, renew their tables, and return the collection's address.

    A missing collection is created only if `creates_collection`. A failure is only a warning, because the models are
    already published.
    """
    api, namespace = hub_calls.api(), repos[0].partition("/")[0]
    title, collection = model[: _LONGEST_TITLE - len(_TITLE_ENDING)] + _TITLE_ENDING, None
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
        members = []
        if creates_collection or collection:
            progress.warn(f"The collection {title!r} was not updated. {error}")
    if creates_collection or collection:
        own = [repo for repo in (*members, *repos) if repo.startswith(f"{namespace}/")]
        _renew_cards(api, list(dict.fromkeys(own)), collection, progress)
    return collection.url if collection else None


def _find_collection(api: HfApi, namespace: str, title: str) -> Collection | None:
    """Find a collection by its title. The collection is then fetched, because a listing has only its first items."""
    slug = next((each.slug for each in api.list_collections(owner=namespace) if each.title == title), None)
    return api.get_collection(slug) if slug else None


def _renew_cards(api: HfApi, names: Sequence[str], collection: Collection | None, progress: Progress) -> None:
    """Renew the table of sizes on the card of each named repo."""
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
