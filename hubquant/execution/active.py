"""A conversion that has begun."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from hubquant.execution.planned import PlannedConversion
from hubquant.execution.running import Calibrator
from hubquant.methods.codes import CodeStore
from hubquant.progress import Progress
from hubquant.records.checksum import file_checksum
from hubquant.records.files import is_read_by_runtimes
from hubquant.records.manifest import Manifest
from hubquant.records.receipt import Receipt
from hubquant.records.reports import VerifyReport
from hubquant.verification.identity import sampled_rows
from hubquant.writing.artifact import complete, layout_files
from hubquant.writing.staging import SCRATCH
from hubquant.writing.tasks import ShardTask

if TYPE_CHECKING:
    from hubquant.publishing.targets import Target


@dataclass(frozen=True)
class ActiveConversion:
    """A conversion in progress in its `staging` folder. If it has `relays`, its shards are uploaded to them."""

    planned: PlannedConversion
    backend: str
    output: Path
    staging: Path
    relays: Sequence["Target"] = ()
    codes: CodeStore | None = None

    def calibrated(self, calibrator: Calibrator | None, progress: Progress) -> "ActiveConversion":
        if not calibrator:
            return self
        planned, scratch = self.planned, self.staging / SCRATCH
        planned = calibrator.measure(planned, scratch) if planned.method.settings.measure else planned
        codes, planned = calibrator.calibrate(planned, scratch)
        for note in planned.report.notes:
            if note not in self.planned.report.notes:
                progress.warn(note)
        return replace(self, planned=planned, codes=codes)

    def tasks(self) -> Iterator[ShardTask]:
        planned, position = self.planned, 0
        key = _digest(resume_key(planned, self.backend), self.codes and self.codes.digest())
        for number, artifact in enumerate(planned.plan.artifacts):
            folder, repo = self.staging / artifact.folder, self.relays[number].repo if self.relays else None
            for shard in artifact.shards:
                # The weights too, since a plugin under development changes them and keeps its version.
                shard_key = _digest(key, shard.header, [placed.weight for placed in shard.contents])
                yield ShardTask(shard, planned.format, position, folder, shard_key, self.codes, repo, planned.variant)
                position += sum(placed.weight.size for placed in shard.contents)

    def verification(self, receipts: Mapping[Path, Receipt]) -> VerifyReport:
        """What was checked as this plan's shards were written, with the writer's warnings about its weights."""
        paths = (self.staging / each.folder / shard.file for each in self.planned.artifacts for shard in each.shards)
        own = [receipts[path] for path in paths]
        notes = [note for receipt in own for note in receipt.notes]
        if len(notes) > 1:
            notes = [f"{notes[0]} The same holds for {len(notes) - 1} more."]
        tensors, compared = sum(len(each.checksums) for each in own), sum(each.compared for each in own)
        return VerifyReport(tensors, self.planned.report.weight_bytes, compared, notes)

    def small_files(
        self, side_files: Mapping[str, bytes], receipts: Mapping[Path, Receipt]
    ) -> dict[str, tuple[Manifest, dict[str, bytes]]]:
        """The manifest and all files but the shards, by artifact folder. `receipts` go by the shards' paths."""
        manifests, files = self.planned.with_notes(self.verification(receipts).notes).manifests(self.backend), {}
        for artifact in self.planned.artifacts:
            ours = [receipts[self.staging / artifact.folder / shard.file] for shard in artifact.shards]
            checksums = {name: checksum for receipt in ours for name, checksum in receipt.checksums.items()}
            rows = sampled_rows(self.planned.source, self.planned.weights_in(artifact))
            manifest = replace(manifests[artifact.folder], tensors=checksums, source_rows=rows)
            if self.planned.format.container.holds_config:
                headers = {shard.file: file_checksum(shard.file, shard.header) for shard in artifact.shards}
                embedded = sorted((f, file_checksum(f, d)) for f, d in side_files.items() if is_read_by_runtimes(f))
                manifest = replace(manifest, header_checksums=headers, source_tokenizer=_digest(*embedded))
            sizes = {shard.file: shard.nbytes for shard in artifact.shards}
            layout = layout_files(artifact, self.planned.format)
            files[artifact.folder] = complete(manifest, self.planned.copied(side_files), layout, sizes)
        return files


def resume_key(planned: PlannedConversion, backend: str) -> str:
    """A hash of the source, the settings, the calibration text and the versions. Work under another key is not used."""
    versions = [(plugin.package, plugin.version) for plugin in planned.plugins], backend
    text = planned.measurements.get("calibration")
    return _digest(planned.source.identity, planned.format.name, planned.choices, planned.method, text, versions)


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
