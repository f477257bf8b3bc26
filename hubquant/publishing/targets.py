"""Settles where each artifact goes, and proves before any long work that it can go there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from huggingface_hub import HfApi, ModelCard
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id
from yaml import YAMLError

from hubquant.errors import HubquantError, InputError
from hubquant.hub import calls
from hubquant.model.weights import DRAFTER
from hubquant.progress import Progress
from hubquant.publishing.account import Account
from hubquant.records.files import CARD
from hubquant.records.manifest import Manifest
from hubquant.records.reports import Origin
from hubquant.records.variants import overwritten
from hubquant.sources.hub_repo import HubRepo
from hubquant.sources.published import edited_card, edited_files, outlasts, published_card, published_manifest
from hubquant.text import format_size, some
from hubquant_cards import with_repos, without_sizes

_FREE_PRIVATE_BYTES = 100 * 10**9
_ADVISED_FILES = 100  # In one commit. Larger ones may time out.
_SMALL_FILES = 10  # About as many as an artifact has beside its shards.


@dataclass(frozen=True)
class Destination:
    """What the user has said about a push: each is the flag of that name."""

    repo: str | None = None
    private: bool | None = None
    force: bool = False
    account: Account = field(default_factory=Account)

    def repo_for(self, name: str) -> str:
        """The id of the repo of an output with this name. A `repo` that ends in a slash gives only its namespace."""
        repo = f"{self.repo or ''}{name}" if self.repo is None or self.repo.endswith("/") else self.repo
        _check_name(repo)
        return self.account.full_name(repo)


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
        """The flags that make `hubquant push` choose this target."""
        visibility = {True: ["--private"], False: ["--public"], None: []}[self.private]
        return ["--repo", self.main_repo, *visibility, *(["--force"] if self.force else [])]


def prepare_targets(
    artifacts: Sequence[tuple[Manifest, str]], destination: Destination, progress: Progress
) -> list[Target]:
    """Takes each artifact's manifest and card. Creates the repos, since only then can write access be checked."""
    api, first = HfApi(), artifacts[0][0]
    main = destination.repo_for(first.name)
    main = main.removesuffix(f"-{DRAFTER}") if first.is_drafter else main
    guarded = destination.private is None and any(_is_restricted(api, part) for part in first.source.parts)
    targets = [Target(main, manifest, destination.private, destination.force) for manifest, _ in artifacts]
    found: dict[str, bool] = {}  # Whether each repo that exists is private.
    for target, (_, card) in zip(targets, artifacts, strict=True):
        _check_name(target.repo)
        _check_card(target, card)
        if target.repo.lower() in (str(part.repo).lower() for part in first.source.parts):
            raise InputError(f"{target.repo} is the source itself. Choose another repo with --repo.")
        if _exists(api, target.repo):
            found[target.repo] = _check_existing(target, card, guarded, progress)
    if found and len(targets) == 1 and not first.is_drafter and _exists(api, f"{main}-{DRAFTER}"):
        progress.warn(f"This push has no drafter, so {main}-{DRAFTER} is left as it is.")
    targets = [replace(target, is_private=_open(api, target, found.get(target.repo), guarded)) for target in targets]
    if not (found or first.is_drafter) and (lacking := _lacking_facts(artifacts[0][1])):
        progress.warn(
            f"The card of {main} names no {' and no '.join(lacking)}. Convert with {' and '.join(lacking.values())}."
        )
    for target in targets:
        for note in _limit_notes(target, destination.account):
            progress.warn(note)
    return targets


def make_private(repo: str) -> None:
    calls.call(lambda: HfApi().update_repo_settings(repo, private=True), repo)


def current_files(target: Target) -> tuple[HubRepo, Manifest | None]:
    """The repo at its head, if we may write over it, and the manifest in it."""
    repo = HubRepo(target.repo, None)
    old = published_manifest(repo)
    if repo.files and not target.manifest.replaces(old) and not target.force:
        raise InputError(
            f"{target.repo} holds something else ({some(repo.files)}). Choose another repo with --repo, "
            "or add --force to replace the model files in it."
        )
    return repo, old


