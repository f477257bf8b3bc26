"""Publishes one artifact in one commit."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationCopy, CommitOperationDelete, HfApi

from hubquant.cards import with_card
from hubquant.hub import calls
from hubquant.progress import Progress
from hubquant.publishing.targets import Target, current_files
from hubquant.records.files import CARD, MANIFEST, is_model_file
from hubquant.records.manifest import Manifest
from hubquant.records.receipt import Uploaded
from hubquant.records.reports import Published
from hubquant.records.variants import beside, is_recorded, overwritten, version_notes
from hubquant.sources.hub_repo import HubRepo
from hubquant.sources.published import edited_card, outlasts, published_card
from hubquant.sources.store import read_file
from hubquant.text import some
from hubquant.threads import result, start
from hubquant_cards import EMPTY_SIZES, sizes_in, with_sizes


def publish(
    target: Target, manifest: Manifest, files: Mapping[str, Path | bytes | Uploaded], progress: Progress
) -> Published:
    api, repo, card = HfApi(), target.repo, files[CARD]
    assert isinstance(card, bytes)
    # The client hashes a file as its operation is made, so that is done only once.
    unchanging = [_addition(file, content) for file, content in files.items() if file not in (CARD, MANIFEST)]

    def commit() -> str:
        # Each try starts from the head, because a commit that timed out may have landed; then nothing is left to do.
        head, old = current_files(target)
        if head.files and (_is_worth_a_tag(old, manifest) or overwritten(manifest, old, head.files)):
            tag = f"replaced-{head.commit[:7]}"
            calls.call(lambda: api.create_tag(repo, tag=tag, revision=head.commit, exist_ok=True), repo)
            progress.say(f"What {repo} held is kept under the tag {tag}")
        text, record = card, files[MANIFEST]
        if manifest.variant:  # The card and the manifest must describe all that the repo will hold.
            text, record = _shared_files(manifest, card, old, head, progress)
        theirs = published_card(head)
        if old and manifest.is_own_card(card) and outlasts(theirs, old, manifest) and edited_card(head, old):
            progress.warn(
                f"The edited card of {repo} is kept. But for a table of sizes, it does not tell of this push."
            )
            text = read_file(head, CARD)
        else:
            is_same = bool(old and all(each.tensors == manifest.tensors for each in manifest.displaces(old)))
            text = _with_sizes_of(theirs, is_same, target.card(text.decode("utf-8-sig", errors="replace"))).encode()
        additions = [*unchanging, _addition(CARD, text), _addition(MANIFEST, record)]
        displaced = {file for each in manifest.displaces(old) for file in each.files}
        stale = (file for file in head.files if file in displaced or (is_model_file(file) and not manifest.variant))
        outdated = [CommitOperationDelete(file) for file in stale if file not in files]
        # Copies share their hashes, but forget earlier uploads, which the Hub may have discarded.
        operations: list[CommitOperation] = [*(copy(addition) for addition in additions), *outdated]
        message = f"Quantize {target.manifest.source.title} with hubquant"
        return str(api.create_commit(repo, operations, commit_message=message, parent_commit=head.commit).oid)

    sha = result(start(lambda: calls.call(commit, repo)))  # In this thread, Ctrl-C would wait for the uploads.
    if opened := target.is_private and target.private is False:  # Only now that it is whole.
        calls.call(lambda: api.update_repo_settings(repo, private=False), repo)
    return Published(repo, f"{api.endpoint}/{repo}", sha, target.is_private and not opened)


def _with_sizes_of(published: str, is_still_true: bool, card: str) -> str:
    """A folder's table of sizes links to folders. The repo keeps its own, or its place, until it is linked again."""
    theirs = sizes_in(published)
    return with_sizes(card, theirs if theirs and is_still_true else EMPTY_SIZES) if theirs or sizes_in(card) else card


def _shared_files(
    manifest: Manifest, card: bytes, old: Manifest | None, head: HubRepo, progress: Progress
) -> tuple[bytes, bytes]:
    """The card and the manifest of a repo that gets this variant."""
    shared = beside(manifest, old, head.files)
    if old and is_recorded(manifest, old):  # The latest stays the latest, so that nothing needs a commit.
        shared = shared.variant_named(old.variant) or shared
    for note in version_notes(shared):
        progress.warn(f"{head.repo}: {note}")
    written = with_card(shared)[1]
    if manifest.is_own_card(card):
        return written[CARD], written[MANIFEST]
    first_files = (next(iter(each.shards)) for each in shared.variants)
    if unnamed := [file for file in first_files if file.encode() not in card]:
        progress.warn(f"Your edited card is published as it is. It does not name {some(unnamed)} of {head.repo}.")
    return card, written[MANIFEST]


def _addition(file: str, content: Path | bytes | Uploaded) -> CommitOperationAdd | CommitOperationCopy:
    if isinstance(content, Uploaded):
        return CommitOperationCopy(content.path, file, content.commit)
    return CommitOperationAdd(file, content)


def _is_worth_a_tag(old: Manifest | None, new: Manifest) -> bool:
    """Whether the same command, or a mirror that follows its source, would not bring the old model back."""
    return not new.replaces(old) or any(
        each.is_lost_to(new) or new.changed_settings(each) for each in new.displaces(old)
    )
