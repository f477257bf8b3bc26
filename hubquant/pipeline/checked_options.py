"""Checks the user's options as far as is possible without a source, and looks up what they name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from hubquant.calibration.method import AUTO, DEFAULT_METHOD, IMATRIX, RTN, Method, given_settings
from hubquant.checkpoints.chat_templates import read_chat_template
from hubquant.checkpoints.text_datasets import match_dataset, open_text
from hubquant.errors import InputError
from hubquant.formats.format import Format
from hubquant.formats.recipes.recipe import Recipe, RecipeMethod
from hubquant.formats.recipes.recipe_files import load_recipe
from hubquant.json_text import decode_text
from hubquant.methods.auto import Auto
from hubquant.methods.imatrix import Imatrix
from hubquant.model.entries import DEFAULT_FORMAT, Part
from hubquant.options import Options
from hubquant.planning.choices import Choices, parse_choices, preset_named
from hubquant.planning.inference_memory import parse_context
from hubquant.planning.schemes import check_choices
from hubquant.progress import Progress
from hubquant.quants.codec import SearchingCodec
from hubquant.records.manifest import CardChoices
from hubquant.registry import Plugin, Registry
from hubquant.text import expand_home, flag_of, split_list
from hubquant_cards import check_template, is_companion

if TYPE_CHECKING:
    from hubquant.pipeline.given_imatrix import GivenImatrix

T = TypeVar("T")
_NAME_PATTERN = r"[A-Za-z0-9]+(?:[-._][A-Za-z0-9]+)*"
_MAX_TEMPLATE_BYTES = 1 << 20


@dataclass(frozen=True)
class CheckedOptions:
    """The options, parsed and checked. `notes` names the options that will have no effect."""

    recipe: Recipe | None
    choices: Choices
    method: Method
    format: Format
    preset_plugin: Plugin | None
    notes: list[str]
    label: str  # The name of the preset, or else of the recipe. Planning may still change it.
    own_label: str | None  # The value of `--label`, which replaces `label` in the output's name.
    card: CardChoices
    context: int | None
    imatrix: "GivenImatrix | None"
    chat_template: str | None  # The text of `--chat-template`. Empty if the user asks for the source's own.


def check_options(options: Options, registry: Registry, progress: Progress, evaluates: bool = False) -> CheckedOptions:
    """Parse the options, which override the recipe's. Refuse any option that is wrong for every source."""
    recipe = None if (location := options.get("recipe")) is None else load_recipe(location, registry.dialects)
    format_name = options.get("format") or (recipe.format if recipe else _implied_format(options, registry))
    format = format_named(format_name, registry)
    given = {key: value for key, value in options.items() if value not in (None, [], ())}
    merged = cast(Options, {**(recipe.options if recipe else {}), **given})
    choices, preset_plugin = _parse_plan_choices(merged, format, registry)
    check_choices(choices, format, registry.formats.values())
    imatrix = _load_imatrix(options, choices, format, registry, progress)
    method, notes = _choose_method(options, recipe.method if recipe else RecipeMethod(), imatrix, registry, evaluates)
    if method.calibrated or (isinstance(method, Auto) and method.must_calibrate):
        _check_calibration(method, choices, format)
        # A recipe may name a Hub dataset. It must never make us read a local file.
        if (text := method.settings.calibration) and not options.get("calibration") and not match_dataset(str(text)):
            method = method.with_settings(calibration=None)
            notes.append(
                f"The recipe was calibrated on {text}. Without --calibration, the bundled text takes its place."
            )
        open_text(method.settings.calibration, "calibration", progress)  # This refuses a missing file.
    context = None if (tokens := options.get("context")) is None else parse_context(tokens)
    label, card = _choose_label(options, choices, recipe), _parse_card_choices(options)
    own_label = _parse_label(options.get("label"), label, format, registry)
    template = None if (file := options.get("chat_template")) is None else read_chat_template(file)
    return CheckedOptions(
        recipe, choices, method, format, preset_plugin, notes, label, own_label, card, context, imatrix, template
    )


def format_named(name: object, registry: Registry) -> Format:
    """Return the format with this name, or refuse the name."""
    return _look_up(registry.formats, name, "format")


def format_specific_preset(word: str, registry: Registry) -> str:
    """Return the name of the format-specific preset, such as `Q4_K_M`, that the word stands for.

    Return "" for a general preset such as `4bit`, and refuse a word that is no preset.
    """
    return _parse_plan_choices({"preset": word}, registry.formats[DEFAULT_FORMAT], registry)[0].named


def _implied_format(options: Options, registry: Registry) -> str:
    """Return the format for options that name none: the default one, unless only one other has the preset."""
    specific = "" if (word := options.get("preset")) is None else format_specific_preset(word, registry)
    if not specific or specific in registry.formats[DEFAULT_FORMAT].presets:
        return DEFAULT_FORMAT
    owners = [format.name for format in registry.formats.values() if specific in format.presets]
    return owners[0] if len(owners) == 1 else DEFAULT_FORMAT


