"""Tells from a copy's repos what it needs. The manifest's `mirror` record is the mirror's only memory."""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from huggingface_hub.errors import RepositoryNotFoundError

from hubquant.errors import InputError
from hubquant.methods.settings import DEFAULT_METHOD
from hubquant.mirroring.upstream import Upstream
from hubquant.mirroring.wanted import Copy
from hubquant.model.weights import DRAFTER
from hubquant.records.files import CARD, CONFIG, INDEX, SETTINGS_FILES, is_read_by_runtimes, is_weight_file
from hubquant.records.manifest import Manifest
from hubquant.records.variants import overwritten
from hubquant.sources.hub_repo import HubRepo
from hubquant.sources.published import edited_card, published_manifest
from hubquant.text import some

_READ_BY_CALIBRATION = re.compile(r"^config\.json$|token|vocab|merges|piece|tekken|template|\.jinja$", re.IGNORECASE)


class Action(IntEnum):
    NOTHING = 0
    REFRESH = 1
    CONVERT = 2


class Need(NamedTuple):
    action: Action
    reason: str = ""
    repos: tuple[str, ...] = ()  # Those of the copy that exist.


def record(upstream: Upstream, copy: Copy) -> dict[str, Any]:
    return {"settings": copy.settings, **upstream.state} | ({"card": copy.card} if copy.card else {})


def is_private(upstream: Upstream, copy: Copy) -> bool:
    return copy.entry.private or any(repo.origin.restricted for repo in upstream.repos)


def need_of(upstream: Upstream, copy: Copy) -> Need:
    main = open_own(copy.repo, upstream)
    if main and main[1].variant:  # If the copy is now of another format, the latest variant tells that.
        own = main[1].variant_named(copy.variant) if copy.variant else main[1]
        main = (main[0], own) if own else None
    if main is None:
        return Need(Action.CONVERT, "There is no copy yet.")
    found, needs = [main], []
    if not copy.is_drafter and any(artifact["folder"] == DRAFTER for artifact in main[1].plan["artifacts"]):
        if drafter := open_own(copy.drafter_repo, upstream):
            found.append(drafter)
        else:
            needs.append(Need(Action.CONVERT, f"{copy.drafter_repo} is missing."))
    needs = [*(_need(*each, upstream, copy) for each in found), *needs]
    action, reason, _ = max(needs, key=lambda each: each.action)
    if action is not Action.NOTHING:
        for repo, manifest in found:
            if edited_card(repo, manifest) is not None:
                reason += f" This replaces the edited card of {repo.repo}, which stays in its history."
    return Need(action, reason, tuple(repo.repo for repo, _ in found))


def open_own(name: str, upstream: Upstream) -> tuple[HubRepo, Manifest] | None:
    """Opens the mirror's copy, or returns None if the repo is missing or empty. Refuses any other content."""
    try:
        repo = HubRepo(name, None)
    except InputError as error:
        if isinstance(error.__cause__, RepositoryNotFoundError):
            return None
        raise
    if not repo.files:
        return None
    manifest = published_manifest(repo)
    if manifest is None or not any(each.mirror for each in (manifest, *manifest.siblings)):
        fault = "was not made by a mirror"
    elif [part.title.lower() for part in manifest.source.parts] != [each.repo.lower() for each in upstream.repos]:
        fault = f"is a mirror of {manifest.source.full_title}"
    else:
        return repo, manifest
    raise InputError(f"{name} {fault}, and is left alone. Give this entry another `repo`, or delete that one.")


def check_room(copy: Copy, upstream: Upstream, manifest: Manifest) -> None:
    """Refuses to make a variant whose files would take the place of someone else's."""
    found = open_own(copy.repo, upstream)
    if found and (theirs := overwritten(manifest, found[1], found[0].files)):
        raise InputError(
            f"{copy.repo} has {some(theirs)}, which was not made by a mirror, and is left alone. Delete or rename it, "
            "or delete this preset."
        )


def _need(repo: HubRepo, manifest: Manifest, upstream: Upstream, copy: Copy) -> Need:
    old, new = manifest.mirror, record(upstream, copy)
    if not old:
        raise InputError(
            f"{repo.repo}:{manifest.variant} was not made by a mirror, and is left alone. Delete it, or this preset."
        )
    if old.get("weights") != new["weights"]:
        return Need(Action.CONVERT, "The source's weights changed.")
    if settings := _differences(old.get("settings", {}), new["settings"]):
        return Need(Action.CONVERT, f"Settings changed: {some(settings)}.")

    # The card names its repo, so its size is not the recorded one. It is also the owner's to edit.
    sizes = manifest.files | {CARD: repo.files.get(CARD, 0)}
    damaged = [file for file, size in sizes.items() if repo.files.get(file) != size]
    damage = f"Missing or changed in {repo.repo}: {some(damaged)}."
    # A calibrated copy's widths may be measured, and then a plan cannot restore them.
    calibrated = copy.settings["method"] != DEFAULT_METHOD
    if any(is_weight_file(file) or (calibrated and file in (CONFIG, INDEX, *SETTINGS_FILES)) for file in damaged):
        return Need(Action.CONVERT, damage)

    changed = _differences(old.get("files", {}), new["files"])
    if CONFIG in changed and old.get("config") != new["config"]:
        return Need(Action.CONVERT, f"The source's {CONFIG} changed in a way that may alter values.")
    if manifest.header_checksums and (embedded := [f for f in changed if f == CONFIG or is_read_by_runtimes(f)]):
        return Need(Action.CONVERT, f"What its header holds changed: {some(embedded)}.")
    if calibrated and (read := [f for f in changed if _READ_BY_CALIBRATION.search(f) and not f.endswith(".py")]):
        return Need(Action.CONVERT, f"What calibration reads changed: {some(read)}.")
    if changed or damaged:
        return Need(Action.REFRESH, f"The source changed {some(changed)}." if changed else damage)
    if old.get("card") != new.get("card"):
        return Need(Action.REFRESH, "The keys for the card changed.")
    if repo.is_public and is_private(upstream, copy):
        return Need(Action.REFRESH, f"{repo.repo} is public, and must be private.")
    if copy.entry.max_kl and manifest.evaluation and (kl := manifest.evaluation["kl"]) > copy.entry.max_kl:
        return Need(Action.NOTHING, f"It is already published, with a KL divergence of {kl:.4f}: over `max_kl`.")
    return Need(Action.NOTHING)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return sorted(key for key in {*old, *new} if old.get(key) != new.get(key))
