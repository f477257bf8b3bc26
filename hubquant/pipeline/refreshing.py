"""Refreshes a finished copy: rewrites its small files, GGUF headers and lost companions, and keeps its weights.

`reusing.py` and the mirror decide which copies need that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from hubquant import pipeline
from hubquant.calibration.method import RTN, Method
from hubquant.checkpoints.file_store import read_file
from hubquant.checkpoints.scrubbing import scrubbed_file
from hubquant.errors import Outdated
from hubquant.model.entries import Part
from hubquant.output.generated_files import companion_record, layout_files, with_card, with_files
from hubquant.output.new_headers import with_current_headers, with_new_headers
from hubquant.output.output_folder import install
from hubquant.output.reconciling.companions import lost_companions
from hubquant.output.reconciling.contents import Contents, FileState, is_unedited
from hubquant.output.reconciling.reconcile import Wanted
from hubquant.output.staging import refresh_scratch
from hubquant.pipeline.disk_needs import DiskBudget
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.shard_maker import ShardMaker
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.input_scaling import smoothing_notes
from hubquant.pipeline.writing.resources import Resources
from hubquant.pipeline.writing.tasks import ShardTask
from hubquant.planning.inference_memory import projector_bytes, run_memory
from hubquant.planning.planner import Artifact, lay_out_plan, with_recorded_groups
from hubquant.progress import Progress
from hubquant.records.files import CONFIG, is_vocabulary
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import (
    Provenance,
    changed_files,
    runs_with_other_files,
)
from hubquant.registry import load_plugins
from hubquant.text import listed


def restore_companions(
    planned: PlannedConversion, place: Contents, sink: Sink, resources: Resources, progress: Progress
) -> bool:
    """Put the lost companions of a copy back into its folder or repo. Return whether any were lost.

    The source's weights must be those that the copy was made from.
    """
    made = place.variant_named(planned.variant)
    if not (made and (lost := lost_companions(made, place))):
        return False
    shards = {part: shard for part, shard in planned.plan.layout.companions.items() if part in lost}
    size, names = sum(shard.nbytes for shard in shards.values()), listed(lost.values())
    if len(shards) < len(lost):
        raise Outdated(f"{place.title} lacks {names}, which this plan does not write.")
    maker = ShardMaker(planned.source, replace(resources, backend="cpu"), DiskBudget(room=size))
    with refresh_scratch(sink.folder, f"Writing {names} again", size, resources.max_disk, progress) as scratch:
        tasks = {part: ShardTask(shard, planned.format, 0, scratch, key="") for part, shard in shards.items()}
        with progress.stage(f"Writing {names} again", size) as advance:
            receipts = maker.make(list(tasks.values()), progress, advance)
        records = {
            str(part): companion_record(task.shard, receipts[task].checksums, made.source_hashes)
            for part, task in tasks.items()
        }
        manifest, cards = with_card(structs.replace(made, companions=made.companions | records))
        files = {task.shard.file: task.path for task in tasks.values()}
        wanted = Wanted(manifest, {**files, **cards}, saw_source=False)
        if place.is_repo:
            pipeline.pushing.push_refreshed([wanted], place, sink, resources.max_disk, progress)
        else:
            for note in install(sink.folder, {"": wanted}):
                progress.warn(note)
    return True


def refreshed_artifacts(
    planned: PlannedConversion, side_files: Mapping[str, bytes], places: Sequence[Contents]
) -> list[Wanted]:
    """Return each artifact with its tensors untouched, the source's current small files, and the card now asked for.

    `places` has the folder or repo of each artifact. The source's weights and the settings must be unchanged.
    Raise `Outdated` if only a conversion can bring an artifact up to date.
    """
    if made := places[0].variant_named(planned.variant):
        planned = with_release_defaults(planned, made)
    if planned.auto and made and made.settings.method == RTN:  # Some notes and sections depend on the method.
        planned = replace(planned, method=load_plugins().methods[RTN])
    drafts = planned.manifests("cpu")
    return [
        _refreshed_artifact(planned, artifact, drafts[artifact.folder], side_files, place)
        for artifact, place in zip(planned.plan.artifacts, places, strict=True)
    ]


def refresh_folder(
    planned: PlannedConversion,
    place: Contents,
    folder: Path,
    artifacts: Sequence[Wanted],
    max_disk: str | int | None,
    progress: Progress,
) -> None:
    """Write the refreshed small files and headers into the rung's folder. `place` is that of the first artifact."""
    subfolders = [artifact.folder for artifact in planned.artifacts]
    with with_new_headers(artifacts[0], place, folder, max_disk, progress) as first:
        notes = install(folder, dict(zip(subfolders, [first, *artifacts[1:]], strict=True)))
    for note in notes:
        progress.warn(note)


