"""The base classes of recipe dialects, and the helpers with which a dialect reads values from JSON.

A dialect is one tool's way to write a recipe. Each format lists its dialects in `Format.dialects`.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hubquant.calibration.method import Method, MethodSettings
from hubquant.errors import InputError
from hubquant.formats.recipes.recipe import Content, Match, ModuleNames, Recipe, Rule, winning_rules
from hubquant.model.binding import GgufBinding
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import DRAFTER, Weight
from hubquant.quants.scheme import GROUP_SIZES, MXFP4, MXFP8, Scheme, Schemes

Fused = Mapping[str, tuple[str, ...]]  # The matrices that servers fuse, as in `Architecture.fused`.
# In transformers, embeddings and routers are not linear modules, and only linear modules can be packed.
NOT_LINEAR = (Role.EMBEDDING, Role.TABLE, Role.ROUTER, Role.GATE)
_USUAL_BITS = (2, 3, 4, 5, 6, 8)
# Group sizes that other tools allow, each with the nearest that hubquant has. -1 means one group for a whole row.
_NEAREST_GROUP = {-1: 128, 16: 32, 256: 128, 512: 128, 1024: 128}


@dataclass(frozen=True)
class PlanOrigin:
    """How a plan was made, for the dialects that record this in an exported recipe."""

    source: str
    method: Method
    recipe: Recipe | None
    is_by_rule: bool  # The bit rule alone chose the schemes, without a recipe, --set or measuring.
    bpw: float | None


class Dialect(ABC):
    """One tool's form of recipe. By default, a recipe names each module exactly, in any of the usual spellings."""

    name: str
    format: str  # The output's format, unless --format is given.
    key: str  # The JSON key by which users recognise the dialect, for error messages.
    is_loose = False  # Other dialects have these keys too, so this dialect is tried last.
    is_strict = False  # A single entry that matches nothing shows that the recipe is for another model.
    lists_every_module = False
    names_experts = False  # A rule may name one expert of a stack.
    is_exported = True  # --export can write this dialect.

    @abstractmethod
    def recognises(self, content: Content) -> bool:
        """Return whether a JSON object is a recipe in this dialect."""

    @abstractmethod
    def read(self, content: Content, entries: EntryReader) -> Recipe:
        """Read a recipe from a JSON object that this dialect recognises."""

    def write(self, inventory: Inventory, schemes: Schemes, about: PlanOrigin) -> dict[str, Any]:
        """Write a plan's schemes as a JSON object in this dialect."""
        raise NotImplementedError

    def exported_modules(self, inventory: Inventory) -> list[Weight]:
        """Return the modules that an exported recipe describes."""
        return [weight for weight in inventory.weights if weight.module and weight.part is Part.TEXT]

    def spellings(self, inventory: Inventory, weight: Weight) -> list[set[str]]:
        """Return the names by which a recipe may call a weight: one set for the whole, and one for each matrix."""
        mlx_name = inventory.architecture.mlx_name(inventory.checkpoint, weight.id).removesuffix(".weight")
        whole = {weight.id.removesuffix(".weight"), mlx_name}
        if isinstance(inventory.binding, GgufBinding):
            whole.add(weight.name)
        if weight.part is Part.MTP:
            whole.add(f"{DRAFTER}.{mlx_name}")
        if weight.expert_name and not self.names_experts:
            return [whole]
        return [whole, *_matrix_spellings(inventory, weight)]

    def parts(self, recipe: Recipe, matched: Sequence[tuple[Rule, Weight]]) -> set[Part]:
        """Return the parts of the model that the recipe covers. The preset decides the other parts."""
        return {weight.part for _, weight in matched if weight.module} or {Part.TEXT}

    def base(self, recipe: Recipe, ruled: int, modules: int) -> Scheme | None:
        """Return the scheme of the modules that no rule names. Rules name `ruled` modules out of `modules`."""
        return recipe.base

    def schemes(
        self, recipe: Recipe, inventory: Inventory, weight: Weight, spellings: list[set[str]], rules: Mapping[str, Rule]
    ) -> set[Scheme | None]:
        """Return the schemes that the recipe asks for a weight's matrices. `rules` has the winner for each name."""
        return {rule.scheme for rule in rules.values()} or {recipe.base}


