"""Finished shards wait on a side branch, with their receipts, until one commit on main takes them all.

An upload that no commit holds may be discarded within a day. These last, and any machine can find them.
"""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars

from hubquant.errors import HubquantError, InputError
from hubquant.hub import calls
from hubquant.records.receipt import SUFFIX, Receipt, Uploaded, receipt_for
from hubquant.sources.hub_repo import HubRepo
from hubquant.sources.store import read_file

BRANCH = "hubquant-partial"
_FOLDER = "partial"  # Apart from the model that the branch inherits from main.


def _branch(variant: str) -> str:
    """Variants share a repo, and each is published and tidied up by itself."""
    return f"{BRANCH}-{variant}" if variant else BRANCH


def uploaded_shards(repo: str, variant: str, keys: Mapping[str, str]) -> dict[str, tuple[Receipt, Uploaded]]:
    """Finds the shards that the branch already holds under these keys. Creates the branch if need be."""
    calls.call(lambda: HfApi().create_branch(repo, branch=_branch(variant), exist_ok=True), repo)
    branch, found = HubRepo(repo, _branch(variant)), {}
    for file, key in keys.items():
        path = f"{_FOLDER}/{file}"
        receipt = receipt_for(key, read_file(branch, path + SUFFIX)) if path + SUFFIX in branch.files else None
        if receipt and receipt.sha256 == branch.hashes.get(path):
            found[file] = receipt, Uploaded(branch.commit, path)
    return found


def upload_shard(repo: str, variant: str, file: Path, receipt: Receipt) -> None:
    shard = CommitOperationAdd(f"{_FOLDER}/{file.name}", file)
    signed = replace(receipt, sha256=shard.upload_info.sha256.hex())
    additions = shard, CommitOperationAdd(shard.path_in_repo + SUFFIX, signed.to_bytes())
    commit = partial(HfApi().create_commit, repo, commit_message=f"Add {file.name}", revision=_branch(variant))
    try:
        with disable_progress_bars():  # They would tear the conversion's own.
            calls.call(lambda: commit([copy(addition) for addition in additions]), repo)
    except InputError as error:
        if isinstance(error.__cause__, RevisionNotFoundError):
            raise lost(repo, variant, file.name) from error
        raise


def lost(repo: str, variant: str, file: str) -> HubquantError:
    return HubquantError(
        f"The branch {_branch(variant)} of {repo} was changed by someone else, and has no {file}. Make sure that no "
        "other run pushes to that repo, and run the command again."
    )


def has_branch(repo: str, variant: str) -> bool:
    return any(
        branch.name == _branch(variant) for branch in calls.call(lambda: HfApi().list_repo_refs(repo), repo).branches
    )


def remove_branch(repo: str, variant: str) -> None:
    with suppress(HubquantError):  # The model is published. A mirror's next run removes a branch that stays.
        calls.call(lambda: HfApi().delete_branch(repo, branch=_branch(variant)), repo)
