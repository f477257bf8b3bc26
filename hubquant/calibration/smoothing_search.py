"""Finds where a layer can be smoothed, and by how much. `model/smoothing.py` says what smoothing is.

No family has to declare which weights can be rescaled together. Each candidate is tried on a few tokens with powers of
two, which floats multiply exactly. A candidate passes only if the layer's outputs keep every bit. So a bias, a clamp or
an unknown consumer rules a candidate out.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from hubquant.calibration.layer import Layer, replace_forward
from hubquant.model.entries import Role
from hubquant.model.importances import Importances, usable_rows
from hubquant.model.smoothing import Smoothing, choose_steps
from hubquant.model.weights import Weight

# A norm that adds 1 to its weight stores a small gain as a number near -1, where bfloat16 is too coarse for it.
_LEAST_OFFSET_GAIN = 0.25


@torch.no_grad()
def find_smoothings(
    layer: Layer, norms: Mapping[str, nn.Module], tokens: torch.Tensor, importances: Importances
) -> list[Smoothing]:
    """Return the smoothings of a layer whose experts run separately. `tokens` are a few states that enter it."""
    trial, found = _Trial(layer, tokens), []
    trial.record(norms)
    for producer, consumers, offset, limits in (*_after_norms(trial, norms), *_inside_feed_forwards(trial)):
        if consumers[0] not in importances:
            continue
        sums = importances[consumers[0]].sums.sum(0)  # The sum is over the experts.
        if usable_rows(sums[None])[0]:
            found.append(Smoothing(producer, tuple(consumers), offset, choose_steps(sums, limits)))
    return found


@dataclass
class _Trial:
    """Runs a layer on a few tokens. `inputs` has what each matrix reads, and `calls` each norm's call and output."""

    layer: Layer
    tokens: torch.Tensor
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    calls: dict[str, tuple[tuple[Any, ...], dict[str, Any], torch.Tensor]] = field(default_factory=dict)
    expected: torch.Tensor = field(init=False)

    @property
    def routed(self) -> Sequence[Weight]:
        """The experts' projections that read the hidden state."""
        return self.layer.stacks[:-1]

    def record(self, norms: Mapping[str, nn.Module]) -> None:
        """Run the unchanged layer, and fill `inputs`, `calls` and `expected`."""

        def record_input(id: str, _: nn.Module, arguments: tuple[Any, ...]) -> None:
            if arguments and arguments[0].shape[-1] == self.layer.matrices[id].weight.columns:
                self.inputs[id] = arguments[0].clone()

        def record_call(
            id: str, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any
        ) -> None:
            if isinstance(output, torch.Tensor):
                self.calls[id] = arguments, keywords, output.clone()

        with ExitStack() as hooks:
            for id, module in self.layer.linears.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(record_input, id)))
            for id, module in norms.items():
                hooks.enter_context(module.register_forward_hook(partial(record_call, id), with_kwargs=True))
            self.expected = self._run(None)

    def columns_of_untried_matrices(self) -> set[int]:
        """Return the column counts of the matrices that may read a norm's output, though the trial cannot show it.

        Such a matrix was not called as a module, or belongs to an indexer, which picks all tokens of a short text.
        """
        layer = self.layer
        called = (id for id in self.inputs.keys() & layer.linears if layer.matrices[id].weight.role is not Role.INDEXER)
        tried = {layer.linears[id].weight for id in called} | set(layer.experts.parameters() if layer.experts else ())
        return {each.shape[-1] for each in layer.module.parameters() if each.ndim > 1 and each not in tried}

    def cancels(self, consumers: Sequence[str], factors: torch.Tensor) -> bool:
        """Tell whether the outputs are the recorded ones, if these matrices' columns are divided by the factors."""
        with ExitStack() as changes:
            for id in set(consumers) & self.layer.matrices.keys():
                changes.enter_context(_multiplied(self.layer.matrices[id].live, 1 / factors))
            is_routed = any(stack.id in consumers for stack in self.routed)
            return torch.equal(self._run(1 / factors if is_routed else 1), self.expected)

    def _run(self, expert_factors: torch.Tensor | int | None) -> torch.Tensor:
        """Run the layer. The experts are replaced by a product that shows any change in their inputs or routing."""

        def experts(hidden: torch.Tensor, chosen: torch.Tensor, router_weights: torch.Tensor) -> torch.Tensor:
            if expert_factors is None:
                self.inputs.update(dict.fromkeys((stack.id for stack in self.routed), hidden.clone()))
            choice = (router_weights * (1 + chosen)).sum(-1, keepdim=True)
            return (hidden * (1 if expert_factors is None else expert_factors) * choice).to(hidden.dtype)

        with replace_forward(self.layer.experts, experts):
            return self.layer(self.tokens.clone())


