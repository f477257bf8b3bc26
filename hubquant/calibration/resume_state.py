"""A calibration's progress on disk, so that a stopped run repeats only its last layer, or its last minute."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from hubquant.calibration.code_store import CodeStore, file_hash
from hubquant.calibration.findings import Finding
from hubquant.calibration.outlet import Outlet

if TYPE_CHECKING:
    from hubquant.calibration.workspace import Activations

_RECORD = "record"
UNSAVED_SECONDS = 60  # How much of an accelerator's work a stopped run may lose.


class CalibrationState:
    """The finished steps of a calibration, with their hidden states, codes and findings.

    Each step writes to new files, so the last record stays valid until it is replaced. Hashes detect damaged
    files, so nothing needs to be synced to disk.
    """

    def __init__(self, folder: Path, key: object, outlet: Outlet) -> None:
        """Resume from the folder if its files are intact and match `key`, a summary of all of the run's inputs."""
        self.folder, self._key, self._outlet = folder, repr(key).encode(), outlet
        self.done = 0  # The number of finished steps. The steps are the layers, and then the head.
        self.states: list[Path] = []  # The files for the next step's hidden states, which may not be saved yet.
        self.store = CodeStore(folder)
        self.findings: set[Finding] = set()
        folder.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            self._restore()
        self._recorded = self.states
        self._recorded_at = self._step_started = time.monotonic()
        self.discard_written_codes()
        for file in folder.iterdir():
            if not self.done or (file.suffix == ".states" and file not in self.states):
                file.unlink()

    def discard_written_codes(self) -> None:
        """Free the disk that the codes of finished shards take."""
        self.store.keep_only(self._outlet.unwritten())

    def next_states(self, name: str) -> Path:
        """Return the path of a new file, in which the current step stores hidden states for the next step."""
        file = self.folder / f"{name}-{self.done}.states"
        file.unlink(missing_ok=True)
        return file

    def finish_step(self, states: Sequence["Activations"], findings: set[Finding]) -> None:
        """Wait for this step's codes, count the step as done, and delete the states that are no longer needed.

        `states` enter the next step. Fetching them from an accelerator can take as long as a step. So a run on an
        accelerator saves them only if the next step would end over `UNSAVED_SECONDS` after the last save.
        """
        self.store.wait()
        stale, now = {*self.states, *self._recorded}, time.monotonic()
        self.states, self.done = [activations.path for activations in states], self.done + 1
        self.findings |= findings
        step_seconds = now - self._step_started
        is_due = now + step_seconds - self._recorded_at >= UNSAVED_SECONDS
        if is_due or not any(activations.is_on_accelerator for activations in states):
            for activations in states:
                activations.save()
            self._write_record()
            self._recorded, self._recorded_at = self.states, now
        for file in stale.difference(self._recorded):
            file.unlink()
        self._step_started = now

    def _write_record(self) -> None:
        record = {
            "done": self.done,
            "states": {file.name: file_hash(file) for file in self.states},
            "codes": self.store.state(),
            "findings": sorted(self.findings),
            "finished": sorted(self._outlet.finished),
        }
        body, draft = json.dumps(record).encode(), self.folder / f"{_RECORD}.new"
        draft.write_bytes(self._checksum(body) + b"\n" + body)
        draft.replace(self.folder / _RECORD)

    def _restore(self) -> None:
        checksum, _, body = (self.folder / _RECORD).read_bytes().partition(b"\n")
        if checksum != self._checksum(body):
            return
        record = json.loads(body)
        # The codes of a finished shard are gone. If the shard is gone too, its layers must be rounded again.
        if not set(record["finished"]) <= set(self._outlet.finished):
            return
        has_intact_states = all(file_hash(self.folder / name) == digest for name, digest in record["states"].items())
        if has_intact_states and self.store.restore(record["codes"], self._outlet.unwritten()):
            self.done, self.states = record["done"], [self.folder / name for name in record["states"]]
            self.findings = set(map(tuple, record["findings"]))

    def _checksum(self, body: bytes) -> bytes:
        return xxhash.xxh3_128_hexdigest(self._key + body).encode()
