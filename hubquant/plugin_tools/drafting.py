"""Drafts the source code of a plugin's table from a `Description`, for `plugins new --from`.

Shapes are written in terms of the config's keys. No library says which key gives which size, so a doubtful size gets
a `GUESS` comment.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from hubquant.model.entries import DEFAULT_FORMAT, Entry, Kept, Linear, Role, Shape, Stored
from hubquant.plugin_tools.deriving.description import Description, Underivable, build_description, with_roles
from hubquant.plugin_tools.outcomes import with_wildcards
from hubquant.plugin_tools.random_checkpoint import stored_layouts

_IN_LAYER = re.compile(r"(.*?)\.(\d+)(\..*)", re.DOTALL)
_DEPTH_KEYS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")

GUESS = "# GUESS:"
_NOT_SIZES = r"token_(id|index)|position|window|layer|per_tok|theta|topk|length|interval|step"
_QUERY_ROWS, _KEY_ROWS = "num_attention_heads * head_dim", "num_key_value_heads * head_dim"
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Draft:
    """The source code of a drafted table.

    `before`, `layer` and `after` are the lines before, in and after the loop over layers. `depth` is the expression
    for the number of layers, and `prefix` is the expression for a layer's name. `renamed` maps an entry's name to
    MLX's name where the two differ, with `*` for the layer's number.
    """

    before: list[str]
    layer: list[str]
    after: list[str]
    prefix: str
    depth: str
    renamed: dict[str, str]


class SizeExpressions:
    """Finds expressions over the config's keys, such as `num_attention_heads * head_dim`, that equal given sizes."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.keys = {
            key: value
            for key, value in settings.items()
            if type(value) is int and value > 1 and re.fullmatch(r"[a-z]\w*_\w+", key, re.ASCII)
            if not re.search(_NOT_SIZES, key)
        }
        # These two are sizes even if they are 1.
        self.keys |= {key: settings[key] for key in _KEY_ROWS.split(" * ") if type(settings.get(key)) is int}

    def express(self, shape: Shape, name: str) -> tuple[list[str], list[str]]:
        """Return an expression for each size of the tensor `name`, and a `GUESS` comment for each doubtful size."""
        expressions, doubts = [], []
        for axis, size in enumerate(shape):
            usual = (*_usual_expressions(name, axis, len(shape)), "1")
            if match := next((expression for expression in usual if self._evaluate(expression) == size), None):
                expressions.append(match)
                continue
            keys = sorted(self.keys, key=lambda key: (key.split("_")[0] not in name, not key.endswith(("size", "dim"))))
            products = [f"{a} * {b}" for a, b in combinations(keys, 2)]
            sums = [f"{a} + {b}" for a, b in combinations(keys, 2)]
            tiers = (keys, [f"{times} * {key}" for times in (2, 3, 4) for key in keys] + products + sums)
            matches: list[str] = []
            for tier in tiers:  # The simplest kind of expression wins.
                if matches := [expression for expression in tier if self._evaluate(expression) == size]:
                    break
            expressions.append(matches[0] if matches else str(size))
            if not matches:
                doubts.append(f"{GUESS} no config key explains {size}. Models of other sizes will need one.")
            elif len(matches) > 1 or matches[0] not in keys:
                doubts.append(f"{GUESS} {size} is {', or '.join(matches[:3])}.")
        return expressions, list(dict.fromkeys(doubts))

    def _evaluate(self, expression: str) -> int | None:
        """Evaluate a sum of products of config keys and integers. Return None if the config lacks a key."""
        total = 0
        for term in expression.split(" + "):
            product = 1
            for word in term.split(" * "):
                if not word.isdigit() and word not in self.keys:
                    return None
                product *= self.keys.get(word) or int(word)
            total += product
        return total


