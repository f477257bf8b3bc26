"""The state of a conversion in progress, and the outlet through which a calibration writes its shards."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from hubquant import pipeline
from hubquant.calibration.code_store import CodeStore
from hubquant.calibration.outlet import Finding, Outlet
from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.file_store import FileStore
from hubquant.checkpoints.folder import Folder
from hubquant.errors import Paused
from hubquant.output.dequantizing import read_stored_rows
from hubquant.output.generated_files import layout_files, with_files
from hubquant.output.source_checks import hash_identifying_rows
from hubquant.pipeline.evaluator import Evaluator
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.shard_maker import ShardMaker
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.tasks import ShardTask
from hubquant.planning.planner import Artifact
from hubquant.progress import Progress
from hubquant.records.checksum import file_checksum
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import hash_values
from hubquant.records.receipt import Receipt
from hubquant.records.results import Conversion, Evaluation, Published, VerifyReport
from hubquant_kernels import Packed

if TYPE_CHECKING:
    import torch

    from hubquant.output.publishing.targets import Target


@dataclass(eq=False)
class ActiveConversion:
    """A conversion in progress. The steps in `execute.py` fill in its fields, from top to bottom."""

    planned: PlannedConversion  # Replaced whenever a step learns something, such as hashes or measured costs.
    sink: Sink
    backend: str = "cpu"
    side_files: Mapping[str, bytes] = field(default_factory=dict)
    calibration_windows: "torch.Tensor | None" = None
    evaluator: Evaluator | None = None
    key: str = ""  # The `resume_key`. It is fixed early, because shards are finished while the plan still changes.
    staging: Path = field(default_factory=Path)
    cleanup: ExitStack = field(default_factory=ExitStack)  # Closes the staging folder.
    targets: Sequence["Target"] = ()  # The repo of each artifact, in a push.
    receipts: dict[Path, Receipt] = field(default_factory=dict)  # The receipt of each finished shard, by path.
    may_pause: bool = False  # True once this process has finished a calibrated shard.
    evaluation: Evaluation | None = None
    published: list[Published] = field(default_factory=list)
    outcome: Conversion | Exception | None = None  # None until the conversion has ended.

    @property
    def is_calibrated(self) -> bool:
        return self.calibration_windows is not None

    def update_plan(self, planned: PlannedConversion, progress: Progress) -> None:
        """Replace the plan, and warn of the notes that are new in it."""
        for note in planned.report.notes:
            if note not in self.planned.report.notes:
                progress.warn(note)
        self.planned = planned

    def stage_title(self, verb: str) -> str:
        """Return the title of the progress bar under which shards are written."""
        return f"{verb}{' and uploading' if self.sink.is_relayed else ''} {self.planned.report.source.full_title}"

    def tasks(self) -> list[ShardTask]:
        """Return a task for each shard of the plan, whether it is finished or not."""
        planned, position, tasks = self.planned, 0, []
        for number, artifact in enumerate(planned.plan.artifacts):
            folder = self.staging / artifact.folder
            repo = self.targets[number].repo if self.sink.is_relayed else None
            for shard in artifact.shards:
                # The weights' descriptions are hashed too, since a plugin may change them without a new version.
                key = hash_values(self.key, shard.header, [placed.weight for placed in shard.contents])
                tasks.append(ShardTask(shard, planned.format, position, folder, key, None, repo, planned.variant))
                position += sum(placed.weight.size for placed in shard.contents)
        return tasks

    def verification(self) -> VerifyReport:
        """Sum up what was checked while the shards were written, with the writer's warnings about their weights."""
        receipts = [receipt for artifact in self.planned.artifacts for receipt in self._receipts_of(artifact)]
        notes = [note for receipt in receipts for note in receipt.notes]
        if len(notes) > 1:
            notes = [f"{notes[0]} The same holds for {len(notes) - 1} more."]
        tensors = sum(len(receipt.checksums) for receipt in receipts)
        compared = sum(receipt.compared for receipt in receipts)
        return VerifyReport(tensors, self.planned.report.weight_bytes, compared, notes)

    def small_files(self) -> dict[str, tuple[Manifest, dict[str, bytes]]]:
        """Return each artifact's final manifest and its files other than shards, by the artifact's folder."""
        planned, small_files = self.planned, {}
        drafts = planned.with_notes(self.verification().notes).manifests(self.backend)
        for artifact in planned.artifacts:
            receipts = self._receipts_of(artifact)
            rows = hash_identifying_rows(planned.source, planned.weights_in(artifact))
            shards_with_config = artifact.shards if planned.format.container.holds_config else ()
            manifest = structs.replace(
                drafts[artifact.folder],
                source_hashes=structs.replace(planned.hashes, rows=rows),
                tensors={name: checksum for receipt in receipts for name, checksum in receipt.checksums.items()},
                header_checksums={shard.file: file_checksum(shard.file, shard.header) for shard in shards_with_config},
            )
            files = planned.copied_files(self.side_files) | layout_files(artifact, planned.format)
            small_files[artifact.folder] = with_files(manifest, files)
        return small_files

    def result(self, seconds: float) -> Conversion:
        """Return the result of a conversion that has passed every step."""
        folder, report, is_on_disk = self.sink.folder, self.planned.report, not self.sink.is_relayed
        return Conversion(folder, report, self.verification(), self.evaluation, self.published, seconds, is_on_disk)

    def _receipts_of(self, artifact: Artifact) -> list[Receipt]:
        return [self.receipts[self.staging / artifact.folder / shard.file] for shard in artifact.shards]


