"""What a source's tree, card and config say of it. No weight file is touched."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from huggingface_hub.errors import GatedRepoError

from hubquant.errors import InputError, UnsupportedError
from hubquant.json_text import parse_object
from hubquant.mirroring.wanted import Copy, digest
from hubquant.records.files import CARD, CONFIG, MANIFEST
from hubquant.sources.hub_repo import HubRepo
from hubquant.sources.shards import find_shards
from hubquant.sources.side_files import card_metadata, carried_metadata, side_file_names
from hubquant.sources.store import read_file
from hubquant.text import format_size

_INTEGER_METHODS = ("gptq", "awq", "auto-round", "bitsandbytes", "hqq", "aqlm", "eetq", "exl2", "exl3", "vptq")
# Keys of config.json that never bear on how a weight is read or rounded. Any other is taken to.
_INERT = re.compile(
    r".*_token_ids?|.*dropout|rope_.*|.*norm_eps|max_position_embeddings|sliding_window|use_cache|initializer_range"
    r"|auto_map|_name_or_path|transformers_version"
)


class NoAccess(InputError):
    """The source is gated, and the token has no access."""


@dataclass(frozen=True)
class Upstream:
    """`state` holds hashes of all that a copy is made from. It goes into the copy's manifest."""

    repo: HubRepo
    weight_bytes: int
    licensed: bool
    state: dict[str, Any]


def look_at(source: str, revision: str | None, check_family: Callable[[Mapping[str, Any]], object]) -> Upstream:
    """Raises UnsupportedError for a source that no choice could convert."""
    try:
        repo = HubRepo(source, revision)
    except InputError as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise NoAccess(str(error)) from error
        raise
    if MANIFEST in repo.files:
        raise UnsupportedError("It is itself an output of hubquant.")
    if CONFIG not in repo.files:
        raise UnsupportedError(f"It has no {CONFIG}.")
    config = parse_object(read_file(repo, CONFIG), CONFIG)
    check_family(config)
    if kind := _integer_codes(config):
        raise UnsupportedError(f"It is already quantized to integer codes ({kind}).")

    shards, metadata = find_shards(repo)[0], carried_metadata(card_metadata(repo))
    side_files = side_file_names(repo, replace(repo.origin, metadata=metadata))
    state = {
        "weights": digest({file: repo.hashes.get(file) for file in sorted(shards)}),
        "config": digest(_in_order(config, _INERT)),
        "files": {file: repo.hashes[file] for file in sorted(side_files)}
        | {CONFIG: digest(_in_order(config)), CARD: digest(_in_order(metadata))},
    }
    has_terms = any(re.search("licen[sc]e|copying", file, re.IGNORECASE) for file in side_files)
    licensed = has_terms or metadata.get("license", "unknown") not in ("unknown", ["unknown"])
    return Upstream(repo, sum(repo.files.get(file, 0) for file in shards), licensed, state)


def objection(upstream: Upstream, copy: Copy) -> str | None:
    """Why this entry leaves the source alone, if it does."""
    is_private = not upstream.repo.is_public
    is_gated = bool(upstream.repo.origin.restricted) and not is_private
    for word, applies in (("private", is_private), ("gated", is_gated), ("unlicensed", not upstream.licensed)):
        if applies and word not in copy.entry.allow:
            return not_allowed(word)
    if copy.max_source_bytes and upstream.weight_bytes > copy.max_source_bytes:
        return f"Its {format_size(upstream.weight_bytes)} exceed `max_source_size` ({copy.entry.max_source_size})."
    return None


def not_allowed(word: str) -> str:
    return f'It is {word}. To mirror it all the same, add "{word}" to `allow`.'


def _integer_codes(config: Mapping[str, Any]) -> str | None:
    """What this does not know is found later, in the headers."""
    settings = config.get("quantization_config")
    method = str(settings.get("quant_method")).lower().replace("_", "-") if isinstance(settings, dict) else None
    if method in _INTEGER_METHODS:
        return method
    return "MLX" if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx else None


def _in_order(value: Any, without: re.Pattern[str] | None = None) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _in_order(value[key], without) for key in sorted(value) if not (without and without.fullmatch(key))}
