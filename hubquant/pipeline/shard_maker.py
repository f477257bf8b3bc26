"""Chooses a run's resources, and makes its shards here or on a cluster. Each shard is checked once it is whole."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Lock

from hubquant import pipeline
from hubquant.checkpoints import read_ahead
from hubquant.checkpoints.adapters.overlay import Overlay
from hubquant.checkpoints.file_store import tensor_checksum
from hubquant.checkpoints.folder import Folder
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.xet import LEAST_MEMORY, limit_xet
from hubquant.errors import InputError
from hubquant.output.source_checks import compare_with_source
from hubquant.pipeline.disk_needs import DiskBudget, budget_disk, largest_shard, peak_spool_bytes
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.peak_spool import spooling_peaks
from hubquant.pipeline.writing.resources import (
    Resources,
    download_fits,
    large_blocks_memory,
    open_backend,
    pick_backend,
    pick_kernel_device,
    pick_threads,
    plan_memory,
    spare_memory,
)
from hubquant.pipeline.writing.shard_writer import ShardWriter
from hubquant.pipeline.writing.tasks import ShardTask
from hubquant.progress import Progress
from hubquant.records.receipt import Receipt, receipt_for
from hubquant.text import format_size, parse_size

REMOTE_WEIGHTS = 4  # How many weights of each shard are compared with a source that is not on this machine.


@dataclass(frozen=True)
class MemoryBudget:
    """How a run shares out its memory, in bytes. The last two are None without `--max-memory`."""

    fixed: int = 0  # What the plans need, regardless of the number of threads.
    has_large_blocks: bool = False
    for_transfers: int | None = None
    for_model: int | None = None


@dataclass(frozen=True)
class ShardMaker:
    """All that a machine needs to make shards. Ray sends it to the other machines of a cluster."""

    source: Source
    resources: Resources  # With `backend` and `stream` decided.
    disk: DiskBudget
    memory: MemoryBudget = field(default_factory=MemoryBudget)
    kernel_device: str | None = None
    deadline: float | None = None

    @property
    def backend(self) -> str:
        return self.resources.backend

    @property
    def threads(self) -> int:
        return pick_threads(self.backend, self.resources.threads, self.resources.max_memory, self.memory.fixed)

    def make(
        self, tasks: Sequence[ShardTask], progress: Progress, advance: Callable[[int], None]
    ) -> dict[ShardTask, Receipt]:
        """Write the shards, compare samples of each with the source, and upload the relayed ones. Return receipts."""
        receipts: dict[ShardTask, Receipt] = {}
        spooling = partial(spooling_peaks, folder=tasks[0].folder, looks_ahead=self.disk.spools_ahead)
        writer = self.writer(self.source, progress, receipts.__setitem__)
        writer.write(tasks, self.disk.room, self.deadline, advance, spooling if self.disk.spools_peaks else None)
        return receipts

    def writer(self, source: Source, progress: Progress, record: Callable[[ShardTask, Receipt], None]) -> ShardWriter:
        """Return a writer that checks each whole shard, uploads it if it is relayed, and then calls `record`.

        `source` is this maker's, or a spool of it.
        """
        upload_lock = Lock()

        def finish(task: ShardTask, checksums: dict[str, str], notes: list[str]) -> None:
            folder, contents = Folder(task.folder, listed=False), task.shard.contents
            is_calibrated = task.codes is not None or task.importances is not None
            compared = compare_with_source(
                folder, task.format, contents, self.source, is_calibrated, REMOTE_WEIGHTS, task.smoother
            )
            ids = {placed.weight.id for placed in contents}
            findings = [list(finding) for finding in sorted(task.findings) if finding[0] in ids]
            receipt = Receipt(task.key, checksums, compared, notes=notes, findings=findings, choice=dict(task.choice))
            if task.scaling:
                receipt = task.scaling.with_record(receipt, contents)
            task.receipt_path.write_bytes(receipt.to_bytes())
            if task.repo:
                with upload_lock:  # One upload at a time, so that the first shard frees its room soon.
                    pipeline.pushing.relay_shard(task, receipt, progress)
            record(task, receipt)

        backend = open_backend(self.backend, self.kernel_device)
        return ShardWriter(source, backend, self.threads, finish, self.memory.has_large_blocks)

    def make_on_cluster(
        self, tasks: Sequence[ShardTask], address: str, progress: Progress, advance: Callable[[int], None]
    ) -> dict[ShardTask, Receipt]:
        """Make each shard on some machine of the Ray cluster at this address. Return the receipts."""
        from hubquant.pipeline.cluster import spread

        receipts = {}
        for number, receipt in spread(address, self._make_on_worker, enumerate(tasks), progress):
            receipts[tasks[number]] = receipt
            advance(tasks[number].weight_bytes)
        return receipts

    def _make_on_worker(self, numbered_task: tuple[int, ShardTask]) -> tuple[int, Receipt]:
        number, task = numbered_task
        store = self.source.store
        stores = (store.base, store.adapter) if isinstance(store, Overlay) else (store,)
        source_folders = [part.path for part in stores if isinstance(part, Folder)]
        for path in source_folders if task.repo else [*source_folders, task.folder]:
            if not path.is_dir():
                raise InputError(
                    f"A machine of the cluster cannot see {path}. Put it on a disk that all share, or convert a Hub "
                    "model with --push."
                )
        with tempfile.TemporaryDirectory(prefix="hubquant-") as folder:
            task = replace(task, folder=Path(folder)) if task.repo else task
            return number, self.make([task], Progress(), lambda _: None)[task]


def open_shard_maker(
    conversions: Sequence[tuple[PlannedConversion, Sink]], resources: Resources, deadline: float | None
) -> ShardMaker:
    """Choose the backend, decide whether to stream the source, and refuse what this machine cannot do."""
    plans, folders = [planned for planned, _ in conversions], [sink.folder for _, sink in conversions]
    source, reports = plans[0].source, [planned.report for planned in plans]
    is_relayed = conversions[0][1].is_relayed

    download_bytes, output_bytes = reports[0].download_bytes, sum(report.disk_bytes for report in reports)
    stream = (
        resources.stream
        or bool(resources.ray)
        or not download_fits(source.store.path, download_bytes, folders[0], output_bytes, resources.max_disk)
    )
    resources = replace(resources, backend=pick_backend(resources.backend), stream=stream)

    model_memory = max(map(_model_memory, plans))
    device = pick_kernel_device(resources.backend, resources.device, runs_model=bool(model_memory))
    calibrated_methods = [planned.method.name for planned in plans if planned.method.calibrated]
    if not resources.ray:
        open_backend(resources.backend, device)  # This refuses a missing backend or device before any work.
    elif calibrated_methods:
        method = calibrated_methods[0]
        raise InputError(f"--method {method} runs the layers one after the other, so --ray cannot help. Leave it out.")

    local_folders = [] if resources.ray and is_relayed else folders
    disk = budget_disk(plans, local_folders, resources, is_relayed)
    memory = _budget_memory(plans, resources, model_memory)
    limit_xet(memory.for_transfers, max(map(largest_shard, plans)))
    return ShardMaker(source, resources, disk, memory, device, deadline)


def _budget_memory(plans: Sequence[PlannedConversion], resources: Resources, model_memory: int) -> MemoryBudget:
    """Share the memory between the writer's blocks, the Hub's transfers and the running model."""
    fixed = sum(plan_memory(planned.plan, planned.format, len(planned.source.tensors)) for planned in plans)
    if resources.stream:
        fixed += min(read_ahead.MEMORY, plans[0].report.download_bytes)
    for_blocks = 0 if model_memory else large_blocks_memory(resources, fixed)
    if for_blocks and LEAST_MEMORY <= (spare_memory(resources, fixed, 0) or 0) < LEAST_MEMORY + for_blocks:
        for_blocks = 0  # Xet saves more time than large blocks do.
    fixed += for_blocks
    for_transfers, for_model = spare_memory(resources, fixed, model_memory), None
    if for_transfers is not None and model_memory:  # The model gets most of the spare memory, for larger batches.
        for_transfers = min(for_transfers, max(for_transfers // 4, LEAST_MEMORY))
        for_model = parse_size(resources.max_memory or 0, "--max-memory") - fixed - for_transfers
    return MemoryBudget(fixed, bool(for_blocks), for_transfers, for_model)


def resource_notes(planned: PlannedConversion, maker: ShardMaker) -> list[str]:
    """Return warnings about a `--device` that has no effect, or about too little memory or disk."""
    model_memory, resources = _model_memory(planned), maker.resources
    if not model_memory and resources.device not in (None, "cpu", maker.kernel_device):
        return ["--device has no effect: nothing here runs the model, and plain rounding is quickest on the CPU."]
    if resources.max_memory and model_memory > parse_size(resources.max_memory, "--max-memory"):
        return [f"One layer of this model, or its head, may take {format_size(model_memory)}: more than --max-memory."]
    if resources.stream and not maker.disk.spools_peaks and (size := peak_spool_bytes([planned])):
        return [f"NVFP4 downloads the source twice, because the disk has no room for a layer of {format_size(size)}."]
    return []


def _model_memory(planned: PlannedConversion) -> int:
    """Return the bytes that calibrating or evaluating takes, or 0 if the model is not run."""
    return max((needs.memory for needs in planned.model_needs()), default=0)


def recover_shard(task: ShardTask, installed_path: Path) -> Receipt | None:
    """Return the receipt of a shard that an earlier run finished, if the file still matches its checksums.

    If that run had already moved the shard to `installed_path`, it is linked back into the staging folder.
    """
    with suppress(OSError, InputError):
        if receipt := receipt_for(task.key, task.receipt_path.read_bytes()):
            if not task.path.exists():
                os.link(installed_path, task.path)
            folder, shard = Folder(task.folder, listed=False), task.shard
            tensors = (tensor for placed in shard.contents for tensor in placed.tensors)
            checksums = {tensor.name: tensor_checksum(folder, tensor) for tensor in tensors}
            header = folder.read(shard.file, 0, len(shard.header)).tobytes()
            if (header, task.path.stat().st_size, checksums) == (shard.header, shard.nbytes, receipt.checksums):
                return receipt
    return None
