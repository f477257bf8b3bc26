"""Sorts an adapter's tensors by what peft's names say of them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from hubquant.errors import InputError
from hubquant.model.dtypes import FLOATS
from hubquant.model.tensors import Tensor
from hubquant.sources.adapters.config import AdapterConfig
from hubquant.sources.names import unwrapped

_FACTOR = re.compile(r"(.+)\.lora_(embedding_[AB]|[AB]|magnitude_vector)(?:\.default)?(?:\.weight)?")
_TOKENS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(?:\.default)?")
_WRAPPER = re.compile(r"\.(?:modules_to_save(?:\.default)?|original_module|token_adapter)(?=\.)")


@dataclass(frozen=True)
class Factors:
    """The LoRA of one parameter. `key` is what the config's patterns are matched against."""

    parameter: str
    key: str
    a: Tensor
    b: Tensor
    is_embedding: bool
    magnitudes: Tensor | None


@dataclass
class Contents:
    """An adapter's tensors, by the name of the parameter in transformers' live model that each one changes.

    `trained` are the copies that `modules_to_save` made. `saved` are the base's own parameters as training left
    them: a resized embedding, or biases. `token_rows` are single rows of an embedding.
    """

    factors: list[Factors] = field(default_factory=list)
    trained: dict[str, Tensor] = field(default_factory=dict)
    saved: dict[str, Tensor] = field(default_factory=dict)
    token_rows: dict[str, Tensor] = field(default_factory=dict)


def sort_tensors(tensors: Iterable[Tensor], config: AdapterConfig) -> Contents:
    contents = Contents()
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if tensor.dtype not in FLOATS or not all(tensor.shape):
            raise InputError(
                f"The adapter's {tensor.name} is {tensor.dtype} {list(tensor.shape)}, and holds no floats. Save the "
                "adapter again, with its weights gathered if it was trained on several devices."
            )
        if match := _FACTOR.fullmatch(tensor.name):
            parts[match[1]][match[2]] = tensor
        elif match := _TOKENS.fullmatch(tensor.name):
            contents.token_rows[f"{_live_name(match[1])}.weight"] = tensor
        else:
            name = _live_name(_WRAPPER.sub("", tensor.name))
            is_copy = any(f"{module}." in name for module in config.modules_to_save)
            is_original = ".original_module." in tensor.name or ".base_layer." in tensor.name
            (contents.trained if is_copy and not is_original else contents.saved)[name] = tensor
    contents.factors = [_factors(module, found, config) for module, found in parts.items()]
    return contents


def _live_name(name: str) -> str:
    return unwrapped(f"{name}.").removeprefix("base_model.model.").removesuffix(".")


def _factors(wrapper: str, parts: dict[str, Tensor], config: AdapterConfig) -> Factors:
    is_embedding = any(part.startswith("embedding") for part in parts)
    pair = ("embedding_A", "embedding_B") if is_embedding else ("A", "B")
    expected = {*pair, "magnitude_vector"} if config.use_dora else {*pair}
    module = _live_name(wrapper)
    if odd := sorted(expected ^ parts.keys()):
        fault = "has a stray" if odd[0] in parts else "lacks the"
        raise InputError(f"The adapter {fault} lora_{odd[0]} of {module}. Save or download it again.")
    a, b = (parts[part] for part in pair)
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise InputError(
            f"The adapter's {a.name} is {list(a.shape)}, and only LoRA on matrices is merged. Merge it with peft's "
            "merge_and_unload(), save the model, and convert that."
        )
    parameter = _targeted_parameter(wrapper, module, config)
    return Factors(
        parameter or f"{module}.weight", parameter or module, a, b, is_embedding, parts.get("magnitude_vector")
    )


def _targeted_parameter(wrapper: str, module: str, config: AdapterConfig) -> str | None:
    """The one of `target_parameters` that a wrapper adapts, which its name does not say.

    peft wraps a module once for each parameter, in the module's order. So the last one, which among experts is the
    down projection, has the outermost wrapper, and each one before it has one more `base_layer` in its name.
    """
    names = {target: f"{module}.{target.rpartition('.')[2]}" for target in config.target_parameters}
    own = {name for target, name in names.items() if f".{name}".endswith(f".{target}")}
    if not module.endswith("experts"):  # A bare target such as `down_proj` would fit any module's name.
        own = {name for name in own if name.endswith(".weight")}
    inwards = sorted(own, key=lambda name: ("down" in name.removeprefix(module), name), reverse=True)
    depth = wrapper.count(".base_layer")
    return inwards[depth] if depth < len(inwards) else None
