"""Speed and memory of `hubquant convert`, beside `mlx_lm.convert` and beside plain I/O of the same bytes."""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import xxhash

from measure import GRANITE, HUBQUANT, SHARED, Run, download, run

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

ROUNDS = 3
PLAIN_IO = """
import os, sys
block = bytearray(1 << 21)
with open(sys.argv[1], "rb") as source:
    while source.readinto(block):
        pass
with open(sys.argv[2], "wb") as output:
    for _ in range(int(sys.argv[3]) >> 21):
        output.write(block)
    os.fsync(output.fileno())
"""
# mlx-lm's own rule gives a third of Granite 8 bits. This makes it pack what `--preset 4bit` packs.
SAME_WIDTHS = """
import sys, mlx_lm
routers = lambda path, *_: {"bits": 8, "group_size": 64} if "router" in path else True
mlx_lm.convert(sys.argv[1], sys.argv[2], quantize=True, quant_predicate=routers)
"""


def digests(folder: Path) -> dict[str, str]:
    tensors = mx.load(str(folder / "model.safetensors"))
    return {name: xxhash.xxh3_64_hexdigest(np.array(array.view(mx.uint8))) for name, array in tensors.items()}


def granite(scratch: Path) -> None:
    source, output = download(GRANITE), scratch / "output"
    run([HUBQUANT, "convert", source, "-o", output])  # Warms the page cache, for all alike.
    size = (output / "model.safetensors").stat().st_size
    commands = {
        "hubquant convert": [HUBQUANT, "convert", source, "-o", output],
        "mlx_lm.convert": [HUBQUANT.with_name("mlx_lm.convert"), "--hf-path", source, "--mlx-path", output, "-q"],
        "mlx_lm.convert, same widths": [sys.executable, "-c", SAME_WIDTHS, source, output],
        "plain I/O with fsync": [sys.executable, "-c", PLAIN_IO, source / "model.safetensors", output, size],
    }
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    ours_bytes = digests(output)
    for _ in range(ROUNDS):
        for name, command in commands.items():
            shutil.rmtree(output) if output.is_dir() else output.unlink()
            runs[name].append(run(command))
            if name.endswith("same widths"):
                assert digests(output) == ours_bytes, "mlx-lm's tensors are not ours"
    ours = statistics.median(each.seconds for each in runs["hubquant convert"])
    print(f"Granite at 4 bits, median of {ROUNDS}. With the same widths, every tensor is identical.")
    for name, results in runs.items():
        times = sorted(each.seconds for each in results)
        median = Run(statistics.median(times), max(each.peak_bytes for each in results))
        print(f"  {name:28} {median}  ({times[0]:.2f} to {times[-1]:.2f} s; {median.seconds / ours:.1f} x ours)")
    output.unlink()


def one_real_layer(scratch: Path) -> None:
    """The first layer of the 122B model at its real size, with its embedding and head, and random weights."""
    from support.real_headers import tensor_table, write_sparse

    config = json.loads((SHARED / "models/Qwen3.5-122B-A10B/config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    table = {
        name: entry
        for name, entry in tensor_table("Qwen3.5-122B-A10B").items()
        if not name.startswith("mtp.") and (".layers." not in name or ".layers.0." in name)
    }
    source = scratch / "layer"
    write_sparse(source, config, table)
    noise = (np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype(np.float32).view(np.uint32) >> 16).astype("<u2")
    for shard in source.glob("*.safetensors"):
        with shard.open("r+b") as file:
            start = file.seek(8 + int.from_bytes(file.read(8), "little"))
            for offset in range(start, size := shard.stat().st_size, noise.nbytes):
                file.write(noise.data.cast("B")[: size - offset])
    total = sum(shard.stat().st_size for shard in source.glob("*.safetensors"))
    for format in ("mlx", "auto-round"):
        result = run([HUBQUANT, "convert", source, "-o", scratch / format, "--preset", "2.5bpw", "--format", format])
        print(f"One layer of Qwen3.5-122B-A10B ({total / 1e9:.1f} GB) to {format}: {result}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        granite(Path(folder))
        if SHARED.is_dir():
            one_real_layer(Path(folder))
        else:
            print(f"Skipped the 122B layer: its tensor table is in {SHARED}, which is absent.")
