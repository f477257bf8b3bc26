"""Compares a quantized model with its source, both in float32 and one layer at a time."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hubquant.running.reading import Reader
from hubquant.running.runner import Runner
from hubquant.running.sizes import LOGIT_TOKENS


@torch.no_grad()
def compare(
    runner: Runner,
    source: Reader,
    quantized: Reader,
    tokens: torch.Tensor,
    folder: Path,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    """The measured fields of an `Evaluation`. Each window's last position has no next token, and is left out."""
    both = (source, quantized)
    exact, ours = states = [runner.inputs(folder, tokens, reader) for reader in both]
    drift = []
    for index in range(len(runner.layers)):
        for reader, each in zip(both, states, strict=True):
            with runner.layer(index, reader) as layer:
                layer.advance(each, each)
        pairs = ((runner.hidden(ours[batch]), runner.hidden(exact[batch])) for batch in exact.batches())
        errors = [(found - wanted).square().sum(-1) / wanted.square().sum(-1).add(1e-30) for found, wanted in pairs]
        drift.append(float(torch.cat(errors).mean().sqrt()))
        advance(1)

    heads = [runner.load_head(reader) for reader in both]
    totals = torch.zeros(len(tokens), 4, dtype=torch.float64)
    for sample, window in enumerate(tokens.to(runner.device)):
        parts = (each[[sample]][:, :-1].split(LOGIT_TOKENS, dim=1) for each in states)
        for following, *hidden in zip(window[1:, None].split(LOGIT_TOKENS), *parts, strict=True):
            p, q = (head(part)[0].log_softmax(-1) for head, part in zip(heads, hidden, strict=True))
            agreed = p.argmax(-1) == q.argmax(-1)
            sums = [
                -p.gather(1, following).sum(),
                -q.gather(1, following).sum(),
                agreed.sum(),
                p.exp().mul_(p - q).sum(),
            ]
            totals[sample] += torch.stack(sums).cpu()

    # Tokens of one window are not independent, so the standard error is taken over windows.
    by_window = totals / (tokens.shape[1] - 1)
    source_loss, loss, top1, kl = by_window.mean(0).tolist()
    source_error, error, top1_error, kl_error = (by_window.std(0) / len(tokens) ** 0.5).tolist()
    perplexity, source_perplexity = (math.exp(min(each, 600)) for each in (loss, source_loss))  # Stays a float.
    return {
        "kl": kl,
        "kl_error": kl_error,
        "perplexity": perplexity,
        "perplexity_error": perplexity * error,
        "source_perplexity": source_perplexity,
        "source_perplexity_error": source_perplexity * source_error,
        "top1_agreement": top1,
        "top1_agreement_error": top1_error,
        "drift_by_layer": drift,
    }
