"""The recipe dialects that name MLX's modules: OptiQ's, a plain list of modules, and an MLX model's config."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from hubquant.formats.recipes.dialect import Dialect, EntryReader, PlanOrigin, defaults_in, object_at
from hubquant.formats.recipes.recipe import Content, Recipe, commonest
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight
from hubquant.quants.scheme import FLOAT, Scheme, Schemes


class OptiqDialect(Dialect):
    """OptiQ's recipe, which lists every module under `per_layer`."""

    name = "optiq"
    format = "mlx"
    key = '"per_layer" (OptiQ)'
    lists_every_module = True

    def recognises(self, content: Content) -> bool:
        return "per_layer" in content

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        rules = entries.exact_rules(object_at(content, "per_layer"), {"group_size": 64})
        return Recipe(self, self.format, rules, _embedding_scheme(rule.scheme for rule in rules))

    def write(self, inventory: Inventory, schemes: Schemes, about: PlanOrigin) -> dict[str, Any]:
        mlx_name = partial(inventory.architecture.mlx_name, inventory.checkpoint)
        modules = self.exported_modules(inventory)
        counted = [weight for weight in reversed(modules) if weight.module and weight.module.counted]
        per_layer = {
            mlx_name(weight.id): _recipe_entry(schemes.get(weight.id)) for weight in counted if weight.columns % 32 == 0
        }
        packed = [(schemes[weight.id], weight.size) for weight in counted if weight.id in schemes]
        # OptiQ's readers give an embedding the most bits, so an embedding is listed only if its scheme differs.
        implied = _embedding_scheme(scheme for scheme, _ in packed)
        for weight in modules:
            if weight.module and not weight.module.counted and schemes.get(weight.id) != implied:
                per_layer[mlx_name(weight.id)] = _recipe_entry(schemes.get(weight.id))
        if about.recipe and about.recipe.content.get("per_layer") == per_layer:
            return dict(about.recipe.content)  # The given recipe's order and description still hold.

        achieved = sum(scheme.bits * size for scheme, size in packed) / max(1, sum(size for _, size in packed))
        count_by_bits = Counter(scheme.bits for scheme, _ in packed)
        low_count = count_by_bits[min(count_by_bits)] if len(count_by_bits) > 1 else 0
        return {
            "method": "static_mixed_precision",
            "base_model": about.source,
            "reference": "structural_rules" if about.is_by_rule else "given_widths",
            "target_bpw": about.bpw if about.is_by_rule and about.bpw else achieved,
            "achieved_bpw": achieved,
            "n_high_bits": len(packed) - low_count,
            "n_low_bits": low_count,
            "threshold": 0.0,
            "per_layer": per_layer,
        }


class ModulesDialect(Dialect):
    """A recipe that lists packed modules under `modules`, as drafters' recipes do."""

    name = "modules"
    format = "mlx"
    key = '"modules"'
    is_loose = is_strict = True

    def recognises(self, content: Content) -> bool:
        return "modules" in content

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        return Recipe(self, self.format, entries.exact_rules(object_at(content, "modules"), defaults_in(content, 64)))

    def exported_modules(self, inventory: Inventory) -> list[Weight]:
        """Return the drafter's modules if the model has a drafter, and otherwise the text model's."""
        drafter = [weight for weight in inventory.weights if weight.module and weight.part is Part.MTP]
        return drafter or super().exported_modules(inventory)

    def write(self, inventory: Inventory, schemes: Schemes, about: PlanOrigin) -> dict[str, Any]:
        packed = [weight for weight in self.exported_modules(inventory) if weight.id in schemes]
        routed = [weight for weight in packed if weight.role is Role.ROUTED_EXPERT]
        others = [weight for weight in packed if weight.role is not Role.ROUTED_EXPERT]
        base = commonest(schemes[weight.id] for weight in others or packed)
        return {
            "group_size": base.group_size,
            "bits": base.bits,
            "expert_bits": commonest(schemes[weight.id] for weight in routed or packed).bits,
            "modules": {weight.id: _recipe_entry(schemes[weight.id]) for weight in packed},
        }


class MlxConfigDialect(Dialect):
    """The `quantization` entry of an MLX model's config, read as a recipe."""

    name = format = "mlx"
    key = '"quantization" (MLX)'
    is_loose = True
    is_exported = False

    def recognises(self, content: Content) -> bool:
        return "bits" in content and "group_size" in content

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        base = entries.scheme("the top level", content, {})
        # An entry without a mode is affine, whatever the top level says.
        listed = {
            name: content if entry is True else entry
            for name, entry in content.items()
            if isinstance(entry, dict | bool)
        }
        return Recipe(self, self.format, entries.exact_rules(listed, defaults_in(content, 64)), base)

    def base(self, recipe: Recipe, ruled: int, modules: int) -> Scheme | None:
        """Return the scheme of unlisted modules. A config that lists most modules leaves the others float."""
        return None if 2 * ruled > modules else recipe.base


def _embedding_scheme(schemes: Iterable[Scheme | None]) -> Scheme | None:
    """Return the scheme that OptiQ gives the unlisted embedding: the one with the most bits."""
    return max(filter(None, schemes), key=lambda scheme: (scheme.bits, scheme.group_size), default=None)


def _recipe_entry(scheme: Scheme | None) -> dict[str, Any]:
    return dict(scheme.packing) if scheme else {"bits": FLOAT}