class ConfigDialect(Dialect):
    """A `quantization_config` for transformers: a base scheme for linear modules, and rules over their names."""

    @abstractmethod
    def settings(self, weights: Sequence[Weight], schemes: Schemes, fused: Fused) -> dict[str, Any]:
        """Build the `quantization_config` for weights that have the format's names."""

    def reaches(self, recipe: Recipe, name: str) -> bool:
        """Return whether the base scheme applies to the linear module of this name."""
        return True

    def packs(self, recipe: Recipe, inventory: Inventory, weight: Weight, name: str, rule: Rule | None) -> bool:
        """Return whether the dialect's tool would quantize this linear module at all."""
        return weight.part is Part.TEXT

    def write(self, inventory: Inventory, schemes: Schemes, about: PlanOrigin) -> dict[str, Any]:
        weights = inventory.in_transformers.named(inventory.weights, inventory.checkpoint, inventory.checkpoint)
        return self.settings(weights, schemes, inventory.binding.fused)

    def spellings(self, inventory: Inventory, weight: Weight) -> list[set[str]]:
        return _matrix_spellings(inventory, weight)

    def parts(self, recipe: Recipe, matched: Sequence[tuple[Rule, Weight]]) -> set[Part]:
        """Return the text model, and the drafter only if a rule names it, because these tools do not load drafters."""
        return {Part.TEXT} | {weight.part for rule, weight in matched if DRAFTER in rule.key}

    def schemes(
        self, recipe: Recipe, inventory: Inventory, weight: Weight, spellings: list[set[str]], rules: Mapping[str, Rule]
    ) -> set[Scheme | None]:
        schemes: set[Scheme | None] = set()
        for names in spellings:
            # Prefer the spelling that a rule names, and then a spelling that the base scheme applies to.
            name = max(sorted(names), key=lambda name: (name in rules, self.reaches(recipe, name)))
            if weight.role in NOT_LINEAR or not self.packs(recipe, inventory, weight, name, rules.get(name)):
                schemes.add(None)
            else:
                schemes.add(rules[name].scheme if name in rules else recipe.base)
        return schemes

    def read_as_loader(self, content: Content) -> Recipe:
        """Read the config of a finished model. Unlike `read`, this also takes over activation schemes."""
        return self.read(content, EntryReader())

    def declared(self, settings: Content, modules: Sequence[str]) -> dict[str, Scheme | None]:
        """Return the scheme in which a loader would read each module, given this `quantization_config`."""
        if not self.recognises(settings):
            raise InputError("The config has no quantization settings.")
        recipe, names = replace(self.read_as_loader(settings), content=settings), ModuleNames(modules)
        rules = winning_rules(recipe, names, names.matched_by_each(recipe))
        bases = {name: recipe.base if self.reaches(recipe, name) else None for name in modules if name not in rules}
        return bases | {name: rule.scheme for name, rule in rules.items()}


def _matrix_spellings(inventory: Inventory, weight: Weight) -> list[set[str]]:
    """Return a set of names for each matrix of a weight: the architecture's, transformers' and the source's."""
    name = weight.id.removesuffix(".weight")
    torch_name = partial(inventory.in_transformers.name, inventory.checkpoint)
    stored = [piece.tensor.removesuffix(".weight") for piece in weight.pieces]
    if not weight.expert_name:
        is_whole = len(stored) == 1 and weight.pieces[0].start == 0
        return [{name, torch_name(name), *stored} if is_whole else {name, torch_name(name)}]
    parent, _, leaf = name.rpartition(".")
    experts = zip(
        replace(weight, expert_name=torch_name(weight.expert_name)).matrix_names, weight.matrix_names, strict=True
    )
    matrices = [{*names, f"{parent}.{expert}.{leaf}"} for expert, names in enumerate(experts)]
    if len(set(stored)) > 1:  # The source has a tensor for each expert.
        for names, tensor in zip(matrices, stored, strict=False):
            names.add(tensor)
    return matrices


