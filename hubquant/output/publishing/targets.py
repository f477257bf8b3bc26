"""Chooses each artifact's repo, and checks before any long work that the artifact can be published there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from huggingface_hub import ModelCard
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from yaml import YAMLError

from hubquant.checkpoints import hub_calls
from hubquant.checkpoints.hub_calls import LOG_IN
from hubquant.checkpoints.hub_repo import HubRepo, find_repo
from hubquant.checkpoints.scrubbing import credentials_in
from hubquant.errors import InputError
from hubquant.json_text import decode_text
from hubquant.model.weights import DRAFTER
from hubquant.output.publishing.visibility import (
    Access,
    access_of,
    access_to,
    access_to_source,
    is_hidden,
    set_private,
    unhide,
)
from hubquant.output.reconciling.contents import Contents, repo_contents
from hubquant.output.reconciling.file_rules import Action
from hubquant.output.reconciling.permission import Intent
from hubquant.output.reconciling.reconcile import Wanted, reconcile
from hubquant.output.reconciling.variants import label_advice
from hubquant.progress import Progress
from hubquant.records.files import CARD, is_weight_file
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import is_same_model
from hubquant.text import abbreviate, format_size
from hubquant_cards import with_repos

_FREE_PRIVATE_BYTES = 100 * 10**9
_ADVISED_FILES = 100  # The Hub advises at most this many files in one commit. A larger commit may time out.
_SMALL_FILES = 10  # Roughly how many files an artifact has besides its shards.


class Account:
    """The account that publishes. One instance serves a whole run, because the Hub limits `whoami` strictly."""

    @cached_property
    def _user(self) -> dict[str, Any]:
        if not hub_calls.token():
            raise InputError(f"Pushing needs a token with write access. {LOG_IN}.")
        return hub_calls.call(hub_calls.api().whoami, "your token")

    def full_name(self, repo: str) -> str:
        """Return the repo's id, in the user's namespace unless `repo` has another. Refuse a read-only token."""
        if self._user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError(f"Your token can only read, and pushing needs write access. {LOG_IN}, with a write token.")
        return repo if "/" in repo else f"{self._user['name']}/{repo}"

    def is_free(self, namespace: str) -> bool:
        """Whether the user or organisation has no paid plan, as far as the Hub says."""
        owners = (owner for owner in (self._user, *self._user.get("orgs", ())) if owner.get("name") == namespace)
        return not any(owner.get(key) for owner in owners for key in ("isPro", "isEnterprise", "plan"))


@dataclass(frozen=True)
class Destination:
    """Where the user wants a push to go. `repo` and `private` are the values of --repo and --private."""

    repo: str | None = None
    private: bool | None = None
    intent: Intent = Intent.CAREFUL
    account: Account = field(default_factory=Account)
    message: str = ""  # The commit message, if it is not the usual one.

    def repo_for(self, name: str) -> str:
        """Return the repo's id for an output of this name. A `repo` that ends in a slash is only a namespace."""
        repo = f"{self.repo or ''}{name}" if self.repo is None or self.repo.endswith("/") else self.repo
        _check_repo_name(repo)
        return self.account.full_name(repo)


@dataclass(frozen=True)
class Target:
    """One artifact's repo, checked and created. `private` is what the user asked for, if anything."""

    main_repo: str
    manifest: Manifest
    private: bool | None
    intent: Intent
    message: str = ""

    @property
    def drafter_repo(self) -> str:
        return f"{self.main_repo}-{DRAFTER}"

    @property
    def repo(self) -> str:
        return self.drafter_repo if self.manifest.is_drafter else self.main_repo


