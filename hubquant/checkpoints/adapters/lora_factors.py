"""Finds the LoRA factors among an adapter's tensors, and matches each pair to the base tensors that it updates.

"Live" names are the names of parameters in a loaded transformers model. A "stack" is one tensor that holds the matrices
of all experts.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hubquant.checkpoints.adapters.adapter_config import (
    ANY_PARAMETER,
    GROUPED,
    LAYOUT_KEY,
    MERGE_IN_MLX,
    MERGE_IN_PEFT,
    RANK_MAJOR,
    UNRECORDED,
    AdapterConfig,
)
from hubquant.checkpoints.tensor_names import TensorNameIndex, canonical_name, is_embedding, unwrapped
from hubquant.errors import InputError, UnsupportedError
from hubquant.model.dtypes import FLOATS
from hubquant.model.entries import Shape
from hubquant.model.tensors import LowRank, Tensor
from hubquant.records.files import ADAPTER_CONFIG

_FACTOR = re.compile(r"(.+)\.lora_(embedding_[AB]|[AB]|magnitude_vector)(?:\.default)?(?:\.weight)?")
_MLX_FACTOR = re.compile(r"(.+)\.(lora_[ab]|m)")
_TOKENS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(?:\.default)?")
_WRAPPER = re.compile(r"\.(?:modules_to_save(?:\.default)?|original_module|token_adapter)(?=\.)")
# Unsloth gives each expert of gpt-oss a module of its own, and mlx-lm keeps the gate and up projections apart.
_ONE_EXPERT = re.compile(r"(?P<module>.+\.experts)\.(?P<leaf>gate_up_proj|down_proj)s\.(?P<expert>[0-9]{1,9})\.weight")
_ALL_EXPERTS = re.compile(r"(?P<module>.+\.experts)\.(?P<leaf>gate_proj|up_proj|down_proj)")


@dataclass(frozen=True)
class LoraFactors:
    """The factors A and B for one parameter, with DoRA's magnitudes if there are any.

    `key` is the name that the config's patterns are matched against. `transposed` says whether B A is the transpose of
    the module's weight, and is None if only the base's shapes can tell.
    """

    parameter: str
    key: str
    a: Tensor
    b: Tensor
    transposed: bool | None
    magnitudes: Tensor | None


@dataclass
class AdapterTensors:
    """An adapter's tensors by kind. The dicts are keyed by the live name of the parameter that a tensor changes.

    `trained` has the fully trained copies that `modules_to_save` made. `saved` has parameters of the base that peft
    saved as well, such as biases or a resized embedding. `token_rows` has individually trained embedding rows.
    """

    factors: list[LoraFactors] = field(default_factory=list)
    trained: dict[str, Tensor] = field(default_factory=dict)
    saved: dict[str, Tensor] = field(default_factory=dict)
    token_rows: dict[str, Tensor] = field(default_factory=dict)


def classify_tensors(tensors: Iterable[Tensor], config: AdapterConfig) -> AdapterTensors:
    """Sort an adapter's tensors into kinds by their names, and pair up the LoRA factors."""
    classified = AdapterTensors()
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if tensor.dtype not in FLOATS or not all(tensor.shape):
            raise InputError(
                f"The adapter's {tensor.name} is {tensor.dtype} {list(tensor.shape)}, and holds no floats. Save the "
                "adapter again, with its weights gathered if it was trained on several devices."
            )
        if match := (_MLX_FACTOR if config.is_mlx else _FACTOR).fullmatch(tensor.name):
            parts[match[1]][match[2]] = tensor
        elif config.is_mlx:  # mlx-lm stores some norms and convolutions in a form of its own.
            raise UnsupportedError(f"The adapter's {tensor.name} is no factor of LoRA. {MERGE_IN_MLX}")
        elif match := _TOKENS.fullmatch(tensor.name):
            classified.token_rows[f"{_live_name(match[1])}.weight"] = tensor
        else:
            name = _live_name(_WRAPPER.sub("", tensor.name))
            is_copy = any(f"{module}." in name for module in config.modules_to_save)
            is_original = ".original_module." in tensor.name or ".base_layer." in tensor.name
            (classified.trained if is_copy and not is_original else classified.saved)[name] = tensor
    read_factors = _mlx_factors if config.is_mlx else _peft_factors
    classified.factors = [read_factors(module, module_parts, config) for module, module_parts in parts.items()]
    return classified


