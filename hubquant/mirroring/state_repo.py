"""Keeps a namespace's `State` and the history of its copies in one private dataset repo.

No failure here ends a run. A run that cannot read or save the state still updates the existing copies.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict

import msgspec
from huggingface_hub import CommitOperationAdd
from huggingface_hub.errors import RepositoryNotFoundError

from hubquant.checkpoints import hub_calls
from hubquant.checkpoints.file_store import read_file
from hubquant.checkpoints.hub_repo import HubRepo
from hubquant.errors import HubquantError, HubRefusedError
from hubquant.json_text import decode_text
from hubquant.mirroring.state import State, merged, now
from hubquant.progress import Progress
from hubquant.records.results import Mirrored

NAME = "hubquant-mirror-state"
_KIND, _STATE = "dataset", "state.json"
_MOST_COMMITS_SEARCHED = 20
_NO_NEW_REPO = "Meanwhile no new repo is made, because a missing repo may have been deleted on purpose."


class StateRepo:
    """A run's view of the state repo. The run changes `state`, and `save` merges those changes into the repo.

    Each error is a message, or "" if all is well:
    - After a `read_error`, nobody knows which copies were deleted on purpose.
    - After a `save_error`, the state may lack copies that were made and deleted since the last save.
    - After a `privacy_error`, the repo is still public, and nothing is written to it.
    """

    def __init__(self, namespace: str, dry_run: bool, progress: Progress) -> None:
        self.id = f"{namespace}/{NAME}"
        self.read_error = self.save_error = self.privacy_error = ""
        self._dry_run, self._progress = dry_run, progress
        self._events: list[Mirrored] = []
        self._saved, self._needs_repair = State.empty(), False
        try:
            if head := self._open():
                self._saved, self._needs_repair = self._read(head)
        except HubquantError as error:
            self.read_error = f"The mirror's state cannot be read. {error}"
            progress.warn(f"{self.read_error} {_NO_NEW_REPO}")
        if self._needs_repair:
            progress.warn(f"{_STATE} of {self.id} is missing or damaged, so its last sound version is used.")
        self.state = self._saved.snapshot()

    def add_to_history(self, result: Mirrored) -> None:
        """Queue a line for the history, which the next `save` commits."""
        self._events.append(result)

    def save(self) -> None:
        """Commit what this run has changed, if anything."""
        has_changes = self._events or self._needs_repair or self.state != self._saved
        if self._dry_run or self.read_error or not has_changes:
            return
        try:
            hub_calls.call(self._commit, self.id)
        except HubquantError as error:
            if not self.save_error:
                self.save_error = f"The mirror's state could not be saved in the dataset {self.id}. {error}"
                self._progress.warn(f"{self.save_error} {_NO_NEW_REPO} A source that fails is downloaded again.")
        else:
            self.save_error = ""
            self._saved, self._events, self._needs_repair = self.state.snapshot(), [], False

    def _open(self) -> HubRepo | None:
        """Open the repo's head, or return None if this token finds no such repo. A public repo is made private."""
        try:
            head = HubRepo(self.id, None, _KIND)
        except HubRefusedError as error:
            if isinstance(error.__cause__, RepositoryNotFoundError):
                return None
            raise
        self.privacy_error = self._make_private() if head.is_public else ""
        return head

    def _make_private(self) -> str:
        """Make the repo private, unless this is a dry run. Return why that has failed, or ""."""
        fact, remedy = f"The dataset {self.id} is public, and may name private models.", "Make it private on the Hub."
        if self._dry_run:
            self._progress.warn(f"{fact} A dry run changes nothing. {remedy}")
            return ""
        try:
            hub_calls.call(
                lambda: hub_calls.api().update_repo_settings(self.id, private=True, repo_type=_KIND), self.id
            )
        except HubquantError as error:
            return f"{fact} This run could not change that. {error} {remedy}"
        self._progress.warn(f"The dataset {self.id} was public, and may name private models. It was made private.")
        return ""

    def _read(self, head: HubRepo) -> tuple[State, bool]:
        """Return the newest sound state, and whether it comes from an earlier commit than `head`."""
        if state := _parse(head):
            return state, False
        commits = hub_calls.call(lambda: hub_calls.api().list_repo_commits(self.id, repo_type=_KIND), self.id)
        for commit in commits[:_MOST_COMMITS_SEARCHED]:
            if commit.commit_id != head.commit and (state := _parse(HubRepo(self.id, commit.commit_id, _KIND))):
                return state, True
        if _STATE in head.files or len(commits) > _MOST_COMMITS_SEARCHED:
            raise HubquantError(f"{self.id} has no sound {_STATE}. Restore one, or delete that dataset to start anew.")
        return State.empty(), False

    def _commit(self) -> None:
        """Merge into the repo's head. If another run commits first, the Hub refuses, and `hub_calls` tries again."""
        api = hub_calls.api()
        base, head = self._saved, self._open()
        if not head:
            api.create_repo(self.id, repo_type=_KIND, private=True, exist_ok=True)
            base, head = State.empty(), self._open()
        if not head:
            raise HubquantError("This token cannot read the dataset.")
        if self.privacy_error:
            raise HubquantError("The dataset is public.")
        state = merged(base, self.state, self._read(head)[0])
        files = {_STATE: msgspec.json.format(msgspec.json.encode(state, order="sorted"), indent=1)}
        if self._events:
            file = f"history/{now():%Y/%m-%d}.jsonl"
            files[file] = _with_lines(read_file(head, file) if file in head.files else b"", self._events)
        operations = [CommitOperationAdd(file, content) for file, content in files.items()]
        message = f"Record {len(self._events)} changes" if self._events else "Record a run"
        api.create_commit(self.id, operations, commit_message=message, repo_type=_KIND, parent_commit=head.commit)


def _parse(repo: HubRepo) -> State | None:
    if _STATE not in repo.files:
        return None
    text = decode_text(read_file(repo, _STATE), errors="replace")
    try:
        return msgspec.json.decode(text, type=State)
    except (msgspec.DecodeError, RecursionError):
        return None


def _with_lines(history: bytes, events: Iterable[Mirrored]) -> bytes:
    """Append a line for each event. A commit that timed out may have landed, so no line is added twice."""
    lines = [*history.splitlines(), *(json.dumps(asdict(event)).encode() for event in events)]
    return b"".join(line + b"\n" for line in dict.fromkeys(lines))
