"""Chooses the schemes of `--measure` from measured costs, so that the loss is least within a budget of bytes.

This is a multiple-choice knapsack problem. It is solved greedily along the convex hull of each module's candidates.
"""

from collections.abc import Mapping, Sequence
from functools import partial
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
    inventory: Inventory, format: Format, choices: Choices, recipe: RequestedSchemes, rule_plan: Plan
) -> list[list[Weight]]:
    """Return the fused groups of modules for which `--measure` may choose a scheme.

    `rule_plan` is the plan that the bit rule gave. A recipe and `--set` pin schemes. So does a named preset of one
    scheme, or of codebooks.
    """
    packed = [weight for weight in inventory.weights if weight.id in rule_plan.schemes]
    if choices.named:
        base = format.presets[choices.named]
        if not format.mix(choices.named, inventory, packed) or (base and format.codec(base, "F16").is_codebook):
            return []
    fixed = {*recipe, *overridden_ids(inventory, choices)}
    fused_groups = format.fused_groups(inventory, [weight for weight in packed if weight.part is Part.TEXT]).values()
    return [members for members in fused_groups if not any(weight.id in fixed for weight in members)]


def measured_plan(
    inventory: Inventory, format: Format, choices: Choices, recipe: RequestedSchemes, rule_plan: Plan, costs: Costs
) -> Plan | None:
    """Return a plan of low measured cost that fits `--size`. Without a size, the plan is no larger than `rule_plan`.

    Return None if there is nothing to choose within that size, if no runtime could load the result, or if a runtime
    would misread the result but not `rule_plan`.
    """
    costs = _keeping_the_split(inventory, rule_plan, costs)
    plan_for = partial(_allocated_plan, inventory, format, choices, recipe, rule_plan, costs)
    fused_groups = _measured_groups(inventory, format, choices, recipe, rule_plan, costs)
    plan = plan_for(fused_groups)
    if not (plan and plan.differences):
        return plan
    # A runtime may misread experts of several schemes, so try giving all routed experts one scheme.
    experts = [weight for members in fused_groups if members[0].expert_name for weight in members]
    others = [members for members in fused_groups if not members[0].expert_name]
    if experts and (uniform := plan_for([experts, *others])) and len(uniform.differences) < len(plan.differences):
        plan = uniform
    return plan if set(plan.differences) <= set(rule_plan.differences) else None


def _allocated_plan(
    inventory: Inventory,
    format: Format,
    choices: Choices,
    recipe: RequestedSchemes,
    rule_plan: Plan,
    costs: Costs,
    fused_groups: Sequence[Sequence[Weight]],
) -> Plan | None:
    """Return the plan of least cost in which each of these groups has one scheme, or None if no plan fits."""
    candidates_by_group = [_list_candidates(format, choices, members, costs) for members in fused_groups]
    ceiling = choices.size or rule_plan.artifacts[0].nbytes
    budget = ceiling - rule_plan.artifacts[0].nbytes + _bytes_of(fused_groups, format, rule_plan)
    _, notes = resolve_choices(inventory, format, choices, recipe, rule_plan.layout)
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


def size_for_cost(
    inventory: Inventory,
    format: Format,
    choices: Choices,
    recipe: RequestedSchemes,
    rule_plan: Plan,
    costs: Costs,
    max_cost: float,
) -> tuple[int, float]:
    """Estimate the smallest size whose measured plan costs at most `max_cost`. Return the size and its cost."""
    costs = _keeping_the_split(inventory, rule_plan, costs)
    fused_groups = _measured_groups(inventory, format, choices, recipe, rule_plan, costs)
    hulls = [_convex_hull(_list_candidates(format, choices, members, costs)) for members in fused_groups]
    fixed_bytes = rule_plan.artifacts[0].nbytes - _bytes_of(fused_groups, format, rule_plan)
    size = fixed_bytes + sum(hull[0].nbytes for hull in hulls)
    cost = sum(hull[0].cost for hull in hulls)
    for low, high in sorted((step for hull in hulls for step in pairwise(hull)), key=lambda step: _slope(*step)):
        if cost <= max_cost:
            break
        size, cost = size + high.nbytes - low.nbytes, cost + high.cost - low.cost
    return size, cost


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


def _keeping_the_split(inventory: Inventory, rule_plan: Plan, costs: Costs) -> Costs:
    """Leave out the schemes with which a server could split the model over fewer GPUs than `rule_plan`."""
    split = max(rule_plan.artifacts[0].splits.values(), default=1)
    return {
        weight.id: {
            scheme: cost
            for scheme, cost in costs[weight.id].items()
            if module_split(inventory.checkpoint, weight, scheme) >= split
        }
        for weight in inventory.weights
        if weight.id in costs
    }


def _measured_groups(
    inventory: Inventory, format: Format, choices: Choices, recipe: RequestedSchemes, rule_plan: Plan, costs: Costs
) -> list[list[Weight]]:
    """Return the measurable fused groups that have a cost for every member."""
    fused_groups = find_measurable_groups(inventory, format, choices, recipe, rule_plan)
    return [members for members in fused_groups if all(weight.id in costs for weight in members)]


def _bytes_of(fused_groups: Sequence[Sequence[Weight]], format: Format, plan: Plan) -> int:
    return sum(
        data_bytes(format, format.split(weight), plan.schemes[weight.id])
        for members in fused_groups
        for weight in members
    )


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


def _list_candidates(format: Format, choices: Choices, members: Sequence[Weight], costs: Costs) -> list[Candidate]:
    """Return the candidates for one fused group, among the schemes that were measured for all its members."""
    schemes = [scheme for scheme in costs[members[0].id] if all(scheme in costs[weight.id] for weight in members)]
    if members[0].module and members[0].module.role in PRECISE_ROLES:
        # Gradients do not show the cost of a router picking another expert. Routers are tiny, so they stay precise.
        schemes = [scheme for scheme in schemes if scheme.bits == format.supported_bits[-1]]
    if choices.group_size:
        largest = max(scheme.group_size for scheme in schemes if scheme.group_size <= choices.group_size)
        schemes = [scheme for scheme in schemes if scheme.group_size == largest]
    split = [format.split(weight) for weight in members]
    candidates = []
    for scheme in schemes:
        nbytes = sum(data_bytes(format, modules, scheme) for modules in split)
        candidates.append(Candidate(nbytes, sum(costs[weight.id][scheme] for weight in members), scheme))
    if lossless := format.lossless_scheme(members[0]):
        candidates.append(Candidate(sum(data_bytes(format, modules, lossless) for modules in split), 0.0, lossless))
    return candidates
