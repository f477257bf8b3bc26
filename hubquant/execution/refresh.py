"""Renews the small files of a published copy, and leaves its shards where they are."""

from dataclasses import replace

from hubquant.errors import Outdated
from hubquant.execution.planned import PlannedConversion
from hubquant.execution.pushing import open_drafts
from hubquant.progress import Progress
from hubquant.publishing.commit import publish
from hubquant.publishing.targets import Destination, current_files
from hubquant.records.files import is_weight_file
from hubquant.records.receipt import Uploaded
from hubquant.records.reports import Published
from hubquant.sources.side_files import read_side_files
from hubquant.sources.store import read_file
from hubquant.writing.artifact import complete, layout_files


def refresh(planned: PlannedConversion, destination: Destination, progress: Progress) -> list[Published]:
    """The source's weights and the settings must be unchanged."""
    side_files = read_side_files(planned.source.store, planned.report.source)
    planned = planned.with_side_files(side_files)
    targets, commits = open_drafts(planned, "cpu", destination, Progress()), []  # Nothing of value is replaced.
    for artifact, target in zip(planned.artifacts, targets, strict=True):
        head, latest = current_files(target)
        old = next(iter(target.manifest.displaces(latest)), None)
        shards = {file: size for file, size in old.files.items() if is_weight_file(file)} if old else {}
        layout, new = layout_files(artifact, planned.format), target.manifest
        if not old or not (shards.items() <= head.files.items() and layout.keys() <= head.files.keys()):
            raise Outdated(f"{target.repo} lacks some of its files.")
        if planned.method.calibrated:  # Its widths may have been measured, and then this plan does not have them.
            layout, new = (
                {file: read_file(head, file) for file in layout},
                replace(
                    new, plan=planned.plan_record_for(old) | {"trust_remote_code": planned.report.trust_remote_code}
                ),
            )
        elif (old.schemes, shards, set(old.tensors)) != (
            new.schemes,
            {shard.file: shard.nbytes for shard in artifact.shards},
            {tensor.name for placed in artifact.contents for tensor in placed.tensors},
        ):
            raise Outdated(f"The shards of {target.repo} do not fit the plan.")
        new = replace(new, settings=old.settings, versions=old.versions, measurements=old.measurements)
        new = replace(new, tensors=old.tensors, source_rows=old.source_rows)
        new = replace(new, header_checksums=old.header_checksums, source_tokenizer=old.source_tokenizer)
        new, files = complete(new, planned.copied(side_files), layout, shards)
        commits.append((target, new, {file: Uploaded(head.commit, file) for file in shards}, files))
    return [publish(target, new, {**kept, **files}, progress) for target, new, kept, files in reversed(commits)]
