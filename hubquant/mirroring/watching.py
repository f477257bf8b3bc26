"""Chooses the models that each [[watch]] takes, and decides which entry gets a repo that two entries want."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hubquant.errors import InputError
from hubquant.mirroring.catalog import Catalog, Listed, author_exists, author_of
from hubquant.mirroring.config import WatchEntry
from hubquant.mirroring.state import RepoRecord, now
from hubquant.mirroring.turn import describe_error
from hubquant.mirroring.wanted import Copy, license_refusal
from hubquant.progress import Progress
from hubquant.records.results import Mirrored
from hubquant.text import matches

GONE = "Its source can no longer be found."


@dataclass
class Selection:
    """The copies that the config asks for in this run, and the copies that it leaves out."""

    copies: list[Copy]
    # The results of the watches that could not be listed, and of the copies that lost their repo to another copy.
    results: list[Mirrored] = field(default_factory=list)
    # The copies that an entry matches by name and does not take, each with the reason.
    dropped: list[tuple[Copy, str]] = field(default_factory=list)
    withdrawn: set[str] = field(default_factory=set)  # The keys of dropped copies whose source is gone or relicensed.
    unlisted_authors: set[str] = field(default_factory=set)  # Nothing is known of these authors' models.


def select_copies(
    wanted: Sequence[Copy], catalog: Catalog, stock: Mapping[str, RepoRecord], progress: Progress
) -> Selection:
    """Expand each watch into the models that it takes."""
    selection = Selection([copy for copy in wanted if not isinstance(copy.entry, WatchEntry)])
    watches: dict[tuple[str, str], list[Copy]] = defaultdict(list)
    for copy in wanted:
        if isinstance(copy.entry, WatchEntry):
            watches[copy.place, copy.source.partition("/")[0]].append(copy)
    for (_, author), templates in watches.items():
        try:
            _add_watch(selection, author, templates, catalog, stock, progress)
        except Exception as error:
            selection.unlisted_authors.add(author.lower())
            pattern = f"{author}/{_watch_of(templates).match}"
            selection.results.append(Mirrored(pattern, None, "failed", describe_error(error, progress)))
    _assign_repos(selection, stock)
    return selection


def _add_watch(
    selection: Selection,
    author: str,
    templates: Sequence[Copy],
    catalog: Catalog,
    stock: Mapping[str, RepoRecord],
    progress: Progress,
) -> None:
    """Add the copies of one author of a watch. `templates` has a copy for each preset and format."""
    watch, place, listing = _watch_of(templates), templates[0].place, catalog.models_of(author)
    copied = {name.lower(): name for name in _copied_models(author, templates, stock) if _is_watched(name, watch)}
    if not (listing or copied or author_exists(author)):
        raise InputError(f"The Hub has no user or organisation {author}. Check the `author` of {place}.")
    models = [model for model in listing.values() if _is_watched(model.name, watch)]
    # A listing may be incomplete, so the Hub is asked for each missing model that has a copy.
    missing = {
        name: catalog.find(f"{author}/{name}") for name in copied.values() if f"{author}/{name}".lower() not in listing
    }
    gone = [name for name, model in missing.items() if not model or model.id.lower() != f"{author}/{name}".lower()]
    models += [model for name, model in missing.items() if model and name not in gone]
    today = now()
    models.sort(key=lambda model: model.created or today, reverse=True)  # `limit` keeps the newest models.
    if not (models or gone):
        progress.warn(f"{place} finds no model like {author}/{watch.match}. Check its `author` and `match`.")

    def drop(name: str, reason: str, is_withdrawn: bool = False) -> None:
        for copy in (template.for_model(name) for template in templates):
            selection.dropped.append((copy, reason))
            if is_withdrawn:
                selection.withdrawn.add(copy.key)

    taken: list[str] = []
    for model in models:
        # If the listing does not give the licence, the source's turn reads it from the card.
        if model.licenses is not None and (reason := license_refusal(model.licenses, watch.licenses)):
            drop(model.name, reason, is_withdrawn=True)
        elif reason := _reason_not_to_take(model, watch, model.name.lower() in copied):
            drop(model.name, reason)
        elif watch.limit and len(taken) >= watch.limit:
            drop(model.name, f"The watch takes only the newest {watch.limit}, by `limit`.")
        elif not (watch.limit and model.id.lower() in stock and stock[model.id.lower()].variants):
            taken.append(model.name)  # A mirror's own copy is left out here, so that it takes no place within `limit`.
    if len(taken) < len(models):
        progress.say(f"{place} takes {len(taken)} of the {len(models)} models like {author}/{watch.match}")
    if listing:
        for name in gone:
            renamed = missing[name]
            drop(name, f"Its source is now called {renamed.id}." if renamed else GONE, is_withdrawn=not renamed)
    else:  # An empty listing may be the Hub's fault. These sources fail in their turns, and make no orphans.
        selection.unlisted_authors.add(author.lower())
        taken += gone
    selection.copies += [template.for_model(name) for name in taken for template in templates]


def _watch_of(templates: Sequence[Copy]) -> WatchEntry:
    watch = templates[0].entry
    assert isinstance(watch, WatchEntry)
    return watch


def _copied_models(author: str, templates: Sequence[Copy], stock: Mapping[str, RepoRecord]) -> Iterator[str]:
    """Yield the names of the author's models that have a copy where this watch would put it."""
    for repo, record in stock.items():
        if record.variants and author_of(record.sources[-1]) == author.lower():
            name = record.sources[-1].rpartition("/")[2]
            if any(repo in template.for_model(name).claimed_repos for template in templates):
                yield name


