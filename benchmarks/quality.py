"""KL divergence against size, for hubquant and the peers, on real models. Prints the tables under "Quality".

    python benchmarks/quality.py --folder DIR --wikitext wiki.test.tokens [PART ...] [--only REGEX]

Every command gets one thread and an empty cache. All parts together take hours, so each copy and its figures stay in
the folder, and a later run makes only the missing ones.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from transformers import logging

import peers
from judge import Judge, held_out_texts
from measure import GRANITE, OUTPUT, SMOLLM2, Command, convert, download, run

SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
NAMES = {GRANITE: "Granite", SMOLLM2: "SmolLM2-135M", SMOLLM2_360M: "SmolLM2-360M"}
# The sizes of llama.cpp's Granite files that `best` is compared with.
BEST_SIZES = {"IQ2_XS": "416.09MB", "IQ2_M": "462.1MB"}


@dataclass(frozen=True)
class Case:
    """A row of a table. `command` is called only if the copy is missing, because it may prepare large inputs."""

    repo: str
    maker: str
    settings: str
    command: Callable[[], Command]


def ours(repo: str, flags: str, *more: object) -> Case:
    return Case(repo, "hubquant", f"`{flags}`", lambda: convert(download(repo), *flags.split(), *more, "--threads", 1))


def python_peer(repo: str, maker: str, settings: str, code: str, *arguments: object, **options: object) -> Case:
    return Case(repo, maker, settings, lambda: peers.script(code, download(repo), *arguments, **options))


def windows_of(text: Path) -> tuple[object, ...]:
    """Return the flags that make hubquant calibrate on the same windows as the peers."""
    return "--calibration", text, "--samples", peers.SAMPLES, "--seq-len", peers.SEQ_LEN


def gguf(given: argparse.Namespace) -> Iterator[Case]:
    def llama_cpp(label: str) -> Command:
        if not peers.matrix_file(GRANITE).exists():
            print("llama-imatrix:", run(peers.llama_imatrix(given.llama_cpp, GRANITE)), file=sys.stderr)
        return peers.llama_quantize(given.llama_cpp, GRANITE, label, threads=1)

    for label in ("IQ2_XS", "IQ2_M", "IQ3_XXS", "Q4_K_M"):
        yield Case(GRANITE, "llama.cpp", f"`{label}`", partial(llama_cpp, label))
        yield ours(GRANITE, f"--preset {label}")
        if label in BEST_SIZES:
            yield ours(GRANITE, f"--size {BEST_SIZES[label]} --method best", "--format", "gguf")


def mlx(given: argparse.Namespace) -> Iterator[Case]:
    text = peers.calibration_text(SMOLLM2)
    peer = partial(python_peer, SMOLLM2, "mlx-lm", preload=given.openblas)
    for bits in (3, 4):
        yield peer(f"`convert`, {bits} bits", peers.MLX_LM_CONVERT, bits)
        yield peer(f"`awq`, {bits} bits", peers.MLX_LM_CALIBRATED, text, "awq", bits, 4)
        if bits == 4:  # mlx-lm's GPTQ packs only 2, 4 and 8 bits.
            yield peer("`gptq`, 4 bits", peers.MLX_LM_CALIBRATED, text, "gptq", 4, 32)
        yield ours(SMOLLM2, f"--preset {bits}bit")
        yield ours(SMOLLM2, f"--preset {bits}bit --method best")
    for repo in (SMOLLM2_360M, GRANITE):
        yield python_peer(repo, "mlx-lm", "`convert`, 4 bits", peers.MLX_LM_CONVERT, 4)
        yield ours(repo, "--preset 4bit")


def gptq_formats(given: argparse.Namespace) -> Iterator[Case]:
    text = peers.calibration_text(SMOLLM2)
    same_text = "--preset", "3bit", *windows_of(text)
    yield python_peer(SMOLLM2, "GPTQModel", "GPTQ", peers.GPTQMODEL, text)
    yield ours(SMOLLM2, "--format gptq --method gptq", *same_text)
    yield python_peer(SMOLLM2, "AutoRound", "Tuning", peers.AUTOROUND, text)
    yield ours(SMOLLM2, "--format auto-round --method autoround", *same_text, "--iters", 50, "--batch-size", 2)


def compressed_tensors(given: argparse.Namespace) -> Iterator[Case]:
    if not given.llm_compressor:
        raise SystemExit("This part needs --llm-compressor.")
    text = peers.calibration_text(SMOLLM2)
    peer = partial(python_peer, SMOLLM2, "llm-compressor", python=given.llm_compressor)
    for preset, scheme in (("fp8", "FP8_DYNAMIC"), ("int8", "W8A8"), ("nvfp4", "NVFP4A16"), ("nvfp4-w4a4", "NVFP4")):
        if scheme in ("W8A8", "NVFP4"):
            yield peer(f"`{scheme}`, `oneshot`", peers.LLM_COMPRESSOR_ONESHOT, text, scheme)
            yield ours(SMOLLM2, f"--preset {preset} --samples {peers.SAMPLES}", *windows_of(text))
        else:
            yield peer(f"`{scheme}`, `model_free_ptq`", peers.LLM_COMPRESSOR_MODEL_FREE, scheme, 64)
        yield ours(SMOLLM2, f"--preset {preset}", "--format", "compressed-tensors")


def make(case: Case, folder: Path) -> None:
    """Run the case's command, keep its output as `folder`, and record what it cost."""
    shutil.rmtree(OUTPUT, ignore_errors=True)
    with tempfile.TemporaryDirectory() as empty_cache:
        cost = run(["env", f"HUBQUANT_CACHE={empty_cache}", "OMP_NUM_THREADS=1", *case.command()])
    (OUTPUT / "cost.txt").write_text(f"{cost.cpu_seconds:,.0f} s | {cost.peak_bytes / 1e6:,.0f} MB")
    OUTPUT.rename(folder)


def weight_bytes(folder: Path) -> int:
    files = [*folder.rglob("*.safetensors"), *(file for file in folder.glob("*.gguf") if "imatrix" not in file.name)]
    return sum(file.stat().st_size for file in files)


def main() -> None:
    parts = {part.__name__: part for part in (gguf, mlx, gptq_formats, compressed_tensors)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[*parts, []], help="by default, all")
    parser.add_argument("--folder", type=peers.absolute, required=True, metavar="DIR")
    parser.add_argument("--wikitext", type=peers.absolute, required=True, metavar="FILE")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the rows that match")
    peers.add_arguments(parser)
    given = parser.parse_args()
    logging.disable_progress_bar()
    given.folder.mkdir(exist_ok=True)
    os.chdir(given.folder)
    judge_of = cache(partial(Judge, texts=held_out_texts(given.wikitext)))

    print("| Model | Made by | Settings | Size | WikiText | Manual | Code | CPU time | Memory |")
    for case in (case for name in given.parts or parts for case in parts[name](given)):
        title = f"{NAMES[case.repo]} | {case.maker} | {case.settings}"
        if not re.search(given.only, title):
            continue
        folder = Path(re.sub(r"[^\w.]+", "-", title).strip("-"))
        if not folder.exists():
            make(case, folder)
        if not (judged := folder / "kl.json").exists():
            judged.write_text(json.dumps(judge_of(case.repo).divergences(folder)))
        divergences = " | ".join(f"{kl:#.3g}" for kl in json.loads(judged.read_text()))
        cost = (folder / "cost.txt").read_text()
        print(f"| {title} | {weight_bytes(folder) / 1e6:.1f} MB | {divergences} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
