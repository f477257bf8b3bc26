"""Checks an output against its source: opens the source, checks that it is the right model, and compares rows."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from hubquant.checkpoints.adapters.open_adapter import is_adapter, open_named_base, with_adapter
from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.file_store import FileStore, open_repo, open_store
from hubquant.checkpoints.source import Source, read_source
from hubquant.checkpoints.source_hashes import hash_weights, weight_files
from hubquant.errors import InputError, VerificationError
from hubquant.formats.format import Format
from hubquant.model.dtypes import DTYPES
from hubquant.model.entries import Part
from hubquant.model.smoothing import Smoother
from hubquant.model.weights import Weight
from hubquant.options import Location
from hubquant.output.dequantizing import read_stored_rows
from hubquant.output.integrity import StoredArtifact, raise_for_faults
from hubquant.progress import Progress
from hubquant.quants.codec import SearchingCodec
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import is_same_commit
from hubquant.records.results import Origin
from hubquant.threads import map_ahead
from hubquant_kernels import Packed

_CONNECTIONS = 4  # For a streamed source, each row is a request.
_SMALLEST_STEP = 2e-5  # Grids have a floor, and float16 scales lose precision near it.
# Limits on a calibrated row's cosine similarity and length, relative to the source's row. At 2 bits, SmolLM2's worst
# rows have a cosine of 0.6, and lengths of 0.7 and 1.4. The range search may also clip outliers that no input reaches.
_LEAST_COSINE, _SHORTEST, _LONGEST = 0.3, 0.2, 3.0


def open_reference(
    origin: Origin, source: Location | None, adapter: Location | None, progress: Progress, is_needed: bool = False
) -> Source | None:
    """Open the source that an output was made from: as the user gives it, or else as the manifest records it.

    Only the Hub cache is searched, unless `is_needed` is set or the user gives `source` or `adapter`.
    """
    is_needed = is_needed or source is not None or adapter is not None
    base, adapter_store = _open_given(source, origin), _open_given(adapter, origin)
    if base and not adapter_store and is_adapter(base):
        base, adapter_store = None if origin.repo else open_named_base(base, progress), base
    if adapter_store and not origin.adapter:
        raise InputError(f"{adapter_store.origin.title} is given as an adapter, and the output was made without one.")
    base = base or _open_recorded(origin, "--source", is_needed)
    if not origin.adapter:
        return read_source(base, whole=False) if base else None
    adapter_store = adapter_store or _open_recorded(origin.adapter, "--adapter", is_needed)
    return with_adapter(base, adapter_store) if base and adapter_store else None


def _open_given(location: Location | None, origin: Origin) -> FileStore | None:
    if location is None:
        return None
    # Open the recorded commit, because the branch may have moved since the conversion.
    pinned = (part.commit for part in origin.parts if location == part.repo and not Path(location).is_dir())
    return open_store(location, next(pinned, None))


def _open_recorded(origin: Origin, flag: str, is_needed: bool) -> FileStore | None:
    if not origin.repo:
        if is_needed:
            raise InputError(f"The output was made from a folder called {origin.name}. Give its path with {flag}.")
        return None
    if is_needed:
        return open_repo(origin.repo, origin.commit)
    from hubquant.checkpoints.hub_repo import cached_snapshot

    snapshot = cached_snapshot(origin.repo, origin.commit)
    return open_store(snapshot) if snapshot else None


def hash_identifying_rows(source: Source, weights: Iterable[Weight]) -> dict[str, str]:
    """Hash the first row of each layer's first and last module, and of one module of every kind."""
    layers, kinds = defaultdict(list), {}
    for weight in weights:
        if weight.module and not weight.axes:  # Reading one row of a transposed weight would read all of it.
            layers[weight.module.layer].append(weight)
            kinds[re.sub(r"\d+", "", weight.id)] = weight
    ends = [weight for layer in layers.values() for weight in (layer[0], layer[-1])]
    return _row_hashes(source, list({weight.id: weight for weight in (*kinds.values(), *ends)}.values()))


def check_source(output: StoredArtifact, source: Source, weights: Iterable[Weight], progress: Progress) -> list[str]:
    """Refuse a source that is another model. Return a warning if its version differs or cannot be checked."""
    manifest, by_id = output.manifest, {weight.id: weight for weight in reversed(list(weights))}
    found = _row_hashes(source, [by_id[id] for id in manifest.source_hashes.rows if id in by_id])
    differing = next((id for id, value in found.items() if value != manifest.source_hashes.rows[id]), None)
    # The fingerprint covers only the available shards, and a drafter alone can be converted with shards missing.
    is_whole = not source.unreadable and Part.TEXT not in manifest.settings.drop
    if not differing and is_whole and manifest.source.fingerprint not in (None, source.fingerprint()):
        differing = "Its fingerprint"
    recorded, given = manifest.source.adapter, source.store.origin.adapter
    if recorded and given and given.fingerprint and recorded.fingerprint not in (None, given.fingerprint):
        raise VerificationError(
            f"{given.title} is another adapter than the {recorded.title} that {output.folder.path} was made with. "
            "Give that one with --adapter."
        )
    if differing:
        commit = f" at {manifest.source.commit[:7]}" if manifest.source.commit and not recorded else ""
        raise VerificationError(
            f"{source.store.origin.full_title} is another model. {differing} differs from the source that "
            f"{output.folder.path} was made from, {manifest.source.full_title}{commit}. Give that one with --source."
        )
    if is_whole and _has_other_weights(manifest, source, progress):
        return [
            f"The weight files of {manifest.source.full_title} have changed since {output.folder.path} was made, in "
            "rows that were not sampled or in how they are saved. Convert the model again to have it current."
        ]
    if found or manifest.source.fingerprint or manifest.source.commit == source.store.origin.commit:
        return []
    return [
        f"{output.folder.path} has no hashes of its source, so a light fine-tune of {manifest.source.title} would pass "
        "for it. To be sure, give that id as --source."
    ]