def _reason_not_to_take(model: Listed, watch: WatchEntry, has_copy: bool) -> str | None:
    """Return which of the watch's conditions the model fails.

    Downloads rise and fall, so `min_downloads` never drops a model that has a copy. An unknown date or task does not
    drop it either.
    """
    task, tasks = model.pipeline_tag, map(str.lower, watch.pipeline_tags)
    if watch.pipeline_tags and (task.lower() not in tasks if task else not has_copy):
        return f"The source's task, {task or 'none'}, is not in `pipeline_tags`."
    if watch.since and (model.created.date() < watch.since if model.created else not has_copy):
        return f"The source is from before `since` ({watch.since})."
    if has_copy:
        return None
    if watch.min_age and not (model.created and (now() - model.created).total_seconds() >= watch.min_age_seconds):
        return f"The source is younger than `min_age` ({watch.min_age})."
    if (model.downloads or 0) < watch.min_downloads:
        return f"The source has {model.downloads or 0} downloads, fewer than `min_downloads`."
    return None


def _assign_repos(selection: Selection, stock: Mapping[str, RepoRecord]) -> None:
    """Give each repo to the first copy that claims it. Among watches, a source keeps the repo that has its copy."""

    def rank(copy: Copy) -> tuple[bool, bool]:
        record = stock.get(copy.repo.lower())
        is_taken = record and record.variants and copy.source.lower() not in map(str.lower, record.sources)
        return (True, bool(is_taken)) if isinstance(copy.entry, WatchEntry) else (False, False)

    outputs = {repo for copy in selection.copies for repo in copy.claimed_repos}
    owners: dict[str, list[Copy]] = defaultdict(list)
    winners = set()
    for copy in sorted(selection.copies, key=rank):
        if isinstance(copy.entry, WatchEntry) and copy.source.lower() in outputs:
            continue  # The watch has matched one of the mirror's outputs.
        rivals = (other for repo in copy.claimed_repos for other in owners[repo] if not copy.can_share_repo_with(other))
        if owner := next(rivals, None):
            reason = f"{copy.place} finds it, but {owner.place} has this repo for {owner.source}."
            selection.results.append(Mirrored(copy.source, copy.repo, "skipped", reason, variant=copy.variant))
        else:
            for repo in copy.claimed_repos:
                owners[repo].append(copy)
            winners.add(id(copy))
    selection.copies = [copy for copy in selection.copies if id(copy) in winners]


def _is_watched(name: str, watch: WatchEntry) -> bool:
    match, *exclude = map(str.lower, (watch.match, *watch.exclude))
    return matches(name.lower(), match) and not matches(name.lower(), *exclude)
