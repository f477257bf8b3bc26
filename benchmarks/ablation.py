"""What each step of `--method best` adds, by KL divergence on three kinds of text.

The judge is that of quality.py, on 12 windows of 512 tokens of each text: the evaluation text, the language reference
that comes with Python, and source code from its library. They are for reporting, and not for choosing settings.
To choose, give other files with --judge-on. Every step has measured widths.
"""

import argparse
import inspect
import os
import shutil
import tarfile
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from transformers import logging

import hubquant
from hubquant.methods.best import Best
from measure import SMOLLM2, download
from quality import Judge, python_reference

# Each step's method, and whether it takes gradients, without which rows are rounded independently.
STEPS = {"imatrix": ("imatrix", False), "gptq": ("gptq", False), "fitted": ("best", False), "best": ("best", True)}
WINDOWS = 12


def held_out_texts(evaluation: Path) -> dict[str, str]:
    texts = {evaluation.name: evaluation.read_text(encoding="utf-8"), "manual": python_reference()}
    return texts | {"code": inspect.getsource(tarfile)}


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    texts = parser.add_mutually_exclusive_group(required=True)
    texts.add_argument("--evaluation", type=Path, metavar="FILE")
    texts.add_argument("--judge-on", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--preset", default="3bit")
    parser.add_argument("--calibration", metavar="FILE")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()

    logging.disable_progress_bar()
    source, output = download(given.model), scratch / "output"
    options = {key: getattr(given, key) for key in ("preset", "calibration", "samples", "threads")}
    chosen = {file.name: file.read_text(encoding="utf-8") for file in given.judge_on or ()}
    judged = chosen or held_out_texts(given.evaluation)
    judge = None
    print(f"| Step | Size | Time | {' | '.join(judged)} |\n|---|--:|--:|{'--:|' * len(judged)}")
    for step in given.steps:
        os.environ["HUBQUANT_CACHE"] = str(scratch / step)  # So that each time includes measuring.
        (method, takes_gradients), started = STEPS[step], time.perf_counter()
        with patch.object(Best, "needs_gradients", takes_gradients):
            result = hubquant.convert(source, output=output, method=method, measure=True, **options)
        seconds, judge = time.perf_counter() - started, judge or Judge(source, list(judged.values()), WINDOWS)
        divergences = " | ".join(f"{kl:.4f}" for kl in judge.divergences(output))
        print(f"| {step} | {result.plan.weight_bytes / 1e6:.1f} MB | {seconds:.0f} s | {divergences} |", flush=True)
        shutil.rmtree(output)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
