"""Drafts an architecture's table from a source's headers, as lines of Python. Every guess is marked."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from hubquant.model.entries import Shape

GUESS = "# GUESS:"
_OTHER_PARTS = r"(.*?(?:vision|visual|audio|multi_modal|\bmtp)\w*)\."
_NOT_SIZES = r"token_(id|index)|position|window|layer|per_tok|theta|topk|length|interval|step"
_ROLES = {  # By a regex found in the name. The first that is found wins.
    r"embed|wte": "EMBEDDING",
    r"^(lm_head|head|output)$|\.lm_head$": "HEAD",
    r"shared_expert_gate": "GATE",
    r"router|\.gate$": "ROUTER",
    r"shared_(expert|mlp)": "SHARED_EXPERT",
    r"linear_attn|mamba|mixer": "LINEAR_ATTENTION",
    r"attn|attention": "ATTENTION",
    r"mlp|ffn|feed_forward": "FEED_FORWARD",
}
# Files list tensors by the alphabet, and a table by the order in which a token meets them.
_ORDER = (
    *(r"input_layernorm|attn_norm", r"\.(w?q|query)\w*\.", r"\.(w?k|key)\w*\.", r"\.(w?v|value)\w*\."),
    *(r"(attn|attention)\.", r"norm", r"router|\.gate\.", r"gate_|\.w1\.", r"up_|\.w3\.|fc1", r""),
)
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_QUERIES, _KEYS = ("num_attention_heads", "head_dim"), ("num_key_value_heads", "head_dim")


@dataclass(frozen=True)
class Draft:
    """The statements before, in and after the loop over layers, which counts to `depth` and sets `prefix`."""

    before: list[str]
    layer: list[str]
    after: list[str]
    prefix: str
    depth: str


def folded(name: str) -> str:
    """The name with its layer and expert numbers as `*`."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def draft_table(settings: Mapping[str, Any], shapes: Mapping[str, Shape], tied: bool) -> Draft:
    """`settings` is the config as the drafted code will see it."""
    others = sorted({match[1] for name in shapes if (match := re.match(_OTHER_PARTS, name))})
    shapes = {name: shape for name, shape in shapes.items() if not re.match(_OTHER_PARTS, name)}
    stems = Counter(match[1] for name in shapes if (match := re.match(r"(.*?)\.\d+\.", name)))
    stem = max(stems, key=stems.__getitem__, default="layers")
    layers: dict[int, dict[str, Shape]] = defaultdict(dict)
    outside = {}
    for name, shape in shapes.items():
        if match := re.fullmatch(rf"{re.escape(stem)}\.(\d+)(\..*)", name):
            layers[int(match[1])][match[2]] = shape
        else:
            outside[name] = shape
    counts = (key for key in _DEPTHS if type(settings.get(key)) is int and 0 < settings[key] <= len(layers))
    key = next(counts, None)
    depth = settings[key] if key else len(layers)
    sizes = _Sizes(settings)

    before = [line for n, s in outside.items() if re.search("embed|wte", n) for line in _entry(n, s, sizes, "")]
    rest = {n: s for n, s in outside.items() if not re.search("embed|wte", n) and not n.endswith("lm_head.weight")}
    after = [line for n in sorted(rest, key=lambda n: "norm" not in n) for line in _entry(n, rest[n], sizes, "")]
    head = next((name for name in outside if name.endswith("lm_head.weight")), "lm_head.weight")
    embeddings = [name.removesuffix(".weight") for name in outside if re.search("embed|wte", name)]
    original = f", copy_of={literal(embeddings[0])}" if len(embeddings) == 1 else ""
    if (tied or head in outside) and {"vocab_size", "hidden_size"} <= sizes.keys.keys():
        after += [
            f'if config.get("tie_word_embeddings", {tied}):',
            f'    yield Dropped({literal(head)}, "tied to the embedding"{original})',
            "else:",
            f"    yield Linear({literal(head.removesuffix('.weight'))}, Role.HEAD, (vocab_size, hidden_size))",
        ]
    elif head in outside:
        after += _entry(head, outside[head], sizes, "")
    for prefix in (*others, *(f"{stem}.{layer}" for layer in sorted(layers) if layer >= depth)):
        after += [
            f"{GUESS} the text model runs without these. To keep them, yield them from `vision` or `mtp`.",
            f'yield Dropped({literal(f"{prefix}.*")}, "not a part of the text model")',
        ]
    body = list(_layer_lines([layers[layer] for layer in range(depth)], sizes))
    return Draft(
        before, body, after, f"f{literal(_escaped(stem) + '.{layer}')}", f'config["{key}"]' if key else str(depth)
    )


