"""Runs `plugins check`: tests an architecture against one source, of which only the config and the headers are read.

The `tensors` and `presets` checks are here. The checks that convert and run a shrunken copy are in
runtime_checks.py.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from hubquant.checkpoints.source import Source, open_source
from hubquant.errors import CannotRunError, InputError, NoRuntimeError, TableMismatchError
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding, GgufBinding
from hubquant.model.entries import DEFAULT_FORMAT, Checkpoint, Dropped, Entry, Part
from hubquant.model.inventory import Inventory
from hubquant.options import Location
from hubquant.planning.choices import parse_choices
from hubquant.planning.planner import make_plan
from hubquant.planning.take_inventory import take_inventory
from hubquant.plugin_tools.outcomes import Check, Failed, NotChecked, run_check, summarize, with_wildcards
from hubquant.plugin_tools.random_checkpoint import stored_layouts
from hubquant.plugin_tools.runtime_checks import RuntimeChecks
from hubquant.plugin_tools.shrinking import shrink_config
from hubquant.progress import Progress
from hubquant.registry import Plugin, load_plugins
from hubquant.text import abbreviate, matches

_GENERAL_CHECKS = ("tensors", "presets", "conversion")
# These names are public. After the general checks come the `check` names of the built-in formats' runtimes.
CHECKS = (*_GENERAL_CHECKS, "mlx-lm", "mlx-vlm", "GPTQModel", "transformers", "vLLM", "compressed-tensors", "llama.cpp")
_PRESETS = ("2.5bpw", "4bit", "5.5bpw")
# llama.cpp loads no model without these keys, and the presets' rules read them.
_NEEDED_GGUF_KEYS = (
    "block_count",
    "context_length",
    "embedding_length",
    "attention.head_count",
    "attention.head_count_kv",
)
_MLX_ADVICE = " If mlx-lm can run that setting, change `mlx_assumes` and `mlx_ignores`."


def open_checks(
    location: Location, revision: str | None, only: Sequence[str], shrink: Mapping[str, Any], progress: Progress
) -> tuple[Plugin, Iterator[Check]]:
    """Return the source's plugin, and an iterator that runs the checks one by one.

    `only` names the checks to run. If `only` is empty, all checks that apply to the architecture are run.
    """
    if unknown := [name for name in only if name not in CHECKS]:
        raise InputError(f"There is no check called {unknown[0]!r}. The checks are {', '.join(CHECKS)}.")
    registry, source = load_plugins(progress), open_source(location, revision)
    plugin, architecture = registry.provider(source.config)
    if not isinstance(architecture, Architecture):
        plugin, architecture = registry.architecture(source, DEFAULT_FORMAT, progress)
    bindings = registry.bindings(architecture, progress)
    if (binding := bindings.get(DEFAULT_FORMAT)) and binding.evidence:  # A derived family has already been checked.
        return plugin, iter([Check(name, "passed", binding.evidence) for name in binding.runtimes])
    return plugin, _run_checks(source, architecture, bindings, only, shrink)


def _run_checks(
    source: Source,
    architecture: Architecture,
    bindings: Mapping[str, Binding],
    only: Sequence[str],
    shrink: Mapping[str, Any],
) -> Iterator[Check]:
    formats = load_plugins().formats
    claimed = {runtime.check for name, binding in bindings.items() for runtime in formats[name].runtimes_for(binding)}
    wanted = [name for name in CHECKS if name in (only or (*_GENERAL_CHECKS, *claimed))]
    inventories: dict[str, Inventory] = {}
    tensors_check = run_check("tensors", lambda: _check_tensors(source, architecture, bindings, inventories))
    if "tensors" in wanted or tensors_check.status != "passed":
        yield tensors_check
    with tempfile.TemporaryDirectory(prefix="hubquant-check-") as folder:
        runtime_checks = RuntimeChecks(inventories, shrink, Path(folder))
        if shrink and tensors_check.status == "passed":
            shrink_config(
                runtime_checks.inventory, shrink
            )  # Report a misspelt --shrink key as bad input, before any check.

        def check(name: str) -> str:
            if tensors_check.status != "passed":
                raise NotChecked("It needs the tensors check to pass.")
            if name == "presets":
                return _check_presets(inventories)
            return runtime_checks.check_conversion() if name == "conversion" else runtime_checks.check_runtime(name)

        yield from (run_check(name, partial(check, name)) for name in wanted if name != "tensors")


def _check_tensors(
    source: Source, architecture: Architecture, bindings: Mapping[str, Binding], inventories: dict[str, Inventory]
) -> str:
    """Check that each tensor is read once or dropped. Store each format's inventory in `inventories`."""
    known_runtimes = dict.fromkeys(
        runtime.name for format in load_plugins().formats.values() for runtime in format.runtimes
    )
    if not bindings or architecture.runtimes.keys() - known_runtimes.keys():
        raise Failed(f"`runtimes` must name a format's main loader. Its keys can be {', '.join(known_runtimes)}.")
    files = source.store.files.keys()
    for format in bindings:
        checkpoint = Checkpoint(source.config, source.tensors.keys(), files, format)
        entries = [entry for part in Part for entry in getattr(architecture, part)(checkpoint)]
        try:
            inventory = take_inventory(source, bindings, format, ())
        except InputError as error:
            raise Failed(_advice_for_plugin_author(source, entries, error)) from error
        _check_coverage(inventory)
        inventories[format] = inventory
    dropped = [name for names in inventory.dropped.values() for name in names]
    remark = f" Dropped: {_list_names(dropped)}." if dropped else ""
    return f"Each of {len(source.tensors):,} tensors is converted once or dropped.{remark}"


