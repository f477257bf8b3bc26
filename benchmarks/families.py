"""Converts a tiny checkpoint of every model type that transformers and mlx-lm share, and prints a Markdown table.

    python benchmarks/families.py [MODEL_TYPE ...]

The matrices lie exactly on the 4-bit grid, so a right output has its source's logits. Both run in stock mlx-lm. Where
hubquant mends a config that mlx-lm misreads, they differ, and the output must then have transformers' logits.
"""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import transformers

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))


def main(scratch: Path) -> None:
    from hubquant.deriving.from_mlx import is_in_mlx
    from support.any_family import try_family

    os.environ["HUBQUANT_CACHE"] = str(scratch / "cache")
    types = sys.argv[1:] or sorted(each for each in transformers.CONFIG_MAPPING if is_in_mlx({"model_type": each}))
    counts: Counter[tuple[bool, str]] = Counter()
    print("| `model_type` | Stock mlx-lm runs the source | Described by | Result | Detail |\n|---|---|---|---|---|")
    for model_type in types:
        outcome = try_family(scratch / model_type, model_type)
        counts[outcome.is_run_by_mlx_lm, outcome.result] += 1
        runs = "yes" if outcome.is_run_by_mlx_lm else "no"
        print(f"| `{model_type}` | {runs} | {outcome.described_by} | {outcome.result} | {outcome.detail} |", flush=True)
    for (runs, result), count in sorted(counts.items()):
        print(f"{count} {result}, whose source mlx-lm {'runs' if runs else 'does not run'}", file=sys.stderr)
    if counts[True, "wrong"] or counts[False, "wrong"]:
        raise SystemExit("Some output is wrong.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
