"""Gives every module its scheme: the preset first, then the recipe, then each `--set`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hubquant.errors import InputError
from hubquant.formats import Format
from hubquant.planning.inventory import Inventory
from hubquant.planning.presets import fitting_group, offer, preset_schemes
from hubquant.values.choices import FLOAT, GROUP_SIZES, Choices
from hubquant.values.entries import Role
from hubquant.values.plan import Scheme, Schemes, Weight
from hubquant.values.text import matches, quoted_glob, some

Wishes = Mapping[str, Scheme | None]  # By weight id. None asks for float.


class Note(NamedTuple):
    text: str
    about_groups: bool = False  # Measuring chooses group sizes anew, after which such a note no longer holds.


def choose_schemes(
    inventory: Inventory, format: Format, choices: Choices, recipe: Wishes
) -> tuple[Schemes, list[Note]]:
    """The schemes, and a note wherever they are not what was asked for. `choices` has a bpw or a width, not a size."""
    limits = {w.id: format.must_stay_float(inventory.architecture, w) for w in inventory.weights if w.module}
    candidates = [weight for weight in inventory.weights if weight.module and not limits[weight.id]]
    packable = [weight for weight in candidates if fitting_group(weight, GROUP_SIZES[-1])]
    if not packable:
        raise InputError(f"The {format.name} format can pack no module of this model: their shapes do not allow it.")

    group = choices.group_size or format.group_size
    if format.served and not choices.group_size:  # transformers loads GPTQ files only with one group size for all.
        group = min(fitting_group(weight, group) or group for weight in packable)
    # What no group fits is wished for all the same, so that it gets its note below.
    wishes: dict[str, Scheme | None] = {w.id: Scheme(8, group) for w in candidates if not fitting_group(w, group)}
    wishes |= preset_schemes(inventory, format, choices, packable, group)
    wishes |= recipe
    for pattern, width in choices.overrides:
        for weight in _overridden(inventory, format, pattern, width, limits):
            before = recipe.get(weight.id)
            size = before.group_size if before and before.mode == "affine" else group
            wishes[weight.id] = None if width == FLOAT else Scheme(width, size)

    schemes, changes = {}, defaultdict(list)
    for weight in inventory.weights:
        if wish := wishes.get(weight.id):
            scheme, change = _nearest(format, weight, wish, limits[weight.id])
            if scheme:
                schemes[weight.id] = scheme
            if change:
                changes[change].append(weight.label)
    return schemes, [note._replace(text=f"{note.text}: {some(names, 2)}.") for note, names in changes.items()]


def overridden_ids(inventory: Inventory, choices: Choices) -> set[str]:
    return {w.id for pattern, _ in choices.overrides for w in _named(inventory, pattern) if w.module}


def _nearest(format: Format, weight: Weight, wish: Scheme, limit: str | None) -> tuple[Scheme | None, Note | None]:
    """What the format can hold of a wish, and what was changed."""
    if limit:
        return None, Note(f"These modules stay float, because {limit}")
    if (group := fitting_group(weight, wish.group_size)) is None:
        return None, Note(f"No group size divides a width of {weight.columns}, so these modules stay float")
    if wish.bits not in format.widths or (wish.mode != "affine" and not format.microscaling):
        bits = min(width for width in format.widths if width >= wish.bits)
        asked = f"{wish.bits}-bit" if wish.mode == "affine" else wish.mode
        change = f"The {format.name} format has no {asked} codes"
        return Scheme(bits, group), Note(f"{change}, so these modules get {bits} bits")
    if group != wish.group_size:
        change = f"Groups of {wish.group_size} do not divide a width of {weight.columns}"
        return replace(wish, group_size=group), Note(f"{change}, so these modules get groups of {group}", True)
    return wish, None


def _overridden(
    inventory: Inventory, format: Format, pattern: str, width: int, limits: Mapping[str, str | None]
) -> Sequence[Weight]:
    if width not in (*format.widths, FLOAT):
        raise InputError(f"--set '{pattern}={width}' is not possible. {offer(format)} Use 16 or float to keep floats.")

    matched = _named(inventory, pattern)
    roles = {weight.module.role: weight for weight in inventory.weights if weight.module}
    if (
        not matched
        and Role.EMBEDDING in roles
        and Role.HEAD not in roles
        and matches("lm_head", pattern.removesuffix(".weight"))
    ):
        embedding = roles[Role.EMBEDDING]
        remedy = f"Give --set {quoted_glob(embedding.label, f'={width}')}, which sets both"
        if limits[embedding.id]:
            remedy = f"That stays float, because {limits[embedding.id]}. Leave this --set out"
        raise InputError(f"--set {pattern!r} names the head, which this model ties to its embedding. {remedy}.")
    if not matched:
        example = [weight.label for weight in inventory.weights if weight.module][1:2]
        raise InputError(
            f"--set {pattern!r} matches no module. It is a glob over whole names, such as {some(example)}, "
            "so it may need a leading *. `hubquant plan` prints the names."
        )
    reasons = [_why_float(weight, limits) for weight in matched]
    if width != FLOAT and all(reasons):
        raise InputError(
            f"--set {pattern!r} matches only what must stay float, because {reasons[0]}: "
            f"{some(weight.label for weight in matched)}."
        )
    return [weight for weight in matched if weight.module]


def _why_float(weight: Weight, limits: Mapping[str, str | None]) -> str | None:
    if not weight.module:
        return "only linear modules and embeddings are packed"
    if not limits[weight.id] and not fitting_group(weight, GROUP_SIZES[-1]):
        return f"no group size divides a width of {weight.columns}"
    return limits[weight.id]


def _named(inventory: Inventory, pattern: str) -> list[Weight]:
    """The weights that a glob names: as `plan` prints them, by their ids, or by the names of all their experts.

    Only if it names none do the source's tensors count, or `*up_proj` would take the gate of a `gate_up_proj` too.
    """
    glob = pattern.removesuffix(".weight")
    named = [
        weight
        for weight in inventory.weights
        if any(matches(name.removesuffix(".weight"), glob) for name in (weight.label, weight.id))
        or all(matches(name, glob) for name in weight.torch_names)
    ]
    return named or [
        weight
        for weight in inventory.weights
        if all(matches(p.tensor, glob, f"{glob}.weight", f"{glob}_blocks") for p in weight.pieces)
    ]