def _advice_for_plugin_author(source: Source, entries: Sequence[Entry], error: InputError) -> str:
    """Reword the planner's error, which blames the source's files, so that it blames the plugin's table."""
    if error.__cause__:
        raise error.__cause__
    if not isinstance(error, TableMismatchError):
        return str(error)
    layouts = (layout for entry in entries if not isinstance(entry, Dropped) for layout in stored_layouts(entry))
    globs = [entry.pattern for entry in entries if isinstance(entry, Dropped)]
    unknown = source.tensors.keys() - {tensor.name for layout in layouts for tensor in layout}
    unknown_shapes = {
        with_wildcards(name): f"{with_wildcards(name)} {list(source.tensors[name].shape)}"
        for name in sorted(unknown)
        if not matches(name, *globs)
    }
    advice = [error.table_advice] if error.table_advice else []
    if unknown_shapes:
        advice.append(
            f"The table has no entry for {abbreviate(unknown_shapes.values(), 8)}. Yield a `Linear` for a matrix, "
            "a `Kept` for what stays float, or a `Dropped` for what the model does not use."
        )
    return " ".join(advice) or str(error)


def _check_coverage(inventory: Inventory) -> None:
    """Check that output names are unique, and that every row of every tensor is read exactly once.

    The planner does not check this: it counts a tensor as placed as soon as an entry reads any part of the tensor.
    """
    labels = Counter(weight.label for weight in inventory.weights)
    if duplicates := [label for label, count in labels.items() if count > 1]:
        raise Failed(f"Two entries have the output name {_list_names(duplicates)}. Remove one, or mend `mlx_name`.")
    elements_read: Counter[tuple[Part, str]] = Counter()
    weights = {weight.id: weight for weight in inventory.weights}.values()  # A runtime may want one weight twice.
    for weight in weights:
        for piece in weight.pieces:
            elements_read[weight.part, piece.tensor] += weight.size // len(weight.pieces)
    misread = [name for (_, name), size in elements_read.items() if size != prod(inventory.tensors[name].shape)]
    pieces = Counter(
        (piece, weight.part, weight.row_stride, weight.column_stride) for weight in weights for piece in weight.pieces
    )
    misread += [piece.tensor for (piece, *_), count in pieces.items() if count > 1]
    if misread:
        raise Failed(
            f"Rows of {_list_names(misread)} are read twice or not at all. Give each part of a fused tensor an entry, "
            "with its own `first_row` in `Stored`."
        )


def _check_presets(inventories: Mapping[str, Inventory]) -> str:
    """Check that a low, a middle and a high preset can be planned in every format."""
    skipped: dict[str, str] = {}  # By format: the first preset that could not be planned, and why.
    for format, inventory in inventories.items():
        if isinstance(inventory.binding, GgufBinding):
            _check_gguf_members(inventory.binding, inventory.checkpoint)
        for preset in _PRESETS:
            try:
                make_plan(inventory, load_plugins().formats[format], parse_choices({"preset": preset}), {})
            except (NoRuntimeError, CannotRunError) as error:
                # The loaders lack this mix of bits, or this tokenizer, which is no fault of the plugin.
                skipped.setdefault(format, f"Skipped {preset} in {format}: {error}")
            except Exception as error:
                if isinstance(error, InputError) and not error.__cause__:
                    advice = _MLX_ADVICE if format == DEFAULT_FORMAT else ""
                    raise Failed(f"--preset {preset} --format {format} is refused: {error}{advice}") from error
                cause = summarize(error.__cause__ or error)
                raise Failed(
                    f"--preset {preset} --format {format} cannot be planned: {cause} Check that `bits` and `own_bits` "
                    "return every module's bits by its name, and that `mlx_config` and `torch_config` take this config."
                ) from error
    planned = [format for format in inventories if format not in skipped]
    summary = [f"{', '.join(_PRESETS)} plan in {', '.join(planned)}."] if planned else []
    return " ".join([*summary, *skipped.values()])


def _check_gguf_members(binding: GgufBinding, checkpoint: Checkpoint) -> None:
    """Check that a GGUF binding has the members and the keys that every family needs."""
    kind = type(binding)
    if missing := [name for name in ("family", "config") if getattr(kind, name) is getattr(GgufBinding, name)]:
        raise Failed(f"{kind.__name__} must define `{'` and `'.join(missing)}`, or extend `LlamaGguf`.")
    try:
        keys = binding.config(checkpoint, Part.TEXT)
    except InputError:
        return  # The binding refuses this config, which planning reports.
    if missing := [key for key in _NEEDED_GGUF_KEYS if key not in keys]:
        raise Failed(f"`{kind.__name__}.config` lacks {', '.join(missing)}. Give the keys without the family's prefix.")


def _list_names(names: Sequence[str]) -> str:
    """List tensors for a message, with one name for all layers and experts."""
    return abbreviate(dict.fromkeys(map(with_wildcards, names)))
