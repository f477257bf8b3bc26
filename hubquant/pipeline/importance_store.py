"""Gives conversions their importances: from this machine's cache, or from one pass that all of them share."""

import shutil
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import chain, repeat
from pathlib import Path
from typing import IO, TYPE_CHECKING
from zipfile import BadZipFile

import msgspec
import numpy as np

from hubquant.cache import cached_file, write_cached
from hubquant.calibration.findings import CALIBRATED, NOT_A_MODULE, Finding, matrix_name
from hubquant.calibration.outlet import NoShards
from hubquant.calibration.resume_state import CalibrationState
from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.source import Source
from hubquant.model.entries import Part, Role
from hubquant.model.importances import Importance, Importances, usable_rows
from hubquant.model.inventory import Inventory
from hubquant.model.smoothing import Smoothing
from hubquant.model.weights import Weight
from hubquant.quants.codec import SearchingCodec

if TYPE_CHECKING:
    import torch

    from hubquant.calibration.session import Session

NOT_IN_MATRIX = "Rounded plainly, because the importance matrix has no data for them"
_UNUSABLE = "Rounded plainly, because their importances are zero, negative or not finite"
_BY_OTHER_EXPERTS = "Rounded by the other experts' importances, because their own are zero, negative or not finite"
_KIND = "importances"  # The cache's subfolder.
_EXTRAS = "peaks and smoothings"  # The name of the array that holds these as JSON.
_MOST_CACHED_BYTES = 2 * 10**9  # A large mixture's importances take 0.5 GB, and a mirror sees many models.


class ImportanceStore:
    """The importances of one source on one text. `found` is filled from the cache, or else step by step.

    With `smooths`, the pass also looks for smoothings.
    """

    def __init__(self, session: "Session", windows: "torch.Tensor", smooths: bool) -> None:
        self._session, self._windows, self._smooths = session, windows, smooths
        self._key = importance_key(session, windows) + (" smoothed" if smooths else "")
        self.found = _load(cached_file(_KIND, self._key, ".npz"), session.inventory.weights)
        self.is_cached = bool(self.found)

    def collect(self, source: Source, folder: Path) -> Iterator[None]:
        """Start the pass, or resume it from the folder. Each `next` takes one step, and the last fills the cache."""
        layers, state = len(self._session.runner.layers), self._resume(folder)
        steps = self._session.importances(source, self._windows, state, self._smooths)

        def take_steps() -> Iterator[None]:
            for step in range(layers + 1):
                if of_step := next(steps):
                    self.found.update(of_step)
                    with (folder / f"{step}.npz").open("wb") as file:
                        _save(of_step, file)
                yield
            self.found.update(next(steps))
            shutil.rmtree(folder)
            write_cached(_KIND, self._key, ".npz", partial(_save, self.found), _MOST_CACHED_BYTES)
            yield

        return chain(take_steps(), repeat(None))

    def _resume(self, folder: Path) -> CalibrationState:
        """Take the importances of the layers that a stopped run has done. If any are damaged, start again."""
        state, weights = CalibrationState(folder, self._key, NoShards()), self._session.inventory.weights
        by_layer = [_load(folder / f"{index + 1}.npz", weights) for index in range(state.done)]
        if not all(by_layer):
            shutil.rmtree(folder)
            return CalibrationState(folder, self._key, NoShards())
        if by_layer:
            self._session.progress.say(f"An earlier run has collected the importances of {state.done} layers")
        self.found.update(ChainMap(*by_layer))
        return state


def importance_key(session: "Session", windows: "torch.Tensor") -> str:
    """Return all that importances depend on. Two formats share a key, unless their modules differ."""
    modules = sorted(text_modules(session.inventory))
    return repr((version("hubquant"), session.source.identity, modules, windows.tolist(), session.runner.dtype))


def text_modules(inventory: Inventory) -> set[tuple[object, ...]]:
    """Describe the text model's modules, without what a format changes about them."""
    weights = (weight for weight in inventory.weights if weight.module and weight.part is Part.TEXT)
    return {(weight.id, weight.as_stored.shape, weight.pieces) for weight in weights}


def importance_findings(
    contents: Iterable[PlacedWeight], importances: Importances, if_absent: str = NOT_A_MODULE
) -> Iterator[Finding]:
    """Yield a finding for each matrix that a search could round: it was calibrated, or why it was not."""
    for placed in contents:
        weight = placed.weight
        if not isinstance(placed.codec, SearchingCodec) or placed.repacked or weight.part is not Part.TEXT:
            continue
        if weight.id not in importances:
            if weight.layer is not None and weight.role is not Role.TABLE:
                yield weight.id, if_absent, weight.label
            elif placed.codec.needs_importances:
                yield weight.id, "Rounded plainly to a codebook, because they have no importances", weight.label
            continue
        importance = importances[weight.id]
        is_faulty = ~usable_rows(importance.sums) & (importance.tokens > 0)
        for number, piece in enumerate(weight.pieces):
            if importance.column_weights(piece) is None:
                yield weight.id, _UNUSABLE, matrix_name(weight, number)
                continue
            yield weight.id, CALIBRATED, weight.label
            if is_faulty[number]:
                yield weight.id, _BY_OTHER_EXPERTS, matrix_name(weight, number)


def _save(importances: Importances, file: IO[bytes]) -> None:
    arrays = {f"{id}/{part}": getattr(of, part) for id, of in importances.items() for part in ("sums", "tokens")}
    extras = {id: (of.peak.hex(), of.smoothing) for id, of in importances.items()}  # JSON has no infinity.
    arrays[_EXTRAS] = np.frombuffer(msgspec.json.encode(extras), np.uint8)
    np.savez(file, allow_pickle=False, **arrays)


def _load(path: Path, weights: Sequence[Weight]) -> dict[str, Importance]:
    """Return the saved importances, or none if the file is missing or damaged. A ZIP file has its own checksums."""
    with (
        suppress(OSError, ValueError, KeyError, EOFError, BadZipFile, msgspec.DecodeError),
        path.open("rb") as file,
    ):
        arrays = np.load(file, allow_pickle=False)
        extras = msgspec.json.decode(arrays[_EXTRAS].tobytes(), type=dict[str, tuple[str, Smoothing | None]])
        pieces = {weight.id: weight.pieces for weight in weights}
        return {
            id: Importance(pieces[id], arrays[f"{id}/sums"], arrays[f"{id}/tokens"], float.fromhex(peak), smoothing)
            for id, (peak, smoothing) in extras.items()
        }
    return {}
