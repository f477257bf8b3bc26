"""Tells from listings alone that a copy needs nothing, so that a run with nothing to do takes few requests.

A stamp is a hash of all that a full check depends on: the config's entry, the source's commit and access, the commits
of the copy's repos, and hubquant itself. While the stamp stays the same, so does the outcome of the last full check.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import xxhash

from hubquant.errors import HubquantError
from hubquant.mirroring.catalog import Catalog, Listed
from hubquant.mirroring.wanted import Copy
from hubquant.records.provenance import hash_values
from hubquant.records.results import Status
from hubquant.registry import load_plugins

_LIBRARIES = ("torch", "transformers", "mlx-lm", "mlx-vlm")  # A family without a plugin is derived from these.


def stamp_of(copy: Copy, status: Status | None, catalog: Catalog, commits: Mapping[str, str]) -> str:
    """Return the stamp of a copy with this status, or "" if it needs a full check in every run.

    `commits` has the head commits that a check has just seen, by repo. They take precedence over the listing.
    """
    if status not in ("up-to-date", "skipped"):
        return ""
    try:
        parts = find_sources(copy, catalog)
        repos = {name: catalog.in_listing(name) for name in copy.claimed_repos}
    except HubquantError:
        return ""
    sources = [(part.id, part.commit, int(part.access)) for part in parts if part and part.commit]
    if len(sources) < len(parts) or any(repo and not repo.commit for repo in repos.values()):
        return ""
    seen = {name.lower(): commit for name, commit in commits.items()}
    heads = [seen.get(name) or (repo and repo.commit) for name, repo in repos.items()]
    entry = copy.entry
    # The record has the hashes of local files, whose paths differ from machine to machine.
    options = {key: value for key, value in copy.options.items() if key not in copy.local_files}
    limits = entry.private, entry.allow, entry.max_source_size, entry.max_kl, entry.eval is False, copy.licenses
    software = _code_hash(), _installed_software() if status == "skipped" else None
    return hash_values(copy.record, copy.chat_template, options, limits, sources, heads, software)


def find_sources(copy: Copy, catalog: Catalog) -> list[Listed | None]:
    """Look up the copy's source at its revision, and its adapter if it has one."""
    return [catalog.find(copy.source, copy.revision), *([catalog.find(copy.adapter)] if copy.adapter else [])]


@cache
def _code_hash() -> str:
    """Hash hubquant's code. Its version would not do, because a mirror installs it from any commit of a git repo."""
    digest = xxhash.xxh3_64()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _installed_software() -> tuple[object, ...]:
    """Describe the plugins and libraries that decide whether a source can be converted."""
    plugins = load_plugins()
    return (
        [point.name for point in plugins.families],
        [(each.title, each.version) for each in plugins.third_party],
        _library_versions(),
    )


@cache
def _library_versions() -> list[str]:
    versions = []
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library)}")
    return versions
