"""Keeps finished shards on a side branch, with their receipts, until one commit on main takes them all.

The Hub may discard an uncommitted upload within a day. Shards on a branch are kept, and any machine can find them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from huggingface_hub import CommitOperationAdd
from huggingface_hub.errors import RevisionNotFoundError

from hubquant.checkpoints import hub_calls
from hubquant.checkpoints.file_store import FileStore, read_file
from hubquant.checkpoints.hub_repo import HubRepo
from hubquant.errors import HubquantError, InputError
from hubquant.records.receipt import SUFFIX, Receipt, Uploaded, parse_receipt, receipt_for

BRANCH = "hubquant-partial"
_FOLDER = "partial"  # Keeps the new shards apart from the model that the branch inherits from main.
_BLOCK, _KEPT_BLOCKS = 8 << 20, 16  # Three stacks of experts may be read side by side, with four tensors each.


class UploadedShards(FileStore):
    """Reads the shards on the branch in large blocks, because a layer has many tensors and the Hub limits requests."""

    def __init__(self, repo: str, variant: str) -> None:
        self._branch = HubRepo(repo, _branch_name(variant))
        self.path, self.files, self.origin = self._branch.path, self._branch.files, self._branch.origin
        self._block = lru_cache(_KEPT_BLOCKS)(self._fetch)

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        data, stop = np.empty(length, np.uint8), offset + length
        for start in range(offset - offset % _BLOCK, stop, _BLOCK):
            part, first = self._block(file, start)[max(offset - start, 0) : stop - start], max(start - offset, 0)
            data[first : first + len(part)] = part
        return data

    def is_local(self, file: str) -> bool:
        return False

    def _fetch(self, file: str, start: int) -> np.ndarray:
        path = f"{_FOLDER}/{file}"
        return self._branch.read(path, start, min(_BLOCK, self.files[path] - start))


def _branch_name(variant: str) -> str:
    """Return the side branch's name. Each variant of a shared repo has its own, and is published by itself."""
    return f"{BRANCH}-{variant}" if variant else BRANCH


def uploaded_shards(repo: str, variant: str, keys: Mapping[str, str]) -> dict[str, tuple[Receipt, Uploaded]]:
    """Find the shards on the branch whose receipts have the given keys. Create the branch if it is missing."""
    branch, found = _open_branch(repo, variant), {}
    for file, key in keys.items():
        path = f"{_FOLDER}/{file}"
        with _expecting_branch(repo, variant, file):
            receipt = receipt_for(key, read_file(branch, path + SUFFIX)) if path + SUFFIX in branch.files else None
        if receipt and receipt.sha256 == branch.hashes.get(path):
            found[file] = receipt, Uploaded(branch.commit, path, receipt.sha256)
    return found


def receipts_on_branch(repo: str, variant: str) -> Iterator[Receipt]:
    """Yield the receipts on the branch, whatever run has left them. The repo and the branch may be missing."""
    if not (branch := _find_branch(repo, variant)):
        return
    paths = (path for path in branch.files if path.startswith(f"{_FOLDER}/") and path.endswith(SUFFIX))
    yield from filter(None, (parse_receipt(read_file(branch, path)) for path in paths))


def upload_shard(repo: str, variant: str, file: Path, receipt: Receipt) -> None:
    """Commit a shard and its receipt to the branch."""
    shard = CommitOperationAdd(f"{_FOLDER}/{file.name}", file)
    receipt = replace(receipt, sha256=shard.upload_info.sha256.hex())
    _commit(repo, variant, file.name, shard, CommitOperationAdd(shard.path_in_repo + SUFFIX, receipt.to_bytes()))


def read_or_create_on_branch(repo: str, variant: str, file: str, make: Callable[[], bytes]) -> bytes:
    """Return a small file that all runs of a conversion must agree on. The first run calls `make` for its content."""
    branch, path = _open_branch(repo, variant), f"{_FOLDER}/{file}"
    if path in branch.files:
        return read_file(branch, path)
    _commit(repo, variant, file, CommitOperationAdd(path, data := make()))
    return data


def put_on_branch(repo: str, variant: str, file: str, data: bytes) -> None:
    """Write a small file to the branch, and replace any earlier file of that name."""
    _open_branch(repo, variant)
    _commit(repo, variant, file, CommitOperationAdd(f"{_FOLDER}/{file}", data))


def read_from_branch(repo: str, variant: str, file: str) -> bytes | None:
    """Return a small file of the branch, or None if the repo, the branch or the file is missing."""
    branch, path = _find_branch(repo, variant), f"{_FOLDER}/{file}"
    return read_file(branch, path) if branch and path in branch.files else None


def _find_branch(repo: str, variant: str) -> HubRepo | None:
    """Open the side branch, or return None if the repo or the branch is missing."""
    try:
        return HubRepo(repo, _branch_name(variant))
    except InputError:
        return None


def _open_branch(repo: str, variant: str) -> HubRepo:
    """Open the side branch, and create it if it is missing."""
    hub_calls.call(lambda: hub_calls.api().create_branch(repo, branch=_branch_name(variant), exist_ok=True), repo)
    with _expecting_branch(repo, variant, "shards"):
        return HubRepo(repo, _branch_name(variant))


def _commit(repo: str, variant: str, file: str, *additions: CommitOperationAdd) -> None:
    commit = partial(hub_calls.api().create_commit, repo, commit_message=f"Add {file}", revision=_branch_name(variant))
    # The client's progress bars would garble the conversion's bar.
    with _expecting_branch(repo, variant, file), hub_calls.without_bars():
        hub_calls.call(lambda: commit([copy(addition) for addition in additions]), repo)


@contextmanager
def _expecting_branch(repo: str, variant: str, file: str) -> Iterator[None]:
    """Explain a missing revision: another run has published its shards, and has deleted the branch."""
    try:
        yield
    except InputError as error:
        if isinstance(error.__cause__, RevisionNotFoundError):
            raise missing_shard_error(repo, variant, file) from error
        raise


def missing_shard_error(repo: str, variant: str, file: str) -> HubquantError:
    return HubquantError(
        f"The branch {_branch_name(variant)} of {repo} was changed by someone else, and has no {file}. Make sure "
        "that no other run pushes to that repo, and run the command again."
    )


def branches(repo: str) -> list[str]:
    return [branch.name for branch in hub_calls.call(lambda: hub_calls.api().list_repo_refs(repo), repo).branches]


def has_branch(repo: str, variant: str) -> bool:
    return _branch_name(variant) in branches(repo)


def remove_branch(repo: str, variant: str) -> bool:
    """Delete the side branch, and return whether that has worked."""
    with suppress(HubquantError):  # The model is already published, and a mirror's next run tries again.
        hub_calls.call(lambda: hub_calls.api().delete_branch(repo, branch=_branch_name(variant)), repo)
        return True
    return False
