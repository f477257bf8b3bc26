"""Which modules a server runs as one, so that they must share a scheme."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from hubquant.values.entries import Role
from hubquant.values.plan import Weight


def fused_units(weights: Iterable[Weight], fused: Mapping[str, tuple[str, ...]]) -> dict[str, list[Weight]]:
    """The modules among `weights`, under the name that a server gives each unit. `fused` is an architecture's."""
    fused_names = {member: name for name, members in fused.items() for member in members}
    units = defaultdict(list)
    for weight in weights:
        if weight.module:
            parent, dot, leaf = weight.name.rpartition(".")
            routed = weight.module.role is Role.ROUTED_EXPERT
            units[parent if routed else parent + dot + fused_names.get(leaf, leaf)].append(weight)
    return units
