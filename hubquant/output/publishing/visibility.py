"""Reads and sets who can download a source or its copy. Nothing is cached, because an owner can change access."""

from enum import IntEnum

from huggingface_hub import ModelInfo
from huggingface_hub.errors import DisabledRepoError, GatedRepoError, RepositoryNotFoundError

from hubquant.checkpoints import hub_calls
from hubquant.checkpoints.hub_repo import HubRepo
from hubquant.output.publishing.side_branch import branches
from hubquant.records.manifest import Manifest

_HIDDEN = "hubquant-hidden"  # This branch marks an empty repo that is private only because a run failed to fill it.


class Access(IntEnum):
    """Who can download a repo, from the most open setting to the least."""

    PUBLIC = 0
    GATED = 1
    PRIVATE = 2


def access_of(repo: HubRepo) -> Access:
    """Return the access level of a `HubRepo`, without another request."""
    return Access.PRIVATE if not repo.is_public else Access.GATED if repo.origin.restricted else Access.PUBLIC


def access_in(info: ModelInfo) -> Access:
    """Return the access level that the Hub states in a model's info."""
    return Access.PRIVATE if info.private else Access.GATED if info.gated else Access.PUBLIC


def access_to(repo: str) -> Access | None:
    """Ask the Hub for the access to a repo. Return None if the repo is missing, or private to someone else."""

    def ask() -> Access | None:  # `repo_exists` is avoided, because it has no timeout.
        try:
            info = hub_calls.api().model_info(repo, timeout=hub_calls.TIMEOUT)
        except GatedRepoError:
            return Access.GATED
        except (RepositoryNotFoundError, DisabledRepoError):
            return None
        return access_in(info)

    return hub_calls.call(ask, repo)


def access_to_source(manifest: Manifest) -> Access:
    """Return the access to the least open part of the source. A Hub source that cannot be found counts as private."""
    levels = []
    for part in manifest.source.parts:
        if part.repo:
            levels.append(Access.PRIVATE if (access := access_to(part.repo)) is None else access)
        else:  # A folder has no Hub settings, but a downloaded card still shows that the model is gated.
            levels.append(Access.GATED if part.restricted else Access.PUBLIC)
    base, source = manifest.card.base_model, manifest.source
    # A local folder that is named after the card's base model is taken for a download of that repo.
    if base and not source.repo and base.rpartition("/")[2].lower() == source.name.lower():
        levels.append(access_to(base) or Access.PUBLIC)
    return max(levels)


def set_private(repo: str, is_private: bool = True) -> None:
    hub_calls.call(lambda: hub_calls.api().update_repo_settings(repo, private=is_private), repo)


def hide_if_empty(repo: str) -> None:
    """Make a public repo private until the next push to it, if it holds no model."""
    if access_to(repo) is Access.PUBLIC and not HubRepo(repo, None).files:
        hub_calls.call(lambda: hub_calls.api().create_branch(repo, branch=_HIDDEN, exist_ok=True), repo)
        set_private(repo)


def is_hidden(repo: str) -> bool:
    """Whether `hide_if_empty` has marked the repo."""
    return _HIDDEN in branches(repo)


def unhide(repo: str, may_be_public: bool) -> None:
    """Remove the mark of `hide_if_empty`, and make the repo public again if it may be."""
    if may_be_public:
        set_private(repo, False)
    hub_calls.call(lambda: hub_calls.api().delete_branch(repo, branch=_HIDDEN), repo)
