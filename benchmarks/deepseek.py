"""Measures V4.1's peak memory as a model grows, and the speed of FP8 and FP4 sources against bf16.

python benchmarks/deepseek.py [--folder DIR]

Every figure is of a whole hubquant process. It needs 10 GB of disk, and removes what it wrote.
"""

import argparse
import json
import shutil
import sys
import tempfile
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from measure import HUBQUANT, Run, run

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.real_headers import write_sparse
from support.tiny_deepseek_layouts import layout, stored_as, tiny_config

SIZES = {"hidden_size": 2048, "moe_intermediate_size": 1024, "engram_head_dim": 256}
PATTERN = 1 << 22  # Random values, which are repeated to fill a tensor.


def convert(source: Path, preset: str) -> Run:
    output = source.with_name("output")
    figures = run([HUBQUANT, "convert", source, "--preset", preset, "--method", "rtn", "-o", output])
    shutil.rmtree(output)
    return figures


def write_model(folder: Path, storage: str | None = None, **sizes: Any) -> int:
    """Write a V4.1 of random weights, and count them. `storage` replaces the release's FP8 and FP4."""
    config, table, weights = tiny_config("V4.1-Flash", **SIZES, **sizes), {}, 0
    for name, (usual, shape) in layout(config).items():
        table |= stored_as(config, name, storage if storage and usual.startswith("FP") else usual, shape)
        weights += prod(shape)
    write_sparse(folder, config, table)
    (folder / "tokenizer.json").write_text("{}")
    for shard in folder.glob("*.safetensors"):
        fill(shard)
    return weights


def fill(shard: Path) -> None:
    rng = np.random.default_rng(0)
    normal = rng.standard_normal(PATTERN, np.float32)
    patterns = {
        "F32": normal,
        "BF16": (0.02 * normal).astype(ml_dtypes.bfloat16),
        "F8_E4M3": (64 * normal).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn),
        "I8": rng.integers(256, size=PATTERN, dtype=np.uint8),
        "F8_E8M0": rng.integers(116, 121, size=PATTERN, dtype=np.uint8),
    }
    with shard.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
        for entry in (entry for name, entry in header.items() if name != "__metadata__"):
            (start, stop), pattern = entry["data_offsets"], patterns[entry["dtype"]].view(np.uint8)
            file.seek(data + start)
            for offset in range(start, stop, len(pattern)):
                file.write(pattern[: stop - offset].data)


def memory(source: Path) -> None:
    peaks: dict[str, list[int]] = {"2.5bpw": [], "lossless": []}
    sizes = []
    for growth in (1, 10):
        write_model(source, n_routed_experts=16 * growth, engram_num_embeddings=[800_000 * growth])
        sizes.append(sum(shard.stat().st_size for shard in source.glob("*.safetensors")))
        for preset, found in peaks.items():
            found.append(convert(source, preset).peak_bytes)
        shutil.rmtree(source)
    for preset, (small, large) in peaks.items():
        print(
            f"Peak memory, {preset}: {small / 1e6:.0f} MB for a source of {sizes[0] / 1e9:.2f} GB, "
            f"{large / 1e6:.0f} MB for {sizes[1] / 1e9:.2f} GB ({large / small - 1:+.0%})"
        )


def speed(source: Path) -> None:
    """At 3 bits nothing is repacked, so every source is decoded and rounded, and the outputs are equally large."""
    rates = {}
    for storage in ("BF16", "FP8", "FP4"):
        weights = write_model(source, storage, n_routed_experts=64, engram_layer_ids=[])
        rates[storage] = weights / min(convert(source, "3bit").seconds for _ in range(3))
        shutil.rmtree(source)
        print(
            f"{storage} to 3bit: {rates[storage] / 1e6:,.0f} million weights/s, "
            f"{rates[storage] / rates['BF16']:.2f} of bf16's ({weights / 1e9:.1f} billion weights, best of 3)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write; by default, the system's temporary folder")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        for measure in (memory, speed):
            measure(Path(folder, "source"))


if __name__ == "__main__":
    main()
