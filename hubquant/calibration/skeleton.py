"""Builds transformers' model without weights, and finds which of its tensors each weight of the source fills.

A "live" tensor is a parameter or buffer of that model, as opposed to a tensor in the source's files.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, WeightRenaming
from transformers.pytorch_utils import Conv1D

from hubquant.calibration import attention
from hubquant.calibration.experts import adapt_experts
from hubquant.calibration.weight_reader import Portion
from hubquant.model.configs import cleaned_config
from hubquant.model.entries import Kept, Part
from hubquant.model.inventory import Inventory
from hubquant.model.weights import SCORING_HEAD, Weight, is_expert_stack
from hubquant.text import abbreviate

# transformers changes torch's default dtype and initializers as it builds a model. Only one thread may do that.
_BUILDING = Lock()


class NotRunnable(Exception):
    """The model cannot be run layer by layer. The argument is a clause that says why."""


@dataclass(frozen=True)
class Skeleton:
    """A model whose weights are on the meta device, with the names of its list of layers and of its head."""

    model: Any
    layers_name: str
    head_name: str

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.model.get_submodule(self.layers_name))

    @property
    def body_name(self) -> str:
        return self.layers_name.rpartition(".")[0]

    @property
    def head(self) -> nn.Module:
        return self.model.get_submodule(self.head_name)  # type: ignore[no-any-return]

    def layer_of(self, name: str) -> int | None:
        """Return the index of the layer that has the tensor of this name, or None if it is outside the layers."""
        within = name.removeprefix(f"{self.layers_name}.")
        return None if within == name else int(within.partition(".")[0])

    def owner_of(self, name: str) -> nn.Module:
        """Return the module that has the tensor of this name."""
        return self.model.get_submodule(name.rpartition(".")[0])  # type: ignore[no-any-return]

    def assign(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Replace the parameters or buffers of these names by the given tensors."""
        for name, tensor in tensors.items():
            module, leaf = self.owner_of(name), name.rpartition(".")[2]
            is_parameter = isinstance(getattr(module, leaf), nn.Parameter)
            setattr(module, leaf, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def build_skeleton(inventory: Inventory, device: torch.device, dtype: torch.dtype) -> Skeleton:
    """Build the text model alone if transformers has a class for it, and otherwise the multimodal model."""
    settings = cleaned_config(inventory.in_transformers.config(inventory.checkpoint), inventory.weights)
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise NotRunnable(f"its version {transformers.__version__} does not know this family")
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings), object_hook=_special_float))
    text_config = config.get_text_config()
    is_text_only = text_config is config or type(text_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class: Any = transformers.AutoModelForCausalLM if is_text_only else transformers.AutoModelForImageTextToText
    model_config = text_config if is_text_only else config
    with _BUILDING, torch.device("meta"):
        model = auto_class.from_config(model_config, dtype=dtype, experts_implementation="eager").eval()
    if getattr(text_config, "attn_logit_softcapping", None):  # sdpa would leave the cap out.
        model.set_attn_implementation("eager")
    elif text_config._attn_implementation == "sdpa":
        model.set_attn_implementation(attention.NAME)

    names = {module: name for name, module in model.named_modules()}
    # The decoder layers are the decoder's largest list of modules.
    decoder = model if is_text_only else model.get_decoder()
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    layers = max(lists, key=lambda module: sum(parameter.numel() for parameter in module.parameters()))
    skeleton = Skeleton(model, names[layers], names[model.get_output_embeddings()])
    _compute_constants(skeleton, device)
    for module in names:
        if scale := getattr(module, "scalar_embed_scale", None):
            module.forward = partial(_scaled_embedding, module, scale)
    return skeleton


def _special_float(value: dict[str, Any]) -> Any:
    """Decode a float that JSON lacks. transformers writes infinity as `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _scaled_embedding(table: nn.Embedding, scale: float, ids: torch.Tensor) -> torch.Tensor:
    """Run Gemma's embedding. transformers would round the scale to bf16, and so stray from the float32 model."""
    return nn.functional.embedding(ids, table.weight) * scale


def _compute_constants(skeleton: Skeleton, device: torch.device) -> None:
    """Fill the buffers that no checkpoint has, such as RoPE's frequencies, as `from_pretrained` does."""
    model, stored = skeleton.model, skeleton.model.state_dict(keep_vars=True)
    constants = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in stored}
    skeleton.assign({name: torch.zeros_like(buffer, device="cpu") for name, buffer in constants.items()})
    for tensor in stored.values():
        tensor._is_hf_initialized = True  # `initialize_weights` then skips the tensor.
    with _BUILDING:
        model.initialize_weights()
    skeleton.assign({name: model.get_buffer(name).to(device) for name in constants})


