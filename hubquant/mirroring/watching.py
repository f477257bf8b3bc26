"""Turns watches into the models that they find, and settles which entry gets a repo that two want."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from huggingface_hub import HfApi

from hubquant.hub import calls
from hubquant.mirroring.config import WatchTable
from hubquant.mirroring.wanted import Copy
from hubquant.progress import Progress
from hubquant.records.mirror_report import Mirrored
from hubquant.text import matches


def find_copies(
    wanted: Sequence[Copy], explain: Callable[[Exception], str], progress: Progress
) -> tuple[list[Copy], list[Mirrored]]:
    """The copies to look after, and a result for each listing that failed and each copy that lost its repo."""
    found = [copy for copy in wanted if not isinstance(copy.entry, WatchTable)]
    results: list[Mirrored] = []
    for place, watch in {copy.place: copy.entry for copy in wanted if isinstance(copy.entry, WatchTable)}.items():
        try:
            models = _list_models(watch)
        except Exception as error:
            results.append(Mirrored(f"{watch.author}/{watch.match}", None, "failed", explain(error)))
            continue
        if not models:
            progress.warn(f"{place} finds no model like {watch.author}/{watch.match}. Check its `author` and `match`.")
        found += [copy.of(model) for model in models for copy in wanted if copy.place == place]

    outputs = {repo for copy in found for repo in copy.claims}
    owners: dict[str, list[Copy]] = defaultdict(list)
    copies = []
    for copy in found:
        if isinstance(copy.entry, WatchTable) and copy.source.lower() in outputs:
            continue
        rivals = (each for repo in copy.claims for each in owners[repo] if not copy.shares_repo_with(each))
        if owner := next(rivals, None):
            reason = f"{copy.place} finds it, but {owner.place} has this repo for {owner.source}."
            results.append(Mirrored(copy.source, copy.repo, "skipped", reason, variant=copy.variant))
        else:
            for repo in copy.claims:
                owners[repo].append(copy)
            copies.append(copy)
    return copies, results


def _list_models(watch: WatchTable) -> list[str]:
    """The names that it matches, newest first."""
    listed = calls.call(lambda: list(HfApi().list_models(author=watch.author, sort="created_at")), watch.author)
    names = dict.fromkeys(model.id.rpartition("/")[2] for model in listed)
    match, *exclude = map(str.lower, (watch.match, *watch.exclude))
    return [name for name in names if matches(name.lower(), match) and not matches(name.lower(), *exclude)]