def _live_name(name: str) -> str:
    return unwrapped(f"{name}.").removeprefix("base_model.model.").removesuffix(".")


def _peft_factors(wrapper: str, parts: dict[str, Tensor], config: AdapterConfig) -> LoraFactors:
    """Pair up the tensors that peft saved for one wrapped module."""
    on_embedding = any(part.startswith("embedding") for part in parts)
    pair = ("embedding_A", "embedding_B") if on_embedding else ("A", "B")
    module = _live_name(wrapper)
    _check_parts(module, parts, {*pair, "magnitude_vector"} if config.use_dora else {*pair}, prefix="lora_")
    a, b = (parts[part] for part in pair)
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise InputError(
            f"The adapter's {a.name} is {list(a.shape)}, and only LoRA on matrices is merged. {MERGE_IN_PEFT}"
        )
    parameter = _targeted_parameter(wrapper, module, config)
    magnitudes = parts.get("magnitude_vector")
    return LoraFactors(parameter or f"{module}.weight", parameter or module, a, b, on_embedding or None, magnitudes)


def _mlx_factors(module: str, parts: dict[str, Tensor], config: AdapterConfig) -> LoraFactors:
    """Pair up the tensors that mlx-lm saved for one module.

    mlx-lm's update is lora_b @ lora_a for a stack of experts, and lora_a @ lora_b for any other module.
    """
    _check_parts(module, parts, {"lora_a", "lora_b", "m"} if config.use_dora else {"lora_a", "lora_b"})
    a, b, parameter = parts["lora_a"], parts["lora_b"], f"{module}.weight"
    if len(a.shape) not in (2, 3) or len(b.shape) not in (2, 3):
        raise InputError(f"The adapter's factors of {module} are no matrices. Save or download it again.")
    if len(b.shape) == 3:
        return LoraFactors(parameter, module, a, b, False, parts.get("m"))
    return LoraFactors(parameter, module, b, a, not is_embedding(parameter), parts.get("m"))


def _check_parts(module: str, parts: dict[str, Tensor], expected: set[str], prefix: str = "") -> None:
    """Raise InputError unless a module has exactly the expected LoRA tensors."""
    if wrong := sorted(expected ^ parts.keys()):
        fault = "has a stray" if wrong[0] in parts else "lacks the"
        raise InputError(f"The adapter {fault} {prefix}{wrong[0]} of {module}. Save or download it again.")


def _targeted_parameter(wrapper: str, module: str, config: AdapterConfig) -> str | None:
    """Return which of `target_parameters` a peft wrapper adapts, or None if it adapts a plain module.

    The wrapper's name omits the parameter. peft wraps a module once for each parameter, in the module's order. So the
    last parameter, the down projection for experts, has the outermost wrapper. Each earlier parameter has one more
    `base_layer` in its wrapper's name.
    """
    names = {target: f"{module}.{target.rpartition('.')[2]}" for target in config.target_parameters}
    targeted = {name for target, name in names.items() if f".{name}".endswith(f".{target}")}
    if not module.endswith("experts"):  # A bare target such as `down_proj` would fit any module's name.
        targeted = {name for name in targeted if name.endswith(".weight")}
    outermost_first = sorted(targeted, key=lambda name: ("down" in name.removeprefix(module), name), reverse=True)
    depth = wrapper.count(".base_layer")
    return outermost_first[depth] if depth < len(outermost_first) else None


class AdapterMismatch(InputError):
    """An adapter's tensor does not fit the base. The message names the tensor, and the caller adds the remedy."""


@dataclass(frozen=True)
class _Target:
    """The base tensors that one pair of factors updates.

    Each of `places` is a tensor's name with the `first_expert` and `first_row` of its `LowRank`. `transposed` says
    whether the stored matrix is the transpose of B A. It is None for a square matrix, which fits both ways.
    """

    factors: LoraFactors
    places: Sequence[tuple[str, int, int]]
    experts: int
    transposed: bool | None


