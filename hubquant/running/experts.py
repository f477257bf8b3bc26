"""The one piece of model code that is ours: routed experts as plain linear layers, which hooks can watch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from hubquant.model.weights import Weight

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # Mixtral's names, which other families took up.


class Enough(Exception):
    """Raised by a hook that has seen what it needs, so that the rest of the layer does not run."""


class Experts(nn.Module):
    """Stands in for transformers' modules that hold all of a layer's experts in two stacked tensors."""

    def __init__(self, count: int, hidden: int, inner: int, stock: Any):
        """`stock` is the module that it stands in for."""
        super().__init__()
        self.gating = _gating(stock)
        self.gate_proj = nn.ModuleList(nn.Linear(hidden, inner, bias=False) for _ in range(count) if stock.has_gate)
        self.up_proj = nn.ModuleList(nn.Linear(hidden, inner, bias=False) for _ in range(count))
        self.down_proj = nn.ModuleList(nn.Linear(inner, hidden, bias=False) for _ in range(count))
        if hasattr(stock, "down_proj_bias"):  # One tensor for each stack, as the architecture has them.
            for stack, outputs in ((self.gate_proj, inner), (self.up_proj, inner), (self.down_proj, hidden)):
                if stack:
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
                inner = self.gating(*(_run(stack, expert, inputs) for stack in (self.gate_proj, self.up_proj) if stack))
                output.index_add_(0, tokens, _run(self.down_proj, expert, inner) * self.shares)
            except Enough:  # The other experts' hooks have yet to see their tokens.
                stopped = True
        self.shares = torch.ones(())  # Or it would keep this batch's graph alive.
        if stopped:
            raise Enough
        return output


def adapt_experts(layer: nn.Module, stacks: Sequence[Weight]) -> dict[str, str]:
    """Puts `Experts` in the place of the layer's own, if they are these stacks and of transformers' common kind.

    Returns, by its id, the name that each stack then has within the layer.
    """
    found = [(name, module) for name, module in layer.named_modules() if hasattr(module, "has_gate")]
    if len(found) != 1 or getattr(found[0][1], "has_post_expert_norm", False):
        return {}
    name, stock = found[0]
    leaves = [stack.id.rpartition(".")[2] for stack in stacks]
    projections = {_PROJECTIONS.get(leaf, leaf): stack for leaf, stack in zip(leaves, stacks, strict=True)}
    if projections.keys() != {"up_proj", "down_proj", *(["gate_proj"] if stock.has_gate else [])}:
        return {}
    down = stock.get_parameter("down_proj")
    count, hidden, inner = down.mT.shape if stock.is_transposed else down.shape
    if any(stack.shape != (count, inner, hidden) for key, stack in projections.items() if key != "down_proj"):
        return {}
    with torch.device("meta"):
        layer.set_submodule(name, Experts(count, hidden, inner, stock).to(down.dtype))
    return {stack.id: f"{name}.{projection}" for projection, stack in projections.items()}


def _gating(stock: Any) -> Callable[..., torch.Tensor]:
    """What becomes of the outputs of the gate, if there is one, and the up projection."""
    if not stock.has_gate:
        return stock.act_fn.forward  # type: ignore[no-any-return]
    apply = stock._apply_gate
    if apply.__name__ == "_default_apply_gate":  # This spares a copy of both.
        return lambda gate, up: stock.act_fn(gate) * up
    if stock.is_concatenated:
        return lambda gate, up: apply(torch.cat([gate, up], -1))
    return lambda gate, up: apply(torch.stack([gate, up], -1).flatten(-2))


def _run(stack: nn.ModuleList, expert: int, inputs: torch.Tensor) -> torch.Tensor:
    outputs: torch.Tensor = stack[expert](inputs)
    return outputs + stack.get_parameter("bias")[expert] if hasattr(stack, "bias") else outputs