def has_size_option(options: Mapping[str, object]) -> bool:
    """Return whether the options say how large the output is to be."""
    return any(options.get(key) is not None for key in ("preset", "size", "fit"))


def _parse_plan_choices(options: Options, format: Format, registry: Registry) -> tuple[Choices, Plugin | None]:
    """Parse the options that shape the plan. Also return the plugin that provides the preset, if one does.

    A plugin's preset is parsed as its base preset, under the plugin's label.
    """
    providers, name = registry.preset_providers, str(options.get("preset", "")).strip().lower()
    # The other formats are imported only if the preset is not found sooner.
    format_presets = (preset for known in chain([format], registry.formats.values()) for preset in known.presets)
    if not has_size_option(options):
        options = {**options, "preset": format.default_preset}
    if name not in providers or preset_named(name, format.presets):
        choices, plugin = parse_choices(options, format_presets, providers), None
    else:
        preset, plugin = providers[name].presets[name], providers[name]
        group_size = preset.group_size if format.group_sizes else None
        on_base: Options = {"group_size": group_size, **options, "preset": preset.base}
        choices = replace(parse_choices(on_base, format_presets), label=name)
    if choices.shard_size == format.shard_size:  # Manifests and the mirror's records leave defaults out.
        choices = replace(choices, shard_size=None)
    if choices.dtype and format.preset_dtypes.get(choices.named, choices.dtype) != choices.dtype:
        raise InputError(f"--preset {choices.label} and --dtype name two float types. Give only one of them.")
    return replace(choices, dtype=format.preset_dtypes.get(choices.named, choices.dtype)), plugin


def _choose_label(options: Options, choices: Choices, recipe: Recipe | None) -> str:
    """Return the word that names the output: the preset's label, or the recipe's if no size is given."""
    if not recipe or has_size_option(options):
        return choices.label
    return recipe.label or re.sub(r"[^A-Za-z0-9.]+", "-", Path(recipe.title).name.removesuffix(".json"))


def _parse_label(text: str | None, usual: str, format: Format, registry: Registry) -> str | None:
    """Check the value of `--label`. Return None if it is not given, or is the `usual` label anyway."""
    if text is None or str(text).strip().lower() == usual.lower():
        return None
    label = _check_pattern(
        str(text), rf"(?=.{{1,40}}$){_NAME_PATTERN}", "--label", "up to 40 letters, digits and single _, . or -"
    )
    if preset_named(label, [*format.presets, *registry.preset_providers]):
        raise InputError(
            f"--label {label} is the name of a preset, whose output it would replace. Give it as --preset, or choose "
            f"another label, such as {label}_2."
        )
    if format.shared_name and (is_companion(f"{label}-") or re.search(r"\d{5}-of-\d{5}$", label)):
        raise InputError(
            f"--label {label} is not possible: llama.cpp would not take a file of that name for a whole model. Choose "
            "another label."
        )
    return label


def _load_imatrix(
    options: Options, choices: Choices, format: Format, registry: Registry, progress: Progress
) -> "GivenImatrix | None":
    """Load the matrix of `--imatrix`, if that is given. Refuse it with the options that need a calibration text."""
    if (location := options.get("imatrix")) is None:
        return None
    from hubquant.pipeline.given_imatrix import load_imatrix  # This imports the GGUF format.

    if (name := options.get("method")) and _look_up(registry.methods, name, "method").name not in (AUTO, IMATRIX):
        raise InputError(f"--method {name} cannot use an importance matrix. Leave out --imatrix or --method.")
    if options.get("calibration") is not None:
        raise InputError("--imatrix takes the place of a calibration text. Leave out --imatrix or --calibration.")
    if options.get("measure"):
        raise InputError(
            "--measure runs the model on a calibration text, and --imatrix takes the place of that. Leave one out. "
            "--max-kl measures too, unless you give --preset."
        )
    if fault := _why_nothing_to_calibrate(choices, format):
        raise InputError(f"--imatrix has nothing to calibrate: {fault}. Leave it out.")
    return load_imatrix(location, progress)