def find_updates(
    all_factors: Sequence[LoraFactors], config: AdapterConfig, names: TensorNameIndex, shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, LowRank]]:
    """Yield each low-rank update with the name of the base tensor that it changes.

    `shapes` has the shapes of the base's readable tensors. Raises AdapterMismatch if the factors do not fit them.
    """
    settings = config.ranks_and_scalings(factors.key for factors in all_factors)
    candidates = (
        _find_target_in_fused_stack(factors, names, shapes) or _find_target(factors, names, shapes)
        for factors in all_factors
    )
    targets = [target for target in candidates if target]
    usual = {is_stack: _usual_orientation(targets, is_stack, config) for is_stack in (False, True)}
    for target in targets:
        factors, experts = target.factors, target.experts
        a, b, magnitudes, (rank, scaling) = factors.a, factors.b, factors.magnitudes, settings[factors.key]
        columns_of_b = (experts, rank) if len(b.shape) == 3 else (rank * experts,)
        if a.rows != rank * experts or (*b.shape[:-2], b.columns) != columns_of_b:
            of_experts = f" for each of {experts} experts" if experts > 1 else ""
            raise AdapterMismatch(f"{a.name} is {list(a.shape)}, and its config gives it the rank {rank}{of_experts}")
        transposed = usual[experts > 1] if target.transposed is None else target.transposed
        if transposed is None:
            raise UnsupportedError(
                f"{factors.parameter} is square, and the adapter does not tell which way round its update goes. "
                f"{MERGE_IN_PEFT}"
            )
        # DoRA has one magnitude for each output, so each stored row must be an output. With mlx-lm it always is.
        rows = a.columns if transposed else b.rows
        if magnitudes and ((transposed and not config.is_mlx) or experts > 1 or magnitudes.shape != (rows,)):
            raise UnsupportedError(
                f"DoRA is merged only into linear modules, and {factors.key} is none. {config.merge_remedy}"
            )
        is_grouped = experts > 1 and _is_grouped(factors, config)
        for name, expert, row in target.places:
            yield name, LowRank(a, b, scaling, transposed, experts, expert, row, magnitudes, is_grouped)


def _is_grouped(factors: LoraFactors, config: AdapterConfig) -> bool:
    """Return whether each expert's columns of B are adjacent, rather than interleaved with other experts' columns."""
    layouts = config.expert_layouts
    layout = layouts.get(factors.parameter.rpartition(".")[2], layouts.get(ANY_PARAMETER))
    if layout == UNRECORDED:
        raise UnsupportedError(
            "Unsloth saved this adapter without saying in which order lora_B holds the experts, and the wrong order "
            f'ruins them. Add "{LAYOUT_KEY}": "{GROUPED}" to {ADAPTER_CONFIG} if unsloth_zoo before 2026.9.6 trained '
            f'it with its own code for experts, as it does by default. Otherwise add "{LAYOUT_KEY}": "{RANK_MAJOR}".'
        )
    return layout == GROUPED


def _find_target(factors: LoraFactors, names: TensorNameIndex, shapes: Mapping[str, Shape]) -> _Target | None:
    """Return the base tensors that the factors update.

    Return None if one of them is unreadable. Planning refuses such a tensor later, unless the user drops it.
    """
    whole = names.find(factors.parameter)
    stored = [[whole]] if whole else _separate_experts(canonical_name(factors.parameter), names)
    if not stored:
        raise AdapterMismatch(f"{factors.a.name} matches no tensor of the base")
    if any(name not in shapes for parts in stored for name in parts):
        return None
    first = shapes[stored[0][0]]
    experts = first[0] if whole and len(first) == 3 else len(stored)
    has_equal_shapes = all(shapes[name] == first for parts in stored for name in parts)
    matrix = (first[-2] * len(stored[0]), first[-1]) if has_equal_shapes and len(first) in (2, 3) else ()
    transposed = _fitting_orientation(factors, factors.transposed, matrix, f"{stored[0][0]} is {list(first)}")
    places = [(name, expert, n * first[-2]) for expert, parts in enumerate(stored) for n, name in enumerate(parts)]
    return _Target(factors, places, experts, transposed)


