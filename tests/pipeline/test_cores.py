"""What lets plain rounding use many cores changes no byte, hides no fault, and stays within a container's limits."""

import errno
import json
import mmap
import os
import re
from pathlib import Path
from threading import Event, get_ident

import numpy as np
import pytest
import xxhash

import hubquant
from hubquant.checkpoints.folder import FileHasher, Folder
from hubquant.pipeline.writing import resources, shard_writer
from hubquant.pipeline.writing.resources import Resources, large_blocks_memory, model_threads, pick_threads
from hubquant_kernels.cpu import INSTRUCTION_SETS
from hubquant_kernels.files import HASHED_CHUNK, suits_mapping, sum_of_hashes, write_mapped
from support.outputs import weight_files
from support.patches import set_block_size

NOISE = np.random.default_rng(0).integers(0, 256, 40 * HASHED_CHUNK + 77, np.uint8)


def hashes_by_xxhash(data, first=0):
    starts = range(0, len(data), HASHED_CHUNK)
    return sum(xxhash.xxh3_64_intdigest(data[at : at + HASHED_CHUNK], first + n) for n, at in enumerate(starts))


@pytest.fixture
def _needs_mapping():
    with Path("probe").open("wb") as file:
        if not suits_mapping(file.fileno()):
            pytest.skip("files are never mapped on this file system")


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("first", [0, 1, 2**40 + 3])
def test_the_kernel_hashes_as_xxhash_does(instruction_set, first):
    data = NOISE[3 : 3 + 5 * HASHED_CHUNK].data
    assert sum_of_hashes(data, first, instruction_set=instruction_set) == hashes_by_xxhash(data, first) % 2**64
    with pytest.raises(ValueError, match="whole chunks"):
        sum_of_hashes(data[1:], first, instruction_set=instruction_set)


def test_long_reads_leave_nothing_of_a_file_to_hash_afterwards():
    Path("file").write_bytes(NOISE)
    folder, step = Folder(Path()), 10 * HASHED_CHUNK + 5
    folder.start_hashing("file")
    for start in reversed(range(0, len(NOISE), step)):
        assert np.array_equal(folder.read("file", start, min(step, len(NOISE) - start)), NOISE[start : start + step])
    assert folder.start_hashing("file") == 0
    assert folder.content_hash("file") == f"{(len(NOISE) + hashes_by_xxhash(NOISE.data)) % 2**64:016x}"


def test_a_chunk_that_two_threads_hash_counts_once(monkeypatch):
    hasher = FileHasher(len(NOISE))

    def overtaken(data, first):
        monkeypatch.undo()
        hasher.add(HASHED_CHUNK, NOISE[HASHED_CHUNK : 3 * HASHED_CHUNK])
        return sum_of_hashes(data, first)

    monkeypatch.setattr("hubquant.checkpoints.folder.sum_of_hashes", overtaken)
    hasher.add(0, NOISE)
    assert hasher.finish(None) == f"{(len(NOISE) + hashes_by_xxhash(NOISE.data)) % 2**64:016x}"


@pytest.mark.usefixtures("_needs_mapping")
@pytest.mark.parametrize("options", [{"format": "mlx"}, {"format": "gguf", "preset": "Q4_0"}], ids=str)
def test_mapped_writes_and_a_shared_read_back_give_the_same_files(tiny, monkeypatch, options):
    source, written = tiny(), []
    hubquant.convert(source, output="one", threads=1, max_memory="200MB", **options)
    set_block_size(monkeypatch, 1000)
    monkeypatch.setattr(shard_writer, "_QUEUED_BYTES", 0)
    monkeypatch.setattr(shard_writer, "_READ_BACK_PER_THREAD", 1000)
    monkeypatch.setattr(shard_writer, "write_mapped", lambda *given: not written.append(write_mapped(*given)))
    hubquant.convert(source, output="many", threads=5, **options)
    assert set(written) == {True}
    assert weight_files("many") == weight_files("one")
    hubquant.verify("many", source=source)


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_a_thread_that_finds_the_file_busy_leaves_its_write_to_the_busy_thread(tiny, monkeypatch, is_disk_full):
    source, writers, other_has_gone_on = tiny(), [], Event()
    hubquant.convert(source, output="usual", threads=1)
    put, write_range = shard_writer.ShardFile.put, shard_writer.write_range

    def put_and_go_on(*arguments):
        written = put(*arguments)
        other_has_gone_on.set()
        return written

    def write_slowly(descriptor, offset, data):
        if offset:  # The header is written before any thread has a block.
            writers.append(get_ident())
            assert other_has_gone_on.wait(30)
            if is_disk_full and len(writers) == 2:
                raise OSError(errno.ENOSPC, "No space left on device")
        write_range(descriptor, offset, data)

    monkeypatch.setattr(shard_writer.ShardFile, "put", put_and_go_on)
    monkeypatch.setattr(shard_writer, "write_range", write_slowly)
    if is_disk_full:
        with pytest.raises(OSError, match="No space"):
            hubquant.convert(source, output="queued", threads=2)
    else:
        assert weight_files(hubquant.convert(source, output="queued", threads=2).output) == weight_files("usual")
    assert writers[0] == writers[1]


