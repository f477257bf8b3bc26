"""The base class and the module regexes of the formats that transformers and servers such as vLLM load.

These formats are GPTQ, AutoRound and compressed-tensors.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from hubquant.checkpoints.safetensors_container import Safetensors
from hubquant.errors import InputError
from hubquant.formats.format import Format
from hubquant.formats.recipes.dialect import NOT_LINEAR, ConfigDialect, Fused
from hubquant.formats.runtimes import Runtime
from hubquant.formats.splitting import splitting_group
from hubquant.model.binding import Binding
from hubquant.model.configs import cleaned_config, has_own_head, without_absent_drafter
from hubquant.model.dtypes import FLOATS
from hubquant.model.entries import Module, Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import Tensor
from hubquant.model.weights import Weight, group_fused_modules
from hubquant.quants.scheme import Scheme, Schemes, fitting_group

VLLM = Runtime("vLLM", is_loader_tested=True, multiple=32, float_roles=NOT_LINEAR, fuses=True, splits=True)


class ServedFormat(Format):
    """A format for servers. Its presets give one scheme to modules that a server fuses, and leave the head float."""

    container = Safetensors("pt")
    group_size = 128
    packed_suffix: str  # The end of the name of the tensor that holds a module's packed codes.

    def must_stay_float(self, binding: Binding, weight: Weight) -> str | None:
        if weight.part is not Part.TEXT:
            return f"the {self.name} format keeps the drafter as it is"
        if len(weight.shape) > 2 and not weight.expert_name:
            return f"the {self.name} format packs no stack of matrices but experts"
        return super().must_stay_float(binding, weight)

    def default_group(self, inventory: Inventory, packable: Sequence[Weight], bits: float | None) -> int:
        """Return a group size that fits every module, because some loaders take only one for the whole model.

        If a server can load the output, the groups are also small enough to split the model over its GPUs. But a
        source whose codes are kept also keeps its groups, which then decide the split.
        """
        lossless = [scheme for scheme in map(self.lossless_scheme, packable) if scheme]
        fitting = [fitting_group(weight.columns, self.group_size) or self.group_size for weight in packable]
        size = min(*fitting, *(scheme.group_size for scheme in lossless), self.group_size)
        if any(not bits or bits >= scheme.bits for scheme in lossless):
            return size
        servers = (runtime for runtime in self.runtimes_for(inventory.binding) if runtime.splits)
        if any(not bits or bits >= min(server.supported_bits, default=0) for server in servers):
            return splitting_group(inventory.checkpoint, packable, size)
        return size

    def fused_groups(self, inventory: Inventory, packable: Sequence[Weight]) -> dict[Module, list[Weight]]:
        packable_ids = {weight.id for weight in packable}
        groups = {}
        for members in group_fused_modules(inventory.weights, inventory.binding.fused).values():
            first = members[0].module
            if first and first.role is not Role.HEAD and all(member.id in packable_ids for member in members):
                groups[replace(first, size=sum(member.size for member in members))] = members
        return groups

    def split(self, weight: Weight) -> Sequence[Weight]:
        """Split a stack of experts into one module for each expert.

        Float stacks are split too, because loaders would not find the stacked tensor and would leave random weights.
        """
        if not weight.module:
            return (weight,)
        if not weight.expert_name:  # Any other stack becomes one tall matrix, as it is in the releases.
            return (replace(weight, shape=(weight.size // weight.columns, weight.columns)),)
        return [
            replace(weight, name=name, expert_name="", shape=weight.shape[1:], pieces=(piece,))
            for name, piece in zip(weight.matrix_names, weight.pieces, strict=True)
        ]

    def config(self, inventory: Inventory, weights: Sequence[Weight], schemes: Schemes) -> dict[str, Any]:
        if not schemes:
            raise InputError(f"These choices leave nothing packed, which the {self.name} format cannot describe.")
        config = without_absent_drafter(inventory.binding.config(inventory.checkpoint, Part.TEXT), weights)
        return cleaned_config(config, weights) | {
            "tie_word_embeddings": not has_own_head(weights),
            "quantization_config": self.dialect.settings(weights, schemes, inventory.binding.fused),
        }

    def declared(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Scheme | None]:
        modules = [name.rpartition(".")[0] for name, tensor in tensors.items() if self._is_matrix(tensor)]
        declared: dict[str, Scheme | None] = {}
        for module, scheme in self.dialect.declared(config["quantization_config"], modules).items():
            if not self._has_tensors_of(module, scheme, tensors):
                declared[module] = None
            elif scheme:
                declared[module] = scheme
        return declared

    @property
    def dialect(self) -> ConfigDialect:
        """The dialect in which this format's `quantization_config` is written."""
        return cast(ConfigDialect, self.dialects[0])

    def _is_matrix(self, tensor: Tensor) -> bool:
        return len(tensor.shape) == 2 and tensor.name.endswith((".weight", self.packed_suffix))

    def _has_tensors_of(self, module: str, scheme: Scheme | None, tensors: Mapping[str, Tensor]) -> bool:
        """Return whether a module has the tensors that the scheme implies."""
        if not scheme:
            return f"{module}.weight" in tensors and tensors[f"{module}.weight"].dtype in FLOATS
        codes = tensors.get(module + self.packed_suffix) or tensors[f"{module}.weight"]
        weight = Weight(module, module, Part.TEXT, self.matrix_shape(codes, scheme), "F32", ())
        expected = self.place(weight, scheme).tensors
        return all(tensor.name in tensors and tensors[tensor.name].shape == tensor.shape for tensor in expected)

    @abstractmethod
    def matrix_shape(self, codes: Tensor, scheme: Scheme) -> tuple[int, int]:
        """Return the shape of the matrix whose packed codes are this tensor."""


