"""Inspects the repos of a mirror's copies. These repos say what is up to date.

Their manifests tell what work a copy needs. A side branch remembers that a copy measured over its limit. A repo that
is more public than its source is made private.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from hubquant.calibration.method import AUTO, IMATRIX, RTN
from hubquant.checkpoints.hub_repo import HubRepo, find_repo
from hubquant.checkpoints.source_hashes import hash_json
from hubquant.errors import HubquantError
from hubquant.json_text import dump_object, parse_object
from hubquant.mirroring.accepting import wanted_provenance
from hubquant.mirroring.upstream import Upstream
from hubquant.mirroring.wanted import Copy
from hubquant.model.weights import DRAFTER
from hubquant.output.publishing.side_branch import has_branch, put_on_branch, read_from_branch
from hubquant.output.publishing.visibility import Access, access_to, set_private
from hubquant.output.reconciling.contents import Contents, repo_contents
from hubquant.output.reconciling.permission import check_mirror_owns
from hubquant.output.reconciling.staleness import needed_work
from hubquant.pipeline.evaluation_request import RUINED_KL
from hubquant.progress import Progress
from hubquant.records.files import CONFIG, is_read_by_runtimes
from hubquant.records.manifest import MirrorSettings
from hubquant.records.provenance import Change, Work
from hubquant.text import abbreviate, listed


@dataclass(frozen=True)
class Need:
    """The work that a copy needs, and the contents of its existing repos: the model's, and then the drafter's."""

    change: Change
    repos: Sequence[Contents] = ()


def find_need(upstream: Upstream, copy: Copy) -> Need:
    """Compare a copy's repos with its source. Raise an error for a repo that the mirror does not own."""
    main = open_owned_repo(copy.repo, upstream, copy)
    if not main or not (manifest := main.variant_named(copy.variant)):
        return Need(Change(Work.CONVERT, "There is no copy yet."), [main] if main else [])
    repos, wanted = [main], wanted_provenance(copy, upstream, manifest)
    changes = [needed_work(main, copy.variant, wanted)]
    if not copy.is_drafter and any(artifact.folder == DRAFTER for artifact in manifest.plan.artifacts):
        if drafter := open_owned_repo(copy.drafter_repo, upstream, copy):
            repos.append(drafter)
            changes.append(needed_work(drafter, copy.variant, wanted))
        else:
            changes.append(Change(Work.CONVERT, f"{copy.drafter_repo} is missing."))
    work, reason = max(changes, key=lambda change: change.work)
    if work is Work.KEEP:
        if copy.entry.max_kl and manifest.evaluation and manifest.evaluation.kl > copy.entry.max_kl:
            reason = f"It is already published, with a KL divergence of {manifest.evaluation.kl:.4f}: over `max_kl`."
        return Need(Change(work, reason), repos)
    for repo in repos:
        if edited := repo.edited_files():
            fate = "They stay" if work is Work.REFRESH else "If new weights replace them, a tag keeps them"
            reason += f" {repo.title} has edited or added files ({abbreviate(edited)}). {fate}."
    return Need(Change(work, reason), repos)


def open_owned_repo(name: str, upstream: Upstream, copy: Copy) -> Contents | None:
    """Return the contents of a copy's repo, or None if it is missing or empty. Raise an error for foreign contents."""
    if not ((repo := find_repo(name)) and repo.files):
        return None
    contents = repo_contents(repo)
    check_mirror_owns(contents, upstream.origin, copy.variant)
    return contents


def mirrored_sources(repo: str, copy: Copy) -> list[str]:
    """Return the Hub ids that a repo was made from, if a mirror made it from the copy's source, or else []."""
    contents = repo_contents(HubRepo(repo, None))
    # A paused run has left only a side branch, whose shards are as public as the repo.
    if not contents.files and has_branch(repo, copy.variant):
        return [copy.source, *filter(None, [copy.adapter])]
    manifest = next((variant for variant in contents.variants if variant.mirror), None)
    sources = [part.title for part in manifest.source.parts] if manifest else []
    return sources if copy.source.lower() in map(str.lower, sources) else []


