"""The widths that DeepSeek's models, and other mixtures of experts, get by default."""

from collections.abc import Mapping, Sequence

from hubquant.plugin import Architecture, Module, Part, Role, raise_until

# `down` adds its error straight to the residual stream, and in sensitivity measurements `up` mattered more than `gate`.
_PROJECTION_ORDER = ("down_proj", "up_proj", "gate_proj")
# A token meets one routed expert in 7 to 25, and a bit quarters the squared error. So other weights are worth 2 more.
_LEAD = 2


class DeepSeekBits(Architecture):
    def bits(self, modules: Sequence[Module], bpw: float, widths: Sequence[int]) -> Mapping[str, int]:
        """One ladder from the narrowest width to the widest, so that more bpw never lowers a module."""
        # Every token meets these, and they are under 3% of a release, so all of them at 8 bits cost under 0.2 bpw.
        groups = _always_active(modules), _routed(modules)
        # Each bit halves the error, so a bit buys most where the width is lowest: a group climbs a width at a time.
        steps = ((module, width) for group in groups for width in widths[1:] for module in group)
        return raise_until(modules, widths[0], steps, bpw)

    def own_bits(self, modules: Sequence[Module], width: int) -> Mapping[str, int]:
        is_dspark = any(module.role is Role.MARKOV_HEAD for module in modules)
        return {m.name: _drafter_bits(m, is_dspark) if m.part is Part.MTP else _table_bits(m, width) for m in modules}


class MixtureBits(Architecture):
    """For mixtures in which too many weights are always active to take them all to 8 bits first."""

    def bits(self, modules: Sequence[Module], bpw: float, widths: Sequence[int]) -> Mapping[str, int]:
        """Routers climb first. What every token meets then stays two bits ahead of the routed experts."""
        if not (routed := _routed(modules)):
            return super().bits(modules, bpw, widths)
        routers = [(module, widths[-1]) for module in modules if module.role is Role.ROUTER]
        steps = [(module, width) for group in (_always_active(modules), routed) for width in widths for module in group]
        steps.sort(key=lambda step: step[1] if step[0].role is Role.ROUTED_EXPERT else step[1] - _LEAD)
        return raise_until(modules, widths[0], [*routers, *steps], bpw)


def _always_active(modules: Sequence[Module]) -> list[Module]:
    """The modules that every token meets. The smallest go first, because they are the cheapest to save."""
    return sorted((module for module in modules if module.role is not Role.ROUTED_EXPERT), key=lambda m: m.size)


def _routed(modules: Sequence[Module]) -> list[Module]:
    """The routed experts, in the order in which they are raised."""
    last = max(module.layer or 0 for module in modules)

    def from_both_ends(module: Module) -> tuple[int, int, int]:
        # An early layer's error passes through all others, and no later layer can correct a late one's.
        layer = module.layer or 0
        return min(layer, last - layer), layer, _PROJECTION_ORDER.index(module.name.rpartition(".")[2])

    return sorted((module for module in modules if module.role is Role.ROUTED_EXPERT), key=from_both_ends)


def _table_bits(module: Module, width: int) -> int:
    if module.role is Role.EMBEDDING:
        return 8  # It is 0.2% of a release at most, so narrowing it would save nothing.
    # Published trials of engram found 6 bits harmless and 4 bits slightly worse, and went no lower. The tables are a
    # quarter of V4.1's weights, so only models below 4 bits take that loss.
    return 4 if width < 4 else max(width, 6)


def _drafter_bits(module: Module, is_dspark: bool) -> int:
    """The source's own widths, whatever the model's: a rejected draft costs more time than its bytes are worth."""
    if module.role is Role.ROUTED_EXPERT:
        return 4
    # MXFP8 has more scales than the source's FP8. DSpark makes up for that by narrowing its bf16 Markov head. The
    # classic drafter has none, so its queries pay: their error only shifts attention scores.
    return 6 if not is_dspark and module.name.endswith(".wq_b") else 8
