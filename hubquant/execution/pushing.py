"""The steps of a push. The Hub's client is slow to import, so they import it only when they run."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hubquant.cards import card_files
from hubquant.errors import HubquantError
from hubquant.execution.planned import PlannedConversion
from hubquant.progress import Progress
from hubquant.records.files import CARD, MANIFEST
from hubquant.records.reports import Published
from hubquant.sources.store import read_file
from hubquant.text import format_size
from hubquant.verification.integrity import StoredArtifact, open_outputs
from hubquant_cards import ruin_warning

if TYPE_CHECKING:
    from hubquant.publishing.targets import Destination, Target


def open_drafts(
    planned: PlannedConversion, backend: str, destination: "Destination", progress: Progress
) -> list["Target"]:
    """Checks and creates the repos of a conversion that has not begun."""
    from hubquant.publishing.targets import prepare_targets

    drafts = [(manifest, card_files(manifest)[CARD].decode()) for manifest in planned.manifests(backend).values()]
    return prepare_targets(drafts, destination, progress)


def push_finished(
    outputs: Sequence[StoredArtifact], folder: Path, destination: "Destination", progress: Progress
) -> list[Published]:
    from hubquant.publishing.targets import prepare_targets

    cards = [(each.manifest, read_file(each.folder, CARD).decode("utf-8-sig", errors="replace")) for each in outputs]
    return publish_all(prepare_targets(cards, destination, progress), folder, progress)


def publish_all(targets: Sequence["Target"], folder: Path, progress: Progress) -> list[Published]:
    """The drafter goes first, so that the main card never links to nothing."""
    published = []
    for target in reversed(targets):
        from hubquant.publishing.commit import publish

        wanted = target.manifest.artifact, target.manifest.variant
        output = next(
            each for each in open_outputs(folder) if (each.manifest.artifact, each.manifest.variant) == wanted
        )
        if output.manifest.evaluation and (warning := ruin_warning(output.manifest.evaluation)):
            progress.warn(f"{target.repo}: {warning} Its card says so, and --max-kl would hold it back.")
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
