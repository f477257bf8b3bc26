"""Gives conversions their importances: from this machine's cache, or from one pass that all of them share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import chain, repeat
from pathlib import Path
from typing import IO, TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np

from hubquant.cache import cached_file, write_cached
from hubquant.calibration.outlet import CALIBRATED, NOT_A_MODULE, Finding, matrix_name
from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.source import Source
from hubquant.model.entries import Part, Role
from hubquant.model.importances import Importance, Importances, usable_rows
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight
from hubquant.quants.codec import SearchingCodec

if TYPE_CHECKING:
    import torch

    from hubquant.calibration.session import Session

NOT_IN_MATRIX = "Rounded plainly, because the importance matrix has no data for them"
_UNUSABLE = "Rounded plainly, because their importances are zero, negative or not finite"
_BY_OTHER_EXPERTS = "Rounded by the other experts' importances, because their own are zero, negative or not finite"
_KIND = "importances"
_MOST_CACHED_BYTES = 2 * 10**9  # A large mixture's importances take 0.5 GB, and a mirror sees many models.


class ImportanceStore:
    """The importances of one source on one text. `found` is filled from the cache, or else step by step."""

    def __init__(self, session: "Session", windows: "torch.Tensor") -> None:
        self._session, self._windows, self._key = session, windows, importance_key(session, windows)
        self.found = _load(self._key, session.inventory.weights)
        self.is_cached = bool(self.found)

    def collect(self, source: Source, scratch: Path) -> Iterator[None]:
        """Start the pass. Each `next` takes one step, and the last step saves the importances in the cache."""
        steps = self._session.importances(source, self._windows, scratch)

        def take_steps() -> Iterator[None]:
            for _ in range(len(self._session.runner.layers) + 1):
                self.found.update(next(steps))
                yield
            self.found.update(next(steps))
            write_cached(_KIND, self._key, ".npz", self._save, _MOST_CACHED_BYTES)
            yield

        return chain(take_steps(), repeat(None))

    def _save(self, file: IO[bytes]) -> None:
        arrays = {f"{id}/{part}": getattr(of, part) for id, of in self.found.items() for part in ("sums", "tokens")}
        np.savez(file, allow_pickle=False, **arrays)


def importance_key(session: "Session", windows: "torch.Tensor") -> str:
    """Return all that importances depend on. Two formats have one key, unless they cut the modules differently."""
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


def _load(key: str, weights: Sequence[Weight]) -> dict[str, Importance]:
    """Return the cached importances, or none if the file is missing or damaged. A ZIP file has its own checksums."""
    with (
        suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
        cached_file(_KIND, key, ".npz").open("rb") as file,
    ):
        arrays = np.load(file, allow_pickle=False)
        return {
            weight.id: Importance(weight.pieces, arrays[f"{weight.id}/sums"], arrays[f"{weight.id}/tokens"])
            for weight in weights
            if f"{weight.id}/sums" in arrays
        }
    return {}
