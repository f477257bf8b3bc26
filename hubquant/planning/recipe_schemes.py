"""Turns a recipe into schemes for one model, warns of the recipe's mistakes, and exports schemes as a recipe."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hubquant.errors import InputError
from hubquant.formats.recipes.dialect import Dialect, PlanOrigin
from hubquant.formats.recipes.recipe import Match, Matches, ModuleNames, Recipe, Rule, winning_rules
from hubquant.formats.recipes.recipe_files import ManifestDialect, read_recipe
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight
from hubquant.quants.scheme import RequestedSchemes, Scheme, Schemes
from hubquant.text import abbreviate

_MOST_NOTES = 3
_NAMES_A_LAYER = re.compile(r"\.\d+\\?\.")
_OPTIONAL_PART = re.compile(r"mtp|visual|vision")  # A fine-tune may lack these parts, and --drop removes them.
_NUMBER_RANGE = re.compile(r"\[(\d{1,3})-(\d{2,3})\]")


def apply_recipe(recipe: Recipe, inventory: Inventory) -> tuple[RequestedSchemes, list[str]]:
    """Return the scheme that a recipe asks for each module of the parts that it covers, and notes on the recipe."""
    dialect, weights = recipe.dialect, inventory.weights
    spellings = {weight.id: dialect.spellings(inventory, weight) for weight in weights}
    # `owners` maps each name to its weight. If two weights share a name, the first weight has it.
    owners = {
        name: weight for weight in reversed(weights) for matrix in spellings[weight.id] for name in sorted(matrix)
    }
    names = ModuleNames([*reversed(owners)])
    matches = names.matched_by_each(recipe)
    _refuse_another_model(recipe, matches, owners)

    winners = winning_rules(recipe, names, matches)
    rules_by_weight: dict[str, dict[str, Rule]] = defaultdict(dict)
    for name, rule in winners.items():
        rules_by_weight[owners[name].id][name] = rule
    parts = dialect.parts(recipe, [(rule, owners[name]) for rule, matched in matches.items() for name in matched])
    modules = [weight for weight in weights if weight.module and weight.part in parts]
    unlisted = [weight for weight in modules if weight.id not in rules_by_weight]
    recipe = replace(recipe, base=dialect.base(recipe, len(modules) - len(unlisted), len(modules)))

    requested: dict[str, Scheme | None] = {}
    uneven = []
    for weight in modules:
        asked = dialect.schemes(recipe, inventory, weight, spellings[weight.id], rules_by_weight.get(weight.id, {}))
        if len(asked) > 1:
            uneven.append(weight.label)
        # Take the most precise scheme that is asked for. Float (None) is the most precise of all.
        requested[weight.id] = max(asked, key=lambda scheme: (scheme.bits, -scheme.group_size) if scheme else (99, 0))

    notes = [
        *recipe.notes,
        *_notes_on_rules(recipe, names, matches, owners),
        *_notes_on_conflicts(winners, matches, owners),
    ]
    if uneven:
        notes.append(
            f"The experts of a stack share one scheme, so these get the widest asked for: {abbreviate(uneven, 2)}."
        )
    missed = [weight.label for weight in unlisted if weight.module and weight.module.counted]
    if missed and dialect.lists_every_module and recipe.base:
        notes.append(
            f"The recipe does not list these, so they get its {recipe.base.bits} bits: {abbreviate(missed, 2)}."
        )
    floats = (weight for weight in weights if not weight.module)
    if kept := [weight.label for weight in floats if _is_packed_by_name(names, rules_by_weight.get(weight.id, {}))]:
        notes.append(f"The recipe packs what must stay float in this architecture: {abbreviate(kept, 2)}.")
    return requested, notes


def _is_packed_by_name(names: ModuleNames, rules: Mapping[str, Rule]) -> bool:
    """Return whether one of a weight's rules names it exactly, and asks to quantize it."""
    return any(rule.scheme and names.is_exact(rule) for rule in rules.values())


def export_recipe(
    dialect: Dialect, inventory: Inventory, schemes: Schemes, about: PlanOrigin
) -> tuple[dict[str, Any], list[str]]:
    """Write schemes as a recipe in a dialect. Return the recipe's JSON object and notes.

    The recipe is read back, and a note names the modules whose schemes the dialect could not express.
    """
    modules = dialect.exported_modules(inventory)
    if not any(weight.id in schemes for weight in modules):
        part = modules[0].part if modules else Part.TEXT
        raise InputError(f"--export {dialect.name} describes the {part} model, of which this plan packs nothing.")
    content = dialect.write(inventory, schemes, about)
    try:
        read_back, _ = apply_recipe(read_recipe(dialect, content), inventory)
    except InputError as error:
        remedy = "Export it in its own format's dialect, or choose another preset"
        raise InputError(f"The {dialect.name} dialect cannot express this plan's number types. {remedy}.") from error
    lost = [
        weight.label
        for weight in modules
        if read_back.get(weight.id) != schemes.get(weight.id) and weight.columns % 32 == 0
    ]
    return content, [f"The {dialect.name} dialect cannot express the plan for {abbreviate(lost)}."] if lost else []


