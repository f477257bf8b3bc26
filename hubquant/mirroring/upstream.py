"""A mirror's source, as its file list, card and config describe it. No weight file is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from huggingface_hub.errors import GatedRepoError

from hubquant.checkpoints.adapters.base_check import check_base_name
from hubquant.checkpoints.adapters.open_adapter import is_adapter, open_named_base, with_adapter
from hubquant.checkpoints.adapters.overlay import Overlay
from hubquant.checkpoints.config_sections import quantization_section
from hubquant.checkpoints.file_store import read_object
from hubquant.checkpoints.hub_repo import HubRepo
from hubquant.checkpoints.quantized_sources import integer_grids
from hubquant.checkpoints.side_files import side_file_names
from hubquant.checkpoints.source import Source, find_shards, read_source
from hubquant.checkpoints.source_card import read_origin
from hubquant.checkpoints.source_hashes import hash_tree
from hubquant.errors import HubRefusedError, InputError, UnsupportedError
from hubquant.mirroring.wanted import Copy, license_refusal
from hubquant.output.publishing.visibility import Access, access_of
from hubquant.progress import Progress
from hubquant.records.files import CONFIG, MANIFEST, is_read_by_runtimes
from hubquant.records.provenance import SourceHashes
from hubquant.records.results import Origin
from hubquant.registry import load_plugins
from hubquant.text import format_size

_INTEGER_METHODS = ("gptq", "awq", "auto-round", "bitsandbytes", "hqq", "aqlm", "eetq", "exl2", "exl3", "vptq")


class NoAccessError(InputError):
    """The source is gated, and the token has no access."""


@dataclass(frozen=True)
class Upstream:
    """A source model on the Hub, with its adapter if it has one.

    `origin` and `hashes` are what a copy's manifest would store, without the values that take a download to compute.
    """

    repo: HubRepo
    adapter: HubRepo | None
    weight_bytes: int
    is_licensed: bool
    has_integers: bool  # Most repos with integer weights are quantized copies, and few are original releases.
    origin: Origin
    hashes: SourceHashes

    @property
    def repos(self) -> tuple[HubRepo, ...]:
        return (self.repo, self.adapter) if self.adapter else (self.repo,)

    @property
    def access(self) -> Access:
        """The more restricted access of the model and the adapter."""
        return max(map(access_of, self.repos))

    @property
    def runtime_files(self) -> dict[str, str]:
        """The hashes of the config and of the side files that a runtime reads, by file name."""
        return {file: each for file, each in self.hashes.files.items() if file == CONFIG or is_read_by_runtimes(file)}

    def open(self) -> Source:
        """Open the source for a conversion."""
        return with_adapter(self.repo, self.adapter) if self.adapter else read_source(self.repo, whole=False)


def inspect_upstream(copy: Copy, progress: Progress) -> Upstream:
    """Describe a copy's source. Raise `UnsupportedError` if no options could convert it."""
    repo, adapter = _open_repos(copy, progress)
    if MANIFEST in repo.files:
        raise UnsupportedError("It is itself an output of hubquant.")
    if CONFIG not in repo.files:
        raise UnsupportedError(f"It has no {CONFIG}.")
    config = read_object(repo, CONFIG)
    load_plugins().provider(config)  # Raises if no plugin knows the architecture.
    if method := _integer_method(config):
        raise UnsupportedError(f"It is already quantized to integer codes ({method}).")

    store = Overlay(repo, adapter, read_origin(adapter)) if adapter else repo
    origin = read_origin(store)
    is_licensed = all(_is_licensed(part, read_origin(part)) for part in (repo, adapter) if part)
    hashes = hash_tree(store, origin)
    weight_bytes = sum(repo.files.get(file, 0) for file in find_shards(repo)[0])
    return Upstream(repo, adapter, weight_bytes, is_licensed, bool(integer_grids(config)), origin, hashes)


def _open_repos(copy: Copy, progress: Progress) -> tuple[HubRepo, HubRepo | None]:
    """Open the model's repo, and the adapter's if there is one."""
    try:
        repo = HubRepo(copy.source, copy.revision)
        if copy.adapter:
            adapter = HubRepo(copy.adapter, None)
            check_base_name(repo, adapter, progress)
            return repo, adapter
        if is_adapter(repo):
            return cast(HubRepo, open_named_base(repo, progress)), repo
    except InputError as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise NoAccessError(str(error)) from error
        raise
    return repo, None


def names_own_base(copy: Copy) -> bool:
    """Return whether the source is an adapter that names its base. No listing shows a change of that base."""
    try:
        return not copy.adapter and is_adapter(HubRepo(copy.source, copy.revision))
    except HubRefusedError:
        return False


def _is_licensed(repo: HubRepo, origin: Origin) -> bool:
    has_license_file = any(
        re.search("licen[sc]e|copying", file, re.IGNORECASE) for file in side_file_names(repo, origin)
    )
    return has_license_file or origin.metadata.get("license", "unknown") not in ("unknown", ["unknown"])


def reason_to_skip(upstream: Upstream, copy: Copy) -> str | None:
    """Return why the copy's entry does not allow this source, or None if it does."""
    accesses = {access_of(repo) for repo in upstream.repos}
    traits = {
        "private": Access.PRIVATE in accesses,
        "gated": Access.GATED in accesses,
        "unlicensed": not upstream.is_licensed,
        "quantized": upstream.has_integers,
    }
    for trait, applies in traits.items():
        if applies and trait not in copy.entry.allow:
            return not_allowed_reason(trait)
    for part in upstream.origin.parts:  # The listing may be outdated, and it does not show an adapter's base.
        stated = part.metadata.get("license", [])
        if reason := license_refusal([stated] if isinstance(stated, str) else stated, copy.licenses):
            return reason
    if copy.max_source_bytes and upstream.weight_bytes > copy.max_source_bytes:
        return f"Its {format_size(upstream.weight_bytes)} exceed `max_source_size` ({copy.entry.max_source_size})."
    return None


def not_allowed_reason(trait: str) -> str:
    """Return the reason for skipping a source with a trait that `allow` does not list."""
    return f'It is {trait}. To mirror it all the same, add "{trait}" to `allow`.'


def _integer_method(config: Mapping[str, Any]) -> str | None:
    """Return the integer quantization that a config declares, if any. Undeclared ones show later, in the headers."""
    method = str(quantization_section(config).get("quant_method")).lower().replace("_", "-")
    if method in _INTEGER_METHODS:
        return method
    mlx_settings = config.get("quantization")
    return "MLX" if isinstance(mlx_settings, dict) and "bits" in mlx_settings else None