def with_release_defaults(planned: PlannedConversion, made: Manifest) -> PlannedConversion:
    """Return the plan with the defaults of the release that made the copy, so that an upgrade does not outdate it."""
    planned = _without_lacking_drafter(planned, made)
    if made.settings.recipe:  # The groups are then the recipe's, and a changed recipe calls for a conversion.
        return planned
    plan = with_recorded_groups(planned.inventory, planned.format, planned.plan, made.plan.modules)
    return planned if plan is planned.plan else replace(planned, plan=plan)


def _without_lacking_drafter(planned: PlannedConversion, made: Manifest) -> PlannedConversion:
    """Return the plan without its drafter, if the copy is from a release that dropped this family's drafter."""
    dropped = {reason: tuple(names) for reason, names in made.plan.dropped.items()}
    names = {name for each in dropped.values() for name in each}
    weights, checkpoint, plan = planned.inventory.weights, planned.inventory.checkpoint, planned.plan
    lacking = {weight.id for weight in weights if weight.part is Part.MTP and weight.pieces[0].tensor in names}
    if not lacking or len(lacking) == len(weights):
        return planned
    inventory = replace(
        planned.inventory,
        weights=tuple(weight for weight in weights if weight.id not in lacking),
        checkpoint=replace(checkpoint, tensors=checkpoint.tensors - names),
        dropped=dropped,
    )
    schemes = {id: scheme for id, scheme in plan.schemes.items() if id not in lacking}
    laid_out = lay_out_plan(inventory, planned.format, schemes, (), plan.layout)
    return replace(planned, inventory=inventory, plan=replace(laid_out, notes=plan.notes, differences=plan.differences))


def may_tokenize_differently(made: Manifest, wanted: Provenance) -> bool:
    """Whether the copy's calibration and evaluation texts may now give other tokens, with the same vocabulary."""
    if any(map(is_vocabulary, changed_files(made.provenance, wanted))):
        return False
    return bool(made.measurements.to_dict()) and (made.is_retokenized or runs_with_other_files(made.provenance, wanted))


def _refreshed_artifact(
    planned: PlannedConversion, artifact: Artifact, draft: Manifest, side_files: Mapping[str, bytes], place: Contents
) -> Wanted:
    """Return one artifact's new manifest and small files. `draft` is the manifest that a conversion would write."""
    if not (old := place.variant_named(planned.variant)):
        raise Outdated(f"{place.title} has no copy yet.")
    old_hashes, new_hashes = old.source_hashes, draft.source_hashes
    has_new_files = old_hashes.files != new_hashes.files or old.chat_template != draft.chat_template
    is_retokenized = may_tokenize_differently(old, draft.provenance)
    old, headers = with_current_headers(old, draft, planned.plan, place)
    if method := _recorded_method(old):
        artifact = replace(artifact, config=planned.format.with_method(artifact.config, method))
    # A calibration may have chosen other bits by measuring, and another release may have planned differently.
    has_same_plan = method is not None and _shards_match(old, draft, artifact)
    has_same_config = (
        old_hashes.files.get(CONFIG) == new_hashes.files[CONFIG] or old_hashes.runtime_files == new_hashes.runtime_files
    )
    if not (has_same_plan or has_same_config or old.embeds_files):
        raise Outdated(f"The shards of {place.title} do not fit the plan.")
    rewritten, kept_files = _split_layout_files(layout_files(artifact, planned.format), old, place, has_same_plan)

    new = structs.replace(
        old,
        name=draft.name,
        source=draft.source,
        source_hashes=structs.replace(new_hashes, rows=old_hashes.rows),
        card=draft.card,
        chat_template=draft.chat_template,
        is_retokenized=is_retokenized,
        # The record goes on saying what was asked of these weights, which a config for `auto` may no longer say.
        mirror=structs.replace(old.mirror, card=draft.mirror.card) if old.mirror and draft.mirror else old.mirror,
    )
    # A copy from a release that wrote no companions keeps its own plan, whose notes say what it lacks.
    if has_same_plan and has_new_files and old.plan.companions == draft.plan.companions:
        new = _with_new_plan(new, draft, planned)
    else:
        new = _with_updated_plan(new, draft, planned)
    if has_same_plan:
        new = _with_runtime_claims(new, old, draft)
    if old_hashes.run_config not in ("", new_hashes.run_config):
        # The new config changes what the model computes, so the old evaluation no longer applies.
        new = structs.replace(new.with_evaluation(None), mirror=new.mirror and new.mirror.with_evaluation(None))
    new, files = with_files(new, planned.copied_files(side_files) | rewritten)
    sizes = {file: old.files[file] for file in kept_files}
    checksums = {file: old.file_checksums[file] for file in kept_files}
    new = structs.replace(new, files=new.files | sizes, file_checksums=new.file_checksums | checksums)
    return Wanted(new, files, headers=headers)


