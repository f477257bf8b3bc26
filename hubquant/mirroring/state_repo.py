"""Keeps a namespace's `State` and the history of its copies in one private dataset repo.

No failure here ends a run. A run that cannot read or save the state still updates the copies that there are.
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


class StateRepo:
    """A run's view of the state repo. The run changes `state`, and `save` merges those changes into the repo.

    `fault` says why a state that exists could not be read. Nobody then knows which copies were deleted on purpose.
    `save_fault` says why the last save has failed. The state may then lack copies that were made and deleted since.
    """

    def __init__(self, namespace: str, dry_run: bool, progress: Progress) -> None:
        self.id, self.fault, self.save_fault = f"{namespace}/{NAME}", "", ""
        self._dry_run, self._progress = dry_run, progress
        self._events: list[Mirrored] = []
        self._saved, self._needs_repair = State.empty(), False
        try:
            if head := self._open():
                self._saved, self._needs_repair = self._read(head)
        except HubquantError as error:
            self.fault = f"The mirror's state cannot be read. {error}"
            progress.warn(f"{self.fault} Until then no new repo is made, because it may be one that was deleted.")
        if self._needs_repair:
            progress.warn(f"{_STATE} of {self.id} is missing or damaged, so its last sound version is used.")
        self.state = self._saved.snapshot()

    def add_to_history(self, result: Mirrored) -> None:
        self._events.append(result)

    def save(self) -> None:
        """Commit what this run has changed, if anything."""
        has_changes = self._events or self._needs_repair or self.state != self._saved
        if self._dry_run or self.fault or not has_changes:
            return
        try:
            hub_calls.call(self._commit, self.id)
        except HubquantError as error:
            if not self.save_fault:
                self.save_fault = f"The mirror's state could not be saved in the dataset {self.id}. {error}"
                self._progress.warn(
                    f"{self.save_fault} Until then no new repo is made, and a source that fails is downloaded again."
                )
        else:
            self.save_fault = ""
            self._saved, self._events, self._needs_repair = self.state.snapshot(), [], False

    def _open(self) -> HubRepo | None:
        """Open the repo's head, or return None if this token finds no such repo. A public one is made private."""
        try:
            head = HubRepo(self.id, None, _KIND)
        except HubRefusedError as error:
            if isinstance(error.__cause__, RepositoryNotFoundError):
                return None
            raise
        if head.is_public:
            self._progress.warn(f"{self.id} is public, and may name private models. A run makes it private.")
            if not self._dry_run:
                api = hub_calls.api()
                hub_calls.call(lambda: api.update_repo_settings(self.id, private=True, repo_type=_KIND), self.id)
        return head

    def _read(self, head: HubRepo) -> tuple[State, bool]:
        """Return the newest sound state, and whether that comes from an earlier commit than `head`."""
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
        if head := self._open():
            state = merged(self._saved, self.state, self._read(head)[0])
        else:
            api.create_repo(self.id, repo_type=_KIND, private=True, exist_ok=True)
            if not (head := self._open()):
                raise HubquantError("This token cannot read it.")
            state = merged(State.empty(), self.state, self._read(head)[0])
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
