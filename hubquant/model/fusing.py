"""Which modules a server runs as one, so that they must share a scheme."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from hubquant.model.entries import Role
from hubquant.model.weights import Weight


def fused_units(weights: Iterable[Weight], fused: Mapping[str, tuple[str, ...]]) -> dict[str, list[Weight]]:
    """The modules among `weights`, under the name that a server gives each unit. A layer's experts are one unit."""
    units = defaultdict(list)
    for weight in weights:
        if weight.role is Role.ROUTED_EXPERT:
            units[weight.name.rpartition(".")[0]].append(weight)
        elif weight.module:
            units[fused_name(weight.name, fused)].append(weight)
    return units


def fused_name(name: str, fused: Mapping[str, tuple[str, ...]]) -> str:
    """The name of the matrix that a server makes of this module and its siblings."""
    parent, dot, leaf = name.rpartition(".")
    return parent + dot + next((whole for whole, parts in reversed([*fused.items()]) if leaf in parts), leaf)