def _choose_method(
    options: Options, in_recipe: RecipeMethod, imatrix: "GivenImatrix | None", registry: Registry, evaluates: bool
) -> tuple[Method, list[str]]:
    """Return the method with its settings, and a note on each request of the user or recipe that has no effect."""
    methods, measure, notes = registry.methods, bool(options.get("measure")), []
    if not (recipe_method := methods.get(str(in_recipe.stated))):
        recipe_method = methods[in_recipe.implied or DEFAULT_METHOD]
        if in_recipe.stated and not (options.get("method") or imatrix):
            notes.append(
                f"The recipe's method {in_recipe.stated!r} is not installed, so {recipe_method.name} takes its place."
            )
    method = _look_up(methods, options.get("method") or recipe_method.name, "method")
    if imatrix:
        method = Imatrix(file=imatrix.title, file_hash=imatrix.hash)
    if measure and method.name == RTN:
        if options.get("method"):
            *others, last = (name for name, known in methods.items() if known.calibrated)
            raise InputError(
                f"--measure chooses bit widths for calibrated rounding. Use --method {', '.join(others)} or {last}."
            )
        method = methods[IMATRIX]
    given = given_settings(options)
    if isinstance(method, Auto):
        if evaluates and not (measure or "calibration" in given):  # The sizes then apply only to the evaluation.
            given = {key: value for key, value in given.items() if key not in ("samples", "seq_len")}
        method = replace(method, given=tuple(given))
    used = (*method.used_settings, *(("samples", "seq_len") if evaluates else ()))
    cause = "--imatrix" if imatrix else f"--method {method.name}"
    notes += [f"{flag_of(key)} has no effect with {cause}." for key in given if key not in used]
    if recipe_method.calibrated and method.name != recipe_method.name:
        notes.append(
            f"The recipe asks for calibration ({recipe_method.name}), and its bit widths are used with {method.name}."
        )
    settings = replace(in_recipe.settings, measure=measure or method.always_measures, **given)
    return replace(method, settings=settings), notes


def _check_calibration(method: Method, choices: Choices, format: Format) -> None:
    """Refuse a calibrated method if the output has nothing that it could calibrate."""
    if not (fault := _why_nothing_to_calibrate(choices, format)):
        return
    if method.settings.measure and not method.always_measures:
        raise InputError(f"--measure has nothing to calibrate: {fault}. Leave it out, and use --method {RTN}.")
    if isinstance(method, Auto):
        raise InputError(f"--calibration has nothing to calibrate: {fault}. Leave it out.")
    raise InputError(f"--method {method.name} has nothing to calibrate: {fault}. Use --method {RTN}.")


def _why_nothing_to_calibrate(choices: Choices, format: Format) -> str | None:
    scheme = format.presets.get(choices.named)
    if choices.named and not (scheme and isinstance(format.codec(scheme, "BF16"), SearchingCodec)):
        return f"--preset {choices.label} has no integer grid"
    return "--drop text removes the model" if Part.TEXT in choices.drop else None


def _look_up(known: Mapping[str, T], name: object, flag: str) -> T:
    """Return the entry with this name, ignoring letter case, hyphens and underscores, or refuse the name."""

    def normalize(text: object) -> str:
        return str(text).lower().replace("-", "").replace("_", "")

    for key in known:  # Reading a value imports its plugin, so this loop reads only the keys.
        if normalize(key) == normalize(name):
            return known[key]
    raise InputError(f"--{flag} {name!r} is not a {flag}. Use {', '.join(known)}.")


def _parse_card_choices(options: Options) -> CardChoices:
    """Check the name, base model, licence, tags and template for the card, and return those that are given."""
    chosen: dict[str, Any] = {}
    if (name := options.get("name")) is not None:
        chosen["name"] = _check_pattern(
            name, _NAME_PATTERN, "--name", "letters, digits and single dashes, such as My-Model-7B"
        )
    if (base := options.get("base_model")) is not None:
        id = re.sub(r"^https?://(huggingface|hf)\.co/|/$", "", base.strip())
        chosen["base_model"] = _check_pattern(id, r"\w[\w.-]*/\w[\w.-]*", "--base-model", "a Hub id such as org/model")
    if (licence := options.get("license")) is not None:
        chosen["license"] = _check_pattern(
            licence.lower(), r"[\w.+-]+", "--license", "the Hub's id, such as apache-2.0"
        )
    if tags := split_list(options.get("tags")):
        chosen["tags"] = tags
    if (file := options.get("card_template")) is not None:
        chosen["template"] = _read_template(expand_home(file))
    return CardChoices(**chosen)


def _check_pattern(value: str, pattern: str, flag: str, expected: str) -> str:
    """Return the stripped value of a flag, or refuse it if it does not match the pattern."""
    if not re.fullmatch(pattern, value.strip(), re.ASCII):
        raise InputError(f"{flag} {value!r} is not possible. Use {expected}.")
    return value.strip()


def _read_template(file: Path) -> str:
    if not file.is_file() or not 0 < file.stat().st_size <= _MAX_TEMPLATE_BYTES:
        raise InputError(f"--card-template {file} is not a Markdown file with text in it. Check its name.")
    try:
        template = re.sub(r"\r\n?", "\n", decode_text(file.read_bytes()))
        check_template(template)
    except UnicodeError as error:
        raise InputError(f"--card-template {file} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except ValueError as error:
        raise InputError(f"--card-template {file} cannot be used: {error}.") from error
    return template
