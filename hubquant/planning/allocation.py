"""Chooses the schemes of `--measure` from measured costs, so that the loss is least within a budget of bytes.

This is a multiple-choice knapsack problem. It is solved greedily along the convex hull of each module's candidates.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, cast

from hubquant.errors import NoRuntimeError
from hubquant.formats.format import Format
from hubquant.formats.splitting import module_split
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight
from hubquant.planning.choices import Choices
from hubquant.planning.planner import Plan, data_bytes, lay_out_plan, resolve_choices
from hubquant.planning.schemes import PRECISE_ROLES, overridden_ids
from hubquant.quants.codec import GridCodec
from hubquant.quants.scheme import GROUP_SIZES, RequestedSchemes, Scheme

Costs = Mapping[str, Mapping[Scheme, float]]  # The loss that each scheme would add, by weight id.


class Candidate(NamedTuple):
    """A scheme that a fused group could get, with the bytes that it would take and the loss that it would add."""

    nbytes: int
    cost: float
    scheme: Scheme


def list_candidate_codecs(inventory: Inventory, format: Format) -> dict[str, list[GridCodec]]:
    """Return every codec that each text module could have, so that one measurement serves every preset."""
    return {
        weight.id: [cast(GridCodec, format.codec(scheme, weight.dtype)) for scheme in format.candidates(weight)]
        for weight in inventory.weights
        if weight.module and weight.part is Part.TEXT and weight.columns % GROUP_SIZES[0] == 0
    }


def find_measurable_groups(
    inventory: Inventory, format: Format, choices: Choices, requested: RequestedSchemes, rule_plan: Plan
) -> list[list[Weight]]:
    """Return the fused groups of modules for which `--measure` may choose a scheme.

    `rule_plan` is the plan that the bit rule gave. A recipe, a plugin's preset and `--set` fix a module's scheme. A
    named preset fixes all schemes if it has only one, or if it has codebooks.
    """
    packed = [weight for weight in inventory.weights if weight.id in rule_plan.schemes]
    if choices.named:
        base = format.presets[choices.named]
        if not format.mix(choices.named, inventory, packed) or (base and format.codec(base, "F16").is_codebook):
            return []
    fixed = {*requested, *overridden_ids(inventory, choices)}
    fused_groups = format.fused_groups(inventory, [weight for weight in packed if weight.part is Part.TEXT]).values()
    return [members for members in fused_groups if not any(weight.id in fixed for weight in members)]


@dataclass(frozen=True)
class Allocator:
    """Plans one conversion again from measured `costs`. `rule_plan` is the plan that the bit rule gave."""

    inventory: Inventory
    format: Format
    choices: Choices
    requested: RequestedSchemes
    rule_plan: Plan
    costs: Costs

    def best_plan(self) -> Plan | None:
        """Return a plan of low cost that fits `--size`. Without a size, the plan is no larger than `rule_plan`.

        Return None if there is nothing to choose within that size, if no runtime could load the result, or if a runtime
        would misread the result but not `rule_plan`.
        """
        fused_groups = self._measured_groups()
        plan = self._plan_for(fused_groups)
        if not (plan and plan.differences):
            return plan
        # A runtime may misread experts of several schemes, so try giving all routed experts one scheme.
        experts = [weight for members in fused_groups if members[0].expert_name for weight in members]
        others = [members for members in fused_groups if not members[0].expert_name]
        uniform = self._plan_for([experts, *others]) if experts else None
        if uniform and len(uniform.differences) < len(plan.differences):
            plan = uniform
        return plan if set(plan.differences) <= set(self.rule_plan.differences) else None

    def size_for_cost(self, max_cost: float) -> tuple[int, float]:
        """Estimate the smallest size whose best plan costs at most `max_cost`. Return the size and its cost."""
        fused_groups = self._measured_groups()
        hulls = [_convex_hull(self._candidates(members)) for members in fused_groups]
        size = self._bytes_outside(fused_groups) + sum(hull[0].nbytes for hull in hulls)
        cost = sum(hull[0].cost for hull in hulls)
        for low, high in sorted((step for hull in hulls for step in pairwise(hull)), key=lambda step: _slope(*step)):
            if cost <= max_cost:
                break
            size, cost = size + high.nbytes - low.nbytes, cost + high.cost - low.cost
        return size, cost

    def _measured_groups(self) -> list[list[Weight]]:
        """Return the measurable fused groups that have a cost for every member."""
        fused_groups = find_measurable_groups(self.inventory, self.format, self.choices, self.requested, self.rule_plan)
        return [members for members in fused_groups if all(weight.id in self.costs for weight in members)]

    def _plan_for(self, fused_groups: Sequence[Sequence[Weight]]) -> Plan | None:
        """Return the plan of least cost in which each of these groups has one scheme, or None if no plan fits."""
        inventory, format, rule_plan = self.inventory, self.format, self.rule_plan
        candidates_by_group = [self._candidates(members) for members in fused_groups]
        ceiling = self.choices.size or rule_plan.artifacts[0].nbytes
        budget = ceiling - self._bytes_outside(fused_groups)
        _, notes = resolve_choices(inventory, format, self.choices, self.requested, rule_plan.layout)
        notes = [note for note in notes if not note.about_groups]
        least_bytes = sum(min(candidate.nbytes for candidate in candidates) for candidates in candidates_by_group)
        while fused_groups and budget >= least_bytes:
            chosen = zip(fused_groups, allocate(candidates_by_group, budget), strict=True)
            measured = {weight.id: scheme for members, scheme in chosen for weight in members}
            try:
                plan = lay_out_plan(inventory, format, {**rule_plan.schemes, **measured}, notes, rule_plan.layout)
            except NoRuntimeError:  # Some runtime loads `rule_plan`, so the conversion goes on with that plan.
                return None
            if plan.artifacts[0].nbytes <= ceiling:
                return plan
            budget -= plan.artifacts[0].nbytes - ceiling  # Headers change a little with the plan.
        return None

    def _bytes_outside(self, fused_groups: Sequence[Sequence[Weight]]) -> int:
        """Return the bytes that the main model takes in `rule_plan` without these groups."""
        weights = (weight for members in fused_groups for weight in members)
        return self.rule_plan.artifacts[0].nbytes - sum(
            data_bytes(self.format, self.format.split(weight), self.rule_plan.schemes[weight.id]) for weight in weights
        )

    def _candidates(self, members: Sequence[Weight]) -> list[Candidate]:
        """Return the candidates for one fused group, among the schemes that all its members may have."""
        format, group_size, costs = self.format, self.choices.group_size, self.costs
        schemes = [scheme for scheme in costs[members[0].id] if all(self._allows(each, scheme) for each in members)]
        if members[0].module and members[0].module.role in PRECISE_ROLES:
            # Gradients do not show the cost of a router picking another expert. Routers are tiny, so they stay precise.
            schemes = [scheme for scheme in schemes if scheme.bits == format.supported_bits[-1]]
        if group_size:
            largest = max(scheme.group_size for scheme in schemes if scheme.group_size <= group_size)
            schemes = [scheme for scheme in schemes if scheme.group_size == largest]
        split = [format.split(weight) for weight in members]
        priced = [(scheme, sum(costs[weight.id][scheme] for weight in members)) for scheme in schemes]
        if lossless := format.lossless_scheme(members[0]):
            priced.append((lossless, 0.0))
        return [
            Candidate(sum(data_bytes(format, modules, scheme) for modules in split), cost, scheme)
            for scheme, cost in priced
        ]

    def _allows(self, weight: Weight, scheme: Scheme) -> bool:
        """Return whether the scheme was measured, and lets a server use as many GPUs as `rule_plan` does."""
        gpus = max(self.rule_plan.artifacts[0].splits.values(), default=1)
        return scheme in self.costs[weight.id] and module_split(self.inventory.checkpoint, weight, scheme) >= gpus


def allocate(candidates_by_group: Sequence[Sequence[Candidate]], budget: int) -> list[Scheme]:
    """Choose a scheme for each fused group within `budget` bytes.

    Every group starts at its smallest candidate. The upgrades that save the most cost per byte are taken first.
    """
    hulls = [_convex_hull(candidates) for candidates in candidates_by_group]
    chosen = [hull[0] for hull in hulls]
    spare = budget - sum(candidate.nbytes for candidate in chosen)
    steps = [(index, low, high) for index, hull in enumerate(hulls) for low, high in pairwise(hull)]
    for index, low, high in sorted(steps, key=lambda step: _slope(step[1], step[2])):
        if chosen[index] is low and high.nbytes - low.nbytes <= spare:
            chosen[index], spare = high, spare - (high.nbytes - low.nbytes)
    return [candidate.scheme for candidate in chosen]


def _convex_hull(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the lower convex hull of cost against bytes. Each step saves less per byte than the one before."""
    hull: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: (candidate.nbytes, candidate.cost)):
        if not hull or candidate.cost < hull[-1].cost:
            while len(hull) > 1 and _slope(hull[-1], candidate) <= _slope(hull[-2], hull[-1]):
                hull.pop()
            hull.append(candidate)
    return hull


def _slope(low: Candidate, high: Candidate) -> float:
    return (high.cost - low.cost) / (high.nbytes - low.nbytes)