def _usual_expressions(name: str, axis: int, rank: int) -> tuple[str, ...]:
    """Return the expressions that most often give this axis of a tensor of this name. A match is not doubtful."""
    inner: tuple[str, ...] = ("intermediate_size", "2 * intermediate_size")
    if "experts" in name and "shared" not in name:
        inner = ("moe_intermediate_size", "2 * moe_intermediate_size", *inner)
        sides = (("hidden_size",), inner) if re.search("down|w2|output", name) else (inner, ("hidden_size",))
        return (_EXPERT_COUNTS, *sides)[max(axis + 3 - rank, 0) % 3]  # One expert's tensor lacks the first axis.
    if axis == 1:  # The inputs.
        if re.search(r"\.(o_proj|wo)\b", name):
            return (_QUERY_ROWS,)
        return inner if "mlp.down" in name else ("hidden_size",)
    if rank > 2:
        return ()
    outputs = {
        r"embed|wte|lm_head": ("vocab_size",),
        r"\.q_(proj|norm)": (_QUERY_ROWS, "head_dim", f"2 * {_QUERY_ROWS}"),
        r"\.[kv]_(proj|norm)": (_KEY_ROWS, "head_dim"),
        r"qkv": (f"{_QUERY_ROWS} + 2 * {_KEY_ROWS}",),
        r"(gate|up)_proj": inner,
        r"router|\.gate\b": _EXPERT_COUNTS,
    }
    return next((usual for key, usual in outputs.items() if re.search(key, name)), ("hidden_size",))


