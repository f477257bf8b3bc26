"""Runs `plugins new`: writes the package of a new plugin from the files in templates/."""

import glob
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from hubquant.checkpoints.source import Source, open_source
from hubquant.errors import InputError, UnsupportedError
from hubquant.model.entries import DEFAULT_FORMAT, Checkpoint, Dropped, Shape
from hubquant.plugin import API_VERSION
from hubquant.plugin_tools.deriving.description import Description, Underivable
from hubquant.plugin_tools.drafting import GUESS, describe_from_headers, draft_table, literal, value_code
from hubquant.plugin_tools.random_checkpoint import stored_layouts, write_random_checkpoint
from hubquant.registry import load_plugins
from hubquant.text import expand_home, printable

# A package that is written without a source is tested on a random checkpoint with this config.
_EXAMPLE_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 320,
    "tie_word_embeddings": False,
}


def new_plugin(name: str, location: str | None, parent: Path) -> tuple[Path, int]:
    """Write a plugin's package into `parent`, and return the package's folder and the number of `GUESS` comments.

    With a `location`, the table is drafted from that model. Without one, the plugin is Llama under another name.
    """
    short = re.sub(r"^hubquant[-_]", "", name.lower()).replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]{0,39}(_[a-z0-9]{1,39}){0,9}", short):
        raise InputError(f"{name!r} cannot name a package. Begin with a letter, and use letters, digits, - and _.")
    module, package = f"hubquant_{short}", f"hubquant-{short.replace('_', '-')}"
    built_in = [plugin.name for plugin in load_plugins().plugins if plugin.package == "hubquant"]
    if short in (*built_in, "cards", "kernels"):
        raise InputError(f"{module} is a part of hubquant. Choose another name, such as my-{short}.")
    if (folder := parent / package).exists():
        raise InputError(f"{folder} exists already. Remove it, or choose another name.")

    values: dict[str, Any] = {"model_type": short, "draft": None, "source": None}
    if location is not None:
        values |= _draft_values(open_source(location), location, folder)
    values |= {"short": short, "module": module, "package": package, "api": API_VERSION, "version": version("hubquant")}
    values["family"] = f"{short.title().replace('_', '')}Architecture"
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"literal": literal, "code": value_code}
    paths = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        "module.py": f"{module}.py",
        "test.py": f"tests/test_{short}.py",
    }
    for template, path in paths.items():
        text = files(__package__).joinpath("templates", f"{template}.jinja").read_text(encoding="utf-8")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(environment.from_string(text).render(values), encoding="utf-8")
    if location is None:
        _write_example(folder / "tests" / "example", {"model_type": short, **_EXAMPLE_CONFIG})
    return folder, (folder / paths["module.py"]).read_text(encoding="utf-8").count(GUESS)


def _draft_values(source: Source, location: str, folder: Path) -> dict[str, Any]:
    """Return the templates' variables for a plugin that is drafted from `source`."""
    from hubquant_llama import Llama

    model_type = source.config.get("model_type")
    if not isinstance(model_type, str) or not re.fullmatch(r"[\w.-]+", model_type):
        raise InputError("config.json has no usable model_type, by which a plugin is found. Restore it from its repo.")
    checkpoint = Checkpoint(source.config, source.tensors.keys(), source.store.files.keys())
    shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
    description, obstacle = _describe(source.config, shapes)
    settings, base = dict(checkpoint.text_config), "Architecture"
    if "text_config" not in source.config:
        with suppress(InputError, KeyError, TypeError, ArithmeticError):  # Extend `Llama` if it can read the config.
            settings, base = Llama().settings(checkpoint), "Llama"
    draft = draft_table(description, settings, shapes)
    defaults = {key: value for key, value in description.config.items() if key not in {*settings, *source.config}}
    # The template imports and defines only the names that occur in the code, outside its strings and comments.
    code = re.sub(r'"(\\.|[^"\\])*"|#.*', "", "\n".join((*draft.before, *draft.layer, *draft.after)))
    identifiers = dict.fromkeys(re.findall(r"\w+", code))
    path = expand_home(location)
    return {
        "model_type": model_type,
        "draft": draft,
        "obstacle": " ".join(printable(obstacle).split()),
        "defaults": {key: value for key, value in defaults.items() if key != "rope_scaling" or value},
        "base": base,
        "keys": [name for name in identifiers if name in settings and "_" in name],
        "used": identifiers,
        "activation": str(settings.get("hidden_act") or "silu") if base == "Llama" else "silu",
        "source": source.store.origin.repo or os.path.relpath(path.absolute(), folder.absolute()),
        "is_local": not source.store.origin.repo,
    }


def _describe(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> tuple[Description, str]:
    """Describe the source through mlx-lm, without checking the result.

    If mlx-lm cannot be used, describe the source from its headers. Also return why mlx-lm was not used, or "".
    """
    try:
        from hubquant.plugin_tools.deriving.describing import describe

        description = describe(DEFAULT_FORMAT, config, shapes)
    except ImportError:
        return describe_from_headers(config, shapes), "the extras `mlx` and `calibrate` are not both installed"
    except (Underivable, UnsupportedError) as error:
        return describe_from_headers(config, shapes), str(error).rstrip(".")
    # The author must decide what becomes of the tensors that mlx-lm has no place for.
    placed = {tensor.name for entry in description.entries for tensor in next(stored_layouts(entry))}
    unplaced = shapes.keys() - placed - {entry.pattern for entry in description.dropped}
    also_dropped = (Dropped(glob.escape(name), "mlx-lm has no place for them") for name in sorted(unplaced))
    return replace(description, dropped=(*description.dropped, *also_dropped)), ""


def _write_example(folder: Path, config: Mapping[str, Any]) -> None:
    """Write a random checkpoint with Llama's tensors, for the tests of a plugin that has no source."""
    from hubquant_llama import Llama

    entries = (entry for entry in Llama().text(Checkpoint(config, set(), set())) if not isinstance(entry, Dropped))
    write_random_checkpoint(folder, config, [tensor for entry in entries for tensor in next(stored_layouts(entry))])