def restrict_visibility(copy: Copy, upstream: Upstream | None, dry_run: bool, progress: Progress) -> tuple[str, bool]:
    """Make a copy's repos private if they are more public than their source, or than the entry allows.

    Return a remark for the report, and whether any repo was too public. `upstream` is None if the source did not open.
    A source that cannot be found may only be hidden from this token, so its copies get a warning and stay public.
    """
    if upstream and upstream.access is Access.PUBLIC and not copy.entry.private:
        return "", False
    too_public, orphaned = [], []
    for name, (access, sources) in _visible_repos(copy).items():
        source_accesses = [upstream.access] if upstream else [access_to(source) for source in sources]
        strictest = max(source_access or Access.PUBLIC for source_access in source_accesses)
        if access < (Access.PRIVATE if copy.entry.private else strictest):
            too_public.append(name)
        elif None in source_accesses:
            orphaned.append(name)

    sentences = []
    if too_public:
        if not dry_run:
            for name in too_public:
                set_private(name)
        cause = "as `private` asks" if copy.entry.private else "because its source is private or gated"
        sentences.append(f"{listed(too_public)} {'would be made' if dry_run else 'was made'} private, {cause}.")
    if orphaned:
        sentences.append(
            f"{listed(orphaned)} is still public, and its source can no longer be found. Check that you may still "
            "offer the copy."
        )
    for sentence in sentences:
        progress.warn(sentence)
    return " ".join(sentences), bool(too_public)


def _visible_repos(copy: Copy) -> dict[str, tuple[Access, list[str]]]:
    """Return the copy's repos that a mirror made and that are not private, each with its access and its sources."""
    repos: dict[str, tuple[Access, list[str]]] = {}
    for name in dict.fromkeys((copy.repo, copy.drafter_repo)):
        access = access_to(name)
        if access is not None and access is not Access.PRIVATE and (sources := mirrored_sources(name, copy)):
            repos[name] = access, sources
    return repos


class _HeldBack(msgspec.Struct):
    """The file on a side branch that records a measurement over the limit."""

    kl: float
    files: str | None = None  # A hash of the source's config and tokenizer. Earlier releases stored none.


def record_held_back(copy: Copy, upstream: Upstream, kl: float) -> None:
    """Record that a copy measured over its limit, so that later runs do not convert it again."""
    with suppress(HubquantError):  # Without the record, the next run only repeats the conversion.
        content = dump_object(msgspec.to_builtins(_HeldBack(kl, _runtime_files_hash(upstream))))
        put_on_branch(copy.repo, copy.variant, _held_back_file(copy.record.settings, upstream), content)


def reason_to_hold_back(copy: Copy, upstream: Upstream) -> str | None:
    """Return why an earlier run held the copy back, or None if the source, the settings or the limit allow a retry."""
    if not (copy.evaluation and (record := _find_held_back(copy, upstream))):
        return None
    is_over = record.kl > copy.entry.max_kl if copy.entry.max_kl else record.kl >= RUINED_KL
    is_current = record.files in (None, _runtime_files_hash(upstream))
    return held_back_reason(copy, record.kl) if is_current and is_over else None


def held_back_reason(copy: Copy, kl: float) -> str:
    fact, outcome = f"Its KL divergence is {kl:.4f}", "so its repo keeps what it had."
    if copy.entry.max_kl:
        return f"{fact}, which is over `max_kl` = {copy.entry.max_kl:g}, {outcome}"
    return (
        f'{fact}. At {RUINED_KL:g} or more a copy is of little use, {outcome} Use `method = "best"` or a larger '
        "preset. To publish it all the same, give a `max_kl` that allows it, or `eval = false`."
    )


def _find_held_back(copy: Copy, upstream: Upstream) -> _HeldBack | None:
    """Return the record that a run with this config has left, also a run of a release that had no `auto`."""

    def read(settings: MirrorSettings) -> _HeldBack | None:
        content = read_from_branch(copy.repo, copy.variant, file := _held_back_file(settings, upstream))
        return msgspec.convert(parse_object(content, file), _HeldBack) if content else None

    asked = copy.record.settings
    if (record := read(asked)) or asked.method != AUTO or not copy.entry.max_kl:
        return record
    plain = replace(asked, method=RTN, calibration=None, samples=None, seq_len=None)
    record = read(replace(asked, method=IMATRIX) if asked.measure else plain)
    return record if record and record.files is None else None  # A later record is of a method that was named.


def _held_back_file(settings: MirrorSettings, upstream: Upstream) -> str:
    """Return the record's file name, which changes with the settings and the source's weights."""
    made_from = [settings.to_dict(), upstream.hashes.weights, upstream.hashes.weight_config]
    return f"held-back-{hash_json(made_from)}.json"


def _runtime_files_hash(upstream: Upstream) -> str:
    hashes = upstream.hashes.files
    return hash_json({file: hashes[file] for file in hashes if file == CONFIG or is_read_by_runtimes(file)})
