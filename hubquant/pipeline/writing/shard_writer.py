"""Writes shards with many threads.

Workers take blocks in the source's order and put them into the shards' files. One more thread for each shard waits
until the file is full, reads the file back to check it, and then calls `finish`.
"""

import mmap
import os
import time
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from threading import Event, Lock

import numpy as np
import xxhash

from hubquant import threads
from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.folder import write_range
from hubquant.checkpoints.read_ahead import read_ahead
from hubquant.checkpoints.source import Source
from hubquant.errors import Paused, VerificationError
from hubquant.model.tensors import Tensor
from hubquant.pipeline.writing.row_blocks import RowBlock, SharedRows, cut_into_blocks, encode_block, pieces_read_by
from hubquant.pipeline.writing.tasks import ShardTask, Turn, in_reading_order, in_source_order
from hubquant.records.checksum import start_checksum
from hubquant_kernels import Backend, Packed
from hubquant_kernels.files import suits_mapping, write_mapped

TIME_IS_UP = "The time is up. The next run goes on from the shards that are finished."
_FLUSH_SECONDS = 0.1
_CHUNK = 1 << 21  # The most bytes that are written and hashed at once.
_READ_BACK_PER_THREAD = 1 << 24  # Fewer bytes are not worth a thread.
_LARGEST_KEPT_BUFFER = 31 << 20
_QUEUED_BYTES = 1 << 23  # How much may wait for a busy file. A large block at 4 bits takes about half of this.
_THREADS_FOR_MAPPING = 3  # With fewer threads, the file's lock is not what limits the speed.