def prepare_targets(artifacts: Sequence[Wanted], destination: Destination, progress: Progress) -> list[Target]:
    """Refuse artifacts that cannot be published. Then create the repos, since checking write access needs a repo."""
    first = artifacts[0].manifest
    main = destination.repo_for(first.name)
    main = main.removesuffix(f"-{DRAFTER}") if first.is_drafter else main
    targets = [
        Target(main, each.manifest, destination.private, destination.intent, destination.message) for each in artifacts
    ]
    if destination.private is None:
        _check_metadata_was_read(first)
    allowed = _allowed_access(targets[0])
    found: dict[str, HubRepo] = {}
    for target, wanted in zip(targets, artifacts, strict=True):
        _check_repo_name(target.repo)
        _check_no_credentials(wanted)
        _check_card(target, _card_of(wanted))
        if target.repo.lower() in (str(part.repo).lower() for part in first.source.parts):
            raise InputError(f"{target.repo} is the source itself. Choose another repo with --repo.")
        if repo := find_repo(target.repo):
            found[target.repo] = repo
            _check_not_too_open(repo, allowed)
            if not wanted.is_published:
                _warn_of_replacing(wanted, repo_contents(repo), target.intent, progress)
    if found and len(targets) == 1 and not first.is_drafter:
        _handle_earlier_drafter(targets[0], allowed, progress)
    if not (found or first.is_drafter) and (lacking := _missing_card_facts(_card_of(artifacts[0]))):
        progress.warn(
            f"The card of {main} names no {' and no '.join(lacking)}. Convert with {' and '.join(lacking.values())}."
        )
    for target in targets:
        is_private = _create_or_restrict(target, found.get(target.repo), allowed)
        for note in _limit_notes(target, is_private, destination.account):
            progress.warn(note)
    return targets


def guard_access(target: Target, repo: HubRepo) -> bool:
    """Keep the repo from being more open than the source is now. Return whether the repo is private."""
    if not repo.is_public or (allowed := _allowed_access(target)) is Access.PUBLIC:
        return not repo.is_public
    _check_not_too_open(repo, allowed)
    if access_of(repo) < allowed:
        set_private(repo.repo)
    return access_of(repo) < allowed


def undo_hiding(target: Target) -> bool:
    """Make a repo that a mirror has hidden public again, if its source allows that. Return whether it became public."""
    if not is_hidden(target.repo):
        return False
    may_be_public = not target.private and _allowed_access(target) is Access.PUBLIC
    unhide(target.repo, may_be_public)
    return may_be_public


def _allowed_access(target: Target) -> Access:
    """Return the most open access that the source allows. With --private or --public, the source sets no limit."""
    return access_to_source(target.manifest) if target.private is None else Access.PUBLIC


def _check_not_too_open(repo: HubRepo, allowed: Access) -> None:
    """Refuse a non-empty repo that is more open than the source. The repo may have users, so its owner must decide."""
    if repo.files and access_of(repo) < allowed:
        raise InputError(
            f"The source is private or gated, or can no longer be found, and {repo.repo} is public. Add --private to "
            "make the repo private, or --public if the source's terms let you publish it."
        )


def _check_metadata_was_read(manifest: Manifest) -> None:
    """Refuse a source whose card could not be read."""
    if part := next((part for part in manifest.source.parts if part.card_fault), None):
        raise InputError(
            f"The card of {part.title} cannot be read, so its licence is unknown, and the model may be gated. "
            f"{part.card_fault} Mend that card and convert again, or give --private or --public."
        )


def _check_no_credentials(wanted: Wanted) -> None:
    """Refuse a small file with a credential, which an edit or an earlier release may have left there."""
    for file, data in wanted.files.items():
        if isinstance(data, bytes) and (places := credentials_in(file, data)):
            raise InputError(
                f"{file} holds a credential ({abbreviate(places)}), so nothing is published. Remove the credential "
                "from the file, or convert the model again with --force."
            )


def _card_of(wanted: Wanted) -> str:
    card = wanted.files[CARD]
    assert isinstance(card, bytes)
    return decode_text(card, errors="replace")


def _handle_earlier_drafter(target: Target, allowed: Access, progress: Progress) -> None:
    """Warn that this push does not update an existing drafter repo. Make that repo private if it is too open."""
    if (access := access_to(target.drafter_repo)) is None:
        return
    if access < (Access.PRIVATE if target.private else allowed):
        drafter = repo_contents(HubRepo(target.drafter_repo, None)).manifest
        if drafter and is_same_model(drafter.source, target.manifest.source):
            set_private(target.drafter_repo)
    progress.warn(f"This push has no drafter, so the files of {target.drafter_repo} are left as they are.")


