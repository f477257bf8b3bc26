"""Prints the kernels' speed in million weights a second, on one and two threads, beside mx.quantize on the CPU.

python benchmarks/kernel_speed.py [--instruction-set NAME]
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from hubquant_kernels import decode, pack_codes, search_affine, search_symmetric, unpack_codes
from hubquant_kernels.cpu import FASTEST, INSTRUCTION_SETS, CpuBackend
from hubquant_kernels.interface import BFLOAT16, FLOAT16, FLOAT32, GROUP_SIZES, WIDTHS, Grid

# Blocks of the size that a conversion uses, and enough of them that they come from memory rather than from a cache.
BLOCKS, ROWS, COLUMNS = 64, 256, 4096

Kernel = Callable[[Any], object]


def speed(kernel: Kernel, blocks: list[Any], threads: int = 1) -> float:
    """The best of five passes."""

    def work(first: int) -> None:
        for block in blocks[first::threads]:
            kernel(block)

    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            seconds.append(time.perf_counter() - start)
    return len(blocks) * ROWS * COLUMNS / min(seconds) / 1e6


def mlx_speed(block: np.ndarray, **options: Any) -> str:
    if not options or find_spec("mlx") is None:
        return "-"
    import mlx.core as mx

    array = mx.array(block.astype(FLOAT32)).astype(getattr(mx, block.dtype.name))
    mx.eval(array)
    return f"{speed(lambda weights: mx.eval(*mx.quantize(weights, stream=mx.cpu, **options)), [array] * 2):,.0f}"


def report(name: str, kernel: Kernel, block: np.ndarray, **mlx_options: Any) -> None:
    blocks = [block.copy() for _ in range(BLOCKS)]
    one, two = speed(kernel, blocks), speed(kernel, blocks, threads=2)
    print(f"{name:<36}{one:>10,.0f}{two:>11,.0f}{mlx_speed(block, **mlx_options):>13}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instruction-set", choices=INSTRUCTION_SETS, default=FASTEST)
    instruction_set = parser.parse_args().instruction_set
    backend = CpuBackend(instruction_set)
    weights = (0.02 * np.random.default_rng(0).standard_normal((ROWS, COLUMNS))).astype(BFLOAT16)
    affine = partial(backend.affine, bits=4, group_size=64, scale_dtype=BFLOAT16)

    print(f"{'million weights/s, ' + instruction_set:<36}{'1 thread':>10}{'2 threads':>11}{'mx.quantize':>13}")
    for bits in WIDTHS[Grid.AFFINE]:
        for size in GROUP_SIZES:
            scheme = {"bits": bits, "group_size": size}
            report(f"affine {bits}-bit, group {size}", partial(affine, **scheme), weights, **scheme)
    for dtype in (FLOAT16, FLOAT32):
        report(f"affine 4-bit, group 64, {dtype}", affine, weights.astype(dtype), bits=4, group_size=64)
    for bits in WIDTHS[Grid.SYMMETRIC]:
        report(f"symmetric {bits}-bit, group 128", partial(backend.symmetric, bits=bits, group_size=128), weights)
    importance = np.random.default_rng(1).lognormal(size=COLUMNS).astype(FLOAT32)
    search = {"importance": importance, "bits": 4, "instruction_set": instruction_set}
    searched_affine = partial(search_affine, group_size=64, scale_dtype=BFLOAT16, **search)
    report("search affine 4-bit, group 64", searched_affine, weights)
    report("search symmetric 4-bit, group 128", partial(search_symmetric, group_size=128, **search), weights)
    words = affine(weights, bits=3).words
    report("pack 3-bit codes", partial(pack_codes, bits=3), unpack_codes(words, 3))
    report("unpack 3-bit codes", partial(unpack_codes, bits=3), words)
    for bits, tile in ((4, 32), (8, 128)):
        report(f"mxfp{bits}", partial(backend.microscaled, bits=bits), weights, mode=f"mxfp{bits}")
        codes = backend.microscaled(weights, bits).words.view(np.uint8)
        scales = np.full((ROWS, COLUMNS // tile), 0.01, FLOAT32)
        read = partial(decode, bits=bits, scales=scales, tile_columns=tile, instruction_set=instruction_set)
        report(f"decode FP{bits}", read, codes)
        report(f"decode FP{bits}, then affine 4-bit", lambda block, read=read: affine(read(block)), codes)


if __name__ == "__main__":
    main()
