"""Collects the second moments of the inputs of a layer's linear modules: their Hessians, or only the diagonals."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from hubquant.calibration.experts import Routes, StopForward
from hubquant.calibration.layer import Layer, replace_forward
from hubquant.calibration.routing import ExpertInputs
from hubquant.calibration.workspace import Activations, Workspace
from hubquant.model.weights import Weight

_STRIP, _FEWEST_TOKENS_FOR_STRIPS = 128, 512  # See `Moments.add`. With fewer tokens, strips save no time.
_DRAWN_PER_COLUMN = 4  # At least this many tokens are drawn for each column of an expert's matrix.
_FIXED_POINT = 2.0**32  # Leaves room in 64 bits for two billion tokens of weight 1.


@dataclass
class Moments:
    """Sums over the `tokens` that reached a module: of x xᵀ (the Hessian), or only of its diagonal.

    Only the lower triangle of a Hessian's `sums` is sure to be filled. Read `hessian` for the whole matrix.
    `experts_per_token` is above 1 only for a routed expert. It says how many experts' outputs a token averages.
    """

    sums: torch.Tensor
    tokens: int = 0
    experts_per_token: int = field(default=1, kw_only=True)

    @staticmethod
    def empty(columns: int, full: bool, device: torch.device) -> "Moments":
        """Return zero sums for a `full` Hessian, or else for its diagonal."""
        return Moments(torch.zeros((columns, columns) if full else (columns,), device=device))

    @staticmethod
    def of_expert(inputs: ExpertInputs, columns: int, full: bool, device: torch.device) -> "Moments":
        """Compute an expert's moments. Tokens are weighted by the router, which also scales the expert's errors."""
        moments = Moments.empty(columns, full, device)
        if not inputs.tokens:
            return moments
        if full and (drawn := draw_tokens(inputs, columns)):
            for rows in inputs.rows(drawn.numbers):
                moments.add(rows)
            return Moments(moments.sums.mul_(drawn.weight), inputs.tokens)
        factors = inputs.hessian_factors if full else inputs.router_weights
        for rows, chunk_factors in zip(inputs.rows(), factors.split(inputs.chunk_size), strict=True):
            moments.add(rows * chunk_factors)
        return Moments(moments.sums, inputs.tokens)

    @property
    def importance(self) -> torch.Tensor:
        """Each input channel's sum of squares, which is the Hessian's diagonal."""
        return self.sums.diagonal() if self.sums.ndim == 2 else self.sums

    @property
    def hessian(self) -> torch.Tensor:
        """The whole symmetric matrix, as a new tensor."""
        below = self.sums.tril(-1)
        whole = below.T.contiguous().add_(below)  # Adding a transposed view is several times as slow.
        whole.diagonal().copy_(self.sums.diagonal())
        return whole

    def add(self, inputs: torch.Tensor) -> None:
        """Add the vectors along the last axis of `inputs`."""
        rows = inputs.flatten(0, -2)
        self.tokens += len(rows)
        if self.sums.ndim == 1:
            self.sums += rows.float().square().sum(0)
            return
        # On a CPU, only the lower triangle is computed, in horizontal strips. That saves nearly half of the work.
        in_strips = rows.device.type == "cpu" and len(rows) >= _FEWEST_TOKENS_FOR_STRIPS
        step = max(_STRIP, rows.shape[1] // 8) if in_strips else rows.shape[1]
        for stop in range(step, rows.shape[1] + step, step):
            add_product(self.sums[stop - step : stop, :stop], rows[:, stop - step : stop].T, rows[:, :stop])


@dataclass
class SharedMoments(Moments):
    """Moments that stand in for those of a layer's experts with too few tokens.

    `prepared` caches the result of `Method.prepare` by group size, so that a layer factors this Hessian only once.
    """

    prepared: dict[int, Any] = field(default_factory=dict)


class TokenDraw(NamedTuple):
    """The indices of the rows sampled from an expert's inputs. Each row counts with the same `weight`."""

    numbers: torch.Tensor
    weight: torch.Tensor