def _check_repo_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{repo!r} cannot name a repo. Give another with --repo. {error}") from error


def _check_card(target: Target, card: str) -> None:
    """Have the Hub validate the card's metadata now. The client would do so only after the upload."""
    published = with_repos(card, target.manifest.name, target.main_repo, target.drafter_repo)
    try:
        hub_calls.call(lambda: ModelCard(published).validate(), target.repo)
    except (ValueError, YAMLError) as error:
        raise InputError(
            f"The Hub rejects the card's metadata: {error}. Convert without --push, mend {CARD} in the output "
            "folder, and run `hubquant push`."
        ) from error


def _missing_card_facts(card: str) -> dict[str, str]:
    """Return the facts that the card of a local model lacks, each with the flag that gives it."""
    data = ModelCard(card, ignore_metadata_errors=True).data
    if data.get("base_model"):
        return {}
    return {"base model": "--base-model"} | ({} if data.get("license") else {"licence": "--license"})


def _warn_of_replacing(wanted: Wanted, existing: Contents, intent: Intent, progress: Progress) -> None:
    """Say what the push will replace. If `reconcile` would refuse the push, raise its error now, before long work."""
    forecast = reconcile(wanted, existing, intent)
    for old in forecast.displaced:
        place = existing.title_of(old)
        if old in forecast.lost:
            progress.warn(f"{place} holds {old.description}. If this push replaces it, its commit gets a tag.")
        elif changes := wanted.manifest.changed_choices(old):
            progress.warn(
                f"{place} holds a conversion with other settings ({abbreviate(changes)}). Its commit gets a tag."
                + label_advice(old, changes)
            )
    aside = forecast.files(Action.SET_ASIDE)
    if foreign := [file for file in aside if is_weight_file(file)]:
        progress.warn(f"This push replaces {abbreviate(foreign)}, which hubquant did not make. Its commit gets a tag.")
    if existing.manifest and (edited := [file for file in aside if file not in foreign]):
        progress.warn(
            f"This push replaces edited or added files of {existing.title} ({abbreviate(edited)}). A tag keeps them."
        )
    if kept := forecast.files(Action.KEEP_EDIT):
        progress.say(
            f"The edited or added files of {existing.title} ({abbreviate(kept)}) stay as long as its weights do"
        )


def _create_or_restrict(target: Target, found: HubRepo | None, allowed: Access) -> bool:
    """Create the repo, or make it private if it is more open than `allowed`. Return whether the repo is private."""
    api, repo = hub_calls.api(), target.repo
    # With `private=None`, the Hub applies an organisation's "private by default".
    private = target.private if allowed is Access.PUBLIC else True
    hub_calls.call(lambda: api.create_repo(repo, private=private, exist_ok=True), repo)
    hub_calls.call(lambda: api.auth_check(repo, write=True), repo)
    access = access_of(found) if found else access_to(repo)
    if found and not found.files and access is Access.PRIVATE and undo_hiding(target):
        return False
    if access is not None and access < (Access.PRIVATE if target.private else allowed):
        set_private(repo)
        return True
    return access is Access.PRIVATE


def _limit_notes(target: Target, is_private: bool, account: Account) -> Iterator[str]:
    """Yield a warning for each of the Hub's limits that this push is likely to meet."""
    shards = target.manifest.shards
    stays_private = is_private and target.private is not False
    if stays_private and sum(shards.values()) > _FREE_PRIVATE_BYTES and account.is_free(target.repo.split("/")[0]):
        yield (
            f"{target.repo} is private and takes {format_size(sum(shards.values()))}, and a free account has 100 GB "
            "of private storage. The Hub may refuse the upload: make the repo public, or use a paid account."
        )
    if len(shards) + _SMALL_FILES > _ADVISED_FILES:
        yield (
            f"The commit to {target.repo} has {len(shards)} shards, and the Hub advises at most {_ADVISED_FILES} files "
            "in one. If it times out, raise --shard-size."
        )
