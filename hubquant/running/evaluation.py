"""Compares a quantized model with its source, both in float32 and one layer at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from hubquant.running.activations import Activations
from hubquant.running.reading import Reader
from hubquant.running.routing import advance
from hubquant.running.runner import Runner
from hubquant.running.sizes import LOGIT_TOKENS
from hubquant.running.workspace import Workspace


@torch.no_grad()
def compare(
    runner: Runner, work: Workspace, source: Reader, quantized: Reader, report: Callable[[int], None]
) -> dict[str, Any]:
    """The measured fields of an `Evaluation`. Each window's last position has no next token, and is left out."""
    both, tokens = (source, quantized), work.tokens
    states, drift = [work.attempt(partial(runner.inputs, work, reader)) for reader in both], []
    for index in range(len(runner.layers)):
        for number, reader in enumerate(both):
            states[number] = work.attempt(partial(_through_layer, runner, work, index, reader, states[number]))
        drift.append(work.attempt(partial(_drift, runner, work, *states)))
        report(1)
    totals = work.attempt(partial(_totals, runner, tokens, both, states))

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


def _through_layer(runner: Runner, work: Workspace, index: int, reader: Reader, states: Activations) -> Activations:
    with runner.layer(index, reader, work.batching, experts_apart=not work.batching.holds_layers) as layer:
        return advance(layer, work, states, work.states(runner.layout.width))


def _drift(runner: Runner, work: Workspace, exact: Activations, ours: Activations) -> float:
    pairs = ((runner.hidden(ours[batch]), runner.hidden(exact[batch])) for batch in work.batches())
    errors = [(found - wanted).square().sum(-1) / wanted.square().sum(-1).add(1e-30) for found, wanted in pairs]
    return float(torch.cat(errors).mean().sqrt())


def _totals(
    runner: Runner, tokens: torch.Tensor, readers: Sequence[Reader], states: Sequence[Activations]
) -> torch.Tensor:
    """For each window, the sums of both models' losses, of their agreements, and of the KL divergence."""
    heads = [runner.load_head(reader) for reader in readers]
    totals = torch.zeros(len(tokens), 4, dtype=torch.float64)
    for sample, window in enumerate(tokens.to(runner.device)):
        parts = (each[[sample]][:, :-1].split(LOGIT_TOKENS, dim=1) for each in states)
        for following, *hidden in zip(window[1:, None].split(LOGIT_TOKENS), *parts, strict=True):
            p, q = (head(part)[0].log_softmax(-1) for head, part in zip(heads, hidden, strict=True))
            agreed = p.argmax(-1) == q.argmax(-1)
            losses = -p.gather(1, following).sum(), -q.gather(1, following).sum()
            totals[sample] += torch.stack([*losses, agreed.sum(), p.exp().mul_(p - q).sum()]).cpu()
    return totals
