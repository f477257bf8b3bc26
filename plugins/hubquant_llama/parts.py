"""Blocks that many families share."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Entry, Kept, Linear, Role, Stored

Config = Mapping[str, Any]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def linear(name: str, role: Role, outputs: int, inputs: int, bias: bool = False) -> Iterator[Entry]:
    yield Linear(name, role, (outputs, inputs))
    if bias:
        yield Kept(f"{name}.bias", (outputs,))


def mlp(
    prefix: str, role: Role, hidden: int, inner: int, *, names: tuple[str, ...] = PROJECTIONS, bias: bool = False
) -> Iterator[Entry]:
    """A gated feed-forward block. `names` are those of its gate, up and down projections."""
    for name, shape in zip(names, ((inner, hidden), (inner, hidden), (hidden, inner)), strict=True):
        yield from linear(f"{prefix}.{name}", role, *shape, bias)


def experts(
    prefix: str,
    count: int,
    hidden: int,
    inner: int,
    *,
    names: tuple[str, ...] = PROJECTIONS,
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
) -> Iterator[Entry]:
    """Routed experts, stored either one by one under `names`, or in two `fused` tensors with the gate's rows first."""
    gate_up = (f"{prefix}.{fused[0]}", (count, 2 * inner, hidden))
    stacks = (
        Stored(*gate_up),
        Stored(*gate_up, first_row=inner),
        Stored(f"{prefix}.{fused[1]}", (count, hidden, inner)),
    )
    shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
    for projection, name, shape, stack in zip(PROJECTIONS, names, shapes, stacks, strict=True):
        each = Stored(f"{prefix}.experts.{{expert}}.{name}.weight", shape)
        yield Linear(f"{prefix}.experts.{projection}", Role.ROUTED_EXPERT, (count, *shape), (each, stack))


def gated_shared_expert(prefix: str, hidden: int, inner: int) -> Iterator[Entry]:
    """Qwen's expert for every token, with the gate that weighs its output."""
    yield from mlp(f"{prefix}.shared_expert", Role.SHARED_EXPERT, hidden, inner)
    yield Linear(f"{prefix}.shared_expert_gate", Role.GATE, (1, hidden))
