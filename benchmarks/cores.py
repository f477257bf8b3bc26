"""How plain rounding scales with cores, from and to memory. It needs Linux and a C compiler.

    python benchmarks/cores.py [THREADS ...]

Start-up is what a model with the same tokenizer and hardly any weights takes, and is subtracted from every figure.
The speed-up is of wall time, so it needs an idle machine. The serial share does not. It is the part of the processor
time in which a thread has the GIL, or the main thread works alone. Writes are shown apart: one thread at a time has
the file's lock, and the others usually queue their bytes and go on rounding.

Each round converts once with each thread count, so a slow minute on a shared machine affects all counts alike. Each
figure is the median over the rounds. The range of the speed-up shows how steady the machine was.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import hubquant
from synthetic import write_llama

CASES = {"MLX 4bit": {"preset": "4bit"}, "GGUF Q4_K_M": {"format": "gguf", "preset": "Q4_K_M"}}
LAYERS, HIDDEN, ROUNDS = 7, 4096, 9


def clocks() -> np.ndarray:
    """Return seconds: of wall time, of processor time, with the GIL, of this thread without the GIL, and in writes."""
    library = ctypes.CDLL(None)
    library.free_nanoseconds.restype = ctypes.c_long
    alone = library.free_nanoseconds()  # The call drops the GIL, which brings the counters up to date.
    gil, writes = (ctypes.c_long.in_dll(library, f"{lock}_nanoseconds").value for lock in ("gil", "write"))
    return np.array([time.perf_counter_ns(), time.process_time_ns(), gil, alone, writes]) / 1e9


def convert(source: Path, threads: int, options: dict) -> np.ndarray:
    os.environ["HUBQUANT_CACHE"] = tempfile.mkdtemp(dir=source.parent)  # So the source is hashed, as in a first run.
    output, before = source.parent / "output", clocks()
    hubquant.convert(source, output=output, method="rtn", threads=threads, **options)
    seconds = clocks() - before
    shutil.rmtree(output)
    return seconds


def main(thread_counts: list[int]) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        large, small = Path(name, "large"), Path(name, "small")
        size = write_llama(large, LAYERS, HIDDEN) - write_llama(small, 1, 256)
        print(f"{size / 1e9:.1f} GB of bf16, in {ROUNDS} rounds.")
        for title, options in CASES.items():
            start_up = np.median([convert(small, 1, options) for _ in range(ROUNDS)], axis=0)
            runs = [[convert(large, threads, options) for threads in thread_counts] for _ in range(ROUNDS)] - start_up
            speed_ups = runs[:, :1, 0] / runs[:, :, 0]
            print(f"\n{title}, without {start_up[0]:.2f} s of start-up")
            print("threads  seconds  speed-up    its range  processor  serial share = GIL + main thread  writes")
            for threads, medians, speed_up in zip(thread_counts, np.median(runs, axis=0), speed_ups.T, strict=True):
                wall, processor, gil, alone, writes = medians
                print(
                    f"{threads:7} {wall:8.2f} {np.median(speed_up):9.2f} {speed_up.min():6.2f}-{speed_up.max():<5.2f} "
                    f"{processor:10.2f} {(gil + alone) / processor:13.1%} {gil / processor:5.1%} "
                    f"{alone / processor:13.1%} {writes / processor:7.1%}"
                )


if __name__ == "__main__":
    if hasattr(ctypes.CDLL(None), "gil_nanoseconds"):
        main(sorted({1, *map(int, sys.argv[1:] or [2])}))
    else:
        with tempfile.TemporaryDirectory() as build:
            library, source = f"{build}/lock_times.so", Path(__file__).with_name("lock_times.c")
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
            sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | {"LD_PRELOAD": library}).returncode)
