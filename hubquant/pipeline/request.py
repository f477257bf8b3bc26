"""What the user asks for, checked as far as that can be done without a source."""

from dataclasses import dataclass, replace
from typing import cast

from hubquant.errors import InputError
from hubquant.formats import FORMATS, Format
from hubquant.progress import Progress
from hubquant.recipes.loading import load_recipe
from hubquant.recipes.recipe import Recipe
from hubquant.registry import Plugin, Registry
from hubquant.sources.texts import is_dataset, open_text
from hubquant.values.choices import Choices, Options, parse_choices
from hubquant.values.entries import Part
from hubquant.values.method import Method, parse_method


@dataclass(frozen=True)
class Request:
    recipe: Recipe | None
    choices: Choices
    method: Method
    format: Format
    preset_plugin: Plugin | None
    notes: list[str]


def read_request(options: Options, registry: Registry, progress: Progress) -> Request:
    recipe = None if (named := options.get("recipe")) is None else load_recipe(named)
    given = {key: value for key, value in options.items() if value not in (None, [], ())}
    choices, preset_plugin = _choices(cast(Options, {**(recipe.options if recipe else {}), **given}), registry)
    method, notes = _method(options, recipe, choices, progress)
    format = _format(options.get("format") or (recipe.format if recipe else "mlx"))
    return Request(recipe, choices, method, format, preset_plugin, notes)


def _choices(options: Options, registry: Registry) -> tuple[Choices, Plugin | None]:
    """A plugin's preset is its base under another label. The plugin is returned with it."""
    providers, name = registry.preset_providers, str(options.get("preset", "")).strip().lower()
    if name not in providers:
        return parse_choices(options, providers), None
    preset = providers[name].presets[name]
    choices = parse_choices({"group_size": preset.group_size, **options, "preset": preset.base})
    return replace(choices, label=name), providers[name]


def _method(options: Options, recipe: Recipe | None, choices: Choices, progress: Progress) -> tuple[Method, list[str]]:
    asked = recipe.method if recipe else Method()
    method, notes = parse_method(options, asked)
    if asked.calibrated and method.name != asked.name:
        notes.append(f"The recipe asks for calibration ({asked.name}), and its widths are used with {method.name}.")
    if not method.calibrated:
        return method, notes
    if choices.microscaled or Part.TEXT in choices.drop:
        fault = (
            f"--preset {choices.label} has no integer grid" if choices.microscaled else "--drop text removes the model"
        )
        raise InputError(f"--method {method.name} has nothing to calibrate: {fault}. Use --method rtn.")
    # A recipe may name a Hub dataset. It must never make us read a local file.
    if (text := asked.calibration) and not options.get("calibration") and not is_dataset(text):
        method = replace(method, calibration=None)
        notes.append(f"The recipe was calibrated on {text}. Without --calibration, the bundled text takes its place.")
    open_text(method.calibration, "calibration", progress)  # Reads nothing, but refuses a file that is not there.
    return method, notes


def _format(name: str) -> Format:
    if format := FORMATS.get(name.lower().replace("_", "-").replace("autoround", "auto-round")):
        return format
    raise InputError(f"--format {name!r} is not a format. Use {', '.join(FORMATS)}.")