# Naming modules in a `quantization_config`, in forms that transformers and the servers all read alike.


def layer_modules(weights: Sequence[Weight]) -> list[Weight]:
    """Return the linear modules of the text model's layers."""
    text = (weight for weight in weights if weight.part is Part.TEXT)
    return [weight for weight in text if weight.module and weight.module.counted and weight.layer is not None]


def kept_matrices(weights: Sequence[Weight]) -> list[str]:
    """Return the names of the layers' matrices that always stay float, which a loader may take for linear modules."""
    text = (weight for weight in weights if weight.part is Part.TEXT)
    matrices = (weight for weight in text if len(weight.shape) == 2 and weight.role in (None, Role.TABLE))
    kept = (f"{weight.name}.weight" if weight.module else weight.name for weight in matrices)
    return [name.removesuffix(".weight") for name in kept if re.search(r"\.\d+\..*\.weight$", name)]


def float_part_words(weights: Sequence[Weight], schemes: Schemes) -> list[str]:
    """Return a regex that identifies each float tower or drafter within tensor names, such as `visual`."""
    text_words = {word for weight in weights if weight.part is Part.TEXT for word in weight.name.split(".")}
    packed_parts = {Part.TEXT} | {weight.part for weight in weights if weight.id in schemes}
    first_words = (
        next((word for word in weight.name.split(".") if word not in text_words), None)
        for weight in weights
        if weight.part not in packed_parts
    )
    # Some drafters are only another layer. Its bare number would also match an expert's.
    return [rf"layers\.{word}\." if word.isdigit() else word for word in dict.fromkeys(first_words) if word]


def name_from_layer(name: str) -> str:
    """Return the part of the name that starts at `layers.N.`, because loaders disagree about the prefix."""
    match = re.search(r"\w+\.\d+\..*", name)
    return match[0] if match else name


def fused_group_patterns(
    modules: Sequence[Weight], schemes: Schemes, fused: Fused
) -> Iterator[tuple[str, list[Weight]]]:
    """Yield a regex for each fused group, with its members. Members whose schemes differ get a regex each."""
    for name, members in group_fused_modules(modules, fused).items():
        if len({schemes.get(member.id) for member in members}) == 1:
            yield _pattern(members, name), members
        else:
            yield from ((_pattern([member], None), [member]) for member in members)


def _pattern(members: Sequence[Weight], fused_name: str | None) -> str:
    """Return a regex that matches the members, and the name of the module into which a server fuses them."""
    parent = name_from_layer(members[0].name).rpartition(".")[0]
    names = [name for member in members for name in (member.name, member.expert_name) if name]
    is_routed = bool(members[0].expert_name)
    if fused_name and not is_routed:
        names.append(fused_name)
    leaves = dict.fromkeys(name.rpartition(".")[2] for name in names)
    choice = f"({'|'.join(leaves)})" if len(leaves) > 1 else next(iter(leaves))
    if is_routed:  # In some families transformers renames the block around the experts, so any name matches there.
        layers, number, *_, container = parent.split(".")
        experts = rf"(\.\d+\.{choice})?$" if fused_name else rf"\.\d+\.{choice}$"
        return rf".*\.{layers}\.{number}\.\w+\.{container}{experts}"
    return rf".*\.{re.escape(parent)}\.{choice}$" if members[0].layer is not None else f".*{choice}$"
