"""The stages that every conversion has, wherever its shards go."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from hubquant.errors import InputError
from hubquant.pipeline.evaluate import Evaluator
from hubquant.pipeline.plan import Location
from hubquant.pipeline.planned import Planned
from hubquant.pipeline.running import Calibrator, open_session
from hubquant.pipeline.shards import Workshop, left_by_last_run, on_the_hub, send
from hubquant.planning.needs import estimate
from hubquant.progress import Progress
from hubquant.sources import read_ahead
from hubquant.values.manifest import Manifest
from hubquant.values.method import Method
from hubquant.values.receipt import Receipt
from hubquant.values.text import format_size, parse_size
from hubquant.verification.identity import sampled_rows
from hubquant.writing.artifact import complete, layout_files
from hubquant.writing.codes import CodeStore
from hubquant.writing.disk import room_for_shards
from hubquant.writing.order import Order
from hubquant.writing.resources import Resources, bytes_held, kernel_device, open_backend, pick_backend, spare_memory
from hubquant.writing.staging import SCRATCH
from hubquant.xet import limit_xet

if TYPE_CHECKING:
    from hubquant.publishing.targets import Target


@dataclass(frozen=True)
class Run:
    """One plan on its way to the `output` folder or, if it has `relays`, shard by shard to those."""

    planned: Planned
    backend: str
    output: Path
    staging: Path
    relays: Sequence["Target"] = ()
    codes: CodeStore | None = None

    def calibrated(self, calibrator: Calibrator | None, progress: Progress) -> "Run":
        if not calibrator:
            return self
        planned, scratch = self.planned, self.staging / SCRATCH
        planned = calibrator.measure(planned, scratch) if planned.method.measure else planned
        codes, planned = calibrator.calibrate(planned, scratch)
        for note in planned.report.notes:
            if note not in self.planned.report.notes:
                progress.warn(note)
        return replace(self, planned=planned, codes=codes)

    def orders(self) -> Iterator[Order]:
        planned, position = self.planned, 0
        key = _digest(resume_key(planned, self.backend), self.codes and self.codes.digest())
        for number, artifact in enumerate(planned.plan.artifacts):
            folder, repo = self.staging / artifact.folder, self.relays[number].repo if self.relays else None
            for shard in artifact.shards:
                # The weights too, since a plugin under development changes them and keeps its version.
                shard_key = _digest(key, shard.header, [job.weight for job in shard.jobs])
                yield Order(shard, planned.format, position, folder, shard_key, self.codes, repo)
                position += sum(job.weight.size for job in shard.jobs)

    def weight_notes(self, receipts: Mapping[Path, Receipt]) -> list[str]:
        """What the writer had to say of this plan's weights."""
        paths = (self.staging / each.folder / shard.file for each in self.planned.artifacts for shard in each.shards)
        notes = [note for path in paths for note in receipts[path].notes]
        return notes if len(notes) < 2 else [f"{notes[0]} The same holds for {len(notes) - 1} more."]

    def small_files(
        self, side_files: Mapping[str, bytes], receipts: Mapping[Path, Receipt]
    ) -> dict[str, tuple[Manifest, dict[str, bytes]]]:
        """By artifact folder. `receipts` go by the shards' paths."""
        manifests, files = self.planned.with_notes(self.weight_notes(receipts)).manifests(self.backend), {}
        for artifact in self.planned.artifacts:
            ours = [receipts[self.staging / artifact.folder / shard.file] for shard in artifact.shards]
            checksums = {name: checksum for receipt in ours for name, checksum in receipt.checksums.items()}
            rows = sampled_rows(self.planned.source, self.planned.weights_in(artifact))
            manifest = replace(manifests[artifact.folder], tensors=checksums, source_rows=rows)
            sizes = {shard.file: shard.nbytes for shard in artifact.shards}
            files[artifact.folder] = complete(manifest, side_files, layout_files(artifact, self.planned.format), sizes)
        return files


