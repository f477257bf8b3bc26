"""Gives every module its scheme: the preset first, then each `--set`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from hubquant.errors import InputError
from hubquant.formats import Format
from hubquant.planning.inventory import Inventory
from hubquant.values.choices import FLOAT, GROUP_SIZES, Choices
from hubquant.values.entries import Module, Part, Role
from hubquant.values.plan import Scaled, Scheme, Weight
from hubquant.values.text import some

Schemes = dict[str, Scheme]  # By weight id. A weight without one stays float.
_PRECISE = (Role.ROUTER, Role.GATE)


def choose_schemes(inventory: Inventory, format: Format, choices: Choices) -> Schemes:
    """`choices` has a `bpw` or a `bits` here; the planner turns a size into a bpw."""
    groups = _group_sizes(inventory.weights, choices.group_size or format.group_size)
    modules = [weight.module for weight in inventory.weights if weight.module and weight.id in groups]
    if choices.microscaled and not format.microscaling:
        raise InputError(f"--preset {choices.label} is not possible in the {format.name} format. {_offer(format)}")
    if not modules:
        raise InputError("No module of this model has a width that groups of 32 divide, so nothing can be quantized.")

    def scheme(name: str, width: int) -> Scheme | None:
        return None if width == FLOAT else Scheme(width, groups[name])

    bits = _preset_bits(inventory, format, choices, modules)
    schemes = {name: scheme(name, width) for name, width in bits.items()}
    if choices.microscaled and choices.bits in (4, 8):
        at_width = (m.name for m in modules if bits[m.name] == choices.bits and m.role not in _PRECISE)
        schemes |= dict.fromkeys(at_width, Scheme.microscaled(choices.bits))
    if format.microscaling:
        schemes |= {w.id: w.native for w in inventory.weights if _repacks_for_free(format, w, schemes.get(w.id))}
    for pattern, width in choices.overrides:
        schemes |= {name: scheme(name, width) for name in _overridden(inventory, format, pattern, width, groups)}
    return {name: scheme for name, scheme in schemes.items() if scheme}


def _repacks_for_free(format: Format, weight: Weight, scheme: Scheme | None) -> bool:
    """Rounding FP4 to affine 4-bit, or FP8 to 8-bit, would be both larger and worse than keeping the codes."""
    return bool(weight.native) and format.job(weight, weight.native).nbytes <= format.job(weight, scheme).nbytes


def _check_lossless(inventory: Inventory) -> None:
    for weight in inventory.weights:
        for tensor in (inventory.tensors[piece.tensor] for piece in weight.pieces):
            if isinstance(tensor, Scaled) and not tensor.exact:
                raise InputError(
                    f"--preset lossless is not possible: {tensor.name} has {tensor.scale.dtype} scales, and only "
                    "power-of-two (E8M0) scales can be repacked without loss. --preset 8bit comes closest."
                )


def group_notes(inventory: Inventory, schemes: Schemes, group_size: int) -> list[str]:
    """Where the group size that was asked for could not be had."""
    groups = _group_sizes(inventory.weights, group_size)
    affected: dict[tuple[int, int | None], list[str]] = defaultdict(list)
    for weight in inventory.weights:
        group = groups.get(weight.id)
        scheme = schemes.get(weight.id)
        if weight.module and group != group_size and (group is None or (scheme and scheme.mode == "affine")):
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

    if choices.microscaled and choices.bits == FLOAT:
        _check_lossless(inventory)
        return {module.name: FLOAT for module in modules}
    if choices.bpw is None:
        if choices.bits not in widths:
            raise InputError(f"--preset {choices.label} is not possible. {_offer(format)}")
        return {
            m.name: own_bits(m, choices.bits) if m.part is Part.MTP else 8 if m.role in _PRECISE else choices.bits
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
        example = [weight.label for weight in inventory.weights if weight.module][1:2]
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
