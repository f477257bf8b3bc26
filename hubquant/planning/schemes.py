"""Gives every module its scheme: the preset first, then each `--set`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from hubquant.errors import InputError
from hubquant.formats import Format
from hubquant.planning.inventory import Inventory
from hubquant.values.choices import FLOAT, GROUP_SIZES, Choices
from hubquant.values.entries import Module, Part, Role
from hubquant.values.plan import Scheme, Weight
from hubquant.values.text import some

Schemes = dict[str, Scheme]  # By weight id. A weight without one stays float.


def choose_schemes(inventory: Inventory, format: Format, choices: Choices) -> Schemes:
    """`choices` has a `bpw` or a `bits` here; the planner turns a size into a bpw."""
    groups = _group_sizes(inventory.weights, choices.group_size or format.group_size)
    modules = [weight.module for weight in inventory.weights if weight.module and weight.id in groups]
    if not modules:
        raise InputError("No module of this model has a width that groups of 32 divide, so nothing can be quantized.")
    bits = _preset_bits(inventory, format, choices, modules)
    for pattern, width in choices.overrides:
        bits |= dict.fromkeys(_overridden(inventory, format, pattern, width, groups), width)
    return {name: Scheme(width, groups[name]) for name, width in bits.items() if width != FLOAT}


def group_notes(inventory: Inventory, schemes: Schemes, group_size: int) -> list[str]:
    """Where the group size that was asked for could not be had."""
    groups = _group_sizes(inventory.weights, group_size)
    affected: dict[tuple[int, int | None], list[str]] = defaultdict(list)
    for weight in inventory.weights:
        group = groups.get(weight.id)
        if weight.module and group != group_size and (group is None or weight.id in schemes):
            affected[weight.columns, group].append(weight.label)
    return [
        f"Groups of {group_size} do not divide a width of {columns}, so these modules "
        f"{f'get groups of {group}' if group else 'stay float'}: {some(names, 2)}."
        for (columns, group), names in affected.items()
    ]


def _group_sizes(weights: Iterable[Weight], wanted: int) -> dict[str, int]:
    """The largest group, up to the wanted one, that divides each module's rows."""
    return {
        weight.id: size
        for weight in weights
        for size in GROUP_SIZES
        if weight.module and size <= wanted and weight.columns % size == 0
    }


def _preset_bits(inventory: Inventory, format: Format, choices: Choices, modules: list[Module]) -> dict[str, int]:
    architecture, widths = inventory.architecture, format.widths

    def own_bits(module: Module, width: int) -> int:
        wanted = architecture.own_bits(module, width)
        return min(width for width in (*widths, FLOAT) if width >= wanted)

    if choices.bpw is None:
        if choices.bits not in widths:
            raise InputError(f"--preset {choices.label} is not possible. {_offer(format)}")
        precise = (Role.ROUTER, Role.GATE)
        return {
            m.name: own_bits(m, choices.bits) if m.part is Part.MTP else 8 if m.role in precise else choices.bits
            for m in modules
        }
    if not widths[0] <= choices.bpw <= widths[-1]:
        raise InputError(f"--preset {choices.label} cannot be reached. Choose from {widths[0]}bpw to {widths[-1]}bpw.")
    ceiling = min(width for width in widths if width >= choices.bpw)
    counted = [module for module in modules if module.counted]
    bits = dict(architecture.bits(counted, choices.bpw, widths)) if counted else {}
    return bits | {module.name: own_bits(module, ceiling) for module in modules if not module.counted}


def _overridden(inventory: Inventory, format: Format, pattern: str, width: int, groups: Mapping[str, int]) -> list[str]:
    if width not in (*format.widths, FLOAT):
        raise InputError(f"--set '{pattern}={width}' is not possible. {_offer(format)} Use 16 or float to keep floats.")

    def matches(weight: Weight) -> bool:
        return any(fnmatchcase(name.removesuffix(".weight"), pattern) for name in (weight.label, weight.id))

    matched = [weight for weight in inventory.weights if matches(weight)]
    if not matched:
        example = [weight.label for weight in inventory.weights if weight.module and weight.part is Part.TEXT][1:2]
        raise InputError(
            f"--set {pattern!r} matches no module. It is a glob over whole names, such as {some(example)}, "
            "so it may need a leading *. `hubquant plan` prints the names."
        )
    packable = [weight.id for weight in matched if weight.id in groups]
    if not packable and width != FLOAT:
        raise InputError(f"--set {pattern!r} matches only what must stay float: {some(w.label for w in matched)}.")
    return packable


def _offer(format: Format) -> str:
    return f"The {format.name} format has widths of {', '.join(map(str, format.widths))} bits."