def open_workshop(
    plans: Sequence[Planned],
    resources: Resources,
    folders: Sequence[Path],
    relayed: bool,
    deadline: float | None = None,
    evaluates: bool = False,
) -> Workshop:
    """Refuses what this machine cannot do. The plans are of one source."""
    source, reports = plans[0].source, [planned.report for planned in plans]
    resources = replace(resources, backend=pick_backend(resources.backend, resources.device))
    held = sum(bytes_held(planned.plan, planned.format, len(source.tensors)) for planned in plans)
    held += min(read_ahead.MEMORY, reports[0].download_bytes) * resources.stream
    runs_model = evaluates or any(planned.method.calibrated for planned in plans)
    device = kernel_device(resources.backend, resources.device, runs_model)
    if not resources.ray:
        open_backend(resources.backend, device)
    elif method := next((planned.method.name for planned in plans if planned.method.calibrated), None):
        raise InputError(f"--method {method} takes the layers one after the other, so --ray cannot help. Leave it out.")
    room = room_for_shards(reports, [] if resources.ray and relayed else folders, resources.max_disk, relayed)
    model_memory = [planned.report.memory_bytes for planned in plans if planned.method.calibrated]
    if evaluates:
        model_memory.append(estimate("eval", plans[0].inventory, Method()).memory)
    shards = [shard for planned in plans for artifact in planned.plan.artifacts for shard in artifact.shards]
    limit_xet(spare_memory(resources, held, max(model_memory, default=0)), max(shard.nbytes for shard in shards))
    return Workshop(source, resources, device, held, room, deadline)


def resume_key(planned: Planned, backend: str) -> str:
    """Of the source, the settings, the calibration text and the versions. Other work is never used."""
    plugin, text = planned.plugin, planned.measurements.get("calibration")
    versions = version("hubquant"), plugin.package, plugin.version, backend
    return _digest(planned.source.identity, planned.format.name, planned.choices, planned.method, text, versions)


def open_runners(
    planned: Planned, eval: bool | Location, workshop: Workshop, progress: Progress
) -> tuple[Planned, Calibrator | None, Evaluator | None]:
    """What runs the model, if anything does. The plan is then complete, so its warnings are given."""
    calibrator = evaluator = None
    if planned.method.calibrated or eval:
        session = open_session(planned.source, planned.inventory, workshop.resources.device, workshop.threads, progress)
        calibrator, planned = Calibrator.open(session, planned) if planned.method.calibrated else (None, planned)
        evaluator = Evaluator.open(session, None if eval is True else eval, planned.measurements) if eval else None
    elif workshop.resources.device not in (None, "cpu", workshop.kernel_device):
        progress.warn("--device has no effect: the cpu backend has no other device, and nothing here runs the model.")
    for note in planned.report.notes:
        progress.warn(note)
    needed = planned.report.memory_bytes if calibrator else 0
    needed = max(needed, estimate("eval", planned.inventory, Method()).memory if evaluator else 0)
    if (limit := workshop.resources.max_memory) and needed > parse_size(limit, "--max-memory"):
        progress.warn(f"One layer of this model, or its head, may take {format_size(needed)}: more than --max-memory.")
    return planned, calibrator, evaluator


def make_shards(runs: Sequence[Run], workshop: Workshop, progress: Progress) -> dict[Path, Receipt]:
    """Those of all runs, from one reading of their source. Returns their receipts, by the shards' paths."""
    orders = {order: run for run in runs for order in run.orders()}
    receipts = _finished(orders, progress)
    missing = [order for order in orders if order not in receipts]
    if receipts:
        progress.say(f"Resuming: {len(receipts)} of {len(orders)} shards are finished")
    verb = ("Writing" if runs[0].codes else "Quantizing") + " and uploading" * bool(runs[0].relays)
    total = sum(job.nbytes for order in missing for job in order.shard.jobs)
    with progress.stage(f"{verb} {runs[0].planned.report.source.title}", total) as advance:
        if address := workshop.resources.ray:
            receipts |= workshop.make_on_cluster(missing, address, progress, advance)
        else:
            receipts |= workshop.make(missing, progress, advance)
    by_path = {order.path: receipt for order, receipt in receipts.items()}
    for run in runs:
        for note in run.weight_notes(by_path):
            progress.warn(note)
    return by_path


def _finished(orders: Mapping[Order, Run], progress: Progress) -> dict[Order, Receipt]:
    """What earlier runs have finished. Whatever else they left in the artifacts' folders is removed."""
    receipts = {order: receipt for order, (receipt, _) in on_the_hub(list(orders)).items()}
    kept = set()
    for order, run in orders.items():
        order.folder.mkdir(exist_ok=True)
        installed = run.output / order.path.relative_to(run.staging)
        if order not in receipts and (receipt := left_by_last_run(order, installed)):
            receipts[order] = receipt
            kept |= {order.path, order.receipt_path}
            send(order, receipt, progress)
    for folder in {order.folder for order in orders}:
        for path in set(folder.iterdir()) - kept:
            if path.is_file():
                path.unlink()
    return receipts


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
