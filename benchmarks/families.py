"""Converts a tiny checkpoint of every generative type that transformers shares with mlx-lm or mlx-vlm.

    python benchmarks/families.py [--results FOLDER] [MODEL_TYPE ...]

The matrices lie exactly on the 4-bit grid, so a right output has its source's logits. Each runtime that the output
claims runs it on a text, and mlx-vlm also on an image. The logits must be transformers', or those that the same runtime
computes from the source. Each type's outcome goes to standard error. The derived types are then printed as the table of
docs/reference/families.md.

With --results, each outcome is kept in that folder, and a later run tries only the types that are named or missing.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import msgspec

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.any_family import Outcome, shared_types, try_family

RIGHT = ("converted", "converted with its tower")
SHORT_REASONS = {
    r"With an image": "the runtime's logits for an image are not transformers'",
    r"does not follow": "the runtime differs from transformers in a long text",
    r"It could not be checked": "its tower or a limit could not be checked",
    r"fails its check": "the runtime's logits are not transformers'",
    r"cannot stream|cannot be followed|a second time": "`sanitize` does what hubquant cannot stream",
    r"which the source lacks|is missing": "the runtime needs tensors that the source lacks",
    r"has no place for": "it has tensors that only `--drop` removes",
    r"cannot build it": "the runtime cannot build it from this config",
    r"no shrunken copy": "no shrunken copy runs",
    r"has the shape|lacks the key": "its config does not fit the tensors",
    r"not a decoder-only": "it has an encoder",
}


def short(refusal: str) -> str:
    """Return the kind of a refusal, without the names of tensors and arguments."""
    return next((plain for pattern, plain in SHORT_REASONS.items() if re.search(pattern, refusal)), "another reason")


def record(model_type: str, file: Path) -> None:
    """Try one type, and write its outcome to the file."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HUBQUANT_CACHE"] = f"{scratch}/cache"
        file.write_bytes(msgspec.json.encode(try_family(Path(scratch), model_type)))


def outcome_of(model_type: str, results: Path, is_named: bool) -> Outcome:
    """Return a type's outcome. Each is tried in a fork, which needs no imports and whose crash ends only itself."""
    file = results / f"{model_type}.json"
    if is_named or not file.exists():
        file.unlink(missing_ok=True)
        process = multiprocessing.get_context("fork").Process(target=record, args=(model_type, file))
        process.start()
        process.join()
    if not file.exists():
        return Outcome((), "", "crashed")
    return msgspec.json.decode(file.read_bytes(), type=Outcome)


def main(named: list[str], results: Path) -> None:
    with redirect_stdout(sys.stderr):  # One of mlx-lm's modules prints when it is imported.
        outcomes = {each: outcome_of(each, results, bool(named)) for each in named or shared_types()}
    counts: Counter[tuple[bool, str]] = Counter()
    rows = defaultdict(list)
    for model_type, outcome in outcomes.items():
        print(model_type, *outcome.stock_runtimes, outcome.result, outcome.detail, file=sys.stderr)
        counts[runs := bool(outcome.stock_runtimes), outcome.result] += 1
        reason = f": {short(outcome.detail)}" if outcome.result == "refused" else ""
        if outcome.described_by == "derived":
            rows[not runs, outcome.result + reason].append(f"`{model_type}`")
    print("| A stock runtime runs the checkpoint | Result | `model_type` |\n|---|---|---|")
    for (fails, result), names in sorted(rows.items()):
        print(f"| {'no' if fails else 'yes'} | {result} | {', '.join(names)} |")
    running = sum(count for (runs, _), count in counts.items() if runs)
    right, others = (sum(counts[runs, result] for result in RIGHT) for runs in (True, False))
    print(f"\nOf {len(outcomes)} types, a stock runtime runs {running}. {right} of those convert, and {others} others.")
    if any(result in ("wrong", "crashed") for _, result in counts):
        raise SystemExit("Some output is wrong, or some conversion crashed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--results", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (results := arguments.results or Path(folder)).mkdir(parents=True, exist_ok=True)
        main(arguments.types, results)
