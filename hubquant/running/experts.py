"""The one piece of model code that is ours: routed experts as plain linear layers, which hooks can watch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class Enough(Exception):
    """Raised by a hook that has seen what it needs, so that the rest of the layer does not run."""


class Experts(nn.Module):
    """Stands in for transformers' modules that hold all of a layer's experts in two stacked tensors."""

    def __init__(self, count: int, hidden: int, inner: int, stock: nn.Module):
        """`stock` is the module that it stands in for."""
        super().__init__()
        self.gating = _gating(stock)
        self.gate_proj = nn.ModuleList(nn.Linear(hidden, inner, bias=False) for _ in range(count))
        self.up_proj = nn.ModuleList(nn.Linear(hidden, inner, bias=False) for _ in range(count))
        self.down_proj = nn.ModuleList(nn.Linear(inner, hidden, bias=False) for _ in range(count))
        if hasattr(stock, "down_proj_bias"):  # One tensor for each stack, as the architecture has them.
            for stack, outputs in ((self.gate_proj, inner), (self.up_proj, inner), (self.down_proj, hidden)):
                stack.bias = nn.Parameter(torch.empty(count, outputs))
        # Of the expert that is running: how many tokens it has, and the router's weight for each (0 for padding).
        self.tokens, self.shares = 0, torch.ones(())

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        output, stopped = torch.zeros_like(hidden), False
        slots = chosen.flatten().argsort(stable=True)
        for expert, mine in enumerate(slots.split(chosen.flatten().bincount().tolist())):
            if not len(mine):
                continue
            # The CPU's matrix library keeps a megabyte for each shape that it meets, so padding keeps shapes few.
            self.tokens, padding = len(mine), -len(mine) % max(16, 1 << max(0, len(mine).bit_length() - 4))
            tokens = nn.functional.pad(mine // chosen.shape[1], (0, padding))
            self.shares = nn.functional.pad(shares.flatten()[mine], (0, padding))[:, None].to(hidden.dtype)
            inputs = hidden[tokens]
            try:
                inner = self.gating(_run(self.gate_proj, expert, inputs), _run(self.up_proj, expert, inputs))
                output.index_add_(0, tokens, _run(self.down_proj, expert, inner) * self.shares)
            except Enough:  # The other experts' hooks have yet to see their tokens.
                stopped = True
        self.shares = torch.ones(())  # Or it would keep this batch's graph alive.
        if stopped:
            raise Enough
        return output


def _gating(stock: Any) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """How the gate's and the up projection's outputs combine."""
    if getattr(stock, "is_concatenated", True):
        activation = stock.act_fn
        return lambda gate, up: activation(gate) * up
    apply = stock._apply_gate  # It takes the two interleaved.
    return lambda gate, up: apply(torch.stack([gate, up], -1).flatten(-2))


def _run(stack: nn.ModuleList, expert: int, inputs: torch.Tensor) -> torch.Tensor:
    outputs: torch.Tensor = stack[expert](inputs)
    return outputs + stack.get_parameter("bias")[expert] if hasattr(stack, "bias") else outputs
