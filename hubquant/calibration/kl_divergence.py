"""Compares a quantized model with its source. Both run in float32, one layer at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from hubquant.calibration.batching import LOGIT_TOKENS
from hubquant.calibration.input_rounding import InputsReader, rounding_inputs_of, rounding_layer
from hubquant.calibration.memory_estimates import DRIFT_WINDOWS, holds_heads
from hubquant.calibration.routing import run_layer
from hubquant.calibration.runner import Runner
from hubquant.calibration.weight_reader import WeightReader
from hubquant.calibration.workspace import Activations, Workspace
from hubquant.records.results import KindOfText


class Trace:
    """One model's run over the windows, taken a step at a time. The steps are the embedding, and then each layer.

    `states` are the hidden states after the last step that was taken. A source's trace keeps a few windows after each
    layer in `by_layer`. A copy's trace is given the `source`'s, and keeps only its `drift` from those windows.
    A copy's activations are rounded as `inputs` says. `unrounded` gets the ids of the weights that no hook reached.
    """

    states: Activations

    def __init__(
        self,
        runner: Runner,
        work: Workspace,
        reader: WeightReader,
        reads_ahead: bool,
        source: "Trace | None" = None,
        inputs: InputsReader | None = None,
    ) -> None:
        self.inputs, self.unrounded = inputs or (lambda _: None), set[str]()
        self._runner, self._work, self._reader, self._source = runner, work, reader, source
        self._prefetch_step = 1 if reads_ahead else None
        self.steps_taken = 0
        self.by_layer: list[Activations] = []
        self.drift: list[float] = []

    @property
    def is_complete(self) -> bool:
        """Whether the last layer has been run."""
        return self.steps_taken > len(self._runner.layers)

    @torch.no_grad()
    def advance(self, step: int) -> None:
        """Take the steps up to and including this one."""
        runner, work = self._runner, self._work
        while self.steps_taken <= step and not self.is_complete:
            if self.steps_taken:
                self.states = work.retry_on_oom(partial(self._through_layer, self.steps_taken - 1))
                self._record_hidden_states(work.retry_on_oom(self._hidden_states_for_drift))
            else:
                self.states = work.retry_on_oom(partial(runner.inputs, work, self._reader))
            self.steps_taken += 1
        if self.is_complete:
            self.states.spill()  # In files, the trace takes no memory while it is kept for later copies.

    def _through_layer(self, index: int) -> Activations:
        work, experts_apart = self._work, not self._work.batching.holds_layers
        roundings = {weight.id: each for weight in self._runner.by_layer[index] if (each := self.inputs(weight))}
        with (
            self._runner.layer(index, self._reader, work, experts_apart, self._prefetch_step) as layer,
            rounding_layer(layer, roundings, self.unrounded),
        ):
            return run_layer(layer, work, self.states, work.new_activations(self._runner.layout.state_size))

    def _hidden_states_for_drift(self) -> torch.Tensor:
        return self._runner.hidden(self.states[range(min(DRIFT_WINDOWS, self.states.count))]).cpu()

    def _record_hidden_states(self, hidden: torch.Tensor) -> None:
        """Keep the source's hidden states after a layer, or record how far a copy's differ from them."""
        windows = range(len(hidden))
        if self._source:
            self.drift.append(_drift(self._source.by_layer[len(self.drift)][windows], hidden))
        else:
            shape = len(hidden), hidden.shape[1], hidden.shape[2]
            self.by_layer.append(Activations(self._work.folder, shape, hidden.dtype, hidden.device, on_device=False))
            self.by_layer[-1][windows] = hidden


@dataclass(frozen=True)
class TracePair:
    """The runs of a source and of a quantized copy over the same windows. `readers` has the source's first."""

    runner: Runner
    work: Workspace
    readers: tuple[WeightReader, WeightReader]
    source: Trace
    copy: Trace

    def advance(self, step: int, with_copy: bool = True) -> None:
        """Take the steps up to and including this one."""
        self.source.advance(step)
        if with_copy:
            self.copy.advance(step)

    @torch.no_grad()
    def figures(self, kinds: Sequence[str]) -> dict[str, Any]:
        """Compute the measured fields of an `Evaluation`. `kinds` has each window's kind of text, or is empty."""
        self.advance(len(self.runner.layers))
        self.copy.unrounded |= {weight.id for weight in self.runner.outside if self.copy.inputs(weight)}
        source_losses, losses, agreements, divergences = self.work.retry_on_oom(
            partial(_token_metrics, self.runner, self.work, self.readers, (self.source, self.copy))
        )
        figures: dict[str, Any] = {"drift_by_layer": self.copy.drift, **_kl_figures(divergences), "by_kind": []}
        figures["top1_agreement"], figures["top1_agreement_error"] = _mean_and_error(agreements)
        for name, token_losses in (("perplexity", losses), ("source_perplexity", source_losses)):
            loss, error = _mean_and_error(token_losses)
            figures[name] = math.exp(min(loss, 600))  # A larger exponent could overflow.
            figures[f"{name}_error"] = figures[name] * error
        for kind in dict.fromkeys(kinds):
            of_kind = divergences[torch.tensor([window_kind == kind for window_kind in kinds])]
            figures["by_kind"].append(KindOfText(kind, len(of_kind), **_kl_figures(of_kind)))
        return figures


def _kl_figures(divergences: torch.Tensor) -> dict[str, float]:
    kl, error = _mean_and_error(divergences)
    return {"kl": kl, "kl_error": error, "kl_p99": float(np.percentile(divergences.numpy(), 99))}


def _mean_and_error(by_token: torch.Tensor) -> tuple[float, float]:
    """Return the mean and its standard error. The error is taken over windows, whose tokens are not independent."""
    by_window = by_token.mean(1)
    return float(by_window.mean()), float(by_window.std() / len(by_window) ** 0.5)


def _drift(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return the root mean square of each token's relative error in the hidden state."""
    return float(((actual - expected).square().sum(-1) / expected.square().sum(-1).add(1e-30)).mean().sqrt())


def _token_metrics(
    runner: Runner, work: Workspace, readers: Sequence[WeightReader], traces: Sequence[Trace]
) -> torch.Tensor:
    """Return the source's loss, the copy's loss, their top-1 agreement and the KL divergence for each token.

    The shape is (4, windows, positions). A window's last position has no next token, and is left out.
    """
    load_head = runner.load_head if holds_heads(runner.head.size, work.batching) else runner.load_head_in_blocks
    heads, windows = [load_head(reader) for reader in readers], []  # The source's head comes first.
    if rounding := traces[1].inputs(runner.head):  # The context manager serves as a decorator here.
        heads[1] = rounding_inputs_of(runner.recorder.head, rounding)(heads[1])
    for sample, window in enumerate(work.tokens.to(runner.device)):
        parts = (trace.states[[sample]][:, :-1].split(LOGIT_TOKENS, dim=1) for trace in traces)
        figures = []
        for next_tokens, *hidden in zip(window[1:, None].split(LOGIT_TOKENS), *parts, strict=True):
            p, q = (head(part)[0].log_softmax(-1) for head, part in zip(heads, hidden, strict=True))
            losses = (-log_probs.gather(1, next_tokens)[:, 0] for log_probs in (p, q))
            kl = p.exp().mul_(p - q).sum(-1).clamp_(min=0)  # Round-off can make a lossless copy's sum negative.
            figures.append(torch.stack([*losses, p.argmax(-1) == q.argmax(-1), kl]))
        windows.append(torch.cat(figures, 1).cpu())
    return torch.stack(windows, 1).double()
