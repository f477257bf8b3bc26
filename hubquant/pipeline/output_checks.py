"""Verifies finished outputs and opens their source, for `verify`, `push`, `eval` and a ladder's kept rungs."""

from collections.abc import Callable, Mapping, Sequence

from hubquant.checkpoints.source import Source
from hubquant.checkpoints.source_hashes import hash_run_config
from hubquant.errors import InputError
from hubquant.formats.format import OutputNaming
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.model.smoothing import Smoother
from hubquant.model.tensors import Tensor
from hubquant.model.weights import DRAFTER
from hubquant.options import Location
from hubquant.output.dequantizing import located_in, placed_weights
from hubquant.output.integrity import StoredArtifact, check_checksums, check_side_files, check_structure
from hubquant.output.source_checks import check_source, compare_with_source, open_reference
from hubquant.pipeline.preparing import inspect_source, with_template
from hubquant.pipeline.writing.resources import pick_threads
from hubquant.planning.choices import parse_dtype
from hubquant.progress import Progress
from hubquant.records.results import VerifyReport
from hubquant.registry import load_plugins
from hubquant.text import abbreviate

Reference = tuple[Source, Inventory]
_REMOTE_WEIGHTS = 24  # How many weights are compared with a source that is not on this machine.
NO_SOURCE = "The source is not on this machine, so no rows were compared with it. Give --source for that."


def check_outputs(
    outputs: Sequence[StoredArtifact],
    source_of: Callable[[StoredArtifact], Reference | None],
    threads: int | None,
    progress: Progress,
) -> VerifyReport:
    """Check each output's structure, checksums and small files. Raise `VerificationError` at the first fault.

    Sampled rows are also compared with the source, for each output whose source `source_of` returns.
    """
    tensor_count = compared = 0
    notes: list[str] = []
    companions = outputs[0].companions
    total_bytes = sum(output.weight_bytes for output in (*outputs, *companions.values()))
    with progress.stage("Verifying", total_bytes) as advance:

        def check_files(output: StoredArtifact) -> dict[str, Tensor]:
            nonlocal tensor_count
            tensors = check_structure(output)
            check_checksums(output, tensors.values(), pick_threads("cpu", threads, None, 0), advance)
            tensor_count += len(tensors)
            return tensors

        uncompared = {part: check_files(companion) for part, companion in companions.items()}
        for output in outputs:
            tensors = check_files(output)
            notes += check_side_files(output)
            if reference := source_of(output):
                source, inventory = reference
                notes += check_source(output, source, inventory.weights, progress)
                contents = placed_weights(output, tensors, inventory.weights)
                is_calibrated = output.manifest.is_calibrated
                smoother = Smoother(inventory.weights, output.manifest.measurements.smoothings)
                compared += compare_with_source(
                    output.folder, output.format, contents, source, is_calibrated, _REMOTE_WEIGHTS, smoother
                )
                # The companions are from the newest version of the source, and an outdated variant is not.
                for part in () if output.manifest.outdated else uncompared.keys() & output.manifest.plan.companions:
                    compared += _compare_companion(companions[part], Part(part), uncompared.pop(part), reference)
    if not compared:
        notes.append(NO_SOURCE)
    if not outputs[-1].manifest.is_drafter and len(outputs[0].manifest.plan.artifacts) > 1:
        notes.append(f"The card speaks of a drafter, which is not in this folder's {DRAFTER}/.")
    planned = {each.file for output in outputs for each in output.manifest.plan.companions.values()}
    for file in sorted(planned - outputs[0].folder.files.keys()):
        notes.append(f"{file} goes with this model and is not in the folder, so this check does not cover it.")
    listed_variants = {sibling.variant for sibling in outputs[0].manifest.siblings}
    if unchecked := listed_variants - {output.manifest.variant for output in outputs}:
        notes.append(f"The card also lists {abbreviate(sorted(unchecked))}, which this check does not cover.")
    if outdated := [output.manifest.variant for output in outputs if output.manifest.outdated]:
        notes.append(
            f"The source has changed since these presets were made: {abbreviate(outdated, 8)}. Convert them again."
        )
    return VerifyReport(tensor_count, total_bytes, compared, list(dict.fromkeys(notes)))


def _compare_companion(output: StoredArtifact, part: Part, tensors: Mapping[str, Tensor], reference: Reference) -> int:
    """Compare sampled rows of a companion with the source. Return the number of weights that were compared."""
    source, inventory = reference
    if part not in inventory.companions:  # This copy of the source lacks the part.
        return 0
    planned = output.format.companion(inventory, part, OutputNaming(output.manifest.name, ""))
    contents = located_in(output, tensors, planned.shard.contents)
    return compare_with_source(output.folder, output.format, contents, source, False, _REMOTE_WEIGHTS)


def inspect_reference(source: Source, output: StoredArtifact, progress: Progress) -> Reference:
    """Return the source and its inventory as the conversion saw them, by the settings in the output's manifest."""
    settings = output.manifest.settings
    drop, dtype = tuple(settings.drop), parse_dtype(settings.dtype)
    source, _, inventory = inspect_source(source, output.format, drop, load_plugins(progress), progress, dtype)
    return source, with_template(inventory, output.manifest.chat_template)


def open_source_of(
    output: StoredArtifact, source: Location | None, adapter: Location | None, progress: Progress
) -> Source:
    """Open the source against which an output is measured. Refuse a source whose config has changed since."""
    manifest, folder = output.manifest, output.folder.path
    reference = open_reference(manifest.source, source, adapter, progress, is_needed=True)
    assert reference
    if manifest.source_hashes.run_config not in ("", hash_run_config(reference.config)):
        raise InputError(
            f"{reference.store.origin.title} has another config.json than the source of {folder} had: RoPE, a norm's "
            "epsilon or the like differ. Give the source as it was, or convert it again."
        )
    return reference
