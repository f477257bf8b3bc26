"""Tells the source that an output was made from apart from any other model, such as a fine-tune of it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

from hubquant.errors import VerificationError
from hubquant.sources.source import Source
from hubquant.threads import ahead
from hubquant.values.entries import Part
from hubquant.values.plan import Weight
from hubquant.verification.integrity import Output

_CONNECTIONS = 4  # For a streamed source, each row is a request.


def sampled_rows(source: Source, weights: Iterable[Weight]) -> dict[str, str]:
    """By id, a hash of the first row of each kind of module, in the first, the middle and the last layer."""
    kinds: dict[str, dict[str, Weight]] = defaultdict(dict)
    for weight in weights:
        if weight.module and not weight.axes:  # One row of a transposed weight would take reading all of it.
            kinds[re.sub(r"\d+", "", weight.id)].setdefault(weight.id, weight)
    ordered = [list(kind.values()) for kind in kinds.values()]
    return _hashes(source, [kind[place] for kind in ordered for place in sorted({0, len(kind) // 2, len(kind) - 1})])


def check_source(output: Output, source: Source, weights: Iterable[Weight]) -> None:
    manifest, by_id = output.manifest, {weight.id: weight for weight in reversed(list(weights))}
    found = _hashes(source, [by_id[id] for id in manifest.source_rows if id in by_id])
    differing = next((id for id, value in found.items() if value != manifest.source_rows[id]), None)
    # The fingerprint covers the shards that were at hand, which for a drafter alone need not have been all.
    is_whole = not source.unreadable and Part.TEXT not in manifest.settings.get("drop", ())
    if not differing and is_whole and manifest.source.fingerprint not in (None, source.fingerprint()):
        differing = "Its fingerprint"
    if differing:
        commit = f" at {manifest.source.commit[:7]}" if manifest.source.commit else ""
        raise VerificationError(
            f"{source.store.origin.title} is another model. {differing} differs from the source that "
            f"{output.folder.path} was made from, {manifest.source.title}{commit}. Give that one with --source."
        )


def _hashes(source: Source, weights: Sequence[Weight]) -> dict[str, str]:
    rows = ahead(lambda weight: source.weight_rows(weight, 0, 1).astype(np.float32), weights, _CONNECTIONS)
    return {weight.id: xxhash.xxh3_64_hexdigest(row.tobytes()) for weight, row in zip(weights, rows, strict=True)}
