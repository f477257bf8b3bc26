"""Tells the source that an output was made from apart from any other model, such as a fine-tune of it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from hubquant.errors import VerificationError
from hubquant.model.entries import Part
from hubquant.model.weights import Weight
from hubquant.sources.source import Source
from hubquant.threads import ahead
from hubquant.verification.integrity import StoredArtifact

_COMPUTING = re.compile(r"rope|rotary|_eps|multiplier|scal(ing|ar)|softcap|sliding_window|hidden_act|per_tok")
_CONNECTIONS = 4  # For a streamed source, each row is a request.


def sampled_rows(source: Source, weights: Iterable[Weight]) -> dict[str, str]:
    """Hashes the first row of each layer's first and last module, and of one module of every kind."""
    layers, kinds = defaultdict(list), {}
    for weight in weights:
        if weight.module and not weight.axes:  # One row of a transposed weight would take reading all of it.
            layers[weight.module.layer].append(weight)
            kinds[re.sub(r"\d+", "", weight.id)] = weight
    ends = [weight for layer in layers.values() for weight in (layer[0], layer[-1])]
    return _hashes(source, list({weight.id: weight for weight in (*kinds.values(), *ends)}.values()))


def config_digest(config: Mapping[str, Any]) -> str:
    """A hash of the settings that change what the same weights compute."""
    text = config.get("text_config") or config
    settings = {key: value for key, value in text.items() if _COMPUTING.search(key) and value is not None}
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())


def check_source(output: StoredArtifact, source: Source, weights: Iterable[Weight]) -> list[str]:
    """Refuses another source. Returns a warning if the manifest does not allow that to be told."""
    manifest, by_id = output.manifest, {weight.id: weight for weight in reversed(list(weights))}
    found = _hashes(source, [by_id[id] for id in manifest.source_rows if id in by_id])
    differing = next((id for id, value in found.items() if value != manifest.source_rows[id]), None)
    # The fingerprint covers the shards that were at hand, which for a drafter alone need not have been all.
    is_whole = not source.unreadable and Part.TEXT not in manifest.settings.get("drop", ())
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
    if found or manifest.source.fingerprint or manifest.source.commit == source.store.origin.commit:
        return []
    return [
        f"{output.folder.path} has no hashes of its source, so a light fine-tune of {manifest.source.title} would pass "
        "for it. To be sure, give that id as --source."
    ]


def _hashes(source: Source, weights: Sequence[Weight]) -> dict[str, str]:
    rows = ahead(lambda weight: source.weight_rows(weight, 0, 1).astype(np.float32), weights, _CONNECTIONS)
    return {weight.id: xxhash.xxh3_64_hexdigest(row.tobytes()) for weight, row in zip(weights, rows, strict=True)}