class _Candidate(NamedTuple):
    """Weights that can be rescaled together, as in `Smoothing`. `limits` has the largest factor of each channel."""

    producer: str
    consumers: list[str]
    offset: int = 0
    limits: np.ndarray | float = np.inf


def _after_norms(trial: _Trial, norms: Mapping[str, nn.Module]) -> Iterator[_Candidate]:
    """Yield each norm whose output goes to matrices, and nowhere else."""
    untried_columns = trial.columns_of_untried_matrices()
    for id, (arguments, keywords, output) in trial.calls.items():
        norm, gains = norms[id], norms[id].get_parameter("weight")
        readers = (reader for reader, inputs in trial.inputs.items() if inputs.shape[-1] == len(gains))
        consumers = [reader for reader in readers if _are_equal(trial.inputs[reader], output)]
        if (
            not consumers
            or len(gains) in untried_columns
            or (offset := _gain_offset(norm, arguments, keywords)) is None
        ):
            continue
        factors = _trial_factors(len(gains), output)
        with norm.register_forward_hook(lambda _, __, output, factors=factors: output * factors):
            cancels = trial.cancels(consumers, factors)
        if cancels:
            limits = (gains.float() + 1).abs().cpu().numpy() / _LEAST_OFFSET_GAIN if offset else np.inf
            yield _Candidate(id, consumers, offset, limits)


def _inside_feed_forwards(trial: _Trial) -> Iterator[_Candidate]:
    """Yield each up projection with its down projection. A fused matrix has the gate's rows first."""
    roles = Role.FEED_FORWARD, Role.SHARED_EXPERT
    called = (trial.layer.matrices[id] for id in trial.inputs if id in trial.layer.matrices)
    matrices = [each for each in called if each.weight.role in roles and len(each.weight.shape) == 2]
    for position, down in enumerate(matrices):
        channels = down.weight.columns
        factors = _trial_factors(channels, down.live)
        for up in reversed(matrices[max(0, position - 2) : position]):
            if up.weight.shape[0] in (channels, 2 * channels):
                with _multiplied(up.live[0, -channels:], factors[:, None]):
                    cancels = trial.cancels([down.weight.id], factors)
                if cancels:
                    yield _Candidate(up.weight.id, [down.weight.id])
                    break


def _gain_offset(norm: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int | None:
    """Return what the norm adds to its weight to get each channel's gain. Return None for another kind of norm."""
    weight = norm.get_parameter("weight")
    factors = _trial_factors(len(weight), weight)

    def output(values: torch.Tensor) -> Any:
        return torch.func.functional_call(norm, {"weight": values}, arguments, keywords)

    for offset in (0, 1):
        normalized = output(torch.ones_like(factors) - offset)  # The output with a gain of 1.
        if normalized.any() and torch.equal(output(factors - offset), normalized * factors):
            return offset
    return None


def _trial_factors(channels: int, like: torch.Tensor) -> torch.Tensor:
    """Return powers of two in a random order, so that the trial also notices channels that change places."""
    return like.new_tensor(2.0 ** np.random.default_rng(0).integers(0, 7, channels))


def _are_equal(inputs: torch.Tensor, output: torch.Tensor) -> bool:
    return inputs.numel() == output.numel() and torch.equal(inputs.flatten().float(), output.flatten().float())


@contextmanager
def _multiplied(values: torch.Tensor, powers_of_two: torch.Tensor) -> Iterator[None]:
    values.mul_(powers_of_two)
    try:
        yield
    finally:
        values.div_(powers_of_two)
