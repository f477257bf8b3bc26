"""Quick calibrations and evaluations, on made-up prose."""

from pathlib import Path

import numpy as np

import hubquant

QUICK = {"samples": 8, "seq_len": 64}
WORDS = "the a of moon river stone reads eats under over seven green loud and but Paris x=1; ok."
TUNING = {"iters": 12, "batch_size": 4}


def prose(seed, words=900):
    chance = np.random.default_rng(seed)
    return " ".join(chance.choice(WORDS.split(), words))


def write_texts():
    Path("seen.txt").write_text(prose(0))
    Path("unseen.txt").write_text(prose(1))


def convert(source, method, **options):
    settings = (
        {"calibration": "seen.txt", **QUICK, **(TUNING if method == "autoround" else {})} if method != "rtn" else {}
    )
    return hubquant.convert(source, **{"output": method, "preset": "3bit", "method": method, **settings, **options})


def evaluate(result, source):
    return hubquant.evaluate(result.output, source=source, text="unseen.txt", samples=4, seq_len=64)
