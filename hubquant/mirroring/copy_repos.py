"""Reads the manifests in a copy's repos, and finds the work that the copy needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from hubquant.checkpoints.hub_repo import find_repo
from hubquant.mirroring.accepting import wanted_provenance
from hubquant.mirroring.upstream import Upstream
from hubquant.mirroring.wanted import Copy
from hubquant.model.weights import DRAFTER
from hubquant.output.reconciling.contents import Contents, repo_contents
from hubquant.output.reconciling.permission import check_mirror_owns
from hubquant.output.reconciling.staleness import needed_work
from hubquant.records.provenance import Change, Work
from hubquant.text import abbreviate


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
