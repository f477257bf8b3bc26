"""hubquant's speed and memory, beside each peer's and beside plain I/O of the same bytes. Prints one table.

python benchmarks/speed.py [start] [granite] [auto_round] [dense] [derived] [scale] [real_layer] [gptq] [autoround]
                           [--calibration FILE] [--evaluation FILE]

All parts together take about 15 minutes on two cores. Only gptq and autoround read the texts.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import peers
from command_line import Texts, read_arguments
from measure import GRANITE, HUBQUANT, SMOLLM2, Run, download, run
from synthetic import write_llama, write_random

OUTPUT = Path("output")
PLAIN_IO = """
import os, sys
block = bytearray(1 << 21)
for name in sys.argv[2:]:
    with open(name, "rb") as source:
        while source.readinto(block):
            pass
os.mkdir("output")
with open("output/bytes", "wb") as output:
    for _ in range(int(sys.argv[1]) >> 21):
        output.write(block)
    os.fsync(output.fileno())
"""
Commands = dict[str, list[object]]


def ours(source: Path, *flags: object) -> list[object]:
    """Round plainly, unless the flags name a method. `default_method.py` measures the default."""
    return [HUBQUANT, "convert", source, "-o", OUTPUT, *(() if "--method" in flags else ("--method", "rtn")), *flags]


def plain_io(source: Path) -> list[object]:
    run(ours(source))
    size = sum(file.stat().st_size for file in OUTPUT.glob("*.safetensors"))
    return [sys.executable, "-c", PLAIN_IO, size, *source.glob("*.safetensors")]


def race(
    title: str, source: Path | None, commands: Commands, rounds: int = 3, look: Callable[[str], None] | None = None
) -> None:
    """Interleaved, each from a source in the page cache and a disk at rest. `look` sees each output."""
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            shutil.rmtree(OUTPUT, ignore_errors=True)
            os.sync()
            warm(source)
            runs[name].append(run(command))
            if look:
                look(name)
    shutil.rmtree(OUTPUT, ignore_errors=True)
    medians = {name: statistics.median(each.seconds for each in results) for name, results in runs.items()}
    for number, (name, results) in enumerate(runs.items()):
        ratio = f"{medians[name] / next(iter(medians.values())):.2f} ×" if number else ""
        memory, spread = max(each.peak_bytes for each in results) / 1e6, sorted(each.seconds for each in results)
        print(f"{name}: {spread[0]:.2f} to {spread[-1]:.2f} s", file=sys.stderr)
        task = "" if number else title
        print(f"| {task} | {name} | {medians[name]:.2f} s | {memory:,.0f} MB | {ratio} |", flush=True)


def warm(source: Path | None) -> None:
    block = bytearray(1 << 21)
    for path in source.glob("*.safetensors") if source else ():
        with path.open("rb") as file:
            while file.readinto(block):
                pass


def start() -> None:
    from support.real_headers import real_checkpoint

    race("Start", None, {"`hubquant --help`": [HUBQUANT, "--help"]}, rounds=7)
    for model in ("Qwen3.5-122B-A10B", "DeepSeek-V4.1-Flash"):
        (real_checkpoint(Path(model), model) / "tokenizer.json").write_text("{}")
        plan = [HUBQUANT, "plan", model, "--preset", "2.5bpw"]
        formats = {"`plan --format auto-round`": [*plan, "--format", "auto-round"]} if "Qwen" in model else {}
        race(f"{model}'s headers", None, {"`plan --preset 2.5bpw`": plan, **formats}, rounds=5)


def granite() -> None:
    source, digests = download(GRANITE), {}
    commands = {
        "`hubquant convert`": ours(source),
        "`mlx_lm.convert`": [HUBQUANT.with_name("mlx_lm.convert"), "--hf-path", source, "--mlx-path", OUTPUT, "-q"],
        "`mlx_lm.convert` with our widths": [sys.executable, "-c", peers.MLX_LM_WITH_OUR_WIDTHS, source, OUTPUT],
        "Plain I/O": plain_io(source),
    }

    def look(name: str) -> None:
        if "hubquant" in name or "our widths" in name:
            digests[name] = peers.tensor_digests(OUTPUT)

    race("Granite, 4 bits", source, commands, look=look)
    one, other = digests.values()
    assert one == other, "mlx-lm's tensors are not ours"


def auto_round() -> None:
    source, packed = download(GRANITE), []
    Path("peer.py").write_text(peers.AUTO_ROUND_MODEL_FREE)
    split = peers.split_experts(source, Path("split"))
    commands = {
        "`hubquant convert`": ours(source, "--format", "auto-round"),
        "AutoRound, model-free": ["env", "TORCHDYNAMO_DISABLE=1", sys.executable, "peer.py", split, OUTPUT],
    }
    race("Granite, `auto-round` format", source, commands, 1, lambda _: packed.append(peers.packed_modules(OUTPUT)))
    assert packed[0], "they packed different modules"
    assert packed[0] == packed[1], "they packed different modules"


def dense() -> None:
    size = write_llama(source := Path("dense"), layers=23)
    commands = {f"`--format {name}`": ours(source, "--format", name) for name in ("mlx", "gptq", "auto-round")}
    race(f"Dense, {size / 1e9:.1f} GB", source, commands | {"Plain I/O": plain_io(source)}, rounds=5)


def derived() -> None:
    """The same tensors as a Llama, and as ERNIE 4.5, which no plugin describes."""
    size = write_llama(source := Path("dense"), layers=36)
    shutil.copytree(source, other := Path("derived"), copy_function=os.link)
    config = json.loads((source / "config.json").read_text()) | {"model_type": "ernie4_5", "head_dim": 64}
    (other / "config.json").unlink()
    (other / "config.json").write_text(json.dumps(config | {"architectures": ["Ernie4_5ForCausalLM"]}))
    os.environ["HUBQUANT_CACHE"] = str(Path("cache").absolute())
    race("Deriving and checking", None, {"The first `plan`": [HUBQUANT, "plan", other]}, rounds=1)
    race(f"Dense, {size / 1e9:.1f} GB", source, {"With a plugin": ours(source), "Derived": ours(other)}, rounds=5)


def scale() -> None:
    for layers in (8, 97):
        size = write_llama(source := Path(f"dense-{layers}"), layers)
        race(f"Dense, {size / 1e9:.2f} GB", source, {"`hubquant convert`": ours(source), "Plain I/O": plain_io(source)})


def real_layer() -> None:
    """One layer of the 122B model at its real size, with its embedding, head and tower.

    It is layer 3, the first with full attention, because MLX cannot run a model that has no such layer.
    """
    from support.real_configs import real_config
    from support.real_headers import tensor_table

    config = real_config("Qwen3.5-122B-A10B")
    config["text_config"] |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "full_attention_interval": 1}
    table = {
        name.replace(".layers.3.", ".layers.0."): entry
        for name, entry in tensor_table("Qwen3.5-122B-A10B").items()
        if not name.startswith("mtp.") and (".layers." not in name or ".layers.3." in name)
    }
    size = write_random(source := Path("layer"), config, table)
    commands = {f"`--format {f}`": ours(source, "--preset", "2.5bpw", "--format", f) for f in ("mlx", "auto-round")}
    race(f"One layer of the 122B, {size / 1e9:.1f} GB", source, commands, rounds=1)


def calibrated(texts: Texts, method: str, format: str, peer: str, script: str, *flags: object) -> None:
    from quality import Judge, calibration_flags

    source = download(SMOLLM2)
    judge, choices = Judge(source, texts.evaluation), ["--preset", "3bit", "--format", format, "--method", method]
    commands = {
        f"`--method {method}`": ours(source, *choices, *calibration_flags(texts), *flags),
        peer: [sys.executable, "-c", script, source, OUTPUT, texts.calibration],
    }
    race("SmolLM2, 3 bits", source, commands, 1, lambda name: print(name, judge.divergences(OUTPUT), file=sys.stderr))


def gptq(texts: Texts) -> None:
    calibrated(texts, "gptq", "gptq", "GPTQModel", peers.GPTQMODEL)


def autoround(texts: Texts) -> None:
    calibrated(texts, "autoround", "auto-round", "AutoRound", peers.AUTOROUND, "--iters", 50, "--batch-size", 2)


def main(scratch: Path) -> None:
    plain = {part.__name__: part for part in (start, granite, auto_round, dense, derived, scale, real_layer)}
    calibrating = {part.__name__: part for part in (gptq, autoround)}
    names, texts = read_arguments(__doc__, [*plain, *calibrating], scratch)
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
    print("| Task | Run | Time | Memory | Against the first |\n|---|---|--:|--:|--:|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            if name in calibrating:
                calibrating[name](texts)
            else:
                plain[name]()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
