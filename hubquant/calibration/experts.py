"""Replaces transformers' routed experts by experts whose projections are modules, so that hooks can watch them.

All other parts of a model run on transformers' own code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from hubquant.calibration.transfers import upload
from hubquant.model.weights import Weight

# Mixtral's names, which other families adopted.
PROJECTION_BY_NUMBER = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ALIGNMENT = 16  # grouped_mm needs rows, and groups of rows, to be a multiple of 16 bytes.


class StopForward(Exception):
    """Raised by a hook that has seen what it needs, so that the rest of the forward pass is skipped."""


@dataclass(frozen=True)
class Routes:
    """The router's choices as rows: one for each pair of a token and a chosen expert, sorted by expert.

    - `tokens`, `experts`, `router_weights`: one entry per row. A padding row has the router weight 0.
    - `counts`, `sizes`: each expert's number of rows, without and with padding.
    - `ends`: where each expert's rows end.
    - `rows_by_token`: the numbers of each token's rows.

    Sums over rows use `embedding_bag`, which adds in a fixed order. On CUDA, `index_add_` and the gradient of
    `index_select` add in whatever order the threads arrive, so their results are not reproducible.
    """

    tokens: torch.Tensor
    experts: torch.Tensor
    router_weights: torch.Tensor
    counts: list[int]
    sizes: list[int]
    ends: torch.Tensor
    rows_by_token: torch.Tensor

    @staticmethod
    def of(chosen: torch.Tensor, router_weights: torch.Tensor, count: int, is_grouped: bool) -> "Routes":
        """Sort the `chosen` experts of each token into rows, for `count` experts.

        If `is_grouped`, every expert gets some rows, because grouped_mm may leave an empty group's gradient unwritten.
        """
        experts, slots = chosen.flatten().sort(stable=True)
        # On CUDA, bincount would wait for the device once more.
        firsts = torch.searchsorted(experts, torch.arange(count + 1, dtype=experts.dtype, device=experts.device))
        counts = (firsts[1:] - firsts[:-1]).tolist()
        sizes = [_padded(max(tokens, 1) if is_grouped else tokens) for tokens in counts]
        # `shifts` is the padding that comes before each expert's rows.
        padding = accumulate((size - tokens for size, tokens in zip(sizes, counts, strict=True)), initial=0)
        ends, shifts = upload([[*accumulate(sizes)], [*padding][:-1]], slots.dtype, slots.device)
        rows = torch.arange(sum(sizes), device=slots.device)
        filled = rows[: len(slots)] + shifts[experts]  # The rows that are not padding.
        tokens = torch.zeros_like(rows).index_copy_(0, filled, slots // chosen.shape[-1])
        sorted_weights = router_weights.flatten().index_select(0, slots)
        row_weights = router_weights.new_zeros(len(rows)).index_copy(0, filled, sorted_weights)
        rows_by_token = torch.empty_like(slots).index_copy_(0, slots, filled).view(chosen.shape)
        expert_of_row = torch.bucketize(rows, ends, right=True)
        return Routes(tokens, expert_of_row, row_weights[:, None], counts, sizes, ends.int(), rows_by_token)

    def sum_by_token(self, rows: torch.Tensor) -> torch.Tensor:
        """Add up the rows of each token, in a fixed order."""
        return nn.functional.embedding_bag(self.rows_by_token, rows, mode="sum")

    def sum_by_expert(self, rows: torch.Tensor) -> torch.Tensor:
        """Add up the rows of each expert, in a fixed order."""
        numbers = torch.arange(len(rows), dtype=self.ends.dtype, device=rows.device)
        starts = nn.functional.pad(self.ends[:-1], (1, 0))
        return nn.functional.embedding_bag(numbers, rows, starts, mode="sum")


class _Dispatch(torch.autograd.Function):
    """Copies each token's vector to the token's rows."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, routes: Routes) -> torch.Tensor:
        context.routes = routes
        return hidden.index_select(0, routes.tokens)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.routes.sum_by_token(gradient), None


