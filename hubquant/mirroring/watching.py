"""Finds the models that each [[watch]] matches, and decides which entry gets a repo that two entries want."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from hubquant.checkpoints import hub_calls
from hubquant.errors import InputError
from hubquant.mirroring.config import WatchEntry
from hubquant.mirroring.copy_repos import mirrored_sources
from hubquant.mirroring.wanted import Copy
from hubquant.progress import Progress
from hubquant.records.results import Mirrored
from hubquant.text import matches


def find_copies(
    wanted: Sequence[Copy], describe_error: Callable[[Exception], str], progress: Progress
) -> tuple[list[Copy], list[Mirrored]]:
    """Return the copies to keep up to date, with each watch expanded into the models that it matches.

    Also return a result for each watch that could not be listed, and for each copy that lost its repo to another.
    """
    copies = [copy for copy in wanted if not isinstance(copy.entry, WatchEntry)]
    watches = {copy.place: copy.entry for copy in wanted if isinstance(copy.entry, WatchEntry)}
    failures: list[Mirrored] = []
    public_repos = cache(_public_repos)
    for place, watch in watches.items():
        templates = [copy for copy in wanted if copy.place == place]
        try:
            models = _list_models(watch)
            vanished = _vanished_models(watch, templates, models, public_repos)
        except Exception as error:
            failures.append(Mirrored(f"{watch.author}/{watch.match}", None, "failed", describe_error(error)))
            continue
        if not models:
            progress.warn(f"{place} finds no model like {watch.author}/{watch.match}. Check its `author` and `match`.")
        copies += [template.for_model(model) for model in (*models, *vanished) for template in templates]
    winners, skipped = _assign_repos(copies)
    return winners, failures + skipped


def _assign_repos(copies: Sequence[Copy]) -> tuple[list[Copy], list[Mirrored]]:
    """Give each repo to the first copy that claims it. Return those copies, and a result for each of the others."""
    outputs = {repo for copy in copies for repo in copy.claimed_repos}
    owners: dict[str, list[Copy]] = defaultdict(list)
    winners, skipped = [], []
    for copy in copies:
        if isinstance(copy.entry, WatchEntry) and copy.source.lower() in outputs:
            continue  # The watch has matched one of the mirror's outputs.
        rivals = (other for repo in copy.claimed_repos for other in owners[repo] if not copy.can_share_repo_with(other))
        if owner := next(rivals, None):
            reason = f"{copy.place} finds it, but {owner.place} has this repo for {owner.source}."
            skipped.append(Mirrored(copy.source, copy.repo, "skipped", reason, variant=copy.variant))
        else:
            for repo in copy.claimed_repos:
                owners[repo].append(copy)
            winners.append(copy)
    return winners, skipped


def _list_models(watch: WatchEntry) -> list[str]:
    """Return the names of the models that a watch matches, newest first."""
    listed = hub_calls.call(
        lambda: list(hub_calls.api().list_models(author=watch.author, sort="created_at")), watch.author
    )
    return [name for name in dict.fromkeys(model.id.rpartition("/")[2] for model in listed) if _is_watched(name, watch)]


def _vanished_models(
    watch: WatchEntry, copies: Sequence[Copy], listed: Sequence[str], public_repos: Callable[[str], list[str]]
) -> list[str]:
    """Return the models that have a public copy and are no longer listed. They may have been made private."""
    known, vanished = set(map(str.lower, listed)), []
    for copy in copies:
        pattern = re.escape(copy.repo).replace(re.escape("{model}"), "(.+)")
        for repo in public_repos(copy.repo.partition("/")[0]):
            model = match[1] if (match := re.fullmatch(pattern, repo, re.IGNORECASE)) else ""
            if model and model.lower() not in known and _is_watched(model, watch):
                with suppress(InputError):  # The repo may be the user's own work, in a state that hubquant cannot read.
                    if mirrored_sources(repo, copy.for_model(model)):
                        known.add(model.lower())
                        vanished.append(model)
    return vanished


def _public_repos(namespace: str) -> list[str]:
    listed = hub_calls.call(lambda: list(hub_calls.api().list_models(author=namespace)), namespace)
    return [model.id for model in listed if not model.private]


def _is_watched(name: str, watch: WatchEntry) -> bool:
    match, *exclude = map(str.lower, (watch.match, *watch.exclude))
    return matches(name.lower(), match) and not matches(name.lower(), *exclude)
