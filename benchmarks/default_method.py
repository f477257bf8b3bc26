"""The default method beside mlx-lm and llama.cpp: KL divergence in the same bytes, time and memory.

    python benchmarks/default_method.py --evaluation wiki.test.tokens [--llama-cpp DIR] [mlx] [gguf] [real_layers]

KL is over 12 windows of 512 tokens each of the evaluation text, of Python's language reference and of its `tarfile`
module. None of these texts took part in any choice, and nor did SmolLM2-360M. Each of our runs starts with an empty
cache. llama.cpp gets its matrix from 64 windows of the text that we calibrate on, and starts from our bf16 file.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from transformers import AutoTokenizer, logging

from ablation import WINDOWS, held_out_texts
from hubquant import Progress
from hubquant.calibration.tokens import read_windows
from hubquant.checkpoints.text_datasets import open_text
from llama_quantize import MIXES, bf16_file, decoded_model, with_output_folder
from measure import GRANITE, HUBQUANT, Run, download, run
from peers import MLX_LM_WITH_OUR_WIDTHS
from quality import Judge
from real_layer import write_layers
from speed import OUTPUT, warm

SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
CACHE = Path("cache")


def timed(command: list[object], source: Path, rounds: int) -> Run:
    """Return the median time and the peak memory. The last round's output stays."""
    runs = []
    for _ in range(rounds):
        for folder in (OUTPUT, CACHE):
            shutil.rmtree(folder, ignore_errors=True)
        os.sync()
        warm(source)
        runs.append(run(command))
    return Run(statistics.median(each.seconds for each in runs), max(each.peak_bytes for each in runs))


def ours(source: Path, *flags: object) -> list[object]:
    return [HUBQUANT, "convert", source, "-o", OUTPUT, *flags]


def print_row(name: str, size: int, divergences: list[float], cost: object) -> None:
    print(f"| {name} | {size / 1e6:.1f} MB | {' | '.join(f'{kl:.4f}' for kl in divergences)} | {cost} |", flush=True)


def mlx(given: argparse.Namespace, judge_of: Callable[[Path], Judge]) -> None:
    for model, repo in (("SmolLM2-360M", SMOLLM2_360M), ("Granite", GRANITE)):
        source = download(repo)
        commands = {
            "`mlx_lm.convert` with our widths": [sys.executable, "-c", MLX_LM_WITH_OUR_WIDTHS, source, OUTPUT],
            "`4bit`": ours(source),
        }
        if repo == GRANITE:
            commands["`2.5bpw --method rtn`"] = ours(source, "--preset", "2.5bpw", "--method", "rtn")
            commands["`2.5bpw`"] = ours(source, "--preset", "2.5bpw")
        for name, command in commands.items():
            cost = timed(command, source, given.rounds)
            size = sum(file.stat().st_size for file in OUTPUT.glob("*.safetensors"))
            print_row(f"{model}, {name}", size, judge_of(source).divergences(OUTPUT), cost)


def llama_imatrix(llama_cpp: Path, repo: str, matrix: Path) -> list[object]:
    """Write 64 windows of our calibration text, and return the command that collects llama.cpp's matrix from them."""
    text, tokenizer = Path("calibration.txt"), AutoTokenizer.from_pretrained(download(repo))
    windows = read_windows(open_text(None, "calibration", Progress()), tokenizer, 66, 512)
    text.write_text(tokenizer.decode(windows.flatten()), encoding="utf-8")
    collect = [llama_cpp / "llama-imatrix", "-m", bf16_file(repo), "-f", text, "-o", matrix, "-t", 2]
    return [*collect, "-c", 512, "--chunks", 64, "--parse-special", "--no-ppl"]


def gguf(given: argparse.Namespace, judge_of: Callable[[Path], Judge]) -> None:
    source, matrix = download(GRANITE), Path("imatrix.gguf")
    cost = run(llama_imatrix(given.llama_cpp, GRANITE, matrix))
    print(f"| `llama-imatrix` | | | | | {cost} |", flush=True)

    def judge(name: str, command: list[object], rounds: int) -> None:
        cost = timed(command, source, rounds)
        file = max(OUTPUT.glob("*.gguf"), key=lambda file: file.stat().st_size)
        print_row(f"Granite, {name}", file.stat().st_size, judge_of(source).divergences_of(decoded_model(file)), cost)

    for mix in MIXES:
        quantize = [given.llama_cpp / "llama-quantize", "--imatrix", matrix, bf16_file(), OUTPUT / "peer.gguf", mix, 2]
        judge(f"`llama-quantize {mix}`", with_output_folder(quantize), 1)
        judge(f"`{mix}`", ours(source, "--format", "gguf", "--preset", mix), given.rounds)
    judge("`Q4_K_M --imatrix` with llama.cpp's", ours(source, "--format", "gguf", "--imatrix", matrix), given.rounds)


def real_layers(given: argparse.Namespace, judge_of: Callable[[Path], Judge]) -> None:
    source = write_layers(Path("122b"), "Qwen3.5-122B-A10B", 4, vocabulary=248320)
    for preset in ("4bit", "2.5bpw"):
        cost = timed(ours(source, "--preset", preset), source, 1)
        print(f"| Four layers of the 122B, `{preset}` | | | | | {cost} |", flush=True)
    shutil.rmtree(source)


def main(scratch: Path) -> None:
    parts = {part.__name__: part for part in (mlx, gguf, real_layers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[*parts, []], help="by default, all")
    parser.add_argument("--evaluation", type=Path, required=True, metavar="FILE")
    parser.add_argument("--llama-cpp", type=Path, default=HUBQUANT.parent, metavar="DIR", help="a build's `bin` folder")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    texts, given.llama_cpp = held_out_texts(given.evaluation), given.llama_cpp.resolve()
    judges: dict[Path, Judge] = {}

    def judge_of(source: Path) -> Judge:
        if source not in judges:
            judges.clear()  # A judge holds gigabytes of the source's predictions.
            judges[source] = Judge(source, list(texts.values()), WINDOWS)
        return judges[source]

    logging.disable_progress_bar()
    os.chdir(scratch)
    os.environ["HUBQUANT_CACHE"] = str(scratch / CACHE)
    print(f"| Made by | Size | {' | '.join(texts)} | Time, memory |\n|---|--:|--:|--:|--:|--:|")
    for name in given.parts or parts:
        parts[name](given, judge_of)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
