"""Writes a lost companion, such as the vision projector, again. The presets that share it are not converted again."""

from dataclasses import replace

from msgspec import structs

from hubquant import pipeline
from hubquant.errors import Outdated
from hubquant.output.generated_files import companion_record, with_card
from hubquant.output.output_folder import install
from hubquant.output.reconciling.companions import lost_companions
from hubquant.output.reconciling.contents import Contents
from hubquant.output.reconciling.reconcile import Wanted
from hubquant.output.staging import refresh_scratch
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.shard_maker import ShardMaker
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.resources import Resources
from hubquant.pipeline.writing.tasks import ShardTask
from hubquant.progress import Progress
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
    if len(shards) < len(lost):
        raise Outdated(f"{place.title} lacks {listed(lost.values())}, which this plan does not write.")
    size, names = sum(shard.nbytes for shard in shards.values()), listed(lost.values())
    maker = ShardMaker(planned.source, replace(resources, backend="cpu"), None, 0, size, 0, spools_ahead=False)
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
