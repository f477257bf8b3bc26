"""Plans one conversion from a source and the user's options. Only the source's config and headers are read."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import filter as matching
from functools import partial
from typing import TYPE_CHECKING

from hubquant.calibration.findings import CALIBRATED
from hubquant.calibration.memory_estimates import has_text_model
from hubquant.calibration.method import Method
from hubquant.checkpoints.adapters.adapted_source import UNTIED_NOTE
from hubquant.checkpoints.adapters.open_adapter import open_with_adapter, refuse_adapter_beside
from hubquant.checkpoints.chat_templates import with_chat_template
from hubquant.checkpoints.side_files import licence_warning
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.source_card import card_warnings, read_origin
from hubquant.checkpoints.tensor_names import HEAD_TENSORS
from hubquant.errors import InputError, UnsupportedError
from hubquant.formats.format import Format, OutputNaming
from hubquant.methods.auto import Auto
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.options import Location, Options
from hubquant.pipeline.calibrating import with_findings
from hubquant.pipeline.checked_options import CheckedOptions, check_options
from hubquant.pipeline.defaults import NEEDS_INPUT_SCALES
from hubquant.pipeline.evaluation_request import EvaluationRequest
from hubquant.pipeline.importance_store import NOT_IN_MATRIX, importance_findings
from hubquant.pipeline.planned import PlannedConversion, model_name
from hubquant.planning.allocation import find_measurable_groups
from hubquant.planning.choices import Choices, Preset, parse_choices
from hubquant.planning.inference_memory import longest_context, room_for_weights
from hubquant.planning.planner import Plan, make_plan
from hubquant.planning.recipe_schemes import apply_recipe
from hubquant.planning.schemes import choose_schemes
from hubquant.planning.source_fixes import (
    tied_config,
    with_expected_names,
    with_tied_head,
    without_dropped_tower,
)
from hubquant.planning.take_inventory import BY_DROP, take_inventory
from hubquant.progress import Progress
from hubquant.quants.scheme import FLOAT, GROUP_SIZES, INT8, RequestedSchemes, Scheme
from hubquant.records.manifest import CardChoices
from hubquant.registry import Plugin, Registry, load_plugins

if TYPE_CHECKING:
    from hubquant.pipeline.given_imatrix import GivenImatrix


class DifferenceError(UnsupportedError):
    """The format's runtimes would compute differently from the source, and `--accept-differences` is not given."""


def prepare(
    location: Location | Source,
    revision: str | None,
    options: Options,
    progress: Progress,
    adapter: Location | None = None,
    evaluation: EvaluationRequest | None = None,
) -> PlannedConversion:
    """Check the options, open the source unless it is open already, and plan one conversion."""
    registry = load_plugins(progress)
    checked = check_options(options, registry, progress, evaluates=bool(evaluation and not evaluation.is_default))
    recipe, choices, method, format = checked.recipe, checked.choices, checked.method, checked.format
    if isinstance(location, Source):
        original = location
    else:
        original = open_with_adapter(location, revision, adapter, progress, bool(options.get("no_adapter")))
    if not options.get("drop"):  # A fine-tune need not have the stray tensors that its recipe drops.
        drop = tuple(pattern for pattern in choices.drop if pattern in [*Part] or matching(original.tensors, pattern))
        choices = replace(choices, drop=drop)

    with _explain_untied_head(original, format, choices.drop, registry):
        source, plugin, inventory = inspect_source(original, format, choices.drop, registry, progress, choices.dtype)
        inventory = with_template(inventory, checked.chat_template)
        with plugin.blamed():
            requested, recipe_notes = apply_recipe(recipe, inventory) if recipe else ({}, [])
            if checked.preset_plugin:
                preset = checked.preset_plugin.presets[choices.label]
                requested = {**_schemes_of_preset(preset, inventory, format, choices), **requested}
            if (fit := options.get("fit")) is not None:
                choices = replace(choices, size=room_for_weights(inventory, format, fit, checked.context))
            preset_name = choices.named if checked.label == choices.label else ""
            label = checked.own_label or checked.label
            naming = output_naming(source, checked.card, label, preset_name)
            plan = make_plan(inventory, format, choices, requested, naming)

    if plan.differences and not options.get("accept_differences"):
        raise _difference_error(plan, inventory, format, original, choices.drop, registry, progress)
    permissions = {"accept_differences": True} if plan.differences else {}
    if options.get("no_adapter") and _has_adapter_beside(source):
        permissions["no_adapter"] = True

    if warning := licence_warning(source.store):
        progress.warn(warning)
    notes = [*source.notes, *card_warnings(source.store), *recipe_notes, *checked.notes]
    notes += _notes_on_options(options, checked, source, inventory, plan)
    if method.settings.measure and not find_measurable_groups(inventory, format, choices, requested, plan):
        method = method.with_settings(measure=False)
        cause = f"--preset {choices.label} fixes" if choices.named else "the recipe and --set fix"
        if not method.always_measures:
            notes.append(f"--measure has nothing to choose, because {cause} every bit width.")
    planned = PlannedConversion(
        source=source,
        plugin=plugin,
        inventory=inventory,
        format=format,
        choices=choices,
        method=method,
        recipe=recipe,
        requested=requested,
        plan=plan,
        notes=tuple(notes),
        preset_plugin=checked.preset_plugin,
        card_sections=registry.card_writer(progress),
        variant=label if format.shared_name else "",
        own_label=checked.own_label,
        naming=naming,
        chat_template=checked.chat_template,
        gives_template=checked.chat_template is not None,
        card=checked.card,
        context=checked.context,
        evaluation=evaluation,
        permissions=permissions,
        auto=method if isinstance(method, Auto) else None,
    )
    _check_method_suits_activations(planned, checked.method)
    _check_method_suits_types(planned, checked.method)
    return _with_imatrix(planned, checked.imatrix, original, registry) if checked.imatrix else planned


