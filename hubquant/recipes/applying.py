"""What a recipe asks of one model's modules. Each dialect matches by its own tool's rules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hubquant.recipes.matching import Names, in_blocks, winners
from hubquant.recipes.recipe import Recipe, Rule
from hubquant.recipes.review import refuse_another_model, review
from hubquant.values.architecture import Architecture
from hubquant.values.entries import Checkpoint, Part, Role
from hubquant.values.files import DRAFTER
from hubquant.values.plan import Scheme, Weight
from hubquant.values.text import matches, some

_TORCH_DIALECTS = ("gptq", "auto-round")


@dataclass(frozen=True)
class Applied:
    """`wishes` has, by id, every module of the parts that the recipe speaks of. None asks for float."""

    wishes: Mapping[str, Scheme | None]
    notes: tuple[str, ...]


def apply_recipe(
    recipe: Recipe, architecture: Architecture, checkpoint: Checkpoint, weights: Sequence[Weight]
) -> Applied:
    spellings = {weight.id: _spellings(recipe, architecture, checkpoint, weight) for weight in weights}
    owners = {name: weight for weight in reversed(weights) for each in spellings[weight.id] for name in sorted(each)}
    names = Names([*reversed(owners)])
    found = names.matched_by_each(recipe)
    refuse_another_model(recipe, found, owners)

    ruled: dict[str, dict[str, Rule]] = defaultdict(dict)
    for name, rule in winners(recipe, names, found).items():
        ruled[owners[name].id][name] = rule
    parts = _parts(recipe, [(rule, owners[name]) for rule, each in found.items() for name in each])
    modules = [weight for weight in weights if weight.module and weight.part in parts]
    # An MLX map that lists most modules lists all that are packed. A short one lists exceptions to its base.
    if recipe.dialect == "mlx" and 2 * sum(weight.id in ruled for weight in modules) > len(modules):
        recipe = replace(recipe, base=None)

    wishes: dict[str, Scheme | None] = {}
    uneven, unlisted = [], []
    for weight in modules:
        rules = ruled.get(weight.id, {})
        if recipe.dialect in _TORCH_DIALECTS:
            # Of a matrix's spellings, the one counts that a rule names, or else that lies in the recipe's blocks.
            chosen = (
                max(sorted(each), key=lambda n: (n in rules, in_blocks(recipe, n))) for each in spellings[weight.id]
            )
            asked = {_torch_wish(recipe, architecture, weight, name, rules.get(name)) for name in chosen}
        else:
            asked = {rule.scheme for rule in rules.values()} or {recipe.base}
            unlisted += [weight.label] * bool(not rules and weight.module and weight.module.counted)
        uneven += [weight.label] * (len(asked) > 1)
        wishes[weight.id] = max(asked, key=lambda scheme: (scheme.bits, -scheme.group_size) if scheme else (99, 0))

    notes = [*recipe.notes, *review(recipe, names, found, owners)]
    if uneven:
        notes.append(f"The experts of a stack share one scheme, so these get the widest asked for: {some(uneven, 2)}.")
    if unlisted and recipe.dialect == "optiq" and recipe.base:
        notes.append(f"The recipe does not list these, so they get its {recipe.base.bits} bits: {some(unlisted, 2)}.")
    if kept := [w.label for w in weights if not w.module and _names_packed(names, ruled.get(w.id, {}))]:
        notes.append(f"The recipe packs what must stay float in this architecture: {some(kept, 2)}.")
    return Applied(wishes, tuple(notes))


def _spellings(recipe: Recipe, architecture: Architecture, checkpoint: Checkpoint, weight: Weight) -> list[set[str]]:
    """The names by which this dialect may call the weight, or each of its experts."""
    name = weight.id.removesuffix(".weight")
    stored = [piece.tensor.removesuffix(".weight") for piece in weight.pieces]
    matrices = [{name, architecture.torch_name(checkpoint, name)}]
    if weight.each:
        live = replace(weight, each=architecture.torch_name(checkpoint, weight.each)).torch_names
        parent, _, leaf = name.rpartition(".")
        matrices = [{each, f"{parent}.{expert}.{leaf}"} for expert, each in enumerate(live)]
        for spellings, tensor in zip(matrices, stored if len(set(stored)) > 1 else (), strict=False):
            spellings.add(tensor)
    elif len(stored) == 1 and weight.pieces[0].start == 0:
        matrices[0].add(stored[0])  # A release may spell it in its own way.
    if recipe.dialect in _TORCH_DIALECTS:
        return matrices
    in_mlx = architecture.mlx_name(checkpoint, weight.id).removesuffix(".weight")
    whole = {name, in_mlx, *([f"{DRAFTER}.{in_mlx}"] if weight.part is Part.MTP else [])}
    return [whole] if weight.each and recipe.format == "mlx" else [whole, *matrices]


def _parts(recipe: Recipe, matched: Sequence[tuple[Rule, Weight]]) -> set[Part]:
    """The parts that the recipe speaks of. The preset keeps the others."""
    if recipe.dialect in _TORCH_DIALECTS:  # These tools do not see a drafter, unless a rule is meant for it.
        return {Part.TEXT} | {weight.part for rule, weight in matched if DRAFTER in rule.key}
    if recipe.dialect == "hubquant":
        folders = [artifact.get("folder") for artifact in recipe.content["plan"].get("artifacts", ())]
        return {Part.MTP if folder else Part.TEXT for folder in folders}
    return {weight.part for _, weight in matched if weight.module} or {Part.TEXT}


def _torch_wish(
    recipe: Recipe, architecture: Architecture, weight: Weight, name: str, rule: Rule | None
) -> Scheme | None:
    """These tools pack linear layers only, and GPTQModel only those in its list for the architecture."""
    assert weight.module
    skipped = architecture.runtimes.get("GPTQModel", ()) if recipe.dialect == "gptq" else ()
    if weight.module.role in (Role.EMBEDDING, Role.TABLE, Role.ROUTER, Role.GATE):
        return None
    if matches(weight.id, *skipped):
        return None
    reached = in_blocks(recipe, name) and (weight.part is Part.TEXT or bool(recipe.blocks))
    if recipe.dialect == "gptq":
        listed = not recipe.only or weight.module.layer is None or weight.each or name.endswith(recipe.only)
        reached = reached and bool(listed)
    else:  # AutoRound leaves odd shapes alone, and goes beyond its blocks only for an exact name.
        reached = (reached and not any(side % 32 for side in weight.shape[-2:])) or bool(rule and rule.pattern == name)
    if not reached:
        return None
    return rule.scheme if rule else recipe.base


def _names_packed(names: Names, rules: Mapping[str, Rule]) -> bool:
    return any(rule.scheme and names.is_exact(rule) for rule in rules.values())