def resume_key(planned: PlannedConversion, backend: str) -> str:
    """Hash the source, the settings, the calibration text and the versions. Only work under this key is resumed."""
    versions = [(plugin.package, plugin.version) for plugin in planned.plugins], backend
    text = planned.measurements.calibration
    return hash_values(planned.source.identity, planned.format.name, planned.choices, planned.method, text, versions)


class ShardOutlet(Outlet):
    """Writes a calibration's shards as they become ready, and reads codes back from the finished ones."""

    def __init__(self, run: ActiveConversion, maker: ShardMaker, progress: Progress) -> None:
        self._run, self._progress = run, progress
        self._tasks = {f"{task.folder.name}/{task.shard.file}": task for task in run.tasks()}
        self.shards = {name: task.shard.contents for name, task in self._tasks.items()}
        self.has_deadline, self._deadline = maker.deadline is not None, maker.deadline
        # Solved codes are written even after the deadline, since that takes far less time than solving them again.
        self._maker = replace(maker, deadline=None)
        self._stores: dict[Path, FileStore] = {}

    @property
    def finished(self) -> list[str]:
        return [name for name, task in self._tasks.items() if task.path in self._run.receipts]

    @property
    def findings(self) -> set[Finding]:
        """The calibration's events for each weight in the finished shards, as recorded in the shards' receipts."""
        receipts = (self._run.receipts[self._tasks[name].path] for name in self.finished)
        return {(id, event, name) for receipt in receipts for id, event, name in receipt.findings}

    def write(self, shards: Sequence[str], codes: CodeStore, findings: Collection[Finding]) -> None:
        self._write_shards(shards, codes, findings, lambda _: None)
        # The next run may start on an empty disk. It gets further only if this run has finished a shard.
        if self._run.may_pause and self._deadline and time.time() > self._deadline:
            raise Paused("The time is up. The next run goes on from the shards that are finished.")

    def write_the_rest(self, title: str, codes: CodeStore, findings: Collection[Finding]) -> None:
        """Write the shards that are still missing after the calibration, under a progress bar with this title."""
        shards = self.unfinished()
        total_bytes = sum(placed.nbytes for name in shards for placed in self.shards[name])
        with self._progress.stage(title, total_bytes) as advance:
            self._write_shards(shards, codes, findings, advance)

    def read(self, shard: str, placed: PlacedWeight, piece: int) -> Packed:
        task, rows = self._tasks[shard], placed.weight.piece_rows
        if task.folder not in self._stores:
            store = pipeline.pushing.open_uploaded(task) if task.repo else Folder(task.folder, listed=False)
            self._stores[task.folder] = store
        packed = read_stored_rows(
            self._stores[task.folder], task.format, placed, range(piece * rows, (piece + 1) * rows)
        )
        assert isinstance(packed, Packed)
        return packed

    def _write_shards(
        self, shards: Sequence[str], codes: CodeStore, findings: Collection[Finding], advance: Callable[[int], None]
    ) -> None:
        tasks = []
        for name in shards:
            weight_ids = {placed.weight.id for placed in self.shards[name]}
            shard_findings = sorted(finding for finding in findings if finding[0] in weight_ids)
            tasks.append(replace(self._tasks[name], codes=codes, findings=shard_findings))
        if tasks:
            receipts = self._maker.make(tasks, self._progress, advance)
            self._run.receipts |= {task.path: receipt for task, receipt in receipts.items()}
            self._run.may_pause = True