def _check_method_suits_activations(planned: PlannedConversion, method: Method) -> None:
    """Refuse a method that does not measure the activations' scales, or that has nothing to work on in `int8`."""
    if planned.needs_input_peaks and not has_text_model(planned.inventory):
        raise InputError(f"{NEEDS_INPUT_SCALES} This one has no embedding, or no layers. Use --preset nvfp4.")
    if planned.needs_input_peaks and not (method.calibrated or planned.auto):
        flag = "--imatrix" if method.uses_importances else f"--method {method.name}"
        raise InputError(f"{NEEDS_INPUT_SCALES} Leave {flag} out, or use --preset nvfp4, which needs none.")
    if planned.choices.named == INT8.mode and method.chooses_codes:
        raise InputError(
            f"--method {method.name} cannot work on --preset int8, whose loss lies mostly in the activations. Leave "
            "--method out: the default smooths them."
        )
    if planned.has_smoothed_types and method.uses_importances and not method.calibrated:
        raise InputError("INT8 activations are smoothed by running the model, which --imatrix skips. Leave it out.")


def _check_method_suits_types(planned: PlannedConversion, method: Method) -> None:
    """Refuse a method that cannot work on the plan's codebooks, or that lacks the importances which they need."""
    if method.rounds_codebooks:
        return
    if method.chooses_codes and (types := planned.codebook_types):
        raise InputError(
            f"--method {method.name} cannot work on codebooks, and this plan has {' and '.join(types)}. Use --method "
            f"gptq or best, or {planned.choices.advice_without_codebooks}."
        )
    if types := planned.types_needing_importances:
        raise InputError(
            f"Rounding to {' and '.join(types)} needs importances, and --method {method.name} has none. Leave "
            "--method out, give --imatrix with a file or repo that has them, or "
            f"{planned.choices.advice_without_codebooks}."
        )


