"""Applies the changes that `reconcile` has chosen to a repo, in one commit."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from copy import copy

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationCopy, CommitOperationDelete
from msgspec.structs import replace

from hubquant.checkpoints import hub_calls
from hubquant.checkpoints.hub_repo import HubRepo
from hubquant.current_call import current_call
from hubquant.errors import HubquantError
from hubquant.json_text import decode_text
from hubquant.output.publishing.targets import Target, guard_access, undo_hiding
from hubquant.output.publishing.visibility import set_private
from hubquant.output.reconciling.contents import Contents, repo_contents
from hubquant.output.reconciling.file_rules import Action
from hubquant.output.reconciling.permission import is_own_place
from hubquant.output.reconciling.reconcile import Content, Reconciliation, Wanted, reconcile
from hubquant.output.reconciling.variants import outdated_notes
from hubquant.progress import Progress
from hubquant.records.files import CARD, MANIFEST, is_weight_file
from hubquant.records.manifest import Manifest
from hubquant.records.receipt import Uploaded
from hubquant.records.results import Published
from hubquant.text import abbreviate, format_size
from hubquant.threads import result, start
from hubquant_cards import EMPTY_SIZES, sizes_in, with_repos, with_sizes

_Addition = CommitOperationAdd | CommitOperationCopy


def publish(target: Target, wanted: Wanted, progress: Progress) -> Published:
    """Bring the repo to the wanted state. If it is in that state already, no commit is made."""
    api, repo = hub_calls.api(), target.repo
    # Retries reuse these operations, because creating an operation hashes its whole file.
    weights: dict[str, tuple[_Addition, str]] = {}
    was_empty = False

    def commit() -> tuple[str, bool]:
        """Make one attempt. Return the repo's latest commit, and whether the repo is private."""
        nonlocal was_empty
        # Each attempt reads the repo's head again, because a commit that timed out may still have succeeded.
        head = HubRepo(repo, None)
        was_empty |= not head.files
        existing = repo_contents(head)
        plan = reconcile(wanted, existing, target.intent)
        is_private = guard_access(target, head)  # The source may have become private or gated in the meantime.
        removed = [f for f in plan.files(Action.REMOVE, Action.SET_ASIDE) if f not in plan.writes]
        if wanted.is_published or (not (plan.writes or removed) and plan.manifest == existing.manifest):
            return head.commit, is_private

        if new := [file for file in plan.writes if is_weight_file(file) and file not in weights]:
            sizes = wanted.manifest.files | wanted.manifest.companion_files
            if size := sum(sizes[f] for f in new if not isinstance(plan.writes[f], Uploaded)):
                progress.say(f"Uploading {format_size(size)} to {repo}")
            weights.update({file: _weight_addition(file, plan.writes[file]) for file in new})
        manifest = _with_uploads(plan, wanted.manifest, {file: sha256 for file, (_, sha256) in weights.items()})
        small = {file: data for file, data in plan.writes.items() if isinstance(data, bytes)}
        if CARD in small:
            small[CARD] = _published_card(small[CARD], manifest, target, existing, plan)
        operations: list[CommitOperation] = [
            # A copied operation keeps its hash but is uploaded again. The Hub may have discarded an earlier upload.
            *(copy(addition) for file, (addition, _) in weights.items() if file in plan.writes),
            *(CommitOperationAdd(file, data) for file, data in {**small, MANIFEST: manifest.to_bytes()}.items()),
            *map(CommitOperationDelete, removed),
        ]
        if _needs_backup_tag(wanted.manifest, existing, plan):
            tag = f"replaced-{head.commit[:7]}"
            hub_calls.call(lambda: api.create_tag(repo, tag=tag, revision=head.commit, exist_ok=True), repo)
            aside = plan.files(Action.SET_ASIDE)
            progress.say(
                f"What {repo} held{f', with {abbreviate(aside)},' if aside else ''} is kept under the tag {tag}"
            )
        message = target.message or f"Quantize {wanted.manifest.source.title} with hubquant"
        # Only the client's own progress bars can show how far an upload through Xet has come.
        with nullcontext() if current_call().shows_bars else hub_calls.without_bars():
            made = api.create_commit(repo, operations, commit_message=message, parent_commit=head.commit)
        for note in _notes(repo, manifest, plan, small.get(CARD)):
            progress.warn(note)
        return str(made.oid), is_private

    # The commit runs in another thread, so that Ctrl-C does not wait for the uploads.
    sha, is_private = result(start(lambda: hub_calls.call(commit, repo)))
    with suppress(HubquantError):  # The model is published, so a failed check must not fail the push.
        if was_empty and undo_hiding(target):  # A mirror run that failed meanwhile has hidden the empty repo.
            is_private = False
    if is_private and target.private is False:  # The repo becomes public only once the model is complete.
        set_private(repo, is_private := False)
    return Published(repo, f"{api.endpoint}/{repo}", sha, is_private)


