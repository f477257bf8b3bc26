"""Makes the shards that are missing, here or on a cluster. Each is checked, and perhaps uploaded, once it is whole."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock

from hubquant.errors import InputError
from hubquant.progress import Progress
from hubquant.sources.folder import Folder
from hubquant.sources.source import Source
from hubquant.sources.store import stored_checksum
from hubquant.values.receipt import Receipt, Uploaded, receipt_for
from hubquant.verification.sampling import compare_with_source
from hubquant.writing.order import Order
from hubquant.writing.resources import Resources, open_backend, pick_threads
from hubquant.writing.shards import ShardWriter

REMOTE_WEIGHTS = 4  # Of each shard.


@dataclass(frozen=True)
class Workshop:
    """All that a machine needs to make shards. `held` is the memory that the model takes besides the threads."""

    source: Source
    resources: Resources
    kernel_device: str | None
    held: int
    room: int
    deadline: float | None = None

    @property
    def backend(self) -> str:
        return self.resources.backend

    @property
    def threads(self) -> int:
        return pick_threads(self.backend, self.resources.threads, self.resources.max_memory, self.held)

    def make(self, orders: Sequence[Order], progress: Progress, advance: Callable[[int], None]) -> dict[Order, Receipt]:
        receipts, uploading = {}, Lock()

        def finish(order: Order, checksums: dict[str, str], notes: list[str]) -> None:
            folder, jobs = Folder(order.folder, listed=False), order.shard.jobs
            compared = compare_with_source(folder, order.format, jobs, self.source, bool(order.codes), REMOTE_WEIGHTS)
            receipt = receipts[order] = Receipt(order.key, checksums, compared, notes=notes)
            order.receipt_path.write_bytes(receipt.to_bytes())
            with uploading:  # One after the other, so that the first frees its room soon.
                send(order, receipt, progress)

        backend = open_backend(self.backend, self.kernel_device)
        ShardWriter(self.source, backend, self.threads, self.room, self.deadline, finish, advance).write(orders)
        return receipts

    def make_on_cluster(
        self, orders: Sequence[Order], address: str, progress: Progress, advance: Callable[[int], None]
    ) -> dict[Order, Receipt]:
        from hubquant.cluster import spread

        receipts = {}
        for number, receipt in spread(address, self._make_elsewhere, enumerate(orders), progress):
            receipts[orders[number]] = receipt
            advance(sum(job.nbytes for job in orders[number].shard.jobs))
        return receipts

    def _make_elsewhere(self, numbered: tuple[int, Order]) -> tuple[int, Receipt]:
        number, order = numbered
        store = self.source.store
        for path in [store.path] * isinstance(store, Folder) + [order.folder] * (not order.repo):
            if not path.is_dir():
                raise InputError(
                    f"A machine of the cluster cannot see {path}. Put it on a disk that all share, or convert a Hub "
                    "model with --push."
                )
        with tempfile.TemporaryDirectory(prefix="hubquant-") as folder:
            order = replace(order, folder=Path(folder)) if order.repo else order
            return number, self.make([order], Progress(), lambda _: None)[order]


def send(order: Order, receipt: Receipt, progress: Progress) -> None:
    if order.repo:
        from hubquant.publishing.side_branch import upload_shard

        upload_shard(order.repo, order.path, receipt)
        order.path.unlink()
        order.receipt_path.unlink()
        progress.say(f"Uploaded {order.shard.file} for {order.repo}")


def on_the_hub(orders: Sequence[Order]) -> dict[Order, tuple[Receipt, Uploaded]]:
    found: dict[Order, tuple[Receipt, Uploaded]] = {}
    for repo in dict.fromkeys(order.repo for order in orders if order.repo):
        from hubquant.publishing.side_branch import uploaded_shards

        wanted = {order.shard.file: order for order in orders if order.repo == repo}
        shards = uploaded_shards(repo, {file: order.key for file, order in wanted.items()})
        found |= {wanted[file]: shard for file, shard in shards.items()}
    return found


def left_by_last_run(order: Order, installed: Path) -> Receipt | None:
    """The shard's receipt, if it still has its checksums. That run may have got as far as to install it."""
    with suppress(OSError, InputError):
        if receipt := receipt_for(order.key, order.receipt_path.read_bytes()):
            if not order.path.exists():
                os.link(installed, order.path)
            folder, shard = Folder(order.folder, listed=False), order.shard
            sums = {tensor.name: stored_checksum(folder, tensor) for job in shard.jobs for tensor in job.tensors}
            header = folder.read(shard.file, 0, len(shard.header)).tobytes()
            if (header, order.path.stat().st_size, sums) == (shard.header, shard.nbytes, receipt.checksums):
                return receipt
    return None