def _with_imatrix(
    planned: PlannedConversion, imatrix: "GivenImatrix", original: Source, registry: Registry
) -> PlannedConversion:
    """Match the matrix to the plan's weights by their GGUF names. Add a note on each weight that it lacks."""
    from hubquant.formats.gguf.imatrix_names import for_other_format, to_importances

    gguf, inventory = registry.formats["gguf"], planned.inventory
    if planned.format.name != gguf.name:
        try:
            _, _, inventory = inspect_source(original, gguf, planned.choices.drop, registry, Progress())
        except InputError as error:
            raise InputError(
                f"--imatrix needs llama.cpp's names for the tensors, and hubquant has none for this "
                f"{original.config['model_type']} model. Use --method imatrix without --imatrix, which collects the "
                "importances itself."
            ) from error
    by_gguf_weight = to_importances(inventory.weights, imatrix.content, imatrix.title)
    importances = for_other_format(planned.inventory.weights, inventory.weights, by_gguf_weight)
    findings = set(importance_findings(planned.plan.contents, importances, NOT_IN_MATRIX))
    if (types := planned.types_needing_importances) and all(event != CALIBRATED for _, event, _ in findings):
        raise InputError(
            f"Rounding to {' and '.join(types)} needs importances, and all those in {imatrix.title} are zero, negative "
            "or not finite. Give another matrix, or leave --imatrix out."
        )
    planned = with_findings(planned, findings)
    return replace(planned, imatrix=imatrix, importances=importances) if planned.method.uses_importances else planned


def inspect_source(
    source: Source,
    format: Format,
    drop: tuple[str, ...],
    registry: Registry,
    progress: Progress,
    dtype: str | None = None,
) -> tuple[Source, Plugin, Inventory]:
    """Find the source's architecture. Return the source under the expected names, its plugin and its inventory."""
    source = with_tied_head(source)
    plugin, architecture = registry.architecture(
        without_dropped_tower(source, format.name, drop), format.name, progress
    )
    bindings, model_type = registry.bindings(architecture, progress, format.name), source.config["model_type"]
    if format.name not in bindings:
        bindings = registry.bindings(architecture, Progress())
        remedy = f"Use --format {' or '.join(bindings)}." if bindings else "Its plugin names no runtime for any format."
        raise InputError(
            f"hubquant cannot write {model_type} in the {format.name} format, because no plugin has a binding for that "
            f"family and format. {remedy}"
        )
    with plugin.blamed():
        source = with_expected_names(source, bindings, format.name, drop)
        inventory = take_inventory(source, bindings, format.name, drop, dtype)
    added = format.additions(inventory, source)
    source = replace(source, notes=(*source.notes, *added.notes)) if added.notes else source
    return source, plugin, replace(inventory, weights=(*inventory.weights, *added.weights))


def output_naming(source: Source, card: CardChoices, label: str, preset: str = "") -> OutputNaming:
    """Return what a format needs to name the output's files, and to describe the model in their headers."""
    return OutputNaming(card.name or model_name(source.store.origin), label, preset, read_origin(source.store), card)


def with_template(inventory: Inventory, chat_template: str | None) -> Inventory:
    """Return the inventory with this template in its side files, from which headers and tokenizers are made."""
    if not chat_template:
        return inventory
    return replace(inventory, side_files=partial(_side_files_with, inventory.side_files, chat_template))


def _side_files_with(read: Callable[..., Mapping[str, bytes]], chat_template: str, *globs: str) -> dict[str, bytes]:
    return with_chat_template(read(*globs), chat_template)


def plan_with(planned: PlannedConversion, card: CardChoices, chat_template: str | None) -> PlannedConversion:
    """Return the conversion with these choices for its card and this chat template. GGUF's headers hold both."""
    if (card, chat_template) == (planned.card, planned.chat_template):
        return planned
    inventory, naming, plan = planned.inventory, planned.naming._replace(card=card), planned.plan
    if chat_template != planned.chat_template:
        inventory = with_template(inventory, chat_template)
    if planned.format.container.holds_config:
        with planned.plugin.blamed():
            plan = make_plan(inventory, planned.format, planned.choices, planned.requested, naming)
    return replace(planned, inventory=inventory, naming=naming, plan=plan, card=card, chat_template=chat_template)


def _has_adapter_beside(source: Source) -> bool:
    try:
        refuse_adapter_beside(source.store)
    except UnsupportedError:
        return True
    return False


