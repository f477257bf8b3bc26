"""The entries of the blocks that many families share: linear layers, feed-forward blocks and experts."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.plugin import Entry, Kept, Linear, Role, Stored

Config = Mapping[str, Any]  # The keys and values of a config.json, or of a config that is nested in it.
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_PROJECTIONS = ("w1", "w3", "w2")  # The same three projections, as Mixtral, DeepSeek V4 and LFM2 name them.
PROJECTION_BY_NUMBER = dict(zip(NUMBERED_PROJECTIONS, PROJECTIONS, strict=True))


def rename_words(name: str, words: Mapping[str, str]) -> str:
    """Replace each word of a dotted name that is a key of `words`."""
    return ".".join(words.get(word, word) for word in name.split("."))


def linear(name: str, role: Role, outputs: int, inputs: int, bias: bool = False) -> Iterator[Entry]:
    """Yield a matrix that may be quantized, and its bias if it has one."""
    yield Linear(name, role, (outputs, inputs))
    if bias:
        yield Kept(f"{name}.bias", (outputs,))


def kept_with_bias(name: str, *shape: int, mlx_axes: tuple[int, ...] = ()) -> Iterator[Entry]:
    """Yield the weight and the bias of a module that stays float, such as a norm or a matrix of a vision tower."""
    yield Kept(f"{name}.weight", shape, mlx_axes=mlx_axes)
    yield Kept(f"{name}.bias", shape[:1])


def mlp(
    prefix: str, role: Role, hidden: int, inner: int, *, names: tuple[str, ...] = PROJECTIONS, bias: bool = False
) -> Iterator[Entry]:
    """Yield a gated feed-forward block. `names` names its gate, up and down projections."""
    for name, shape in zip(names, ((inner, hidden), (inner, hidden), (hidden, inner)), strict=True):
        yield from linear(f"{prefix}.{name}", role, *shape, bias)


def fused_mlp(
    prefix: str, role: Role, hidden: int, inner: int, *, names: tuple[str, str] = ("gate_up_proj", "down_proj")
) -> Iterator[Entry]:
    """Yield a gated feed-forward block whose gate and up projections are one matrix, with the gate's rows first."""
    yield Linear(f"{prefix}.{names[0]}", role, (2 * inner, hidden))
    yield Linear(f"{prefix}.{names[1]}", role, (hidden, inner))


def ungated_mlp(
    prefix: str, role: Role, hidden: int, inner: int, *, names: tuple[str, ...] = PROJECTIONS[1:], bias: bool = False
) -> Iterator[Entry]:
    """Yield a feed-forward block that has no gate. `names` names its up and down projections."""
    yield from linear(f"{prefix}.{names[0]}", role, inner, hidden, bias)
    yield from linear(f"{prefix}.{names[1]}", role, hidden, inner, bias)


def experts(
    prefix: str,
    count: int,
    hidden: int,
    inner: int,
    *,
    names: tuple[str, ...] = PROJECTIONS,
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
) -> Iterator[Entry]:
    """Yield the gate, up and down stacks of `count` routed experts.

    A source may store the experts one by one under `names`, or in two `fused` tensors with the gate's rows first.
    """
    gate_up = (f"{prefix}.{fused[0]}", (count, 2 * inner, hidden))
    stacks = (
        Stored(*gate_up),
        Stored(*gate_up, first_row=inner),
        Stored(f"{prefix}.{fused[1]}", (count, hidden, inner)),
    )
    shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
    for projection, name, shape, stack in zip(PROJECTIONS, names, shapes, stacks, strict=True):
        per_expert = Stored(f"{prefix}.experts.{{expert}}.{name}.weight", shape)
        yield Linear(f"{prefix}.experts.{projection}", Role.ROUTED_EXPERT, (count, *shape), (per_expert, stack))


def gated_shared_expert(prefix: str, hidden: int, inner: int) -> Iterator[Entry]:
    """Yield Qwen's shared expert, which every token passes through, and the gate that weighs its output."""
    yield from mlp(f"{prefix}.shared_expert", Role.SHARED_EXPERT, hidden, inner)
    yield Linear(f"{prefix}.shared_expert_gate", Role.GATE, (1, hidden))