class _Combine(torch.autograd.Function):
    """Sums each token's rows. Padding gets the gradient of token 0, which its router weight of 0 then cancels."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, routes: Routes) -> torch.Tensor:
        context.tokens = routes.tokens
        return routes.sum_by_token(rows)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.index_select(0, context.tokens), None


class StackedLinear(nn.Module):
    """One projection of all experts: a linear module for each, with the weights in one tensor."""

    def __init__(self, count: int, inputs: int, outputs: int, has_bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, outputs, inputs))
        self.bias = nn.Parameter(torch.empty(count, outputs)) if has_bias else None
        self.round_inputs: Callable[[torch.Tensor], torch.Tensor] | None = None  # For `run_one`, which has no hooks.

    @property
    def is_grouped(self) -> bool:
        """Whether all experts can run in one call of grouped_mm."""
        is_aligned = self.weight.is_contiguous() and not any(size % _ALIGNMENT for size in self.weight.shape[1:])
        return is_aligned and _has_grouped_mm(self.weight.device, self.weight.dtype)

    def forward(
        self, rows: torch.Tensor, routes: Routes, *, router_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the outputs, times any router weights. The inputs are scaled instead, as they have fewer columns."""
        rows = _scaled(rows, router_weights)
        if self.is_grouped:
            outputs = nn.functional.grouped_mm(rows, self.weight.mT, offs=routes.ends)
            if outputs.requires_grad:  # Interleaved gates give a strided gradient, which grouped_mm refuses.
                outputs.register_hook(torch.Tensor.contiguous)
        else:
            pairs = zip(rows.split(routes.sizes), self.weight.unbind(), strict=True)
            outputs = torch.cat(
                [nn.functional.linear(expert_rows, matrix) for expert_rows, matrix in pairs if len(expert_rows)]
            )
        return outputs if self.bias is None else outputs + _scaled(self.bias[routes.experts], router_weights)

    def run_one(
        self, expert: int, matrix: torch.Tensor, rows: torch.Tensor, router_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Run one expert, as `forward` does. Its `matrix` is passed in because the whole stack is not in memory."""
        rows = self.round_inputs(rows) if self.round_inputs else rows
        outputs = nn.functional.linear(_scaled(rows, router_weights), matrix)
        return outputs if self.bias is None else outputs.add_(_scaled(self.bias[expert], router_weights))


class Experts(nn.Module):
    """Replaces a transformers module that holds all of a layer's experts in two stacked tensors."""

    def __init__(self, count: int, hidden_size: int, inner_size: int, original: Any):
        """Take the activation function and the presence of gate and biases from the `original` module."""
        super().__init__()
        self.count, self.hidden_size, self.gating = count, hidden_size, _gating(original)
        has_bias = hasattr(original, "down_proj_bias")
        self.gate_proj = StackedLinear(count, hidden_size, inner_size, has_bias) if original.has_gate else None
        self.up_proj = StackedLinear(count, hidden_size, inner_size, has_bias)
        self.down_proj = StackedLinear(count, inner_size, hidden_size, has_bias)

    @property
    def input_projections(self) -> list[StackedLinear]:
        """The projections that read the hidden state: gate, if there is one, and up."""
        return [self.gate_proj, self.up_proj] if self.gate_proj else [self.up_proj]

    @property
    def projections(self) -> list[StackedLinear]:
        """All projections, in calling order."""
        return [*self.input_projections, self.down_proj]

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, router_weights: torch.Tensor) -> torch.Tensor:
        routes = Routes.of(chosen, router_weights.to(hidden.dtype), self.count, self.down_proj.is_grouped)
        rows = _Dispatch.apply(hidden, routes)  # type: ignore[no-untyped-call]
        inner = self.gating(*(stack(rows, routes) for stack in self.input_projections))
        outputs = self.down_proj(inner, routes, router_weights=routes.router_weights)
        return _Combine.apply(outputs, routes)  # type: ignore[no-any-return, no-untyped-call]


def adapt_experts(layer: nn.Module, stacks: Sequence[Weight]) -> dict[str, str]:
    """Replace the layer's experts by `Experts`, if they match these stacks and are of transformers' common kind.

    Return the name of each stack's module within the layer, by weight id. The result is empty if nothing was replaced.
    """
    candidates = [(name, module) for name, module in layer.named_modules() if hasattr(module, "has_gate")]
    if len(candidates) != 1 or getattr(candidates[0][1], "has_post_expert_norm", False):
        return {}
    name, original = candidates[0]
    leaves = [stack.id.rpartition(".")[2] for stack in stacks]
    projections = {PROJECTION_BY_NUMBER.get(leaf, leaf): stack for leaf, stack in zip(leaves, stacks, strict=True)}
    if projections.keys() != {"up_proj", "down_proj", *(["gate_proj"] if original.has_gate else [])}:
        return {}
    down = original.get_parameter("down_proj")
    count, hidden_size, inner_size = down.mT.shape if original.is_transposed else down.shape
    if any(stack.shape != (count, inner_size, hidden_size) for key, stack in projections.items() if key != "down_proj"):
        return {}
    with torch.device("meta"):
        layer.set_submodule(name, Experts(count, hidden_size, inner_size, original).to(down.dtype))
    return {stack.id: f"{name}.{projection}" for projection, stack in projections.items()}


def _gating(original: Any) -> Callable[..., torch.Tensor]:
    """Return the function that turns the outputs of the input projections into the down projection's inputs."""
    if not original.has_gate:
        return original.act_fn.forward  # type: ignore[no-any-return]
    apply = original._apply_gate
    if apply.__name__ == "_default_apply_gate":  # This avoids copying gate and up into one tensor.
        return lambda gate, up: original.act_fn(gate) * up
    if original.is_concatenated:
        return lambda gate, up: apply(torch.cat([gate, up], -1))
    return lambda gate, up: apply(torch.stack([gate, up], -1).flatten(-2))


def _scaled(rows: torch.Tensor, router_weights: torch.Tensor | None) -> torch.Tensor:
    return rows if router_weights is None else rows * router_weights


def _padded(tokens: int) -> int:
    """Round a row count up to one of few sizes. The CPU's matrix library caches a megabyte per matrix shape."""
    step = min(max(_ALIGNMENT, 1 << max(0, tokens.bit_length() - 5)), 128)  # About a sixteenth of the count.
    return -(-tokens // step) * step


@cache
def _has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Test whether this version of torch has grouped_mm for the device and dtype."""
    rows = torch.zeros(_ALIGNMENT, _ALIGNMENT, device=device, dtype=dtype)
    try:
        nn.functional.grouped_mm(rows, rows[None].mT, offs=rows.new_full((1,), _ALIGNMENT, dtype=torch.int32))
    except (AttributeError, RuntimeError):
        return False
    return True
