"""Lists the Hub's repos. One listing gives the commit and access of all models of an author."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from huggingface_hub import ModelInfo
from huggingface_hub.errors import DisabledRepoError, GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.hf_api import ExpandModelProperty_T

from hubquant.checkpoints import hub_calls
from hubquant.errors import HubquantError
from hubquant.output.publishing.visibility import Access, access_in

_FIELDS: list[ExpandModelProperty_T] = [
    "sha", "private", "gated", "disabled", "createdAt", "downloads", "pipeline_tag", "tags",
]  # fmt: skip


@dataclass(frozen=True)
class Listed:
    """A model repo as the Hub described it in this run. Whatever the Hub did not say is None."""

    id: str
    access: Access
    commit: str | None = None
    created: datetime | None = None
    downloads: int | None = None
    pipeline_tag: str | None = None
    licenses: tuple[str, ...] | None = None

    @property
    def name(self) -> str:
        return self.id.rpartition("/")[2]


class Catalog:
    """Asks the Hub about each author and each repo at most once in a run. A failure is remembered too."""

    def __init__(self) -> None:
        self._listings: dict[str, Mapping[str, Listed] | HubquantError] = {}
        self._answers: dict[tuple[str, str | None], Listed | HubquantError | None] = {}

    def models_of(self, author: str) -> Mapping[str, Listed]:
        """Return an author's models, newest first, by their ids in lower case.

        The Hub lists nothing for a name in another case, so the first call must spell `author` as the Hub does.
        """
        if author.lower() not in self._listings:
            try:
                models = hub_calls.call(
                    lambda: list(hub_calls.api().list_models(author=author, sort="created_at", expand=_FIELDS)), author
                )
                self._listings[author.lower()] = {
                    info.id.lower(): _listed(info) for info in models if not info.disabled
                }
            except HubquantError as error:
                self._listings[author.lower()] = error
        if isinstance(listing := self._listings[author.lower()], HubquantError):
            raise listing
        return listing

    def list_if_possible(self, author: str) -> None:
        """List an author's models to save requests. If the listing fails, `find` asks for each repo by name."""
        if author.lower() not in self._listings:
            try:
                self.models_of(author)
            except HubquantError:
                del self._listings[author.lower()]

    def find(self, repo: str, revision: str | None = None) -> Listed | None:
        """Describe a repo, or return None if the Hub says that it is missing, disabled or private to someone else.

        A listing can be incomplete, so a repo that is absent from one is asked for by name. If its author's listing
        has failed, that error is raised, because a request for each repo would only fail many times over.
        """
        author = author_of(repo)
        if author in self._listings and not revision and (listed := self.models_of(author).get(repo.lower())):
            return listed
        key = repo.lower(), revision
        if key not in self._answers:
            try:
                self._answers[key] = hub_calls.call(lambda: _ask_for(repo, revision), repo)
            except HubquantError as error:
                self._answers[key] = error
        if isinstance(answer := self._answers[key], HubquantError):
            raise answer
        return answer

    def in_listing(self, repo: str) -> Listed | None:
        """Describe a repo if its author's listing has it. This takes no request beyond that listing."""
        return self.models_of(author_of(repo)).get(repo.lower())


def author_of(repo: str) -> str:
    """Return the user or organisation in a repo's id, in lower case."""
    return repo.partition("/")[0].lower()


def spelled_authors(repos: Iterable[str]) -> dict[str, str]:
    """Return the repos' authors in lower case, each with the spelling that its last repo has."""
    return {author_of(repo): repo.partition("/")[0] for repo in repos}


def author_exists(author: str) -> bool:
    """Return whether the Hub has this user or organisation. The listing of an unknown author is only empty."""

    def ask() -> bool:
        api = hub_calls.api()
        for overview in (api.get_organization_overview, api.get_user_overview):
            try:
                overview(author)
            except HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise
            else:
                return True
        return False

    return hub_calls.call(ask, author)


def _ask_for(repo: str, revision: str | None) -> Listed | None:
    try:
        info = hub_calls.api().model_info(repo, revision=revision, expand=_FIELDS, timeout=hub_calls.TIMEOUT)
    except GatedRepoError:
        return Listed(repo, Access.GATED)
    except (RepositoryNotFoundError, DisabledRepoError):
        return None
    return None if info.disabled else _listed(info)


def _listed(info: ModelInfo) -> Listed:
    access = access_in(info)
    licenses = tuple(tag.removeprefix("license:") for tag in map(str, info.tags or ()) if tag.startswith("license:"))
    return Listed(
        info.id,
        access,
        info.sha,
        info.created_at,
        info.downloads,
        info.pipeline_tag,
        licenses if info.tags is not None else None,
    )