@dataclass(frozen=True)
class Place:
    """Where a weight of the source goes in the live model.

    If `is_whole`, the weight is exactly one live tensor. Otherwise `tensors` names a live tensor for each piece of the
    weight, and the piece's source tensor begins there at `first_row`.
    """

    weight: Weight
    tensors: tuple[str, ...]
    is_whole: bool = True
    first_row: int = 0

    @property
    def is_module_weight(self) -> bool:
        """Whether the weight is exactly the `weight` of one module, as opposed to a bias or a part of a tensor."""
        return self.is_whole and self.tensors[0].endswith(".weight")

    @property
    def portion(self) -> Portion:
        """What must be read from the source to fill this place."""
        return Portion.whole(self.weight if self.weight.module else self.weight.as_stored)

    def fill(self, tensors: Mapping[str, torch.Tensor], stored: torch.Tensor) -> None:
        """Copy the `stored` portion into live tensors that are larger than it, or are laid out differently."""
        weight = self.portion.weight
        for name, piece, matrix in zip(self.tensors, weight.pieces, stored, strict=True):
            rows = tensors[name].view(-1, tensors[name].shape[-1])[self.first_row :][piece.start : piece.stop]
            rows = rows[weight.row_stride.indices, weight.column_stride.indices]
            (rows.T if weight.axes else rows).copy_(matrix)


def find_places(inventory: Inventory, skeleton: Skeleton, device: torch.device) -> list[Place]:
    """Find the place of each weight of the text model. Together they must fill the model, except for a tied head.

    This also replaces stacked experts by `Experts`, and GPT-2's transposed `Conv1D` by `nn.Linear`. Last, it fills in
    the integers that the format keeps in its header.
    """
    _refuse_transformed(inventory)
    weights = [weight for weight in inventory.weights if weight.part is Part.TEXT and weight.id != SCORING_HEAD]
    finder = _PlaceFinder(inventory, skeleton, weights)
    places = list({weight.id: finder.find(weight) for weight in weights}.values())

    filled: Counter[str] = Counter()
    for id, values in inventory.in_header.items():
        if name := finder.live_name(id):
            skeleton.assign({name: torch.tensor(values, device=device)})
            filled[name] = len(values)
    for place in places:
        for name in place.tensors:
            filled[name] += place.weight.size // len(place.tensors)
    head = f"{skeleton.head_name}.weight"
    filled.setdefault(head, skeleton.head.get_parameter("weight").numel())
    needed = (name for name in finder.live if name.startswith((f"{skeleton.body_name}.", f"{skeleton.head_name}.")))
    if unfilled := [name for name in needed if filled[name] != finder.live[name].numel()]:
        raise NotRunnable(f"the source's tensors do not fill its {abbreviate(unfilled, 2)}")
    return places


def _refuse_transformed(inventory: Inventory) -> None:
    """Refuse an MLX folder that has shifted norms or reordered axes. transformers needs the original tensors."""
    entries = inventory.architecture.text(inventory.checkpoint) if inventory.is_converted else ()
    if any(isinstance(entry, Kept) and any(inventory.binding.transform(entry)) for entry in entries):
        raise NotRunnable(
            f"the source is {inventory.binding.source_layout}, which stores norms or convolutions in a way of its own "
            "(use the release that it came from)"
        )


def _replace_experts(skeleton: Skeleton, weights: Sequence[Weight]) -> dict[str, str]:
    """Give the layers experts that can be calibrated, and return each stack's module name by weight id."""
    names: dict[str, str] = {}
    stacks = [weight for weight in weights if is_expert_stack(weight)]
    for index, layer in enumerate(skeleton.layers):
        in_layer = adapt_experts(layer, [stack for stack in stacks if stack.layer == index])
        names |= {id: f"{skeleton.layers_name}.{index}.{name}" for id, name in in_layer.items()}
    return names


