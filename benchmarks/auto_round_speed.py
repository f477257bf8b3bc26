"""Times `hubquant convert --format auto-round` beside AutoRound's own plain rounding, as whole processes, on Granite.

python benchmarks/auto_round_speed.py [--no-compile]

Both write 4 bits in groups of 128, and must pack the same modules. AutoRound runs in its model-free mode (iters=0,
disable_opt_rtn), which goes from file to file without a scale search or a model in memory. That mode skips
a third of the release's fused experts, so it gets a copy in which they are already split. Making it is not timed.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors import safe_open

from measure import GRANITE, HUBQUANT, download, run

LEAST_RATIO, MOST_BYTES = 3, 512 * 10**6
# A file, because the model-free mode starts workers that import it.
PEER = """
import sys
if __name__ == "__main__":
    from auto_round import AutoRound
    rounding = {"scheme": "W4A16", "iters": 0, "disable_opt_rtn": True, "model_free": True, "ignore_layers": "router"}
    AutoRound(sys.argv[1], device_map="cpu", **rounding).quantize_and_save(sys.argv[2], format="auto_round")
"""
FUSED = {"input_linear.weight": ("gate_proj", "up_proj"), "output_linear.weight": ("down_proj",)}


def split_experts(source: Path, copy: Path) -> Path:
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for ending, projections in FUSED.items():
        for name in [name for name in tensors if name.endswith(ending)]:
            for number, expert in enumerate(tensors.pop(name)):
                for projection, matrix in zip(projections, expert.chunk(len(projections)), strict=True):
                    tensors[name.replace(ending, f"experts.{number}.{projection}.weight")] = matrix.clone()
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def packed_modules(folder: Path) -> set[tuple]:
    """The shapes of codes and scales, which also tell each module's width and group size."""
    shapes = set()
    for file in folder.rglob("*.safetensors"):
        with safe_open(file, "numpy") as shard:
            names = [name for name in shard.keys() if name.endswith((".qweight", ".scales"))]  # noqa: SIM118
            shapes |= {(name, *shard.get_slice(name).get_shape()) for name in names}
    return shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-compile", action="store_true", help="turn off torch.compile, which AutoRound uses")
    if parser.parse_args().no_compile:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    release = download(GRANITE)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        (work / "peer.py").write_text(PEER)
        split = split_experts(release, work / "split")  # This leaves both sources in the page cache.
        os.sync()
        ours = run([HUBQUANT, "convert", release, "--format", "auto-round", "--backend", "cpu", "-o", work / "ours"])
        theirs = run([sys.executable, work / "peer.py", split, work / "theirs"])
        modules = packed_modules(work / "ours")
        differing = sorted(modules ^ packed_modules(work / "theirs"))
        assert modules and not differing, f"They packed different modules: {differing[:3]}"

    ratio = theirs.seconds / ours.seconds
    print(f"hubquant: {ours}")
    print(f"AutoRound, model-free: {theirs} in its largest process")
    print(f"Both packed the same {len(modules) // 2} modules. hubquant is {ratio:.1f} times as fast.")
    if ratio < LEAST_RATIO or ours.peak_bytes > MOST_BYTES:
        raise SystemExit(f"The target is {LEAST_RATIO} times as fast, in at most {MOST_BYTES // 10**6} MB.")


if __name__ == "__main__":
    main()