def _refuse_another_model(recipe: Recipe, matches: Matches, owners: Mapping[str, Weight]) -> None:
    """Refuse a recipe that was made for another model. Only rules for single modules or layers can show this."""
    strict = recipe.dialect.is_strict
    entries = [
        rule
        for rule in recipe.rules
        if (rule.match is Match.EXACT or _NAMES_A_LAYER.search(rule.pattern))
        and (matches[rule] or strict or not _OPTIONAL_PART.search(rule.pattern))
    ]
    missed = [rule.key for rule in entries if not matches[rule]]
    count = f"{len(entries) - len(missed)} of its {len(entries)} entries matched"
    # One or two unmatched entries are probably typos, which `_notes_on_rules` reports.
    misses_many = len(missed) >= max(3, len(entries) / 20)
    misses_all = len(missed) == len(entries)
    if missed and (strict or misses_many or (misses_all and entries[0].match is Match.EXACT)):
        raise InputError(
            f"The recipe {recipe.title} is for another model: {count}, and the source has no {abbreviate(missed, 2)}. "
            "Use a recipe that was made for this model, or a preset."
        )

    # A recipe for a model with fewer layers matches in full, but covers only the first layers.
    modules = {
        weight.id: weight.module
        for weight in owners.values()
        if weight.module and weight.module.layer is not None and weight.part is Part.TEXT
    }
    named = {modules[owners[name].id] for rule in entries for name in matches[rule] if owners[name].id in modules}
    layers, depth = {module.layer for module in named}, len({module.layer for module in modules.values()})
    names_most_modules = 2 * len(named) > sum(module.layer in layers for module in modules.values())
    lists_all = (recipe.dialect.lists_every_module or len(entries) >= 100) and not _is_from_hubquant(recipe)
    covers_only_first_layers = 2 <= len(layers) < depth and layers == set(range(len(layers)))
    if lists_all and not strict and names_most_modules and covers_only_first_layers:
        raise InputError(
            f"The recipe {recipe.title} is for another model: {count}, but they cover {len(layers)} layers and "
            f"the source has {depth}. Use a recipe that was made for this model, or --set."
        )


def _notes_on_rules(
    recipe: Recipe, names: ModuleNames, matches: Matches, owners: Mapping[str, Weight]
) -> Iterator[str]:
    """Yield notes on the rules that match nothing, or that match less than they seem to."""
    # A rule that keeps a tied head float matches no tensor, but loaders need that rule.
    unmatched = [rule for rule in recipe.rules if not matches[rule] and (rule.scheme or "lm_head" not in rule.key)]
    if isinstance(recipe.dialect, ManifestDialect):
        unmatched = [rule for rule in unmatched if not _OPTIONAL_PART.search(rule.pattern)]
    if unmatched:
        yield f"These rules of the recipe match nothing: {abbreviate((rule.key for rule in unmatched), 5)}."
    for rule in [rule for rule in unmatched if rule.match is Match.START][:_MOST_NOTES]:
        if names.matched_by(replace(rule, match=Match.ANYWHERE)):
            yield f"This dialect matches from the start of a name, so {rule.key} needs a leading .* to take effect."
    for rule in [rule for rule in recipe.rules if rule.match is not Match.EXACT and _NUMBER_RANGE.search(rule.pattern)]:
        yield from _notes_on_misread_range(rule, names, matches, owners)


def _is_from_hubquant(recipe: Recipe) -> bool:
    """Return whether hubquant wrote the recipe. Its rules list only what differs from the base, in any layers."""
    return "hubquant" in str(recipe.content.get("meta", ""))


def _notes_on_misread_range(
    rule: Rule, names: ModuleNames, matches: Matches, owners: Mapping[str, Weight]
) -> Iterator[str]:
    """Yield a note if a regex uses a character class such as [0-47] as if it were a range of numbers."""

    def spelt_out(number_range: re.Match[str]) -> str:
        return f"(?:{'|'.join(map(str, range(int(number_range[1]), int(number_range[2]) + 1)))})"

    meant = {
        owners[name].id: owners[name]
        for name in names.matched_by(replace(rule, pattern=_NUMBER_RANGE.sub(spelt_out, rule.pattern)))
    }
    actual = {owners[name].id for name in matches[rule]}
    if len(actual) < len(meant):
        roles = {str(weight.role or "tensor") for weight in meant.values()}
        kind = f"{roles.pop()}s" if len(roles) == 1 else "modules"
        written = _NUMBER_RANGE.search(rule.pattern)
        yield (
            f"The rule {rule.key} matches {len(actual)} of {len(meant)} {kind} that it seems to mean: in a regex, "
            f"{written and written[0]} is one character, not a range of numbers. Write \\d+, or list the numbers."
        )


def _notes_on_conflicts(winners: Mapping[str, Rule], matches: Matches, owners: Mapping[str, Weight]) -> Iterator[str]:
    """Yield notes on the pairs of rules that ask for different schemes for one module."""
    lost: dict[tuple[Rule, Rule], list[str]] = defaultdict(list)
    for rule, matched in matches.items():
        for name in matched:
            # A rule for a text layer may also match the drafter's layer of that number, which is kept float on purpose.
            if winners[name].scheme != rule.scheme and (winners[name].scheme or owners[name].part is Part.TEXT):
                lost[winners[name], rule].append(name)
    for winner, loser in sorted(lost, key=lambda pair: -len(lost[pair]))[:_MOST_NOTES]:
        yield (
            f"Rules in conflict: {winner.key} wins over {loser.key} for {abbreviate(lost[winner, loser], 1)}. "
            "Other loaders may choose otherwise."
        )
    if len(lost) > _MOST_NOTES:
        yield f"{len(lost) - _MOST_NOTES} more pairs of rules are in conflict."