def describe_from_headers(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Description:
    """Describe a source that mlx-lm cannot describe, by treating every matrix as a linear module or an embedding."""
    entries: list[Entry] = []
    for name, shape in shapes.items():
        if len(shape) == 2 and name.endswith(".weight"):
            role = Role.TABLE if re.search("embed|wte", name) else Role.PROJECTION
            entries.append(Linear(name.removesuffix(".weight"), role, shape))
        else:
            entries.append(Kept(name, shape))
    with suppress(Underivable):
        entries = with_roles(entries)
    return build_description(DEFAULT_FORMAT, "mlx-lm", config, entries, {})


def draft_table(description: Description, settings: Mapping[str, Any], tensors: Collection[str]) -> Draft:
    """Draft the table. `settings` is the config as the drafted code will see it, and `tensors` the source's names."""
    entries, sizes = description.entries, SizeExpressions(settings)
    # The stem is what comes before a layer's number, such as `model.layers`.
    stems = Counter(match[1] for entry in entries if (match := _IN_LAYER.fullmatch(entry.name)))
    stem = max(stems, key=stems.__getitem__, default="layers")
    layers: dict[int, list[Linear | Kept]] = defaultdict(list)
    before: list[str] = []
    after: list[str] = []
    for entry in entries:
        if (match := _IN_LAYER.fullmatch(entry.name)) and match[1] == stem:
            layers[int(match[2])].append(entry)
        else:
            (after if layers else before).extend(_entry_lines(entry, sizes, ""))
    after += _dropped_lines(description, tensors)
    key = next((key for key in _DEPTH_KEYS if settings.get(key) == len(layers)), None)
    renamed = {_star_layer(name): _star_layer(mlx_name) for name, mlx_name in description.names.items()}
    prefix = "f" + literal(_escape_braces(stem) + ".{layer}")
    depth = f'config["{key}"]' if key else str(len(layers))
    return Draft(before, list(_layer_lines(stem, layers, sizes)), after, prefix, depth, renamed)


def _layer_lines(stem: str, layers: Mapping[int, Sequence[Linear | Kept]], sizes: SizeExpressions) -> Iterator[str]:
    """Yield the body of the loop over layers. An entry that only some layers have goes under an `if`."""
    layers_with: dict[tuple[str, ...], list[int]] = defaultdict(list)
    first_tensors = {}
    for number, entries in layers.items():
        for entry in entries:
            layers_with[lines := _entry_lines(entry, sizes, f"{stem}.{number}")].append(number)
            first_tensors[lines] = _name_expression(next(stored_layouts(entry))[0].name, f"{stem}.{number}")
    # A tensor's name tells which layers have an entry, unless the entry has different lines in different layers.
    variant_counts, condition = Counter(first_tensors.values()), None
    for lines, layer_numbers in layers_with.items():
        if len(layer_numbers) == len(layers):
            condition = None
            yield from lines
            continue
        if condition != layer_numbers:
            condition = layer_numbers
            yield f"{GUESS} only {len(layer_numbers)} of {len(layers)} layers have this. A config key may say which."
            yield (
                f"if {first_tensors[lines]} in checkpoint.tensors:"
                if variant_counts[first_tensors[lines]] == 1
                else f"if layer in {layer_numbers}:"
            )
        yield from (f"    {line}" for line in lines)


def _entry_lines(entry: Linear | Kept, sizes: SizeExpressions, prefix: str) -> tuple[str, ...]:
    """Return a `GUESS` comment for each doubtful size of the entry, followed by the line that yields the entry."""
    doubts: list[str] = []

    def shape_code(shape: Shape) -> str:
        expressions, new_doubts = sizes.express(shape, entry.name)
        doubts.extend(new_doubts)
        return f"({expressions[0]},)" if len(expressions) == 1 else f"({', '.join(expressions)})"

    def stored_code(stored: Stored) -> str:
        options = [f"first_row={shape_code((stored.first_row,))[1:-2]}"] if stored.first_row else []
        options += [
            f"{key}={value}"
            for key in ("transposed", "step")
            if (value := getattr(stored, key)) != getattr(Stored, key)
        ]
        return f"Stored({', '.join([_name_expression(stored.name, prefix), shape_code(stored.shape), *options])})"

    arguments = [_name_expression(entry.name, prefix), shape_code(entry.shape)]
    if isinstance(entry, Linear):
        arguments.insert(1, f"Role.{entry.role.name}")
    else:
        arguments += [
            f"{key}={value}" for key in ("precise", "mlx_shift", "mlx_axes") if (value := getattr(entry, key))
        ]
    if entry.stored not in ((), (Stored(f"{entry.name}.weight", entry.shape),)):
        arguments.append(f"stored=({', '.join(map(stored_code, entry.stored))},)")
    return *dict.fromkeys(doubts), f"yield {type(entry).__name__}({', '.join(arguments)})"


def _dropped_lines(description: Description, tensors: Collection[str]) -> list[str]:
    """Return the lines that yield `Dropped` entries, with one glob for each module that is dropped as a whole."""
    dropped = {entry.pattern for entry in description.dropped}
    used_prefixes = {name[: dot.end()] for name in tensors if name not in dropped for dot in re.finditer(r"\.", name)}
    lines = []
    for entry in description.dropped:
        prefixes = (entry.pattern[: dot.end()] for dot in re.finditer(r"\.", entry.pattern))
        pattern = next(
            (f"{prefix}*" for prefix in prefixes if prefix not in used_prefixes and not entry.copy_of),
            with_wildcards(entry.pattern),
        )
        original = f", copy_of={literal(entry.copy_of)}" if entry.copy_of else ""
        lines.append(f"yield Dropped({literal(pattern)}, {literal(entry.reason)}{original})")
    return list(dict.fromkeys(lines))


def _name_expression(name: str, prefix: str) -> str:
    """Return the source code for a name: an f-string if the name is inside the layer `prefix`, or else a literal."""
    if prefix and name.startswith(f"{prefix}."):
        return f"f{literal('{prefix}' + _escape_braces(name.removeprefix(prefix)))}"
    return literal(name)


def _star_layer(name: str) -> str:
    """Replace only the layer's number with `*`, as the drafted `mlx_name` does."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name, count=1)


def literal(value: str) -> str:
    """Quote a string as a Python literal. Names come from an untrusted file, and must not end the literal early."""
    return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'


def value_code(value: Any) -> str:
    """Return the source code for a value from a config. `repr` alone would write infinity as the unknown name `inf`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{value_code(key)}: {value_code(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(value_code, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return literal(value) if isinstance(value, str) else repr(value)


def _escape_braces(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")
