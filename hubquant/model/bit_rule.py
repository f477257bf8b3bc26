"""The default bit rule, which spends a budget of bits by the model's structure alone.

It is the static rule of OptiQ's published recipes, and at 2.5 bpw it reproduces them entry for entry.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from hubquant.model.entries import Module, Role

_ATTENTION = (Role.ATTENTION, Role.LINEAR_ATTENTION)
_PROTECTED = (Role.HEAD, Role.ROUTER, Role.SHARED_EXPERT)
_LONGEST_LOW_RUN = 3


def raise_until(
    modules: Sequence[Module], start: int, steps: Iterable[tuple[Module, int]], bpw: float
) -> dict[str, int]:
    """Widths by module name: all begin at `start`, and `steps` raise them in order until their mean reaches `bpw`."""
    bits = {module.name: start for module in modules}
    size = sum(module.size for module in modules)
    spent = start * size
    for module, width in steps:
        if spent / size >= bpw:
            break
        if width > bits[module.name]:
            spent += (width - bits[module.name]) * module.size
            bits[module.name] = width
    return bits


def structural_bits(modules: Sequence[Module], bpw: float, widths: Sequence[int]) -> dict[str, int]:
    """Mix the two of `widths` that enclose `bpw`, giving the higher to what matters most per byte."""
    low = max(width for width in widths if width <= bpw)
    if low == bpw:
        return {module.name: low for module in modules}
    # 2 bits lose so much that a module worth saving from them is worth 4.
    high = min(width for width in widths if width > max(low, 3))

    layers: dict[int, list[Module]] = defaultdict(list)
    for module in modules:
        if module.layer is not None:
            layers[module.layer].append(module)
    depth = max(layers, default=0) + 1
    scores = {module.name: _score(module, depth) for module in modules}
    floor = {m.name for members in layers.values() for m in [m for m in members if m.role in _ATTENTION][-2:]}
    order = sorted(modules, key=lambda m: (m.name not in floor, -scores[m.name] / m.size, m.name))
    bits = raise_until(modules, low, ((module, high) for module in order), bpw)
    return bits | {module.name: high for module in _run_breakers(layers, bits, low, scores)}


def _score(module: Module, depth: int) -> float:
    if module.layer is None:
        return 100.0 if module.role is Role.HEAD else 1.0
    distance = min(module.layer, depth - 1 - module.layer)
    score = (0.90, 0.65)[distance] if distance < 2 else 0.30 + 0.15 * (1 - distance / (depth / 2))
    score += {Role.ATTENTION: 0.30, Role.ROUTED_EXPERT: -0.10}.get(module.role, 0.0)
    return min(score, 1.0) * (100 if distance == 0 or module.role in _PROTECTED else 1)


def _run_breakers(
    layers: Mapping[int, list[Module]], bits: Mapping[str, int], low: int, scores: Mapping[str, float]
) -> Iterable[Module]:
    """The guard: errors compound over a long run of mostly low layers, so each third layer gets a module raised."""
    lows = {layer: [m for m in members if bits[m.name] == low] for layer, members in layers.items()}
    for mostly_low, group in groupby(sorted(layers), key=lambda layer: 2 * len(lows[layer]) > len(layers[layer])):
        run = list(group)
        if mostly_low and len(run) > _LONGEST_LOW_RUN:
            for layer in run[::_LONGEST_LOW_RUN]:
                yield max(reversed(lows[layer]), key=lambda module: scores[module.name])