def _layer_lines(layers: Sequence[Mapping[str, Shape]], sizes: "_Sizes") -> Iterator[str]:
    """Statements that some layers lack stand under a test for their first tensor."""
    found: dict[tuple[str, ...], list[int]] = defaultdict(list)
    probes = {}
    for number, tensors in enumerate(layers):
        for probe, lines in _statements(tensors, sizes):
            found[lines].append(number)
            probes[lines] = probe
    shared, condition = Counter(probes.values()), None
    for lines in sorted(found, key=lambda lines: [bool(re.search(p, probes[lines])) for p in _ORDER].index(True)):
        if len(found[lines]) == len(layers):
            condition = None
            yield from lines
            continue
        if condition != found[lines]:
            condition = found[lines]
            yield f"{GUESS} only {len(condition)} of {len(layers)} layers have this. A config key may say which."
            by_name = f"f{literal('{prefix}' + _escaped(probes[lines]))} in checkpoint.tensors"
            yield f"if {by_name if shared[probes[lines]] == 1 else f'layer in {condition}'}:"
        yield from (f"    {line}" for line in lines)


def _statements(tensors: Mapping[str, Shape], sizes: "_Sizes") -> Iterator[tuple[str, tuple[str, ...]]]:
    rest = dict(tensors)
    for name, shape in tensors.items():
        if name not in rest:
            continue
        block, each, _ = name.partition(".experts.0.")
        triples = (t for t in _PROJECTIONS if all(f"{block}.experts.0.{p}.weight" in rest for p in t))
        if each and (names := next(triples, None)):
            taken = [
                n for n in rest if re.fullmatch(rf"{re.escape(block)}\.experts\.\d+\.({'|'.join(names)})\.weight", n)
            ]
            inner, hidden = rest[f"{block}.experts.0.{names[0]}.weight"]
            count, option = len(taken) // 3, "" if names == _PROJECTIONS[0] else f", names={_tuple(names)}"
            guess = [f"{GUESS} {names[0]} is the gate, and {names[1]} the up projection."] if option else []
        elif len(shape) == 3 and shape[1] % 2 == 0 and (down := _down_projection(name, shape, rest)):
            block = name.rpartition(".experts.")[0] or name.rsplit(".", 2)[0]
            taken, (count, hidden, inner) = [name, down], rest[down]
            option = f", fused={_tuple([each.removeprefix(f'{block}.') for each in taken])}"
            guess = [f"{GUESS} the gate's rows come first in each expert, and then the up projection's."]
        else:
            continue
        rest = {other: shape for other, shape in rest.items() if other not in {*taken}}
        numbers, doubts = sizes.express((count, hidden, inner), "experts")
        call = f"yield from experts(f{literal('{prefix}' + _escaped(block))}, {', '.join(numbers)}{option})"
        yield min(taken), (*guess, *doubts, call)
    for name, shape in sorted(rest.items()):
        yield name, tuple(_entry(name, shape, sizes, "{prefix}"))


