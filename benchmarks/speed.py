"""hubquant's time and memory, beside each peer's and beside plain I/O. Prints the table under "Speed".

    python benchmarks/speed.py [PART ...]

It needs an idle machine. All parts together take about 15 minutes on two cores.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import peers
from measure import GRANITE, HUBQUANT, OUTPUT, Command, Run, convert, download, run
from synthetic import write_llama, write_random

CACHE = Path("cache")
THREADS = os.cpu_count() or 1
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
Commands = dict[str, Command]


def rtn(source: Path, *flags: object) -> Command:
    return convert(source, "--method", "rtn", *flags)


def plain_io(source: Path) -> Command:
    run(rtn(source))
    size = sum(file.stat().st_size for file in OUTPUT.glob("*.safetensors"))
    return [sys.executable, "-c", PLAIN_IO, size, *source.glob("*.safetensors")]


def race(
    title: str, source: Path | None, commands: Commands, rounds: int = 3, look: Callable[[str], None] | None = None
) -> None:
    """Run the commands in turn, each with the source in the page cache. `look` is called while an output exists."""
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            for folder in (OUTPUT, CACHE):
                shutil.rmtree(folder, ignore_errors=True)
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


def start(given: argparse.Namespace) -> None:
    from support.real_headers import real_checkpoint

    race("Start", None, {"`hubquant --help`": [HUBQUANT, "--help"]}, rounds=7)
    for model in ("Qwen3.5-122B-A10B", "DeepSeek-V4.1-Flash"):
        (real_checkpoint(Path(model), model) / "tokenizer.json").write_text("{}")
        plan = [HUBQUANT, "plan", model, "--preset", "2.5bpw"]
        formats = {"`plan --format auto-round`": [*plan, "--format", "auto-round"]} if "Qwen" in model else {}
        race(f"{model}'s headers", None, {"`plan --preset 2.5bpw`": plan, **formats}, rounds=5)


def mlx(given: argparse.Namespace) -> None:
    source, digests = download(GRANITE), {}
    commands = {
        "hubquant, `--method rtn`": rtn(source),
        "hubquant, by default": convert(source),
        "`mlx_lm.convert`": peers.script(peers.MLX_LM_CONVERT, source, 4),
        "Plain I/O": plain_io(source),
    }

    def look(name: str) -> None:
        if "rtn" in name or "mlx_lm" in name:
            digests[name] = peers.tensor_digests(OUTPUT)

    race("Granite to MLX, 4 bits", source, commands, look=look)
    one, other = digests.values()
    assert one == other, "mlx-lm's tensors differ from ours"


def gguf(given: argparse.Namespace) -> None:
    source, matrix = download(GRANITE), peers.matrix_file(GRANITE)
    run(convert(source, "--preset", "Q4_K_M"))
    (OUTPUT / "imatrix.gguf").rename(matrix)
    for label in ("Q4_K_M", "IQ2_M"):
        commands = {
            "hubquant, `--imatrix`": convert(source, "--preset", label, "--imatrix", matrix),
            "`llama-quantize --imatrix`": peers.llama_quantize(given.llama_cpp, GRANITE, label, THREADS),
        }
        race(f"Granite to GGUF, `{label}`", source, commands, rounds=1)


def compressed_tensors(given: argparse.Namespace) -> None:
    if not (python := given.llm_compressor):
        raise SystemExit("This part needs --llm-compressor.")
    size = write_llama(source := Path("dense"), layers=23)
    for preset, scheme in (("4bit", "W4A16"), ("fp8", "FP8_DYNAMIC"), ("nvfp4", "NVFP4A16")):
        commands = {
            "hubquant, `--method rtn`": rtn(source, "--format", "compressed-tensors", "--preset", preset),
            "llm-compressor": peers.script(peers.LLM_COMPRESSOR_MODEL_FREE, source, scheme, 128, python=python),
        }
        race(f"A dense {size / 1e9:.1f} GB to compressed-tensors, `{preset}`", source, commands, rounds=1)


def auto_round(given: argparse.Namespace) -> None:
    source, packed = download(GRANITE), []
    Path("peer.py").write_text(peers.AUTO_ROUND_MODEL_FREE)
    split = peers.split_experts(source, Path("split"))
    commands = {
        "hubquant, `--method rtn`": rtn(source, "--format", "auto-round"),
        "AutoRound, model-free": ["env", "TORCHDYNAMO_DISABLE=1", sys.executable, "peer.py", split, OUTPUT],
    }
    race("Granite to `auto-round`, 4 bits", source, commands, 1, lambda _: packed.append(peers.packed_modules(OUTPUT)))
    assert packed[0], "nothing was packed"
    assert packed[0] == packed[1], "they packed different modules"


def scale(given: argparse.Namespace) -> None:
    for layers in (8, 97):
        size = write_llama(source := Path(f"dense-{layers}"), layers)
        commands = {"hubquant, `--method rtn`": rtn(source), "Plain I/O": plain_io(source)}
        race(f"A dense {size / 1e9:.1f} GB to MLX, 4 bits", source, commands)


def real_layer(given: argparse.Namespace) -> None:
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
    commands = {f"`--format {f}`": rtn(source, "--preset", "2.5bpw", "--format", f) for f in ("mlx", "auto-round")}
    race(f"One layer of the 122B, {size / 1e9:.1f} GB", source, commands, rounds=1)


def real_layers_by_default(given: argparse.Namespace) -> None:
    from real_layer import write_layers

    source = write_layers(Path("122b"), "Qwen3.5-122B-A10B", 4, vocabulary=248320)
    commands = {f"`--preset {preset}`": convert(source, "--preset", preset) for preset in ("4bit", "2.5bpw")}
    race("Four layers of the 122B, by default", source, commands, rounds=1)


def main() -> None:
    every = start, mlx, gguf, auto_round, compressed_tensors, scale, real_layer, real_layers_by_default
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[*parts, []], help="by default, all")
    peers.add_arguments(parser)
    given = parser.parse_args()
    print("| Task | Run | Time | Memory | Against the first |\n|---|---|--:|--:|--:|")
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["HUBQUANT_CACHE"] = str(folder / CACHE)
            parts[name](given)


if __name__ == "__main__":
    main()
