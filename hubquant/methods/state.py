"""How far a calibration has come, kept on disk so that a stopped run redoes only the layer that it was in."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path

import xxhash

from hubquant.methods.codes import CodeStore

_RECORD = "record"


class CalibrationState:
    """A step writes its hidden states to new files and appends its codes, so the last record stays true until the next
    one takes its place. Hashes tell damaged files, which is why nothing waits for the disk.
    """

    def __init__(self, folder: Path, key: object) -> None:
        """Takes up what the folder holds, if it is sound and of this `key`: all that the result depends on."""
        self.folder, self._key = folder, repr(key).encode()
        self.done = 0  # Steps: the layers, and then the head.
        self.states: list[Path] = []  # The next step's inputs.
        self.store = CodeStore(folder)
        self.events: dict[str, list[str]] = defaultdict(list)  # The weights that met each kind of difficulty.
        self.calibrated: set[str] = set()  # The weights, by id, that the text did inform.
        folder.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            self._restore()
        for file in folder.iterdir():
            if not self.done or (file.suffix == ".states" and file not in self.states):
                file.unlink()

    def next_states(self, name: str) -> Path:
        """The file in which the current step stores outputs for the next one."""
        return self.folder / f"{name}-{self.done}.states"

    def finish_step(self, states: Sequence[Path]) -> None:
        stale, self.states, self.done = self.states, list(states), self.done + 1
        record = {
            "done": self.done,
            "states": {file.name: _hash(file) for file in states},
            "codes": self.store.state(),
            "events": self.events,
            "calibrated": sorted(self.calibrated),
        }
        body, draft = json.dumps(record).encode(), self.folder / f"{_RECORD}.new"
        draft.write_bytes(self._seal(body) + b"\n" + body)
        draft.replace(self.folder / _RECORD)
        for file in stale:
            file.unlink()

    def _restore(self) -> None:
        seal, _, body = (self.folder / _RECORD).read_bytes().partition(b"\n")
        if seal != self._seal(body):
            return
        record = json.loads(body)
        sound = all(_hash(self.folder / name) == known for name, known in record["states"].items())
        if sound and (store := CodeStore.restore(self.folder, record["codes"])):
            self.done, self.states, self.store = record["done"], [self.folder / n for n in record["states"]], store
            self.events |= record["events"]
            self.calibrated.update(record["calibrated"])

    def _seal(self, body: bytes) -> bytes:
        return xxhash.xxh3_128_hexdigest(self._key + body).encode()


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()
