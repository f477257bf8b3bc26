"""GGUF's codebook types beside llama.cpp's: KL divergence in the same bytes, and speed.

    python benchmarks/codebooks.py --folder DIR --evaluation FILE [--llama-cpp DIR] [granite] [smollm2] [speed]

KL is over the held-out windows of default_method.py, with the source and the copies run in bfloat16. llama.cpp gets its
matrix from 64 windows of the text that we calibrate on. All of this takes hours, so the files stay in the folder, and a
later run makes only the missing ones.
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import logging

from ablation import WINDOWS, held_out_texts
from default_method import CACHE, llama_imatrix, ours, print_row, timed
from llama_quantize import bf16_file, decoded_model, with_output_folder
from measure import GRANITE, HUBQUANT, download, run
from quality import Judge
from speed import OUTPUT

SMOLLM2_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LABELS = ("IQ3_XXS", "IQ2_M", "IQ2_XS")


def kept(file: Path, command: list[object], source: Path) -> Path:
    """Return the file. If it is missing, the command makes it first."""
    if not file.exists():
        print(f"{file}: {timed(command, source, 1)}", flush=True)
        max(OUTPUT.glob("*.gguf"), key=lambda made: made.stat().st_size).rename(file)
    return file


def matrix_of(repo: str, llama_cpp: Path) -> Path:
    if not (matrix := Path(f"{Path(repo).name}-imatrix.gguf")).exists():
        print(f"{matrix}: {run(llama_imatrix(llama_cpp, repo, matrix))}", flush=True)
    return matrix


def peer(repo: str, label: str, llama_cpp: Path) -> list[object]:
    files = matrix_of(repo, llama_cpp), bf16_file(repo), OUTPUT / "peer.gguf"
    return with_output_folder([llama_cpp / "llama-quantize", "--imatrix", *files, label, 2])


def compare(given: argparse.Namespace, repo: str, labels: tuple[str, ...], best_beside: tuple[str, ...]) -> None:
    source, files = download(repo), {}
    for label in labels:
        stem = f"{Path(repo).name}-{label}"
        theirs = kept(Path(f"{stem}-peer.gguf"), peer(repo, label, given.llama_cpp), source)
        files[f"llama.cpp `{label}`"] = theirs
        files[f"`{label}`"] = kept(Path(f"{stem}.gguf"), ours(source, "--preset", label), source)
        if label in best_beside:
            flags = "--format", "gguf", "--size", theirs.stat().st_size, "--method", "best"
            files[f"`best` in the bytes of `{label}`"] = kept(Path(f"{stem}-best.gguf"), ours(source, *flags), source)
    judge = Judge(source, list(held_out_texts(given.evaluation).values()), WINDOWS, torch.bfloat16)
    for name, file in files.items():
        divergences = judge.divergences_of(decoded_model(file, repo, torch.bfloat16))
        print_row(f"{Path(repo).name}, {name}", file.stat().st_size, divergences, "")


def granite(given: argparse.Namespace) -> None:
    compare(given, GRANITE, LABELS, best_beside=("IQ2_M", "IQ2_XS"))


def smollm2(given: argparse.Namespace) -> None:
    compare(given, SMOLLM2_1_7B, ("IQ2_M",), best_beside=())


def speed(given: argparse.Namespace) -> None:
    source, matrix = download(GRANITE), matrix_of(GRANITE, given.llama_cpp)
    for label in LABELS:
        our_cost = timed(ours(source, "--preset", label, "--imatrix", matrix, "--threads", 2), source, 1)
        print(f"| `{label}` | {our_cost} | {timed(peer(GRANITE, label, given.llama_cpp), source, 1)} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (granite, smollm2, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[*parts, []], help="by default, all")
    for flag in ("--folder", "--evaluation"):
        parser.add_argument(flag, type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--llama-cpp", type=lambda path: Path(path).resolve(), default=HUBQUANT.parent, metavar="DIR")
    given = parser.parse_args()
    logging.disable_progress_bar()
    given.folder.mkdir(exist_ok=True)
    os.chdir(given.folder)
    os.environ["HUBQUANT_CACHE"] = str(given.folder / CACHE)
    for name in given.parts or parts:
        parts[name](given)


if __name__ == "__main__":
    main()