def _notes_on_options(
    options: Options, checked: CheckedOptions, source: Source, inventory: Inventory, plan: Plan
) -> Iterator[str]:
    """Yield a warning for each option that is risky for this source, or has no effect on it."""
    choices = checked.choices
    if choices.dtype == "F16" and any(tensor.dtype == "BF16" for tensor in source.tensors.values()):
        yield "The source is in bfloat16, and its activations may overflow float16. Try the output before use."
    if options.get("group_size") and choices.named and all(scheme.mode for scheme in plan.schemes.values()):
        yield f"--group-size has no effect with --preset {choices.label}, whose groups are fixed."
    if options.get("drop") and BY_DROP not in inventory.dropped:
        yield "--drop has no effect: the output would have nothing of the kind anyway."
    if checked.context and checked.context > (longest := longest_context(inventory) or checked.context):
        yield f"--context is more than the {longest:,} tokens that this model was made for."


def _schemes_of_preset(preset: Preset, inventory: Inventory, format: Format, choices: Choices) -> RequestedSchemes:
    """Return a plugin preset's scheme for each module that its base preset quantizes, with the base's group size."""
    base_schemes, _ = choose_schemes(inventory, format, replace(choices, overrides=()), {})
    requested = {}
    for weight in inventory.weights:
        if weight.module and weight.id in base_schemes and (bits := preset.width(weight.module)):
            base_group_size = base_schemes[weight.id].group_size
            group_size = base_group_size if base_group_size in GROUP_SIZES else format.group_size
            requested[weight.id] = None if bits == FLOAT else Scheme(bits, group_size)
    return requested


# These helpers try other plans, so that an error message can say what would work.


def _try_default_plan(
    source: Source, format: Format, drop: tuple[str, ...], registry: Registry, progress: Progress
) -> Plan | InputError:
    """Return the source's plan with the format's default preset, or the error that refuses it."""
    try:
        _, _, inventory = inspect_source(source, format, drop, registry, progress)
        return make_plan(inventory, format, parse_choices({"preset": format.default_preset}, format.presets), {})
    except InputError as error:
        return error


def _is_faithful(format: Format, source: Source, drop: tuple[str, ...], registry: Registry, progress: Progress) -> bool:
    """Return whether some runtime would load the source in this format, and compute what the source does."""
    plan = _try_default_plan(source, format, drop, registry, progress)
    return isinstance(plan, Plan) and not plan.differences and not all(plan.artifacts[0].obstacles.values())


def _difference_error(
    plan: Plan,
    inventory: Inventory,
    format: Format,
    source: Source,
    drop: tuple[str, ...],
    registry: Registry,
    progress: Progress,
) -> DifferenceError:
    """Return the error that says what differs, and in one more sentence what would work."""
    others = (other for other in registry.formats.values() if other is not format)
    faithful = [other.name for other in others if _is_faithful(other, source, drop, registry, progress)]
    advice = f"Use --format {' or '.join(faithful)}, or" if faithful else "No format is right, so"
    has_tower = any(weight.part is Part.VISION for weight in inventory.weights)
    if has_tower and _is_faithful(format, source, (*drop, Part.VISION), registry, progress):
        advice += " give --drop vision for the text model alone, or"
    return DifferenceError(
        f"{' '.join(plan.differences)} {advice} give --accept-differences for {format.name} output that does not "
        "compute what the source does, and whose card says so."
    )


@contextmanager
def _explain_untied_head(source: Source, format: Format, drop: tuple[str, ...], registry: Registry) -> Iterator[None]:
    """Name the adapter's untied head as the cause of a planning error, if planning succeeds with the head tied.

    Otherwise the error would mention a head or a setting that is in none of the user's files. The error must recur with
    the default preset, so that a fault in the user's options is not blamed on the adapter.
    """
    try:
        yield
    except InputError as error:
        if UNTIED_NOTE not in source.notes:
            raise
        untied = _try_default_plan(source, format, drop, registry, Progress())
        tied = _try_default_plan(_tie_head_again(source), format, drop, registry, Progress())
        if isinstance(untied, InputError) and untied.args == error.args and isinstance(tied, Plan):
            advice = "This format cannot do that for this family: try --format auto-round."
            raise type(error)(f"{UNTIED_NOTE} {advice} {error}") from error
        raise


def _tie_head_again(source: Source) -> Source:
    """Return the source without its head's tensor, and with a config that ties the head to the embedding."""
    tensors = {name: tensor for name, tensor in source.tensors.items() if not name.endswith(HEAD_TENSORS)}
    return replace(source, config=tied_config(source.config), tensors=tensors)