@pytest.mark.usefixtures("_needs_mapping")
def test_a_page_that_the_disk_cannot_give_is_a_failed_write_and_no_signal():
    with Path("file").open("w+b") as file:
        file.truncate(1 << 20)
        mapping = mmap.mmap(file.fileno(), 1 << 20)
        assert write_mapped(mapping, 5, NOISE[:100_000].data)
        assert os.pread(file.fileno(), 100_000, 5) == NOISE[:100_000].tobytes()
        file.truncate(0)  # Touching the mapping now raises SIGBUS, as it does on a full disk.
        assert not write_mapped(mapping, 5, NOISE[:100_000].data)
        with pytest.raises(ValueError, match="outside"):
            write_mapped(mapping, (1 << 20) - 1, NOISE[:2].data)


@pytest.mark.usefixtures("_needs_mapping")
def test_no_page_of_a_mapped_file_stays_in_the_process():
    with Path("file").open("w+b") as file:
        file.write(bytes(1 << 24))  # One long write gives the file large folios, if the file system has them.
        with mmap.mmap(file.fileno(), 1 << 24) as mapping:
            for offset in range(12345, 1 << 24, 1 << 20):
                assert write_mapped(mapping, offset, NOISE[:10_000].data)
            about_file = Path("/proc/self/smaps").read_text().partition(str(Path("file").resolve()))[2]
            assert re.search(r"Rss: +(\d+)", about_file)[1] == "0"


@pytest.mark.usefixtures("_needs_mapping")
def test_a_failed_mapped_write_is_made_again_in_the_usual_way(tiny, monkeypatch):
    source, failed = tiny(), []
    hubquant.convert(source, output="usual")
    monkeypatch.setattr(shard_writer, "_QUEUED_BYTES", 0)
    monkeypatch.setattr(shard_writer, "write_mapped", lambda *given: failed.append(given[1]))
    assert weight_files(hubquant.convert(source, output="again", threads=3).output) == weight_files("usual")
    assert failed


@pytest.mark.parametrize(
    ("cpu_max", "memory_max", "threads", "for_the_model", "has_large_blocks"),
    [
        ("max 100000", "max", 64, 8, True),
        ("250000 100000", "max", 3, 3, True),
        ("max 100000", str(10**9), 12, 8, False),
    ],
)
def test_every_core_is_used_that_a_container_allows(
    monkeypatch, cpu_max, memory_max, threads, for_the_model, has_large_blocks
):
    Path("cpu.max").write_text(cpu_max)
    Path("memory.max").write_text(memory_max)
    monkeypatch.setattr(resources, "_CGROUP", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1 << 24, "SC_PAGE_SIZE": 4096}.get)
    assert (pick_threads("cpu", None, None, 0), model_threads(None), model_threads(20)) == (threads, for_the_model, 20)
    assert bool(large_blocks_memory(Resources("cpu"), 0)) == has_large_blocks
    assert not large_blocks_memory(Resources("cpu", max_memory="500MB"), 0)


@pytest.mark.parametrize("device", ["cuda", "gpu"])
def test_a_device_leaves_plain_rounding_to_the_c_kernels(tiny, device):
    output = hubquant.convert(tiny(), device=device).output
    assert json.loads((output / "hubquant.json").read_text())["settings"]["backend"] == "cpu"