class _PlaceFinder:
    """Matches the source's weights to live tensors, by name and shape."""

    def __init__(self, inventory: Inventory, skeleton: Skeleton, weights: Sequence[Weight]) -> None:
        stacks = _replace_experts(skeleton, weights)
        self.inventory, self.model, self.stacks = inventory, skeleton.model, stacks
        self.live = self.model.state_dict()
        # Sources and model classes differ in the prefix before the body's names, so names match by ending.
        self.endings = {name.removeprefix(f"{skeleton.body_name}."): name for name in self.live}
        conversions: list[Any] = get_model_conversion_mapping(self.model)
        self.renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        self.converters = [conversion for conversion in conversions if not isinstance(conversion, WeightRenaming)]
        # For each source tensor that transformers concatenates with others: the live tensor, and the position in it.
        self.joined = {
            tensor: target
            for tensor in {piece.tensor for weight in weights if weight.id not in stacks for piece in weight.pieces}
            if (target := self._joined(tensor))
        }

    def find(self, weight: Weight) -> Place:
        """Return the weight's place, or raise `NotRunnable` if the model has none."""
        if stack := self.stacks.get(weight.id):
            return Place(weight, (f"{stack}.weight",))
        if stack := self.stacks.get(weight.id.removesuffix(".bias")):
            return Place(weight, (f"{stack}.bias",))
        if joined := self.joined.get(weight.pieces[0].tensor):
            live, position = joined
            before = (tensor for tensor, (other, at) in self.joined.items() if other == live and at < position)
            first_row = sum(self.inventory.tensors[tensor].rows for tensor in before)
            return Place(weight, (live,) * len(weight.pieces), is_whole=False, first_row=first_row)
        name = self.live_name(weight.id, ".weight" if weight.module else "")
        if name and self._is_whole(name, weight):
            return Place(weight, (name,))
        names = []
        for piece in weight.pieces:
            name = self.live_name(piece.tensor)
            if not name or self.live[name].shape != self.inventory.tensors[piece.tensor].shape:
                raise NotRunnable(f"it has no tensor like {piece.tensor}")
            names.append(name)
        return Place(weight, tuple(names), is_whole=False)

    def _is_whole(self, name: str, weight: Weight) -> bool:
        """Tell whether the live tensor is exactly the weight. A `Conv1D` that is its transpose becomes `nn.Linear`."""
        shape, owner = self.live[name].shape, name.rpartition(".")[0]
        module = self.model.get_submodule(owner)
        if len(weight.pieces) > 1:  # A block-diagonal module stores its blocks end to end.
            is_block_diagonal = getattr(module, "n_groups", None) == len(weight.pieces)
            return is_block_diagonal and shape == (weight.size // weight.columns, weight.columns)
        if not weight.module:
            return bool(shape == weight.as_stored.shape)
        if isinstance(module, Conv1D):
            if not weight.axes or shape != weight.shape[::-1]:
                return False
            self.model.set_submodule(owner, nn.Linear(shape[0], shape[1], device="meta", dtype=module.weight.dtype))
            return True
        return shape == weight.shape and (isinstance(module, nn.Linear) or not weight.axes)

    def live_name(self, name: str, suffix: str = "") -> str | None:
        """Find the live tensor by the architecture's name for it, or else by the renamings of transformers' loader."""
        mapped = self.inventory.in_transformers.name(self.inventory.checkpoint, name) + suffix
        return self._by_ending(mapped) or self._by_ending(self._renamed(mapped))

    def _by_ending(self, name: str) -> str | None:
        while name and name not in self.endings:
            first, _, name = name.partition(".")
            if first.isdigit():  # What follows is a name within a layer.
                return None
        return self.endings.get(name)

    def _renamed(self, name: str) -> str:
        for renaming in self.renamings:
            name = renaming.rename_source_key(name)[0]
        return name

    def _joined(self, tensor: str) -> tuple[str, int] | None:
        """Return the live tensor that transformers concatenates this one into, and its position among the parts."""
        renamed = self._renamed(tensor)
        for converter in self.converters:
            target, pattern = converter.rename_source_key(renamed)
            if pattern is None:
                continue
            by_rows = all(isinstance(step, Concatenate) and step.dim == 0 for step in converter.operations)
            if not by_rows or not (name := self._by_ending(target)):
                raise NotRunnable(f"it rearranges {tensor} as it loads it")
            return name, converter.source_patterns.index(pattern)
        return None
