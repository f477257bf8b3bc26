"""Publishing without a finished folder: the shards are on the Hub already, and one commit puts them on main."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from hubquant.errors import Outdated
from hubquant.pipeline.planned import Planned
from hubquant.pipeline.push import open_drafts
from hubquant.pipeline.shards import on_the_hub
from hubquant.pipeline.stages import Run, make_shards, open_runners, open_workshop, resume_key
from hubquant.progress import Progress
from hubquant.publishing.commit import publish
from hubquant.publishing.side_branch import lost, remove_branch
from hubquant.publishing.targets import Destination, current_files
from hubquant.sources.side_files import read_side_files
from hubquant.sources.store import Store, read_file
from hubquant.values.files import is_shard
from hubquant.values.manifest import Manifest
from hubquant.values.plan import Artifact
from hubquant.values.receipt import Receipt, Uploaded
from hubquant.values.reports import Published
from hubquant.verification.integrity import Output, check_structure
from hubquant.writing.artifact import complete, layout_files
from hubquant.writing.blocks import check_copies
from hubquant.writing.disk import cache_folder
from hubquant.writing.resources import Resources
from hubquant.writing.staging import staged


def relay(
    orders: Sequence[tuple[Planned, Destination]], *, resources: Resources, deadline: float | None, progress: Progress
) -> list[list[Published] | Exception]:
    """Converts and publishes plans of one source, streaming that source once.

    A plan that fails at its last commit has the error as its result, and does not take the others with it.
    """
    plans = [planned for planned, _ in orders]
    folders = [cache_folder() / "work" / str(destination.repo) for _, destination in orders]
    workshop = open_workshop(plans, replace(resources, stream=True), folders, True, deadline)
    source, backend = workshop.source, workshop.backend
    side_files = read_side_files(source.store, plans[0].report.source)
    check_copies(source, {copy: original for planned in plans for copy, original in planned.plan.copies.items()})
    runs, stagings = [], []
    results: list[list[Published] | Exception] = []
    with ExitStack() as stack:
        for (planned, destination), folder in zip(orders, folders, strict=True):
            planned, calibrator, _ = open_runners(planned.with_side_files(side_files), False, workshop, progress)
            stagings.append(stack.enter_context(ExitStack()))
            staging = stagings[-1].enter_context(staged(folder, resume_key(planned, backend), progress))
            targets = open_drafts(planned, backend, destination, progress)
            runs.append(Run(planned, backend, folder, staging, targets).calibrated(calibrator, progress))
        receipts = make_shards(runs, workshop, progress)
        for run, own_staging in zip(runs, stagings, strict=True):
            try:
                with own_staging:  # It must see the failure, to keep the calibration for the next run.
                    results.append(publish_relayed(run, side_files, receipts, progress))
            except Exception as error:
                results.append(error)
    return results


def publish_relayed(
    run: Run, side_files: Mapping[str, bytes], receipts: Mapping[Path, Receipt], progress: Progress
) -> list[Published]:
    """The drafter goes first, so that the main card never links to nothing."""
    orders, small_files = list(run.orders()), run.small_files(side_files, receipts)
    uploaded, published = on_the_hub(orders), []
    for order in orders:
        if order not in uploaded or uploaded[order][0].checksums != receipts[order.path].checksums:
            raise lost(str(order.repo), order.shard.file)
    for artifact, target in reversed(list(zip(run.planned.plan.artifacts, run.relays, strict=True))):
        manifest, files = small_files[artifact.folder]
        check_structure(Output(_Unsent(target.repo, artifact, manifest, files), manifest))
        shards = {order.shard.file: uploaded[order][1] for order in orders if order.repo == target.repo}
        published.append(publish(target, manifest, {**shards, **files}, progress))
    for target in run.relays:
        remove_branch(target.repo)
    return published


def refresh(planned: Planned, destination: Destination, progress: Progress) -> list[Published]:
    """Renews all but the shards of a published copy, whose source weights and settings must be unchanged."""
    side_files = read_side_files(planned.source.store, planned.report.source)
    planned = planned.with_side_files(side_files)
    targets, commits = open_drafts(planned, "cpu", destination, Progress()), []  # Nothing of value is replaced.
    for artifact, target in zip(planned.artifacts, targets, strict=True):
        head, old = current_files(target)
        shards = {file: size for file, size in old.files.items() if is_shard(file)} if old else {}
        layout, new = layout_files(artifact, planned.format), target.manifest
        if not old or not (shards.items() <= head.files.items() and layout.keys() <= head.files.keys()):
            raise Outdated(f"{target.repo} lacks some of its files.")
        if planned.method.calibrated:  # Its widths may have been measured, and then this plan does not have them.
            layout, new = (
                {file: read_file(head, file) for file in layout},
                replace(new, plan=old.plan | {"trust_remote_code": planned.report.trust_remote_code}),
            )
        elif (old.schemes, shards, set(old.tensors)) != (
            new.schemes,
            {shard.file: shard.nbytes for shard in artifact.shards},
            {tensor.name for job in artifact.jobs for tensor in job.tensors},
        ):
            raise Outdated(f"The shards of {target.repo} do not fit the plan.")
        new = replace(new, settings=old.settings, versions=old.versions, measurements=old.measurements)
        new, files = complete(
            replace(new, tensors=old.tensors, source_rows=old.source_rows), side_files, layout, shards
        )
        commits.append((target, new, {file: Uploaded(head.commit, file) for file in shards}, files))
    return [publish(target, new, {**kept, **files}, progress) for target, new, kept, files in reversed(commits)]


class _Unsent(Store):
    """What a commit is about to publish, as far as its structure goes: of each shard, only the header."""

    def __init__(self, repo: str, artifact: Artifact, manifest: Manifest, files: Mapping[str, bytes]) -> None:
        self.path, self.files, self.origin = Path(repo), manifest.files, manifest.source
        self._contents = {**files, **{shard.file: shard.header for shard in artifact.shards}}

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        return np.frombuffer(self._contents[file], np.uint8)[offset : offset + length]

    def is_local(self, file: str) -> bool:
        return True
