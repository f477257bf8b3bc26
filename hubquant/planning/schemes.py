"""Gives every module its scheme. The preset comes first, then the recipe, and then each `--set`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hubquant.errors import InputError
from hubquant.formats.format import Format, SchemeChange
from hubquant.model.architecture import Architecture
from hubquant.model.dtypes import FLOATS
from hubquant.model.entries import Module, Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import Adapted, Scaled
from hubquant.model.weights import Weight
from hubquant.planning.choices import Choices
from hubquant.quants.scheme import FLOAT, RequestedSchemes, Scheme, Schemes, fitting_group
from hubquant.text import abbreviate, format_size, matches, quoted_glob

PRECISE_ROLES = (Role.ROUTER, Role.GATE)  # These modules are tiny and sensitive, so they get 8 bits.
# In a plan under 2 bpw, the modules that matter most are raised to `_RAISED_BITS`.
_RAISED_BITS = 4
_LEFT_FOR_RAISING = 0.1  # The least part of the bpw that is kept for raising them.


class Note(NamedTuple):
    """A remark on a plan, for the terminal and the card."""

    text: str
    about_groups: bool = False  # A note about group sizes is removed by `--measure`, which chooses them again.


def check_choices(choices: Choices, format: Format, others: Iterable[Format] = ()) -> None:
    """Refuse choices that the format cannot hold for any model. The message may suggest one of the `others`."""
    supported = format.supported_bits
    if choices.named and choices.named not in format.presets:
        remedy = " or ".join(other.name for other in others if choices.named in other.presets)
        raise InputError(
            f"--preset {choices.label} is not possible. {format.offer} Use one of them, or --format {remedy}."
        )
    if choices.bits not in (None, *supported):
        raise InputError(f"--preset {choices.label} is not possible. {format.offer}")
    if choices.bpw is not None and not format.least_bpw <= choices.bpw <= supported[-1]:
        able = " or ".join(other.name for other in others if other.least_bpw <= choices.bpw < supported[0])
        raise InputError(
            f"--preset {choices.label} cannot be reached. Choose from {format.least_bpw:g}bpw to {supported[-1]}bpw"
            + (f", or use --format {able}." if able else ".")
        )
    if choices.group_size not in (None, *format.group_sizes):
        raise InputError(
            f"--group-size does not apply: each of the {format.name} format's types has its own. Leave it out."
        )
    types = f" Its types are {', '.join(format.types)}." if format.types else ""
    for pattern, bits in choices.overrides:
        if bits not in (*supported, FLOAT, *format.types):
            raise InputError(
                f"--set '{pattern}={bits}' is not possible. {format.offer}{types} Use 16 or float to keep floats."
            )


def choose_schemes(
    inventory: Inventory, format: Format, choices: Choices, requested: RequestedSchemes
) -> tuple[Schemes, list[Note]]:
    """Return each module's scheme, and notes on where the schemes differ from what was asked for.

    `choices` must not have a `size`. The planner first turns a size into a bpw.
    """
    float_reasons = {
        weight.id: format.must_stay_float(inventory.binding, weight) for weight in inventory.weights if weight.module
    }
    candidates = [weight for weight in inventory.weights if weight.module and not float_reasons[weight.id]]
    packable = [weight for weight in candidates if fitting_group(weight.columns)]
    if not packable:
        raise InputError(f"The {format.name} format can pack no module of this model: their shapes do not allow it.")

    group_size = choices.group_size or format.default_group(inventory, packable, choices.bpw or choices.bits)
    # Even a module that no group size fits gets a scheme here, so that `_nearest_possible` writes a note on it.
    wanted: dict[str, Scheme | None] = {
        weight.id: Scheme(8, group_size) for weight in candidates if not fitting_group(weight.columns, group_size)
    }
    wanted |= _preset_schemes(inventory, format, choices, packable, group_size)
    wanted |= requested
    for pattern, bits in choices.overrides:
        for weight in _modules_to_override(inventory, pattern, bits, float_reasons):
            of_recipe = requested.get(weight.id)
            override_group = of_recipe.group_size if of_recipe and not of_recipe.mode else group_size
            if isinstance(bits, str):
                wanted[weight.id] = format.types[bits]
            else:
                wanted[weight.id] = None if bits == FLOAT else Scheme(bits, override_group)
    return _nearest_possible(inventory, format, wanted, float_reasons)


def _nearest_possible(
    inventory: Inventory, format: Format, wanted: RequestedSchemes, float_reasons: Mapping[str, str | None]
) -> tuple[Schemes, list[Note]]:
    """Replace each wanted scheme with the nearest that the format and its runtimes can take. Note each change."""
    schemes, changes = {}, defaultdict(list)
    for weight in inventory.weights:
        if not (asked := wanted.get(weight.id)):
            continue
        if reason := float_reasons[weight.id]:
            changes[SchemeChange(f"These modules stay float, because {reason}")].append(weight)
            continue
        scheme, change = format.nearest(weight, asked)
        if scheme:
            schemes[weight.id] = scheme
        if change:
            changes[change].append(weight)
    for weight, scheme, reason in list(format.substitutes(inventory, schemes)):
        schemes[weight.id] = scheme
        changes[SchemeChange(reason)].append(weight)
    return schemes, [_note_on_change(change, weights) for change, weights in changes.items()]


def _note_on_change(change: SchemeChange, weights: Sequence[Weight]) -> Note:
    added = round(change.added_bits * sum(weight.size for weight in weights) / 8)
    cost = f", which adds {format_size(added)}" if added > 0 else ""
    return Note(f"{change.reason}{cost}: {abbreviate((weight.label for weight in weights), 2)}.", change.about_groups)


def _preset_schemes(
    inventory: Inventory, format: Format, choices: Choices, packable: Sequence[Weight], group_size: int
) -> dict[str, Scheme | None]:
    """Return the scheme that the preset asks for each packable module. None means float."""
    if (mixed := format.mix(choices.named, inventory, packable)) is not None:
        return {weight.id: _prefer_source_codes(format, choices, [weight], mixed[weight.id]) for weight in packable}
    named = format.presets.get(choices.named)
    if choices.named and not named:
        _check_lossless(inventory, format, choices)
        return {weight.id: format.lossless_scheme(weight) for weight in packable}

    fused_groups = format.fused_groups(inventory, packable)
    target, small_type = replace(choices, bits=named.bits) if named else choices, None
    if choices.bpw is not None and choices.bpw < format.supported_bits[0]:
        small_type, bpw = _small_type(format, choices.bpw)
        target = replace(choices, bpw=bpw)
    bits_by_name = _preset_bits(inventory.architecture, format, target, list(fused_groups))
    schemes: dict[str, Scheme | None] = {}
    for module, members in fused_groups.items():
        bits = bits_by_name[module.name]
        if named and bits == named.bits and module.role not in PRECISE_ROLES:
            scheme = named
        elif small_type and module.counted and module.role is not Role.HEAD and bits == format.supported_bits[0]:
            scheme = small_type  # No later layer makes up for the head's errors, so the head keeps its bits.
        else:
            # If the members' columns allow different group sizes, all members take the smallest.
            sizes = {fitting_group(member.columns, group_size) or group_size for member in members}
            scheme = Scheme(bits, min(sizes) if len(sizes) > 1 else group_size)
        chosen = _prefer_source_codes(format, choices, members, None if bits == FLOAT else scheme)
        schemes |= dict.fromkeys((weight.id for weight in members), chosen)
    return schemes


def _small_type(format: Format, bpw: float) -> tuple[Scheme, float]:
    """Return the type of most modules under the format's fewest bits, and the bpw to ask of the family's bit rule.

    The rule chooses the modules that get 4 bits, as it does for a larger plan. The others get the small type.
    """
    small = max((each for each in format.small_types if each + _LEFT_FOR_RAISING <= bpw), default=None)
    small = small or min(format.small_types)
    fewest, share_raised = format.supported_bits[0], (bpw - small) / (_RAISED_BITS - small)
    return format.small_types[small], fewest + share_raised * (_RAISED_BITS - fewest)


def _preset_bits(
    architecture: Architecture, format: Format, choices: Choices, modules: Sequence[Module]
) -> dict[str, int]:
    """Return the bits of each module, by name, for a preset such as 4bit or 2.5bpw."""

    def round_up(bits: float) -> int:
        return min(allowed for allowed in (*format.supported_bits, FLOAT) if allowed >= bits)

    def own_bits(uncounted: Sequence[Module], model_bits: int) -> dict[str, int]:
        return {name: round_up(bits) for name, bits in architecture.own_bits(uncounted, model_bits).items()}

    if choices.bpw is None:
        assert choices.bits
        uniform = {module.name: 8 if module.role in PRECISE_ROLES else choices.bits for module in modules}
        return uniform | own_bits([module for module in modules if module.part is Part.MTP], choices.bits)
    # The mean counts only the text model's linear modules. `own_bits` is the family's rule for all the others.
    counted = [module for module in modules if module.counted]
    mixed = dict(architecture.bits(counted, choices.bpw, format.supported_bits)) if counted else {}
    return mixed | own_bits([module for module in modules if not module.counted], round_up(choices.bpw))


def _prefer_source_codes(
    format: Format, choices: Choices, members: Sequence[Weight], asked: Scheme | None
) -> Scheme | None:
    """Return the scheme that keeps the source's codes if it takes no more bytes, and otherwise the `asked` scheme.

    An integer source also keeps its smaller groups, unless a size or a group size was asked for. Rounding the integers
    again would lose more than the larger groups save.
    """
    weight, lossless = members[0], format.lossless_scheme(members[0])
    if not lossless or any(format.lossless_scheme(member) != lossless for member in members):
        return asked
    if asked and not lossless.mode:
        if asked.mode:  # A preset such as fp8 is chosen for the hardware that runs it.
            return asked
        if asked.bits == lossless.bits and not (choices.group_size or choices.size):
            return lossless
    nearest = format.nearest(weight, asked)[0] if asked and format.types else asked
    return lossless if format.place(weight, lossless).nbytes <= format.place(weight, nearest).nbytes else asked


def _check_lossless(inventory: Inventory, format: Format, choices: Choices) -> None:
    """Refuse `--preset lossless` if any tensor would have to be rounded."""
    for weight in inventory.weights:
        for tensor in (inventory.tensors[piece.tensor] for piece in weight.pieces):
            if isinstance(tensor, Adapted):
                raise InputError(
                    f"--preset lossless is not possible: the adapter changes {tensor.name}, which must then be "
                    "rounded. --preset 8bit comes closest."
                )
            if choices.dtype and tensor.dtype in FLOATS and tensor.dtype != weight.dtype:
                raise InputError(
                    f"--preset lossless keeps every value, and --dtype would round {tensor.name}. Give one of them."
                )
            if isinstance(tensor, Scaled) and tensor.is_integer:
                if not format.lossless_scheme(weight):
                    raise InputError(
                        f"--preset lossless is not possible: the {format.name} format cannot hold the integers of "
                        f"{tensor.name} as they are. --preset 8bit comes closest."
                    )
            elif isinstance(tensor, Scaled) and not tensor.exact:
                raise InputError(
                    f"--preset lossless is not possible: {tensor.name} has {tensor.scale.dtype} scales, and only "
                    "power-of-two (E8M0) scales can be repacked without loss. --preset 8bit comes closest."
                )


def overridden_ids(inventory: Inventory, choices: Choices) -> set[str]:
    """Return the ids of the modules that some `--set` names."""
    return {
        weight.id for pattern, _ in choices.overrides for weight in _match_weights(inventory, pattern) if weight.module
    }


def _modules_to_override(
    inventory: Inventory, pattern: str, bits: int | str, float_reasons: Mapping[str, str | None]
) -> Sequence[Weight]:
    """Return the modules that one `--set` applies to. Refuse a `--set` that can have no effect."""
    matched = _match_weights(inventory, pattern)
    roles = {weight.module.role: weight for weight in inventory.weights if weight.module}
    is_tied = Role.EMBEDDING in roles and Role.HEAD not in roles
    if not matched and is_tied and matches("lm_head", pattern.removesuffix(".weight")):
        embedding = roles[Role.EMBEDDING]
        remedy = f"Give --set {quoted_glob(embedding.label, f'={bits}')}, which sets both"
        if float_reasons[embedding.id]:
            remedy = f"That stays float, because {float_reasons[embedding.id]}. Leave this --set out"
        raise InputError(f"--set {pattern!r} names the head, which this model ties to its embedding. {remedy}.")
    if not matched:
        example = [weight.label for weight in inventory.weights if weight.module][1:2]
        raise InputError(
            f"--set {pattern!r} matches no module. It is a glob over whole names, such as {abbreviate(example)}, "
            "so it may need a leading *. `hubquant plan` prints the names."
        )
    reasons = [_why_float(weight, float_reasons) for weight in matched]
    if bits != FLOAT and all(reasons):
        raise InputError(
            f"--set {pattern!r} matches only what must stay float, because {reasons[0]}: "
            f"{abbreviate(weight.label for weight in matched)}."
        )
    return [weight for weight in matched if weight.module]


def _why_float(weight: Weight, float_reasons: Mapping[str, str | None]) -> str | None:
    """Return the reason why a weight cannot be quantized, or None if it can."""
    if not weight.module:
        return "only linear modules and embeddings are packed"
    if not float_reasons[weight.id] and not fitting_group(weight.columns):
        return f"no group size divides {weight.columns} columns"
    return float_reasons[weight.id]


def _match_weights(inventory: Inventory, pattern: str) -> list[Weight]:
    """Return the weights that a glob matches: by label, by id, or by the names of all their experts.

    The source's tensor names count only if nothing else matches. Otherwise `*up_proj` would also match the gate
    projection that is read from a `gate_up_proj`.
    """
    glob = pattern.removesuffix(".weight")
    named = [
        weight
        for weight in inventory.weights
        if any(matches(name.removesuffix(".weight"), glob) for name in (weight.label, weight.id))
        or all(matches(name, glob) for name in weight.matrix_names)
    ]
    return named or [
        weight
        for weight in inventory.weights
        if all(matches(piece.tensor, glob, f"{glob}.weight", f"{glob}_blocks") for piece in weight.pieces)
    ]
