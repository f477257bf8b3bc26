"""Settles where each artifact goes, and proves before any long work that it can go there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from huggingface_hub import HfApi, ModelCard, get_token
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id
from yaml import YAMLError

from hubquant import hub
from hubquant.errors import HubquantError, InputError
from hubquant.progress import Progress
from hubquant.sources.hub_repo import HubRepo
from hubquant.sources.store import read_file
from hubquant.values.files import CARD, DRAFTER, MANIFEST
from hubquant.values.manifest import Manifest, manifest_if_sound
from hubquant.values.reports import Origin
from hubquant.values.text import some
from hubquant_cards import with_repos


@dataclass(frozen=True)
class Target:
    """`private` is what the user asked for, if anything. `is_private` is what the repo is before the push."""

    main_repo: str
    manifest: Manifest
    private: bool | None
    force: bool
    is_private: bool = False

    @property
    def repo(self) -> str:
        return f"{self.main_repo}-{DRAFTER}" if self.manifest.is_drafter else self.main_repo

    def card(self, text: str) -> str:
        return with_repos(text, self.manifest.name, self.main_repo, f"{self.main_repo}-{DRAFTER}")

    @property
    def flags(self) -> list[str]:
        """Those that make `hubquant push` choose this target."""
        visibility = {True: ["--private"], False: ["--public"], None: []}[self.private]
        return ["--repo", self.main_repo, *visibility, *["--force"] * self.force]


def prepare_targets(
    artifacts: Sequence[tuple[Manifest, str]], repo: str | None, private: bool | None, force: bool, progress: Progress
) -> list[Target]:
    """Takes each artifact's manifest and card. Creates the repos, since only then can write access be checked."""
    api, first = HfApi(), artifacts[0][0]
    main = _main_repo(api, first.name if repo is None else repo)
    main = main.removesuffix(f"-{DRAFTER}") if first.is_drafter else main
    guarded = private is None and _is_restricted(api, first.source)
    targets = [Target(main, manifest, private, force) for manifest, _ in artifacts]
    found: dict[str, bool] = {}  # Whether each repo that exists is private.
    for target, (_, card) in zip(targets, artifacts, strict=True):
        _check_name(target.repo)
        _check_card(target, card)
        if target.repo.lower() == str(first.source.repo).lower():
            raise InputError(f"{target.repo} is the source itself. Choose another repo with --repo.")
        if _exists(api, target.repo):
            found[target.repo] = _check_existing(target, guarded)
    if found and len(targets) == 1 and not first.is_drafter and _exists(api, f"{main}-{DRAFTER}"):
        progress.warn(f"This push has no drafter, so {main}-{DRAFTER} is left as it is.")
    return [replace(t, is_private=_open(api, t, found.get(t.repo), guarded or bool(private))) for t in targets]


def current_files(target: Target) -> tuple[HubRepo, Manifest | None]:
    """The repo at its head, if we may write over it, and the manifest in it."""
    repo = HubRepo(target.repo, None)
    old = manifest_if_sound(read_file(repo, MANIFEST)) if MANIFEST in repo.files else None
    if repo.files and not target.manifest.replaces(old) and not target.force:
        raise InputError(
            f"{target.repo} holds something else ({some(repo.files)}). Choose another repo with --repo, "
            "or add --force to replace the model files in it."
        )
    return repo, old


def _exists(api: HfApi, repo: str) -> bool:
    def ask() -> bool:  # Not `repo_exists`, which would wait for ever.
        try:
            return bool(api.model_info(repo, timeout=hub.TIMEOUT))
        except RepositoryNotFoundError as error:
            return isinstance(error, GatedRepoError)

    return hub.call(ask, repo)


def _main_repo(api: HfApi, name: str) -> str:
    _check_name(name)
    if not get_token():
        raise InputError(f"Pushing needs a token with write access. {hub.LOG_IN}.")
    user = hub.call(api.whoami, "your token")
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError(f"Your token can only read, and pushing needs write access. {hub.LOG_IN}, with a write token.")
    return name if "/" in name else f"{user['name']}/{name}"


def _check_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{repo!r} cannot name a repo. Give another with --repo. {error}") from error


def _check_card(target: Target, card: str) -> None:
    """The client would find a bad card only after the upload."""
    try:
        hub.call(lambda: ModelCard(target.card(card)).validate(), target.repo)
    except (ValueError, YAMLError) as error:
        raise InputError(
            f"The Hub rejects the card's metadata: {error}. Convert without --push, mend {CARD} in the output "
            "folder, and run `hubquant push`."
        ) from error


def _is_restricted(api: HfApi, source: Origin) -> bool:
    """A source from the Hub cache does not say. If the Hub does not either, private is the safe guess."""
    if source.restricted is not None or not (repo := source.repo):
        return bool(source.restricted)
    try:
        info = hub.call(lambda: api.model_info(repo, timeout=hub.TIMEOUT), repo)
    except HubquantError:
        return True
    return bool(info.private or info.gated)


def _check_existing(target: Target, guarded: bool) -> bool:
    """Returns whether the repo is private."""
    repo, _ = current_files(target)
    if guarded and repo.is_public and not repo.origin.restricted:
        raise InputError(
            f"The source is private or gated, and {target.repo} is public. Add --private to make the repo private, "
            "or --public if the source's terms let you publish it."
        )
    return not repo.is_public


def _open(api: HfApi, target: Target, was_private: bool | None, private: bool) -> bool:
    """Creates the repo if need be, and closes it before any weights arrive. Returns whether it is private."""
    repo = target.repo
    hub.call(lambda: api.create_repo(repo, private=private, exist_ok=True), repo)
    hub.call(lambda: api.auth_check(repo, write=True), repo)
    if target.private and was_private is False:
        hub.call(lambda: api.update_repo_settings(repo, private=True), repo)
    return private if was_private is None else was_private or bool(target.private)