class ShardFile:
    """One shard on disk. Any thread may fill any part of it.

    Linux lets only one thread at a time write to a file, and the other threads spin while they wait. So a thread that
    finds the file busy leaves its bytes in a queue for the writing thread, and goes back to rounding. If the queue is
    full, the thread writes through a mapping, which takes more processor time but no lock.
    """

    def __init__(self, task: ShardTask, threads: int) -> None:
        self.task, self._threads = task, threads
        self.notes: list[str] = []  # Warnings about its weights.
        self.released = Event()  # Set once nothing will read the file any more, so that it may leave the disk.
        self._file = task.path.open("w+b", buffering=0)
        self._lock, self._full, self._missing_bytes = Lock(), Event(), task.shard.nbytes
        self._writes = array("Q")  # The offset, length and hash of each write.
        self._queue, self._queued_bytes, self._writing = deque[tuple[int, memoryview]](), 0, Lock()
        self._mapping: mmap.mmap | None = None
        if threads >= _THREADS_FOR_MAPPING and suits_mapping(self._file.fileno()):
            with suppress(OSError):  # The address space may be limited.
                self._file.truncate(task.shard.nbytes)
                self._mapping = mmap.mmap(self._file.fileno(), task.shard.nbytes)
        self._assemble = task.format.assembler()
        self._write(0, np.frombuffer(task.shard.header, np.uint8))
        for offset, length in task.shard.gaps:
            self._write(offset, np.zeros(length, np.uint8))

    def put(self, placed: PlacedWeight, start: int, rows: Packed | np.ndarray) -> int:
        """Write a weight's rows from `start` on. Return how many bytes that adds to the file.

        The caller must not change `rows` afterwards, because another thread may still have to write them.
        """
        if isinstance(rows, Packed):
            writes = self._assemble(placed, start, rows)
        else:
            writes = self.task.format.float_writes(placed, start, rows)
        for tensor, first, values in writes:
            self._write(tensor.span(first, first)[0], values)
        return sum(values.nbytes for _, _, values in writes)

    def close(self, stopped: Event) -> dict[str, str] | None:
        """Wait until the file is full, and return its tensors' checksums. Return None if the run stops first."""
        while not self._full.wait(_FLUSH_SECONDS):
            if stopped.is_set():
                return None
            os.fsync(self._file.fileno())  # Flushing now lets the disk work while the kernels do.
        with self._file:
            self._mapping = None
            flushed = threads.start(partial(os.fsync, self._file.fileno()))
            try:
                return self._read_back()
            finally:
                flushed.result()

    def _write(self, offset: int, values: np.ndarray) -> None:
        data = values.reshape(-1).view(np.uint8).data
        for start in range(0, len(data), _CHUNK):
            chunk = data[start : start + _CHUNK]
            if self._enqueue(offset + start, chunk):
                self._empty_queue()
            else:
                self._store(offset + start, chunk, self._mapping)

    def _enqueue(self, offset: int, data: memoryview) -> bool:
        """Add a write to the queue. Return False if the queue is full."""
        with self._lock:
            if has_room := self._queued_bytes + len(data) <= _QUEUED_BYTES:
                self._queue.append((offset, data))
                self._queued_bytes += len(data)
        return has_room

    def _empty_queue(self) -> None:
        """Make all queued writes, unless another thread is already doing so."""
        # The outer loop takes the writes that were queued just before this thread released the lock.
        while self._queue and self._writing.acquire(blocking=False):
            try:
                while self._queue:
                    offset, data = self._queue.popleft()
                    self._store(offset, data, None)
                    with self._lock:
                        self._queued_bytes -= len(data)
            finally:
                self._writing.release()

    def _store(self, offset: int, data: memoryview, mapping: mmap.mmap | None) -> None:
        entry = (offset, len(data), xxhash.xxh3_64_intdigest(data))
        if not (mapping and write_mapped(mapping, offset, data)):
            write_range(self._file.fileno(), offset, data)  # If the disk is full, this raises the right error.
        with self._lock:
            self._writes.extend(entry)
            self._missing_bytes -= len(data)
            if self._missing_bytes <= 0:
                self._full.set()

    def _read_back(self) -> dict[str, str]:
        """Check that the writes tile the file and that it holds their bytes. Return the tensors' checksums."""
        writes = np.frombuffer(self._writes, np.uint64).reshape(-1, 3)
        writes = writes[writes[:, 0].argsort()]
        ends = np.concatenate([np.zeros(1, np.uint64), writes[:-1, 0] + writes[:-1, 1]])
        if (misplaced := writes[:, 0] != ends).any():
            raise self._damaged(ends[misplaced.argmax()])
        tensor_at = {tensor.offset: tensor for placed in self.task.shard.contents for tensor in placed.tensors}
        starts = np.array(sorted({0, *tensor_at, *dict(self.task.shard.gaps)}), np.uint64)
        parts = [writes[first:last] for first, last in pairwise([*writes[:, 0].searchsorted(starts), len(writes)])]
        # The threads share this iterator. The largest tensors go first, so that all threads end together.
        waiting, checksums = iter(sorted(zip(starts.tolist(), parts, strict=True), key=lambda each: -len(each[1]))), {}

        def check_parts() -> None:
            buffer = np.empty(_CHUNK, np.uint8).data
            for start, part in waiting:
                checksums[start] = self._check(part, tensor_at.get(start), buffer)

        count = min(self._threads, 1 + self.task.shard.nbytes // _READ_BACK_PER_THREAD)
        checks = [threads.start(check_parts) for _ in range(count)]
        wait(checks)
        for check in checks:
            check.result()
        return {tensor.name: checksums[offset] for offset, tensor in tensor_at.items()}

    def _check(self, writes: np.ndarray, tensor: Tensor | None, buffer: memoryview) -> str:
        """Check the writes of one tensor, or of the header or a gap. Return their checksum."""
        checksum = start_checksum(tensor) if tensor else xxhash.xxh3_64()
        for offset, length, expected in writes.tolist():
            data = buffer[: os.preadv(self._file.fileno(), [buffer[:length]], offset)]
            if xxhash.xxh3_64_intdigest(data) != expected:
                raise self._damaged(offset)
            checksum.update(data)
        return checksum.hexdigest()

    def _damaged(self, offset: int) -> VerificationError:
        return VerificationError(f"{self.task.path} does not hold what was written at byte {offset:,}. Check the disk.")


# Each item has the blocks of the same source rows, each with its file, and the source that has buffered those rows.
Work = Iterator[tuple[list[tuple[RowBlock, ShardFile]], Source]]
Admit = Callable[[Sequence[ShardTask]], None]  # Called before each block, with the shards that the block would open.


@dataclass(frozen=True)
class ShardWriter:
    """Writes one list of shards, and calls `finish` with each whole shard, its checksums and its warnings.

    `write` takes all shards in one go. A caller that runs the model between the layers uses `in_steps` instead.
    """

    source: Source
    backend: Backend
    threads: int
    finish: Callable[[ShardTask, dict[str, str], list[str]], None]
    has_large_blocks: bool = False
    _files: dict[ShardTask, ShardFile] = field(default_factory=dict)
    _closing: dict[ShardTask, Future[None]] = field(default_factory=dict)  # Each shard's closing thread.
    _on_disk: set[ShardTask] = field(default_factory=set)  # The released shards that may not be finished yet.
    _failures: list[BaseException] = field(default_factory=list)
    _stopped: Event = field(default_factory=Event)
    _finished_one: Event = field(default_factory=Event)

    def write(
        self,
        tasks: Sequence[ShardTask],
        room: int,
        deadline: float | None,
        advance: Callable[[int], None],
        spooling: Callable[[Source, Iterable[Turn]], Generator[tuple[Source, Turn], None, None]] | None = None,
    ) -> None:
        """Write all shards, and raise the first failure of any thread.

        A shard counts against the `room` on the disk until `finish` returns. After the `deadline` the writer stops, but
        not before one shard is finished, so that every run gets further. For `spooling`, see `peak_spool.py`.
        """

        def admit(new_tasks: Sequence[ShardTask]) -> None:
            if new_tasks:
                self._wait_for_room(room - sum(task.shard.nbytes for task in new_tasks))
            if deadline and time.time() > deadline and self._finished_one.is_set():
                raise Paused(TIME_IS_UP)

        if self.has_large_blocks:
            # glibc keeps twice the largest buffer that was ever freed, up to this size. Otherwise it would return
            # each block's pages to the system, with the GIL held, and fault them in again for the next block.
            np.empty(_LARGEST_KEPT_BUFFER, np.uint8)
        turns = in_reading_order(self.source, tasks, room)
        with self.in_steps():
            if not spooling:
                return self._write_turns(turns, admit, advance)
            with closing(spooling(self.source, turns)) as parts:
                for source, turn in parts:
                    replace(self, source=source)._write_turns([turn], admit, advance)

    @contextmanager
    def in_steps(self) -> Iterator[None]:
        """Enclose calls of `write_step` and `release`. At the end, wait until the released shards are finished."""
        try:
            try:
                yield
            except Exception:
                self._stopped.set()
                self._wait_for_room(0)  # Wait even after a failure, so that whole shards can be resumed.
                raise
            self.wait_for_released(0)
        finally:
            self._stopped.set()
            wait(list(self._closing.values()), timeout=1)  # After Ctrl-C, this allows cleanup but no long upload.

    def write_step(self, contents: Sequence[tuple[ShardTask, PlacedWeight]]) -> None:
        """Write these weights into their shards. A whole shard stays on the disk until it is released."""
        self._write_turns([in_source_order(self.source, contents)], None, lambda _: None)

    def release(self, tasks: Iterable[ShardTask]) -> None:
        """Let these shards be finished in the background, once they are whole."""
        for task in tasks:
            self._files[task].released.set()
            self._on_disk.add(task)

    def wait_for_released(self, room: int) -> None:
        """Wait until the released shards that are not finished take at most `room` bytes. Raise any failure."""
        self._wait_for_room(room)
        if self._failures:
            raise self._failures[0]

    def _write_turns(self, turns: Iterable[Turn], admit: Admit | None, advance: Callable[[int], None]) -> None:
        work = partial(self._work, self._blocks_in_order(turns, admit), Lock(), Lock(), advance)
        for worker in [self._start(work) for _ in range(self.threads)]:
            threads.result(worker)
        if self._failures:
            raise self._failures[0]

    def _blocks_in_order(self, turns: Iterable[Turn], admit: Admit | None) -> Work:
        """Yield the work in reading order, and open each shard's file when its first block is due.

        With `admit`, which may wait for room on the disk, each shard is released as soon as it is opened.
        """
        all_blocks = cut_into_blocks(turns, self.source, self.has_large_blocks)
        for blocks, source in read_ahead(self.source, all_blocks, pieces_read_by):
            new_tasks = list(dict.fromkeys(block.task for block in blocks if block.task not in self._files))
            if admit:
                admit(new_tasks)
            if self._stopped.is_set():
                return
            for task in new_tasks:
                self._files[task] = ShardFile(task, self.threads)
                self._closing[task] = self._start(partial(self._close, self._files[task]))
            self.release(new_tasks if admit else ())
            yield [(block, self._files[block.task]) for block in blocks], source

    def _wait_for_room(self, room: int) -> None:
        while True:
            self._on_disk.difference_update([task for task in self._on_disk if self._closing[task].done()])
            if sum(task.shard.nbytes for task in self._on_disk) <= max(room, 0):
                return
            # The timeout lets this thread notice a Ctrl-C that the system has delivered to another thread.
            wait([self._closing[task] for task in self._on_disk], _FLUSH_SECONDS, FIRST_COMPLETED)

    def _work(self, work: Work, work_lock: Lock, progress_lock: Lock, advance: Callable[[int], None]) -> None:
        """Take and write blocks until none is left."""
        while True:
            with work_lock:
                if not (item := next(work, None)):
                    return
            written = self._write_blocks(*item)
            del item  # Otherwise this thread would hold a batch of the source while it waits for the next.
            with progress_lock:
                advance(written)

    def _write_blocks(self, blocks: Sequence[tuple[RowBlock, ShardFile]], source: Source) -> int:
        """Encode the blocks and put them into their files. Return how many bytes were written."""
        read = SharedRows(source) if len(blocks) > 1 else source.weight_rows
        return sum(
            file.put(block.placed, block.start, encode_block(block, source, read, self.backend, file.notes.append))
            for block, file in blocks
        )

    def _close(self, file: ShardFile) -> None:
        """Wait for a shard and finish it. Delete the file if it ends without a receipt."""
        try:
            checksums = file.close(self._stopped)
            while not (file.released.wait(_FLUSH_SECONDS) or self._stopped.is_set()):
                pass
            if checksums and file.released.is_set():
                self.finish(file.task, checksums, sorted(set(file.notes)))
                self._finished_one.set()
        finally:
            if not file.task.receipt_path.exists():
                file.task.path.unlink(missing_ok=True)

    def _start(self, action: Callable[[], None]) -> Future[None]:
        """Run the action in a thread. A failure is recorded, and stops all other threads."""

        def guarded() -> None:
            try:
                action()
            except BaseException as error:
                self._failures.append(error)
                self._stopped.set()

        return threads.start(guarded)