class EntryReader:
    """A reader that turns a recipe's entries into schemes. `notes` collects the requests that cannot be met."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}

    def note(self, text: str) -> None:
        """Record a note for the user, unless it is already recorded."""
        self.notes[text] = None

    def exact_rules(self, entries: Content, defaults: Content, is_manifest: bool = False) -> tuple[Rule, ...]:
        """Read a rule for each named module. With `is_manifest`, an entry may have any format's scheme."""
        read = self._manifest_scheme if is_manifest else partial(self.scheme, defaults=defaults)
        return tuple(
            Rule(key, key.strip().removesuffix(".weight"), Match.EXACT, read(key, entry))
            for key, entry in entries.items()
        )

    def scheme(
        self, key: str, entry: object, defaults: Content, allowed_bits: Sequence[int] = _USUAL_BITS
    ) -> Scheme | None:
        """Read one entry, which is a number of bits, an object of settings, or false. Return None for float."""
        if entry is False:
            return None
        if not isinstance(entry, Mapping):
            entry = {"bits": entry}
        settings = {**defaults, **{name: value for name, value in entry.items() if value is not None}}
        bits, group = as_int(settings.get("bits")), as_int(settings.get("group_size"))
        if bits in (16, 32):
            return None
        if bits is None or bits not in allowed_bits:
            offer = f"{', '.join(map(str, allowed_bits[:-1]))} or {allowed_bits[-1]}"
            raise InputError(f'"bits" is {settings.get("bits")!r} in {key}. Use {offer}, or 16 for float.')
        mode = str(settings.get("mode") or settings.get("data_type") or "affine")
        if mode in (f"mxfp{bits}", "mx_fp") and bits in (4, 8):
            return MXFP4 if bits == 4 else MXFP8
        if mode != "affine" and not mode.startswith("int"):
            raise InputError(f"{key} asks for {bits}-bit {mode!r} codes. Use integer codes, mxfp4 or mxfp8.")
        if group in _NEAREST_GROUP:
            self.note(f"No format here has a group size of {group}; {_NEAREST_GROUP[group]} is used.")
            group = _NEAREST_GROUP[group]
        if group is None or group not in GROUP_SIZES:
            raise InputError(f'"group_size" is {settings.get("group_size")!r} in {key}. Use 32, 64 or 128.')
        if str(settings.get("sym")).lower() == "false":
            self.note("The recipe is asymmetric. MLX output is too, but that of the other formats is symmetric.")
        if str(settings.get("desc_act")).lower() == "true":
            self.note("The recipe's desc_act is not applied: groups stay in the order of their columns.")
        return Scheme(bits, group)

    def _manifest_scheme(self, key: str, entry: object) -> Scheme | None:
        match entry:
            case {"bits": int(bits), "group_size": int(group), "mode": str(mode)} if 0 < bits <= 8 and mode != "affine":
                return Scheme(bits, group, mode)
        return self.scheme(key, entry, {}, range(2, 9))


def layout_name(content: Content) -> str:
    """Return the `quant_method` that a config states, in lower case and with hyphens. Empty if it states none."""
    return str(content.get("quant_method") or content.get("method") or "").lower().replace("_", "-")


def defaults_in(content: Content, group_size: int) -> dict[str, Any]:
    """Return the bits and the group size that apply to entries which give none."""
    return {"group_size": group_size} | {key: content[key] for key in ("bits", "group_size") if key in content}


def object_at(content: Content, key: str) -> Content:
    """Return the JSON object under a key, or an empty object if the key is absent."""
    value = content.get(key) or {}
    if not isinstance(value, Mapping):
        raise InputError(f'"{key}" must be an object, not {type(value).__name__}.')
    return value


def names_at(content: Content, key: str) -> tuple[str, ...]:
    """Return the names under a key, which may hold a list, a list of lists, or text with commas."""
    value = content.get(key) or []
    if isinstance(value, str):
        value = value.split(",")
    items = value if isinstance(value, list) else [value]
    flat = [name for item in items for name in (item if isinstance(item, list) else [item])]
    if not all(isinstance(name, str) for name in flat):
        raise InputError(f'"{key}" must be a list of names.')
    return tuple(name.strip() for name in flat if name.strip())


def as_int(value: object) -> int | None:
    """Read 4, 4.0 or "4" as an integer. Return None for anything that is not a whole number."""
    match = re.fullmatch(r"\s*(-?\d{1,6})(\.0*)?\s*", str(value), re.ASCII)
    return int(match[1]) if match else None


def method_settings(content: Content, keys: Mapping[str, str]) -> dict[str, Any]:
    """Read and check values for `MethodSettings`. `keys` maps the recipe's keys to the names of its fields."""
    values: dict[str, Any] = {}
    for key, name in keys.items():
        if content.get(key) is None:
            continue
        text, kind = str(content[key]).strip().lower(), type(getattr(MethodSettings, name))
        try:
            number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            number = {"true": 1.0, "false": 0.0}.get(text, -1.0)
        if kind is int and not (number.is_integer() and 1 <= number <= 1e9):
            raise InputError(f'"{key}" is {content[key]!r}. Use a whole number of 1 or more.')
        if kind is not int and not (0 <= number < 1 or (kind is bool and number == 1)):
            raise InputError(
                f'"{key}" is {content[key]!r}. Use {"true or false" if kind is bool else "a share below 1"}.'
            )
        values[name] = kind(number)
    return values
