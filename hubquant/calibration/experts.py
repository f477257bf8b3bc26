"""The one piece of model code that is ours: routed experts as plain linear layers, which hooks can watch."""

from collections.abc import Callable

import torch
from torch import nn


class Enough(Exception):
    """Raised by a hook that has seen what it needs, so that the rest of the layer does not run."""


class Experts(nn.Module):
    """Stands in for transformers' modules that hold all of a layer's experts in two stacked tensors."""

    def __init__(self, count: int, hidden: int, inner: int, activation: Callable[[torch.Tensor], torch.Tensor]):
        super().__init__()
        self.activation = activation
        self.gate_proj = nn.ModuleList(nn.Linear(hidden, inner, bias=False) for _ in range(count))
        self.up_proj = nn.ModuleList(nn.Linear(hidden, inner, bias=False) for _ in range(count))
        self.down_proj = nn.ModuleList(nn.Linear(inner, hidden, bias=False) for _ in range(count))
        self.shares = torch.ones(())  # The router's weight for each token of the expert that is running.

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        output, stopped = torch.zeros_like(hidden), False
        slots = chosen.flatten().argsort(stable=True)
        for expert, mine in enumerate(slots.split(chosen.flatten().bincount().tolist())):
            if not len(mine):
                continue
            tokens = mine // chosen.shape[1]
            inputs, self.shares = hidden[tokens], shares.flatten()[mine, None].to(hidden.dtype)
            try:
                inner = self.activation(self.gate_proj[expert](inputs)) * self.up_proj[expert](inputs)
                output.index_add_(0, tokens, self.down_proj[expert](inner) * self.shares)
            except Enough:  # The other experts' hooks have yet to see their tokens.
                stopped = True
        if stopped:
            raise Enough
        return output
