"""Verification of a folder, by itself and against its source."""

from collections.abc import Callable, Sequence
from pathlib import Path

from hubquant.errors import InputError
from hubquant.execution.preparing import Location, inspect_source
from hubquant.model.inventory import Inventory
from hubquant.model.weights import DRAFTER
from hubquant.planning.choices import parse_dtype
from hubquant.progress import Progress
from hubquant.records.reports import VerifyReport
from hubquant.registry import load_plugins
from hubquant.sources.source import Source
from hubquant.text import some
from hubquant.verification.identity import check_source
from hubquant.verification.integrity import (
    StoredArtifact,
    check_checksums,
    check_side_files,
    check_structure,
    open_outputs,
)
from hubquant.verification.reading import placed_weights
from hubquant.verification.reference import open_reference
from hubquant.verification.sampling import compare_with_source
from hubquant.writing.resources import pick_threads

Reference = tuple[Source, Inventory]
_REMOTE_WEIGHTS = 24
NO_SOURCE = "The source is not at hand, so no rows were compared with it. Give --source for that."


def verify(
    folder: Location,
    *,
    source: Location | None = None,
    adapter: Location | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Raise `VerificationError` unless the folder is sound. The source defaults to its copy in the Hub cache."""
    progress = progress or Progress()

    def reference(output: StoredArtifact) -> Reference | None:
        # By artifact, because a drafter may have been added by a run of its own.
        try:
            opened = open_reference(output.manifest.source, source, adapter, progress)
            return inspect_reference(opened, output, progress) if opened else None
        except InputError:
            if source is None and adapter is None:  # The cache holds only a part of it.
                return None
            raise

    return check_outputs(open_outputs(Path(folder).expanduser()), reference, None, progress)


def check_outputs(
    outputs: Sequence[StoredArtifact],
    reference: Callable[[StoredArtifact], Reference | None],
    threads: int | None,
    progress: Progress,
) -> VerifyReport:
    count = compared = 0
    notes: list[str] = []
    total = sum(output.weight_bytes for output in outputs)
    with progress.stage("Verifying", total) as advance:
        for output in outputs:
            tensors = check_structure(output)
            check_checksums(output, tensors.values(), pick_threads("cpu", threads, None, 0), advance)
            count += len(tensors)
            notes += check_side_files(output)
            if found := reference(output):
                source, inventory = found
                notes += check_source(output, source, inventory.weights)
                contents = placed_weights(output, tensors, inventory.weights)
                calibrated = output.manifest.is_calibrated
                compared += compare_with_source(
                    output.folder, output.format, contents, source, calibrated, _REMOTE_WEIGHTS
                )
    if not compared:
        notes.append(NO_SOURCE)
    if not outputs[-1].manifest.is_drafter and len(outputs[0].manifest.plan.get("artifacts", ())) > 1:
        notes.append(f"The card speaks of a drafter, which is not in this folder's {DRAFTER}/.")
    if unchecked := {each.variant for each in outputs[0].manifest.siblings} - {o.manifest.variant for o in outputs}:
        notes.append(f"The card also lists {some(sorted(unchecked))}, which this check does not cover.")
    return VerifyReport(count, total, compared, list(dict.fromkeys(notes)))


def inspect_reference(source: Source, output: StoredArtifact, progress: Progress) -> Reference:
    """The source as the conversion saw it, by the settings in the output's manifest."""
    settings = output.manifest.settings
    drop, dtype = tuple(settings.get("drop", ())), parse_dtype(settings.get("dtype"))
    source, _, inventory = inspect_source(source, output.format, drop, load_plugins(progress), progress, dtype)
    return source, inventory
