"""What a source's tree, card and config say of it. No weight file is touched."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from huggingface_hub.errors import GatedRepoError

from hubquant.errors import InputError, UnsupportedError
from hubquant.json_text import parse_object
from hubquant.mirroring.wanted import Copy, digest
from hubquant.progress import Progress
from hubquant.records.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, CONFIG, MANIFEST
from hubquant.records.reports import Origin
from hubquant.sources.adapters.opening import check_base_name, is_adapter, named_base, with_adapter
from hubquant.sources.adapters.overlay import Overlay
from hubquant.sources.hub_repo import HubRepo
from hubquant.sources.integers import integer_grids
from hubquant.sources.shards import find_shards
from hubquant.sources.side_files import described_origin, side_file_names
from hubquant.sources.source import Source, read_source
from hubquant.sources.store import read_file
from hubquant.text import format_size

_INTEGER_METHODS = ("gptq", "awq", "auto-round", "bitsandbytes", "hqq", "aqlm", "eetq", "exl2", "exl3", "vptq")
# Keys of config.json that never bear on how a weight is read or rounded. Any other is taken to.
_INERT = re.compile(
    r".*_token_ids?|.*dropout|rope_.*|.*norm_eps|max_position_embeddings|sliding_window|use_cache|initializer_range"
    r"|auto_map|_name_or_path|transformers_version"
)
# Cards carry these too, but the first release did not record them, and its copies must stay up to date.
_UNWATCHED = re.compile("tags|datasets")


class NoAccess(InputError):
    """The source is gated, and the token has no access."""


@dataclass(frozen=True)
class Upstream:
    """`state` holds hashes of all that a copy is made from. It goes into the copy's manifest."""

    repo: HubRepo
    adapter: HubRepo | None
    weight_bytes: int
    licensed: bool
    has_integers: bool  # Most such repos are someone's quantized copy, and only a few are a model's own release.
    state: dict[str, Any]

    @property
    def repos(self) -> tuple[HubRepo, ...]:
        return (self.repo, self.adapter) if self.adapter else (self.repo,)

    def open(self) -> Source:
        return with_adapter(self.repo, self.adapter) if self.adapter else read_source(self.repo, whole=False)


def look_at(copy: Copy, check_family: Callable[[Mapping[str, Any]], object], progress: Progress) -> Upstream:
    """Raises UnsupportedError for a source that no choice could convert."""
    repo, adapter = _open_repos(copy, progress)
    if MANIFEST in repo.files:
        raise UnsupportedError("It is itself an output of hubquant.")
    if CONFIG not in repo.files:
        raise UnsupportedError(f"It has no {CONFIG}.")
    config = parse_object(read_file(repo, CONFIG), CONFIG)
    check_family(config)
    if kind := _integer_codes(config):
        raise UnsupportedError(f"It is already quantized to integer codes ({kind}).")

    shards, origin = find_shards(repo)[0], described_origin(repo)
    licensed = _is_licensed(repo, origin)
    weights = {file: repo.hashes.get(file) for file in sorted(shards)}
    files = {file: repo.hashes[file] for file in side_file_names(repo, origin)}
    if adapter:
        own = described_origin(adapter)
        both = Overlay(repo, adapter, own)
        licensed = licensed and _is_licensed(adapter, own)
        weights |= {file: adapter.hashes[file] for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
        places = {name: both.places[name] for name in side_file_names(both, origin)}
        files = {name: cast(HubRepo, store).hashes[file] for name, (store, file) in places.items()}
        files[f"the adapter's {CARD}"] = digest(_in_order(own.metadata, _UNWATCHED))
    state = {
        "weights": digest(weights),
        "config": digest(_in_order(config, _INERT)),
        "files": dict(sorted(files.items()))
        | {CONFIG: digest(_in_order(config)), CARD: digest(_in_order(origin.metadata, _UNWATCHED))},
    }
    weight_bytes = sum(repo.files.get(file, 0) for file in shards)
    return Upstream(repo, adapter, weight_bytes, licensed, bool(integer_grids(config)), state)


def _open_repos(copy: Copy, progress: Progress) -> tuple[HubRepo, HubRepo | None]:
    """The model, and its adapter if it has one."""
    try:
        repo = HubRepo(copy.source, copy.revision)
        if copy.adapter:
            adapter = HubRepo(copy.adapter, None)
            check_base_name(repo, adapter, progress)
            return repo, adapter
        if is_adapter(repo):
            return cast(HubRepo, named_base(repo, progress)), repo
    except InputError as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise NoAccess(str(error)) from error
        raise
    return repo, None


def _is_licensed(repo: HubRepo, origin: Origin) -> bool:
    has_terms = any(re.search("licen[sc]e|copying", file, re.IGNORECASE) for file in side_file_names(repo, origin))
    return has_terms or origin.metadata.get("license", "unknown") not in ("unknown", ["unknown"])


def objection(upstream: Upstream, copy: Copy) -> str | None:
    """Why this entry leaves the source alone, if it does."""
    is_private = not all(repo.is_public for repo in upstream.repos)
    is_gated = any(repo.origin.restricted and repo.is_public for repo in upstream.repos)
    traits = {
        "private": is_private,
        "gated": is_gated,
        "unlicensed": not upstream.licensed,
        "quantized": upstream.has_integers,
    }
    for word, applies in traits.items():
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