def _weight_addition(file: str, content: Content) -> tuple[_Addition, str]:
    """Return the commit operation that adds a weight file, and the file's SHA-256."""
    if isinstance(content, Uploaded):
        return CommitOperationCopy(content.path, file, content.commit), content.sha256
    addition = CommitOperationAdd(file, content)
    return addition, addition.upload_info.sha256.hex()


def _with_uploads(plan: Reconciliation, new: Manifest, hashes: dict[str, str]) -> Manifest:
    """Return the repo's new manifest, with the SHA-256 of the weight files that this commit adds."""
    assert plan.manifest
    uploaded = {file: hashes[file] for file in new.shards if file in plan.writes}
    latest, *siblings = (
        replace(each, uploaded=each.uploaded | uploaded) if each.variant == new.variant else each
        for each in plan.manifest.variants
    )
    companions = {
        part: replace(companion, sha256=hashes[companion.file]) if companion.file in plan.writes else companion
        for part, companion in plan.manifest.companions.items()
    }
    return replace(plan.manifest, companions=companions).with_variants(latest, siblings)


def _published_card(card: bytes, manifest: Manifest, target: Target, existing: Contents, plan: Reconciliation) -> bytes:
    """Fill the repo's name into the card. Drop the folder's table of sizes, which links to local folders."""
    text = with_repos(decode_text(card, errors="replace"), manifest.name, target.main_repo, target.drafter_repo)
    repo_table = sizes_in(existing.card())
    if sizes_in(text) or (repo_table and CARD not in manifest.pushed_edits):
        replaces_weights = plan.displaced and not plan.is_refresh and any(map(is_weight_file, plan.writes))
        is_still_valid = repo_table and not replaces_weights
        text = with_sizes(text, repo_table if is_still_valid else EMPTY_SIZES)
    return text.encode()


def _needs_backup_tag(new: Manifest, existing: Contents, plan: Reconciliation) -> bool:
    """Whether the old commit needs a tag: the push replaces another model, other settings, measurements or edits."""
    is_another_model = existing.files and not is_own_place(new, existing)
    has_other_settings = any(new.changed_choices(old) for old in plan.displaced)
    return bool(is_another_model or has_other_settings or plan.lost or plan.files(Action.SET_ASIDE))


def _notes(repo: str, manifest: Manifest, plan: Reconciliation, card: bytes | None) -> Iterator[str]:
    """Yield the warnings that follow a commit."""
    yield from outdated_notes(manifest, repo, plan.coming)
    if plan.not_updated:
        yield f"{repo}: {abbreviate(plan.not_updated)} was edited, so it is kept and does not show this push's changes."
    if manifest.variant and card and CARD in manifest.pushed_edits:
        first_files = (next(iter(each.shards)) for each in manifest.variants)
        if unnamed := [file for file in first_files if file.encode() not in card]:
            yield f"Your edited card is published as it is. It does not name {abbreviate(unnamed)} of {repo}."