def draw_tokens(inputs: ExpertInputs, columns: int) -> TokenDraw | None:
    """Sample a quarter of an expert's tokens in proportion to their weight, or return None if that would save little.

    A few heavily weighted tokens dominate an expert's Hessian, so the sample gives nearly the same matrix. This is
    systematic sampling, which needs no random numbers.
    """
    count = max(inputs.tokens // 4, _DRAWN_PER_COLUMN * columns) // _STRIP * _STRIP
    if not 0 < 2 * count <= inputs.tokens:
        return None
    # On CUDA a running sum adds in a varying order, which changes a sum of floats but not one of integers.
    fixed_point = inputs.hessian_factors.flatten().float().square().mul_(_FIXED_POINT).long()
    cumulative = fixed_point.cumsum(0) / _FIXED_POINT
    spacing = cumulative[-1] / count
    numbers = torch.searchsorted(cumulative, (torch.arange(count, device=cumulative.device) + 0.5) * spacing)
    return TokenDraw(numbers.clamp_(max=inputs.tokens - 1), spacing)


def add_product(sums: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Add `left @ right` to float32 `sums`, whatever the dtype of the factors."""
    if left.dtype == sums.dtype:
        sums.addmm_(left, right)
    elif left.is_cuda:  # A GPU sums few, large batches, so rounding errors would not average out.
        sums += torch.mm(left, right, out_dtype=torch.float32)
    else:
        sums += torch.mm(left, right)


def importance_of(moments: Sequence[Moments]) -> torch.Tensor:
    """Stack the importances of several matrices, as (matrices, columns)."""
    return torch.stack([matrix_moments.importance for matrix_moments in moments])


def group_by_input(layer: Layer, weights: Sequence[Weight], probe: torch.Tensor) -> list[list[Weight] | None]:
    """Group the weights whose modules get the same input, in the order in which the layer calls them.

    None stands for the experts, if they run separately. Weights whose modules are never called are left out.
    """
    seen: set[str] = set()
    # Keep a reference to each input, so that no other tensor can reuse its address.
    inputs: dict[object, tuple[torch.Tensor, list[Weight]]] = {}

    def record_input(weight: Weight, _: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        if weight.id not in seen and arguments and arguments[0].shape[-1] == weight.columns:
            seen.add(weight.id)
            inputs.setdefault((arguments[0].data_ptr(), weight.columns), (arguments[0], []))[1].append(weight)

    def record_experts(hidden: torch.Tensor, *_: Any) -> torch.Tensor:
        inputs["experts"] = hidden, []
        return hidden.clone()

    with ExitStack() as hooks, torch.no_grad(), replace_forward(layer.experts, record_experts):
        for weight in weights:
            hooks.enter_context(layer.linears[weight.id].register_forward_pre_hook(partial(record_input, weight)))
        layer(probe)
    return [members or None for _, members in inputs.values()]


def observe(
    layer: Layer,
    work: Workspace,
    watched: Sequence[Weight],
    states: Activations,
    full: bool,
    into: Activations | None = None,
    max_tokens: int | None = None,
    may_stop: bool = False,
) -> list[list[Moments]]:
    """Run the text through the layer, and return the input moments of each matrix of each `watched` weight.

    - `full`: collect whole Hessians, and not only their diagonals.
    - `into`: store the layer's outputs here. Without it, each batch stops at the last watched weight.
    - `max_tokens`: use only this many tokens for a weight that is a single matrix.
    - `may_stop`: skip the batches after `max_tokens`. Leave it off if other hooks need the whole text.
    """

    def watch(moments: list[Moments], is_last: bool, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        if isinstance(arguments[-1], Routes):
            _add_routed(moments, *arguments)
        elif len(moments) == 1:
            tokens_left = max_tokens - moments[0].tokens if max_tokens else None
            if len(rows := arguments[0].flatten(0, -2)[:tokens_left]):
                moments[0].add(rows)
        else:  # In a block-diagonal module, the second-to-last axis says which matrix gets a vector.
            for block_moments, inputs in zip(moments, arguments[0].unbind(-2), strict=True):
                block_moments.add(inputs)
        if is_last:
            raise StopForward

    collected = [[Moments.empty(weight.columns, full, work.device) for _ in weight.pieces] for weight in watched]
    with ExitStack() as hooks, torch.no_grad():
        for weight, moments in zip(watched, collected, strict=True):
            hook = partial(watch, moments, not into and weight is watched[-1])
            hooks.enter_context(layer.linears[weight.id].register_forward_pre_hook(hook))
        for batch in work.batches():
            if may_stop and all(moments[0].tokens == max_tokens for moments in collected):
                break
            with suppress(StopForward):
                output = layer(states[batch])
                if into:
                    into[batch] = output
    return collected


def _add_routed(moments: Sequence[Moments], rows: torch.Tensor, routes: Routes) -> None:
    """Add the inputs of experts that run inside the layer's forward pass. Only their diagonals are collected."""
    sums = routes.sum_by_expert((rows * routes.router_weights).float().square_())
    torch._foreach_add_([expert_moments.sums for expert_moments in moments], sums.unbind())
    for expert_moments, tokens in zip(moments, routes.counts, strict=True):
        expert_moments.tokens += tokens
