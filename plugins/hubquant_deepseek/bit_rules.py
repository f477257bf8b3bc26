"""The widths that DeepSeek's models get by default."""

from collections.abc import Mapping, Sequence

from hubquant.plugin import Architecture, Module, Part, Role, raise_until

# `down` adds its error straight to the residual stream, and in sensitivity measurements `up` mattered more than `gate`.
_PROJECTION_ORDER = ("down_proj", "up_proj", "gate_proj")


class DeepSeekBits(Architecture):
    def bits(self, modules: Sequence[Module], bpw: float, widths: Sequence[int]) -> Mapping[str, int]:
        """One ladder from the narrowest width to the widest, so that more bpw never lowers a module."""
        last = max(module.layer or 0 for module in modules)

        def from_both_ends(module: Module) -> tuple[int, int, int]:
            # An early layer's error passes through all others, and no later layer can correct a late one's.
            layer = module.layer or 0
            return min(layer, last - layer), layer, _PROJECTION_ORDER.index(module.name.rpartition(".")[2])

        # Every token meets these, and they are under 3% of a release, so all of them at 8 bits cost under 0.2 bpw.
        # The smallest go first, because they are the cheapest to save.
        always_active = sorted((m for m in modules if m.role is not Role.ROUTED_EXPERT), key=lambda m: m.size)
        routed = sorted((m for m in modules if m.role is Role.ROUTED_EXPERT), key=from_both_ends)
        # Each bit halves the error, so a bit buys most where the width is lowest: a group climbs a width at a time.
        steps = ((module, width) for group in (always_active, routed) for width in widths[1:] for module in group)
        return raise_until(modules, widths[0], steps, bpw)

    def own_bits(self, modules: Sequence[Module], width: int) -> Mapping[str, int]:
        is_dspark = any(module.role is Role.MARKOV_HEAD for module in modules)
        return {m.name: _drafter_bits(m, is_dspark) if m.part is Part.MTP else _table_bits(m, width) for m in modules}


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
