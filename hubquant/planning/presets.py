"""What a preset asks for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from hubquant.errors import InputError
from hubquant.formats import Format
from hubquant.planning.inventory import Inventory
from hubquant.values.architecture import Architecture
from hubquant.values.choices import FLOAT, GROUP_SIZES, Choices
from hubquant.values.entries import Module, Part, Role
from hubquant.values.plan import Scaled, Scheme, Weight
from hubquant.values.sharing import fused_units

PRECISE = (Role.ROUTER, Role.GATE)


def preset_schemes(
    inventory: Inventory, format: Format, choices: Choices, packable: Sequence[Weight], group: int
) -> dict[str, Scheme | None]:
    if choices.microscaled and not format.microscaling:
        raise InputError(f"--preset {choices.label} is not possible. {offer(format)} Use one of them, or --format mlx.")
    if choices.microscaled and choices.bits == FLOAT:
        _check_lossless(inventory)
        return {weight.id: weight.native for weight in packable}

    shared = units(inventory, format, packable)
    bits = _widths(inventory.architecture, format, choices, list(shared))
    schemes: dict[str, Scheme | None] = {}
    for module, members in shared.items():
        width = bits[module.name]
        if choices.microscaled and width == choices.bits and module.role not in PRECISE:
            scheme = Scheme.microscaled(width)
        else:
            # If the members' widths allow different groups, all take the smallest.
            groups = {fitting_group(member, group) or group for member in members}
            scheme = Scheme(width, min(groups) if len(groups) > 1 else group)
        for weight in members:
            wish = None if width == FLOAT else scheme
            schemes[weight.id] = weight.native if _repacks_for_free(format, weight, wish) else wish
    return schemes


def fitting_group(weight: Weight, wanted: int) -> int | None:
    """The largest group, up to the wanted one, that divides the module's rows."""
    return _fitting_group(weight.columns, wanted)


@cache
def _fitting_group(columns: int, wanted: int) -> int | None:
    return max((size for size in GROUP_SIZES if size <= wanted and columns % size == 0), default=None)


def offer(format: Format) -> str:
    return f"The {format.name} format has widths of {', '.join(map(str, format.widths))} bits."


def units(inventory: Inventory, format: Format, packable: Sequence[Weight]) -> dict[Module, list[Weight]]:
    """The modules that get a width each. A bit rule sees those that must share a scheme as one."""
    if not format.served:
        return {weight.module: [weight] for weight in packable if weight.module}
    ids = {weight.id for weight in packable}
    return {
        replace(first, size=sum(member.size for member in members)): members
        for members in fused_units(inventory.weights, inventory.architecture.fused).values()
        if (first := members[0].module) and first.role is not Role.HEAD and all(m.id in ids for m in members)
    }


def _widths(architecture: Architecture, format: Format, choices: Choices, modules: Sequence[Module]) -> dict[str, int]:
    widths = format.widths

    def own_bits(which: Sequence[Module], width: int) -> dict[str, int]:
        wanted = architecture.own_bits(which, width)
        return {name: min(width for width in (*widths, FLOAT) if width >= bits) for name, bits in wanted.items()}

    if choices.bpw is None:
        if choices.bits not in widths:
            raise InputError(f"--preset {choices.label} is not possible. {offer(format)}")
        uniform = {module.name: 8 if module.role in PRECISE else choices.bits for module in modules}
        return uniform | own_bits([module for module in modules if module.part is Part.MTP], choices.bits)
    if not widths[0] <= choices.bpw <= widths[-1]:
        raise InputError(f"--preset {choices.label} cannot be reached. Choose from {widths[0]}bpw to {widths[-1]}bpw.")
    ceiling = min(width for width in widths if width >= choices.bpw)
    counted = [module for module in modules if module.counted]
    bits = dict(architecture.bits(counted, choices.bpw, widths)) if counted else {}
    return bits | own_bits([module for module in modules if not module.counted], ceiling)


def _repacks_for_free(format: Format, weight: Weight, scheme: Scheme | None) -> bool:
    """Rounding FP4 to affine 4-bit, or FP8 to 8-bit, would be both larger and worse than keeping the codes."""
    if not (format.microscaling and weight.native):
        return False
    return format.job(weight, weight.native).nbytes <= format.job(weight, scheme).nbytes


def _check_lossless(inventory: Inventory) -> None:
    for weight in inventory.weights:
        for tensor in (inventory.tensors[piece.tensor] for piece in weight.pieces):
            if isinstance(tensor, Scaled) and not tensor.exact:
                raise InputError(
                    f"--preset lossless is not possible: {tensor.name} has {tensor.scale.dtype} scales, and only "
                    "power-of-two (E8M0) scales can be repacked without loss. --preset 8bit comes closest."
                )