def _exists(api: HfApi, repo: str) -> bool:
    def ask() -> bool:  # Not `repo_exists`, which would wait for ever.
        try:
            return bool(api.model_info(repo, timeout=calls.TIMEOUT))
        except RepositoryNotFoundError as error:
            return isinstance(error, GatedRepoError)

    return calls.call(ask, repo)


def _check_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{repo!r} cannot name a repo. Give another with --repo. {error}") from error


def _check_card(target: Target, card: str) -> None:
    """The client would find a bad card only after the upload."""
    try:
        calls.call(lambda: ModelCard(target.card(card)).validate(), target.repo)
    except (ValueError, YAMLError) as error:
        raise InputError(
            f"The Hub rejects the card's metadata: {error}. Convert without --push, mend {CARD} in the output "
            "folder, and run `hubquant push`."
        ) from error


def _lacking_facts(card: str) -> dict[str, str]:
    """What the card of a local model does not say, with the flag that would."""
    data = ModelCard(card, ignore_metadata_errors=True).data
    if data.get("base_model"):
        return {}
    return {"base model": "--base-model"} | ({} if data.get("license") else {"licence": "--license"})


def _is_restricted(api: HfApi, source: Origin) -> bool:
    """A source from the Hub cache does not say. If the Hub does not either, private is the safe guess."""
    if source.restricted is not None or not (repo := source.repo):
        return bool(source.restricted)
    try:
        info = calls.call(lambda: api.model_info(repo, timeout=calls.TIMEOUT), repo)
    except HubquantError:
        return True
    return bool(info.private or info.gated)


def _check_existing(target: Target, card: str, guarded: bool, progress: Progress) -> bool:
    """Returns whether the repo is private."""
    repo, old = current_files(target)
    if guarded and repo.is_public and not repo.origin.restricted:
        raise InputError(
            f"The source is private or gated, and {target.repo} is public. Add --private to make the repo private, "
            "or --public if the source's terms let you publish it."
        )
    for each in target.manifest.displaces(old):
        place = f"{target.repo}:{each.variant}" if each.variant else target.repo
        if each.is_lost_to(target.manifest):
            progress.warn(f"{place} holds {each.description}. If this push replaces it, its commit gets a tag.")
        elif changes := target.manifest.changed_settings(each):
            progress.warn(f"{place} holds a conversion with other settings ({some(changes)}). Its commit gets a tag.")
    if theirs := overwritten(target.manifest, old, repo.files):
        progress.warn(f"This push replaces {some(theirs)}, which hubquant did not make. Its commit gets a tag.")
    is_replaced = old and not outlasts(published_card(repo), old, target.manifest)
    if old and is_replaced and edited_card(repo, old) not in (None, without_sizes(target.card(card))):
        progress.warn(f"This push replaces the edited card of {target.repo}. It stays in the repo's history.")
    if old and (edited := edited_files(repo, old)):
        progress.warn(
            f"This push replaces edited or added files of {target.repo} ({some(edited)}). Its history keeps them."
        )
    return not repo.is_public


def _open(api: HfApi, target: Target, was_private: bool | None, guarded: bool) -> bool:
    """Creates the repo if need be, and closes it before any weights arrive. Returns whether it is private."""
    repo = target.repo
    private = True if guarded else target.private  # None follows an organisation's "private by default".
    calls.call(lambda: api.create_repo(repo, private=private, exist_ok=True), repo)
    calls.call(lambda: api.auth_check(repo, write=True), repo)
    if was_private is None:
        was_private = bool(calls.call(lambda: api.model_info(repo, timeout=calls.TIMEOUT), repo).private)
    if target.private and not was_private:
        make_private(repo)
    return was_private or bool(target.private)


def _limit_notes(target: Target, account: Account) -> Iterator[str]:
    """The Hub's limits that this push is likely to meet."""
    shards = target.manifest.shards
    stays_private = target.is_private and target.private is not False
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
