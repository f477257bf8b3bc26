"""The state of a conversion in progress."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from hubquant.checkpoints.container import Shard
from hubquant.model.entries import Part
from hubquant.model.importances import Importances
from hubquant.output.generated_files import companion_record, layout_files, with_files
from hubquant.output.source_checks import hash_identifying_rows
from hubquant.pipeline.evaluation_request import exceeded_limit
from hubquant.pipeline.evaluator import Evaluator
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.input_scaling import InputScaling, smoothings_in
from hubquant.pipeline.writing.tasks import ShardTask
from hubquant.planning.planner import Artifact
from hubquant.progress import Progress
from hubquant.records.checksum import file_checksum
from hubquant.records.files import IMATRIX_FILE
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import hash_values
from hubquant.records.receipt import Receipt
from hubquant.records.results import Conversion, Evaluation, Published, VerifyReport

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
    importance_windows: "torch.Tensor | None" = None  # The text of the pass that collects `importances`, if any.
    evaluator: Evaluator | None = None
    key: str = ""  # The `resume_key`. It is fixed early, because shards are finished while the plan still changes.
    staging: Path = field(default_factory=Path)
    cleanup: ExitStack = field(default_factory=ExitStack)  # Closes the staging folder.
    targets: Sequence["Target"] = ()  # The repo of each artifact, in a push.
    receipts: dict[Path, Receipt] = field(default_factory=dict)  # The receipt of each finished shard, by path.
    importances: Importances = field(default_factory=dict)
    may_pause: bool = False  # True once this process has finished a shard.
    evaluation: Evaluation | None = None
    published: list[Published] = field(default_factory=list)
    outcome: Conversion | Exception | None = None  # None until the conversion has ended.

    def update_plan(self, planned: PlannedConversion, progress: Progress) -> None:
        """Replace the plan, and warn of the notes that are new in it."""
        for note in planned.report.notes:
            if note not in self.planned.report.notes:
                progress.warn(note)
        self.planned = planned

    def record(self, task: ShardTask, receipt: Receipt) -> None:
        """Count a shard that this process has made as finished."""
        self.receipts[task.path], self.may_pause = receipt, True

    def add_evaluation(self, measured: Evaluation) -> None:
        """Keep the figures for the result, and put them into the plan for the manifest."""
        assert self.evaluator
        planned = self.planned
        record, self.evaluation = self.evaluator.record(measured, planned.plan.schemes.values(), planned.report.source)
        self.planned = replace(planned, measurements=structs.replace(planned.measurements, evaluation=record))

    def stage_title(self, verb: str) -> str:
        """Return the title of the progress bar under which shards are written."""
        return f"{verb}{' and uploading' if self.sink.is_relayed else ''} {self.planned.report.source.full_title}"

    def tasks(self) -> list[ShardTask]:
        """Return a task for each shard of the plan, whether it is finished or not."""
        planned, position, tasks = self.planned, 0, []
        choice = self._auto_choice()
        made_with = self.key, choice, planned.measurements.calibration
        for number, artifact in enumerate(planned.plan.artifacts):
            folder = self.staging / artifact.folder
            repo = self.targets[number].repo if self.sink.is_relayed else None
            for shard in self._shards_in(artifact):
                # The weights' descriptions are hashed too, since a plugin may change them without a new version.
                key = hash_values(made_with, shard.header, [placed.weight for placed in shard.contents])
                task = ShardTask(shard, planned.format, position, folder, key, repo=repo, variant=planned.variant)
                tasks.append(replace(task, choice=choice, importances=_given_importances(planned, shard)))
                position += sum(placed.weight.size for placed in shard.contents)
        return tasks

    def main_tasks(self) -> list[ShardTask]:
        """Return the tasks of the first artifact, which is the one that can be run."""
        return self.tasks()[: len(self.planned.plan.artifacts[0].shards)]

    def input_scaling(self) -> InputScaling:
        """Start the main model's activation scales and smoothings from those of its finished shards."""
        planned, tasks = self.planned, self.main_tasks()
        contents = [placed for task in tasks for placed in task.shard.contents]
        finished = {placed.weight.id for task in tasks if task.path in self.receipts for placed in task.shard.contents}
        return InputScaling(
            contents, planned.inventory.binding.fused, [*self.receipts.values()], finished, planned.smooths
        )

    def verification(self) -> VerifyReport:
        """Sum up what was checked while the shards were written, with the writer's warnings about their weights."""
        receipts = [self._receipt(each, shard) for each in self.planned.artifacts for shard in self._shards_in(each)]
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
            receipts = [self._receipt(artifact, shard) for shard in artifact.shards]
            rows = hash_identifying_rows(planned.source, planned.weights_in(artifact))
            shards_with_config = artifact.shards if planned.format.container.holds_config else ()
            manifest = structs.replace(
                drafts[artifact.folder],
                source_hashes=structs.replace(planned.hashes, rows=rows),
                measurements=structs.replace(drafts[artifact.folder].measurements, smoothings=smoothings_in(receipts)),
                tensors={name: checksum for receipt in receipts for name, checksum in receipt.checksums.items()},
                header_checksums={shard.file: file_checksum(shard.file, shard.header) for shard in shards_with_config},
                header_terms=drafts[artifact.folder].terms if shards_with_config else "",
                held_back_by=None if artifact.folder else exceeded_limit(self.evaluation, planned.evaluation),
                companions={
                    str(part): companion_record(shard, self._receipt(artifact, shard).checksums, planned.hashes)
                    for part, shard in planned.plan.layout.companions.items()
                },
            )
            files = planned.copied_files(self.side_files) | layout_files(artifact, planned.format)
            if planned.ships_imatrix and not artifact.folder:
                files[IMATRIX_FILE] = self._imatrix_file()
            small_files[artifact.folder] = with_files(manifest, files)
        return small_files

    def result(self, seconds: float) -> Conversion:
        """Return the result of a conversion that has passed every step."""
        folder, report, is_on_disk = self.sink.folder, self.planned.report, not self.sink.is_relayed
        return Conversion(folder, report, self.verification(), self.evaluation, self.published, seconds, is_on_disk)

    def _auto_choice(self) -> dict[str, str | int]:
        """Return what `auto` has chosen. Each receipt records that, so that a resumed run chooses the same."""
        if not self.planned.auto:
            return {}
        method = self.planned.method
        sizes = {"samples": method.settings.samples, "seq_len": method.settings.seq_len} if method.calibrated else {}
        return {"key": self.key, "method": method.name, **sizes}

    def _imatrix_file(self) -> bytes:
        """Encode the importances for llama.cpp. A given matrix is encoded anew, which drops its local paths."""
        from hubquant.formats.gguf.imatrix_file import ImatrixText, encode_imatrix
        from hubquant.formats.gguf.imatrix_names import to_entries

        if given := self.planned.imatrix:
            text = given.content.text
        else:
            calibration, windows = self.planned.measurements.calibration, self.importance_windows
            assert calibration
            assert windows is not None
            text = ImatrixText((calibration.text,), len(windows), windows.shape[1])
        return encode_imatrix(to_entries(self.planned.main_weights, self.importances), text)

    def _shards_in(self, artifact: Artifact) -> list[Shard]:
        """Return the weight files in an artifact's folder. The companions lie beside the main model."""
        return [*artifact.shards, *(() if artifact.folder else self.planned.plan.layout.companions.values())]

    def _receipt(self, artifact: Artifact, shard: Shard) -> Receipt:
        return self.receipts[self.staging / artifact.folder / shard.file]


def _given_importances(planned: PlannedConversion, shard: Shard) -> Importances | None:
    """Return the shard's share of `--imatrix`. Ray sends each task to a worker, so a task holds no more than that."""
    ids = (placed.weight.id for placed in shard.contents if placed.weight.part is Part.TEXT)
    return {id: planned.importances[id] for id in ids if id in planned.importances} or None


def resume_key(planned: PlannedConversion, backend: str) -> str:
    """Hash the source, the settings, the calibration text and the versions. Only work under this key is resumed.

    For `auto`, the key leaves out what was chosen. So a run on another machine finds the work, and keeps the choice.
    """
    asked = replace(planned, method=planned.auto) if planned.auto else planned
    versions = asked.plugin_versions, backend
    text = None if planned.auto else planned.measurements.calibration
    return hash_values(planned.source.identity, planned.format.name, planned.choices, asked.method, text, versions)
