"""Publishing a finished folder. The Hub's client is slow to import, so only a push imports it."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hubquant.errors import HubquantError
from hubquant.pipeline.plan import Location
from hubquant.pipeline.planned import Planned
from hubquant.pipeline.verify import NO_SOURCE, check_outputs
from hubquant.progress import Progress
from hubquant.sources.store import read_file
from hubquant.values.files import CARD, MANIFEST
from hubquant.values.reports import Published
from hubquant.values.text import format_size
from hubquant.verification.integrity import open_outputs
from hubquant.writing.artifact import card_files

if TYPE_CHECKING:
    from hubquant.publishing.targets import Destination, Target


def push(
    folder: Location,
    *,
    repo: str | None = None,
    private: bool | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> list[Published]:
    """Verify a converted folder and publish it, to the repos that `convert(push=True)` would have made."""
    from hubquant.publishing.targets import Destination, prepare_targets

    path, progress = Path(folder).expanduser(), progress or Progress()
    outputs = open_outputs(path)
    for note in check_outputs(outputs, lambda _: None, None, progress).notes:
        if note != NO_SOURCE:
            progress.warn(note)
    cards = [(each.manifest, read_file(each.folder, CARD).decode("utf-8-sig", errors="replace")) for each in outputs]
    return publish_all(prepare_targets(cards, Destination(repo, private, force), progress), path, progress)


def open_drafts(planned: Planned, backend: str, destination: "Destination", progress: Progress) -> list["Target"]:
    """The targets of a conversion that has not begun."""
    from hubquant.publishing.targets import prepare_targets

    drafts = [(manifest, card_files(manifest)[CARD].decode()) for manifest in planned.manifests(backend).values()]
    return prepare_targets(drafts, destination, progress)


def publish_all(targets: Sequence["Target"], folder: Path, progress: Progress) -> list[Published]:
    """The drafter goes first, so that the main card never links to nothing."""
    published = []
    for target in reversed(targets):
        from hubquant.publishing.commit import publish

        output = next(each for each in open_outputs(folder) if each.manifest.artifact == target.manifest.artifact)
        progress.say(f"Uploading {format_size(output.weight_bytes)} to {target.repo}")
        try:
            paths = {file: output.folder.path / file for file in (*output.manifest.files, MANIFEST)}
            published.append(
                publish(target, output.manifest, {**paths, CARD: read_file(output.folder, CARD)}, progress)
            )
        except HubquantError as error:
            again = shlex.join(["hubquant", "push", str(folder), *target.flags])
            raise type(error)(f"{error} The model is safe in {folder}. To publish it, run: {again}") from error
    return published