def _find_target_in_fused_stack(
    factors: LoraFactors, names: TensorNameIndex, shapes: Mapping[str, Shape]
) -> _Target | None:
    """Return the part of a gate_up_proj or down_proj stack that the factors update.

    Return None unless the base has such stacks, and the factors are Unsloth's for a single expert or mlx-lm's for one
    projection of all experts.
    """
    parameter = canonical_name(factors.parameter)
    one_expert = _ONE_EXPERT.fullmatch(parameter)
    match = one_expert or (_ALL_EXPERTS.fullmatch(parameter) if len(factors.b.shape) == 3 else None)
    if not match:
        return None
    gate_up, down = (names.find(f"{match['module']}.{leaf}") or "" for leaf in ("gate_up_proj", "down_proj"))
    if any(len(shapes.get(name, ())) != 3 for name in (gate_up, down)):
        return None
    # One stack may be square, but gate_up_proj always has twice as many outputs as down_proj has inputs.
    transposed = shapes[gate_up][1:] != (2 * shapes[down][2], shapes[down][1])
    name = down if match["leaf"] == "down_proj" else gate_up
    experts, rows, columns = shapes[name]
    stored = f"{name} is {list(shapes[name])}"
    if match["leaf"] in ("gate_proj", "up_proj"):
        if transposed:
            raise AdapterMismatch(f"{factors.a.name} is for half of the rows of a stack, and {stored}")
        rows //= 2
    _fitting_orientation(factors, transposed, (rows, columns), stored)
    if not one_expert:
        return _Target(factors, [(name, 0, -rows if match["leaf"] == "up_proj" else 0)], experts, transposed)
    if (expert := int(one_expert["expert"])) >= experts:
        raise AdapterMismatch(f"{factors.a.name} is for the expert {expert}, and {stored}")
    return _Target(factors, [(name, -expert, 0)], 1, transposed)


def _fitting_orientation(factors: LoraFactors, known: bool | None, matrix: Shape, stored: str) -> bool | None:
    """Return whether a matrix of this shape is the transpose of B A, or None if both orientations fit.

    `known` is the orientation if it is already known. `stored` describes the matrix in the error message.
    """
    sides = factors.b.shape[-2], factors.a.columns
    fitting = [way for way in (False, True) if known in (None, way) and matrix == (sides[::-1] if way else sides)]
    if not fitting:
        raise AdapterMismatch(
            f"{factors.a.name} is for a matrix of {list(sides[::-1] if known else sides)}, and {stored}"
        )
    return fitting[0] if len(fitting) == 1 else None


def _separate_experts(parameter: str, names: TensorNameIndex) -> list[list[str]]:
    """List, for each expert of a live stack, the base tensors that hold its rows.

    The list is empty unless the base stores its experts separately.
    """
    module, _, leaf = parameter.rpartition(".")
    projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    experts: list[list[str]] = []
    while True:
        tensors = [
            name for projection in projections if (name := names.find(f"{module}.{len(experts)}.{projection}.weight"))
        ]
        if len(tensors) < len(projections):
            return experts
        experts.append(tensors)


def _usual_orientation(targets: Sequence[_Target], is_stack: bool, config: AdapterConfig) -> bool | None:
    """Return whether the layers' matrices (or stacks, with `is_stack`) are transposed, or None if that is unclear.

    The shapes of non-square matrices are more reliable than the config. peft sets `fan_in_fan_out` from the last module
    that it saw, and different versions of peft orient stacks differently.
    """
    seen = set()
    for target in targets:
        factors = target.factors
        is_in_layer = any(map(str.isdigit, factors.key))
        is_told_by_shape = factors.transposed is None and target.transposed is not None
        is_comparable = (target.experts > 1) == is_stack and is_in_layer and is_told_by_shape
        if is_comparable and not _ONE_EXPERT.fullmatch(canonical_name(factors.parameter)):
            seen.add(target.transposed)
    if not seen and not is_stack:
        return config.fan_in_fan_out
    return seen.pop() if len(seen) == 1 else None
