"""Gives each pair of LoRA factors to the tensors of the base that it changes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hubquant.errors import InputError, UnsupportedError
from hubquant.model.entries import Shape
from hubquant.model.tensors import LowRank
from hubquant.sources.adapters.config import AdapterConfig
from hubquant.sources.adapters.contents import Factors
from hubquant.sources.adapters.names import ReleaseNames

_MERGE_IT = "Merge the adapter with peft's merge_and_unload(), save the model, and convert that."


class Misfit(InputError):
    """A tensor of the adapter has no place in the base. The message says which, and the caller adds the remedy."""


@dataclass(frozen=True)
class _Target:
    """A live parameter as the base stores it. Each of `places` is a tensor, its first expert and its first row."""

    factors: Factors
    places: Sequence[tuple[str, int, int]]
    experts: int
    matrix: Shape

    @property
    def is_transposed(self) -> bool | None:
        """Whether the base's matrix is the transpose of B x A. The shapes of a square one do not tell."""
        if self.factors.is_embedding:
            return True
        return None if self.matrix[0] == self.matrix[1] else self.matrix[0] != self.factors.b.rows


def find_updates(
    all_factors: Sequence[Factors], config: AdapterConfig, names: ReleaseNames, shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, LowRank]]:
    """Each changed tensor's name, with its update. `shapes` lacks the tensors that cannot be read."""
    settings = config.ranks_and_scalings(factors.key for factors in all_factors)
    found = (_target(factors, settings[factors.key][0], names, shapes) for factors in all_factors)
    targets = [target for target in found if target]
    usual = {is_stack: _orientation(targets, is_stack, config) for is_stack in (False, True)}
    for target in targets:
        factors = target.factors
        transposed = usual[target.experts > 1] if target.is_transposed is None else target.is_transposed
        if transposed is None:
            raise UnsupportedError(
                f"{factors.parameter} is square, and the adapter does not tell which way round its update goes. "
                f"{_MERGE_IT}"
            )
        if factors.magnitudes and (transposed or factors.magnitudes.shape != (factors.b.rows,)):
            raise UnsupportedError(f"DoRA is merged only into linear modules, and {factors.key} is none. {_MERGE_IT}")
        scaling = settings[factors.key][1]
        for name, expert, row in target.places:
            yield (
                name,
                LowRank(factors.a, factors.b, scaling, transposed, target.experts, expert, row, factors.magnitudes),
            )


def _target(factors: Factors, rank: int, names: ReleaseNames, shapes: Mapping[str, Shape]) -> _Target | None:
    """None for a tensor that cannot be read: that is refused later, unless it is dropped."""
    a, b = factors.a, factors.b
    whole = names.find(factors.parameter)
    stored = [[whole]] if whole else _experts(factors.parameter, names)
    if not stored:
        raise Misfit(f"{a.name} matches no tensor of the base")
    if any(name not in shapes for parts in stored for name in parts):
        return None
    first = shapes[stored[0][0]]
    experts = first[0] if whole and len(first) == 3 else len(stored)
    matrix = (first[-2] * len(stored[0]), first[-1]) if len(first) in (2, 3) else ()
    sides = (a.columns, b.rows) if factors.is_embedding else (b.rows, a.columns)
    is_even = all(shapes[name] == first for parts in stored for name in parts)
    if not is_even or (matrix != sides and (factors.is_embedding or matrix != sides[::-1])):
        raise Misfit(f"{a.name} is for a matrix of {list(sides)}, and {stored[0][0]} is {list(first)}")
    if (a.rows, b.columns) != (rank * experts, rank * experts):
        of_experts = f" for each of {experts} experts" if experts > 1 else ""
        raise Misfit(f"{a.name} is {list(a.shape)}, and its config gives it the rank {rank}{of_experts}")
    places = [(name, expert, n * first[-2]) for expert, parts in enumerate(stored) for n, name in enumerate(parts)]
    return _Target(factors, places, experts, matrix)


def _experts(parameter: str, names: ReleaseNames) -> list[list[str]]:
    """For each expert of a live stack, the tensors that hold its rows, if the base stores its experts one by one."""
    module, _, leaf = parameter.rpartition(".")
    projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    experts: list[list[str]] = []
    while True:
        found = [name for each in projections if (name := names.find(f"{module}.{len(experts)}.{each}.weight"))]
        if len(found) < len(projections):
            return experts
        experts.append(found)


def _orientation(targets: Sequence[_Target], is_stack: bool, config: AdapterConfig) -> bool | None:
    """Whether the layers' matrices, or their stacks, are transposed. None if that cannot be told.

    Shapes come first: peft sets `fan_in_fan_out` by the last module that it saw, and its versions differ on stacks.
    """
    alike = (each for each in targets if (each.experts > 1) == is_stack and any(map(str.isdigit, each.factors.key)))
    seen = {each.is_transposed for each in alike if not each.factors.is_embedding} - {None}
    if not seen and not is_stack:
        return config.fan_in_fan_out
    return seen.pop() if len(seen) == 1 else None