def _split_layout_files(
    layout: Mapping[str, bytes], old: Manifest, place: Contents, has_same_plan: bool
) -> tuple[dict[str, bytes], list[str]]:
    """Return the config and index files to write, and the names of those to keep because they describe other shards."""
    files = dict(layout)
    kept = [file for file, data in layout.items() if not (has_same_plan or is_unedited(file, data, old))]
    for file in kept:
        if file not in place.files or file not in old.file_checksums or place.state(file) is FileState.DAMAGED:
            raise Outdated(f"{file} of {place.title} cannot be written again without its conversion.")
    if CONFIG in kept and place.state(CONFIG) is FileState.AS_WRITTEN:
        # An earlier release may have left credentials in the config.
        files[CONFIG] = scrubbed_file(CONFIG, read_file(place.store, CONFIG))
        kept.remove(CONFIG)
    return {file: data for file, data in files.items() if file not in kept}, kept


def _with_new_plan(made: Manifest, draft: Manifest, planned: PlannedConversion) -> Manifest:
    """Return the manifest with the draft's record of the plan. The notes that a calibration has added stay."""
    if not made.is_calibrated:
        return structs.replace(made, plan=draft.plan, sections=draft.sections)
    of_calibration = [*smoothing_notes(made.measurements.smoothings), *_notes_on_matrices(made, planned)]
    notes = dict.fromkeys([*draft.plan.notes, *of_calibration])
    return structs.replace(made, plan=structs.replace(draft.plan, notes=list(notes)))


def _with_updated_plan(made: Manifest, draft: Manifest, planned: PlannedConversion) -> Manifest:
    """Return the manifest with its own record of the plan, but with today's `run_memory` and `trust_remote_code`."""
    first = made.plan.artifacts[0]
    loaded_bytes = first.weight_bytes + projector_bytes(made.plan.companions)
    memory = None if first.folder else run_memory(planned.inventory, loaded_bytes, planned.context)
    plan = structs.replace(made.plan, run_memory=memory, trust_remote_code=draft.plan.trust_remote_code)
    return structs.replace(made, plan=plan)


def _with_runtime_claims(new: Manifest, old: Manifest, draft: Manifest) -> Manifest:
    """Return `new` with the draft's limits on splitting. A runtime that `old` lists as untested stays untested.

    The limits follow from the schemes alone. But today's tests say nothing of weights that an earlier release wrote.
    """
    untested = {(each.folder, runtime) for each in old.plan.artifacts for runtime in each.untested_runtimes}
    untested |= {(each.folder, runtime) for each in new.plan.artifacts for runtime in each.untested_runtimes}
    splits = {each.folder: each.largest_splits for each in draft.plan.artifacts}
    artifacts = [
        replace(
            each,
            untested_runtimes=[runtime for runtime in each.runtimes if (each.folder, runtime) in untested],
            largest_splits={
                name: split for name, split in splits.get(each.folder, {}).items() if name in each.runtimes
            },
        )
        for each in new.plan.artifacts
    ]
    return structs.replace(new, plan=structs.replace(new.plan, artifacts=artifacts))


def _recorded_method(made: Manifest) -> Method | None:
    """Return the method that made a copy, with its settings, or None if the method's plugin is not installed."""
    if not (method := load_plugins().methods.get(made.settings.method)):
        return None
    recorded = made.settings.to_dict()
    return method.with_settings(**{key: recorded[key] for key in method.used_settings if key in recorded})


def _notes_on_matrices(made: Manifest, planned: PlannedConversion) -> list[str]:
    """Return the copy's notes that list matrices. They come from its calibration, so a new plan lacks them."""
    labels = tuple(weight.label for weight in planned.inventory.weights)
    return [note for note in made.plan.notes if note.rpartition(": ")[2].startswith(labels)]


def _shards_match(old: Manifest, draft: Manifest, artifact: Artifact) -> bool:
    """Return whether the old shards have the schemes, sizes and tensors that the new plan would write."""
    tensors = {tensor.name for placed in artifact.contents for tensor in placed.tensors}
    return (old.schemes, old.shards, set(old.tensors)) == (draft.schemes, draft.shards, tensors)