def _has_other_weights(manifest: Manifest, source: Source, progress: Progress) -> bool:
    """Whether the source's weight files have changed. Hashes of whole files compare only within one repo or folder."""
    recorded, origin = manifest.source_hashes.weights, source.store.origin
    if not recorded or is_same_commit(manifest.source, origin):
        return False
    if [part.title for part in manifest.source.parts] != [part.title for part in origin.parts]:
        return False
    return hash_weights(source.store, weight_files(source.store), progress) != recorded


def _row_hashes(source: Source, weights: Sequence[Weight]) -> dict[str, str]:
    rows = map_ahead(lambda weight: source.weight_rows(weight, 0, 1).astype(np.float32), weights, _CONNECTIONS)
    return {weight.id: xxhash.xxh3_64_hexdigest(row.tobytes()) for weight, row in zip(weights, rows, strict=True)}


def compare_with_source(
    folder: FileStore,
    format: Format,
    contents: Sequence[PlacedWeight],
    source: Source,
    calibrated: bool,
    remote_limit: int,
    smoother: Smoother | None = None,
) -> int:
    """Check that three rows of each weight are within rounding of the source, and return the number of weights.

    The Hub limits requests, so at most `remote_limit` weights are checked if the source is not downloaded.
    If the output was smoothed, the `smoother` does the same to the source's rows.
    """
    rng, smoother = random.Random(0), smoother or Smoother()

    def read_row(weight: Weight, row: int) -> np.ndarray:
        return smoother.apply(weight, row, source.weight_rows(weight, row, row + 1))

    if not all(source.store.is_local(source.tensors[placed.weight.pieces[0].tensor].file) for placed in contents):
        contents = rng.sample(contents, min(len(contents), remote_limit))
    raise_for_faults(
        folder,
        (fault for placed in contents for fault in _row_faults(folder, format, placed, read_row, calibrated, rng)),
    )
    return len(contents)


def _row_faults(
    folder: FileStore,
    format: Format,
    placed: PlacedWeight,
    read_row: Callable[[Weight, int], np.ndarray],
    calibrated: bool,
    rng: random.Random,
) -> Iterator[str]:
    """Compare a weight's first, last and one random row with the source's, and yield what is wrong."""
    weight = placed.weight
    count = weight.piece_rows * len(weight.pieces)
    rows = sorted({0, rng.randrange(count), count - 1})
    original = np.concatenate([read_row(weight, row) for row in rows])
    stored = read_stored_rows(folder, format, placed, rows)
    if placed.codec and isinstance(stored, Packed):
        values, original = placed.codec.decode(stored), original.astype(np.float32)
        bound = placed.codec.error_bound(original, stored) + _SMALLEST_STEP
        if placed.repacked:  # float16 rounds the scales that are under the smallest step.
            bound = np.full_like(bound, placed.codec.smallest_step)
        if placed.codec.bounds_mean_error:
            is_close = np.linalg.norm(values - original, axis=1) <= np.linalg.norm(bound, axis=1)
        else:
            is_close = (np.abs(values - original) <= bound).all(axis=1)
        if calibrated and isinstance(placed.codec, SearchingCodec):
            is_close |= _are_alike(values.astype(np.float64), original.astype(np.float64))
        if stored.input_scales is not None and not 0 < stored.input_scales[0, 0] < np.inf:
            yield f"{weight.label} has an activation scale of {stored.input_scales[0, 0]:g}"
    else:
        expected = original.astype(DTYPES[weight.dtype])
        is_close = (np.asarray(stored).view(np.uint8) == expected.view(np.uint8)).all(axis=1)
    if not is_close.all():
        yield f"{weight.label} differs from the source's {weight.locate(rows[is_close.argmin()])[0].tensor}"


def _are_alike(stored: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Tell for each row whether it keeps its direction and about its length. Calibration moves weights on purpose."""
    length, expected = np.linalg.norm(stored, axis=1), np.linalg.norm(original, axis=1)
    has_direction = (stored * original).sum(axis=1) > _LEAST_COSINE * length * expected
    has_length = (_SHORTEST * expected < length) & (length < _LONGEST * expected)
    is_negligible = np.maximum(np.abs(stored), np.abs(original)).max(axis=1) < 4 * _SMALLEST_STEP
    return np.asarray((has_direction & has_length) | is_negligible)