def _down_projection(name: str, shape: Shape, tensors: Mapping[str, Shape]) -> str | None:
    fits = (shape[0], shape[2], shape[1] // 2)
    return next((other for other in tensors if tensors[other] == fits and other != name and shape[0] > 1), None)


def _entry(name: str, shape: Shape, sizes: "_Sizes", prefix: str) -> Iterator[str]:
    def spelled(name: str) -> str:
        return f"f{literal(prefix + _escaped(name))}" if prefix else literal(name)

    if name.endswith("inv_freq"):
        yield f'yield Dropped({spelled(name)}, "computed from the config at load time")'
        return
    numbers, doubts = sizes.express(shape, name)
    yield from doubts
    module, dimensions = name.removesuffix(".weight"), f"({', '.join(numbers)}{',' * (len(numbers) == 1)})"
    if len(shape) == 2 and module != name and "norm" not in name:
        role = next((role for pattern, role in _ROLES.items() if re.search(pattern, module)), "PROJECTION")
        if role in ("PROJECTION", "ROUTER", "GATE"):
            yield f"{GUESS} its role, and that the runtime can take it packed. If not, make it a `Kept`."
        yield f"yield Linear({spelled(module)}, Role.{role}, {dimensions})"
    else:
        if len(shape) > 1:
            yield f"{GUESS} it stays float, and MLX wants its axes in this order (see `mlx_axes`)."
        shift = ", mlx_shift=self.norm_shift" * (module != name and "norm" in name)
        yield f"yield Kept({spelled(name)}, {dimensions}{shift})"


class _Sizes:
    """Expresses numbers by the config's keys."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.keys = {
            key: value
            for key, value in settings.items()
            if type(value) is int and value > 1 and re.fullmatch(r"[a-z]\w*_\w+", key, re.ASCII)
            if not re.search(_NOT_SIZES, key)
        } | {key: settings[key] for key in _KEYS if type(settings.get(key)) is int}

    def express(self, shape: Shape, name: str) -> tuple[list[str], list[str]]:
        """An expression for each number, and a comment for each of them that is in doubt."""
        numbers, doubts = [], []
        for axis, size in enumerate(shape):
            usual = (*_usual(name, axis, len(shape)), "1")
            if known := next((each for each in usual if self._value(each) == size), None):
                numbers.append(known)
                continue
            keys = sorted(self.keys, key=lambda key: (key.split("_")[0] not in name, not key.endswith(("size", "dim"))))
            products = [f"{a} * {b}" for a, b in combinations(keys, 2)]
            sums = [f"{a} + {b}" for a, b in combinations(keys, 2)]
            tiers = (keys, [f"{times} * {key}" for times in (2, 3, 4) for key in keys] + products + sums)
            fits = next((fit for tier in tiers if (fit := [e for e in tier if self._value(e) == size])), [])
            numbers.append(fits[0] if fits else str(size))
            if not fits:
                doubts.append(f"{GUESS} no config key explains {size}. Models of other sizes will need one.")
            elif len(fits) > 1 or fits[0] not in keys:
                doubts.append(f"{GUESS} {size} is {', or '.join(fits[:3])}.")
        return numbers, list(dict.fromkeys(doubts))

    def _value(self, expression: str) -> int | None:
        """Evaluates a sum of products of config keys and whole numbers."""
        total = 0
        for term in expression.split(" + "):
            product = 1
            for word in term.split(" * "):
                if not word.isdigit() and word not in self.keys:
                    return None
                product *= self.keys.get(word) or int(word)
            total += product
        return total


def _usual(name: str, axis: int, rank: int) -> tuple[str, ...]:
    """What this axis of a tensor of this name most often is. Where one of them fits, it is no guess."""
    queries, keys = " * ".join(_QUERIES), " * ".join(_KEYS)
    inner = ("intermediate_size", "2 * intermediate_size")
    if name == "experts":
        counts = ("num_experts", "num_local_experts", "n_routed_experts")
        return (counts, ("hidden_size",), ("moe_intermediate_size", "intermediate_size"))[axis]
    if axis == 1:
        return (queries,) if re.search(r"\.(o_proj|wo)\.", name) else inner if "mlp.down" in name else ("hidden_size",)
    outputs = {
        r"embed|wte": ("vocab_size",),
        r"\.q_(proj|norm)": (queries, "head_dim", f"2 * {queries}"),
        r"\.[kv]_(proj|norm)": (keys, "head_dim"),
        r"qkv": (f"{queries} + 2 * {keys}",),
        r"(gate|up)_proj": inner,
        r"router|\.gate\.": ("num_experts", "num_local_experts", "n_routed_experts"),
    }
    return next((usual for key, usual in outputs.items() if re.search(key, name)), ("hidden_size",)) * (rank < 3)


def literal(value: str) -> str:
    """A string literal. Names come from a stranger's file, and must not be able to end it."""
    return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'


def _escaped(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")


def _tuple(names: Sequence[str]) -> str:
    return f"({', '.join(map(literal, names))})"
