"""Quick calibrations and evaluations, on made-up prose."""

from pathlib import Path

import numpy as np

import hubquant

QUICK = {"samples": 8, "seq_len": 64}
WORDS = "the a of moon river stone reads eats under over seven green loud and but Paris x=1; ok."
TUNING = {"iters": 12, "batch_size": 4}


def prose(seed, words=900):
    rng = np.random.default_rng(seed)
    return " ".join(rng.choice(WORDS.split(), words))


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


def kl_in_mlx_vlm(result, source):
    """What `evaluate` should find: the KL divergence of the output in mlx-vlm from the source in transformers."""
    import tokenizers
    import torch

    from hubquant.plugin_tools import loading
    from support.judges import run_in_mlx

    ids = tokenizers.Tokenizer.from_file(str(result.output / "tokenizer.json")).encode(prose(1)).ids
    model, copy = loading.load_in_transformers(source)[0], loading.load_in_mlx(result.output, "mlx-vlm")
    divergences = []
    for window in np.reshape(ids[: 4 * 64], (4, 64)):
        logits = loading.run_in_torch(model, window), run_in_mlx(copy, window)
        p, q = (torch.from_numpy(each[:-1]).log_softmax(-1) for each in logits)
        divergences.append(float((p.exp() * (p - q)).sum(-1).mean()))
    return np.mean(divergences)
