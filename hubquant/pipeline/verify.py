"""Verification of a folder, by itself and against its source."""

from collections.abc import Sequence
from pathlib import Path

from hubquant.errors import InputError
from hubquant.pipeline.plan import Location, inspect_source
from hubquant.planning.inventory import Inventory
from hubquant.progress import Progress
from hubquant.sources.source import Source, open_source
from hubquant.values.entries import Part
from hubquant.values.files import DRAFTER
from hubquant.values.reports import Origin, VerifyReport
from hubquant.verification.integrity import Output, check_integrity, open_outputs
from hubquant.verification.sampling import compare_with_source
from hubquant.writing.resources import pick_threads


def verify(folder: Location, *, source: Location | None = None, progress: Progress | None = None) -> VerifyReport:
    """Raise `VerificationError` unless the folder is sound. The source defaults to its copy in the Hub cache."""
    progress = progress or Progress()
    outputs = open_outputs(Path(folder).expanduser())
    manifest = outputs[0].manifest
    reference = None
    drop = tuple(manifest.settings.get("drop", ()))
    if opened := _reference(source, manifest.source, whole=Part.TEXT not in drop):
        _, inventory = inspect_source(opened, outputs[0].format, drop, progress)
        reference = opened, inventory
    return check_outputs(outputs, reference, None, progress)


def check_outputs(
    outputs: Sequence[Output], reference: tuple[Source, Inventory] | None, threads: int | None, progress: Progress
) -> VerifyReport:
    count = compared = 0
    total = sum(output.weight_bytes for output in outputs)
    with progress.stage("Verifying", total) as advance:
        for output in outputs:
            tensors = check_integrity(output, pick_threads("cpu", threads, None, 0), advance)
            count += len(tensors)
            if reference:
                compared += compare_with_source(output, tensors, reference[0], reference[1].weights)
    notes = (
        [] if reference else ["The source is not at hand, so no rows were compared with it. Give --source for that."]
    )
    if not outputs[-1].manifest.is_drafter and len(outputs[0].manifest.plan.get("artifacts", ())) > 1:
        notes.append(f"This model's drafter is not in its {DRAFTER}/ subfolder, and was not checked.")
    return VerifyReport(count, total, compared, notes)


def _reference(location: Location | None, origin: Origin, whole: bool) -> Source | None:
    if location is not None:
        # The recorded commit, not whatever the branch holds today.
        pinned = location == origin.repo and not Path(location).is_dir()
        return open_source(location, origin.commit if pinned else None, whole)
    if not origin.repo:
        return None
    from hubquant.sources.hub_repo import cached_snapshot

    try:
        return open_source(snapshot, whole=whole) if (snapshot := cached_snapshot(origin.repo, origin.commit)) else None
    except InputError:  # The cache holds only a part of it.
        return None
