"""Describes a source from mlx-lm's model class: its parameters, its `sanitize`, and its rule for what is quantized."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import fields, replace
from itertools import permutations
from math import prod
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

from hubquant.model.entries import Dropped, Entry, Kept, Linear, Role, Shape, Stored
from hubquant.plugin_tools.deriving.description import (
    Description,
    Underivable,
    build_description,
    has_tower,
    with_roles,
)
from hubquant.plugin_tools.deriving.from_transformers import fill_defaults
from hubquant.plugin_tools.deriving.tracing import FROM_NO_TENSOR, Traced, View, shape_only_array, trace
from hubquant.plugin_tools.loading import MLX_LM
from hubquant.plugin_tools.outcomes import summarize, with_wildcards
from hubquant.text import abbreviate


def is_in_mlx(config: Mapping[str, Any]) -> bool:
    """Return whether the installed mlx-lm has a model class for this config."""
    try:
        return bool(_get_classes(dict(config)))
    except (ValueError, SystemExit):  # One of mlx-lm's modules exits if a package is missing.
        return False


class MlxModel:
    """mlx-lm's model for a config. MLX is lazy, so the parameters have shapes and take no memory."""

    runtime = MLX_LM

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config, self._new_model = self._builder(config)
        try:
            self.model = self._new_model()
        except Exception as error:
            raise Underivable(f"{self.runtime} cannot build it from this config ({summarize(error)})") from error
        self.parameters: dict[str, Any] = dict(tree_flatten(self.model.parameters()))

    def _builder(self, config: Mapping[str, Any]) -> tuple[dict[str, Any], Callable[[], Any]]:
        """Return the config with the defaults that the runtime needs, and a function that builds the model from it."""
        if not is_in_mlx(config):
            raise Underivable("the installed mlx-lm lacks this family")
        model_class, settings_class = _get_classes(dict(config))
        completed = fill_defaults(config, [field.name for field in fields(settings_class)])
        return completed, lambda: model_class(settings_class.from_dict(deepcopy(completed)))

    def _sanitizer(self) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """Return the function that the runtime's loader applies to a checkpoint's tensors."""
        return getattr(self.model, "sanitize", dict)

    def _is_in_tower(self, parameter: str) -> bool:
        """Return whether a parameter belongs to a vision or audio tower, or to its projector. mlx-lm has none."""
        return False

    def shape_of(self, entry: Linear | Kept, description: Description) -> Shape:
        """Return the shape that an entry of `description` has in this model, which was built from a shrunken config."""
        name = description.names.get(entry.name, entry.name)
        if isinstance(entry, Linear):
            return tuple(self.parameters[f"{name}.weight"].shape)
        shape = self.parameters[name].shape
        return tuple(shape[axis] for axis in np.argsort(entry.mlx_axes)) or tuple(shape)

    def describe(self, format: str, shapes: Mapping[str, Shape]) -> Description:
        """Describe how source tensors of these names and shapes become the model's parameters."""
        traced, modules = self._trace_any_prefix(shapes), dict(self.model.named_modules())
        entries: list[Entry] = []
        tower: list[Kept] = []
        names = {}
        for name, parameter in self.parameters.items():
            if (origin := traced[name]).fault:
                raise Underivable(
                    f"{self.runtime} {origin.fault} to get {with_wildcards(name)}, which hubquant cannot stream"
                )
            if origin.shape != parameter.shape:
                raise Underivable(
                    f"{name} has the shape {list(origin.shape)}, and config.json implies {list(parameter.shape)}"
                )
            path = name.removesuffix(".weight")
            if role := not self._is_in_tower(name) and self._role(path, modules.get(path)):
                entry: Linear | Kept = _linear_entry(path, role, origin, shapes)
                entries.append(entry)
            else:
                may_cast = getattr(self.model, "cast_predicate", lambda name: True)
                is_cast = mx.issubdtype(parameter.dtype, mx.floating) and may_cast(name)
                entry = _kept_entry(name, origin, shapes, is_precise=origin.is_float32 or not is_cast)
                (tower if self._is_in_tower(name) else entries).append(entry)
            names[entry.name] = path if role else name
        self._check_output_loads_unchanged(names)
        # A tensor that `sanitize` keeps and the model lacks gets no entry, so that the planner refuses the tensor.
        # The exception is what remains of a dropped tower, such as its projector. That is dropped too.
        outputs = (output for name, output in traced.items() if name in self.parameters or not self._is_in_tower(name))
        unused = shapes.keys() - {view.tensor for output in outputs for view in output.views}
        entries += [Dropped(glob.escape(name), f"{self.runtime} does not use them") for name in sorted(unused)]
        description = build_description(format, self.runtime, self.config, with_roles(entries), names)
        return replace(description, tower=tuple(tower))

    def _trace(self, shapes: Mapping[str, Shape]) -> dict[str, Traced]:
        """Trace `sanitize` on a new model, because `sanitize` may delete a module, such as an absent head."""
        try:
            self.model = self._new_model()
            traced = trace(self._sanitizer(), shapes)
        except Exception as error:
            raise Underivable(f"{self.runtime}'s `sanitize` cannot be followed ({summarize(error)})") from error
        self.parameters = dict(tree_flatten(self.model.parameters()))
        # The output needs no tensor that the loader creates itself, nor a tower that the source lacks.
        omitted = {name for name, output in traced.items() if output.fault == FROM_NO_TENSOR}
        tower = set(filter(self._is_in_tower, self.parameters))
        if not (has_tower(shapes) or tower <= traced.keys()):
            omitted |= tower
        self.parameters = {name: value for name, value in self.parameters.items() if name not in omitted}
        return traced

    def _trace_any_prefix(self, shapes: Mapping[str, Shape]) -> dict[str, Traced]:
        """Trace `sanitize`. If parameters are then missing, try again with the names' prefix removed or added.

        Releases and transformers' own saves differ in the prefix of the body, and mlx-lm often reads only one form.
        """
        traced = self._trace(shapes)
        if not (missing := self.parameters.keys() - traced.keys()):
            return traced
        mlx_prefix, source_prefix = _commonest_prefix(self.parameters), _commonest_prefix(shapes)
        renamings = [{name.removeprefix(f"{source_prefix}."): name for name in shapes}]
        # A body that was saved alone, as embedding models are, lacks the prefix.
        renamings += [
            {f"{prefix}.{name}": name for name in shapes} for prefix in (mlx_prefix, self.config["model_type"])
        ]
        # transformers 5 saves CLIP and SigLIP towers without the `vision_model` that the releases have.
        renamings.append(
            {re.sub(r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.", name): name for name in shapes}
        )
        for source_names in renamings:
            traced = self._trace({new_name: shapes[name] for new_name, name in source_names.items()})
            if not self.parameters.keys() - traced.keys():
                break
        else:
            needed = abbreviate(sorted({*map(with_wildcards, missing)}))
            raise Underivable(f"{self.runtime} needs {needed}, which the source lacks")
        return {
            name: replace(output, views=tuple(replace(view, tensor=source_names[view.tensor]) for view in output.views))
            for name, output in traced.items()
        }

    def _role(self, path: str, module: Any) -> Role | None:
        """Return a module's provisional role, which `with_roles` refines, or None if mlx-lm keeps it in float."""
        if not hasattr(module, "to_quantized"):
            return None
        quantization = (getattr(self.model, "quant_predicate", None) or (lambda *_: True))(path, module)
        if not (quantization or path.endswith("embed_tokens")):  # Every family needs its token embedding as a module.
            return None
        if isinstance(module, Embedding):
            return Role.TABLE
        if "Switch" in type(module).__name__:
            return Role.ROUTED_EXPERT
        return Role.GATE if isinstance(quantization, dict) and quantization.get("bits") == 8 else Role.PROJECTION

    def _check_output_loads_unchanged(self, names: Mapping[str, str]) -> None:
        """Check that `sanitize` leaves the converted tensors alone, because the loader calls it on them too."""
        if len(names) < len(self.parameters):
            raise Underivable(f"{self.runtime} makes several tensors of one in a way that hubquant cannot stream")
        retraced = self._trace({name: parameter.shape for name, parameter in self.parameters.items()})
        for name, parameter in self.parameters.items():
            views = retraced[name].views if name in retraced else ()
            is_same = len(views) == 1 and views[0].tensor == name and not views[0].shift
            if not (is_same and views[0].array.shape == parameter.shape and views[0].array.flags.c_contiguous):
                raise Underivable(
                    f"{self.runtime} would change {with_wildcards(name)} a second time as it loads the output"
                )


def _commonest_prefix(names: Iterable[str]) -> str:
    return Counter(name.partition(".")[0] for name in names).most_common(1)[0][0]


def _linear_entry(path: str, role: Role, traced: Traced, shapes: Mapping[str, Shape]) -> Linear:
    """Build the entry for the module at `path`. An entry that reads whole source tensors is named after them."""
    layouts = {_as_stored(view, shapes[view.tensor], path) for view in traced.views}
    tensors = [view.tensor for view in traced.views]
    first = _as_stored(traced.views[0], shapes[tensors[0]], path)
    if len(tensors) > 1:
        candidates = (
            f"{first.name[: number.start()]}{{expert}}{first.name[number.end() :]}"
            for number in re.finditer(r"\d+", first.name)
        )
        pattern = next(
            (candidate for candidate in candidates if tensors == _expert_names(candidate, len(tensors))), None
        )
        if not pattern or len(traced.shape) != 3 or len({replace(layout, name="") for layout in layouts}) > 1:
            raise Underivable(
                f"`sanitize` joins several tensors to get {with_wildcards(path)}, which hubquant cannot stream"
            )
        first = replace(first, name=pattern)
    is_whole = prod(first.shape) * len(tensors) == prod(traced.shape)
    name, leaf = first.name.removesuffix(".weight"), path.rpartition(".")[2]
    if role is not Role.ROUTED_EXPERT:
        part = re.split(r"\.(?=\d+\.\w+$|\w+$)", path, maxsplit=1)[-1]  # A single expert keeps its number.
        return Linear(name if is_whole else f"{name.rpartition('.')[0]}.{part}", role, traced.shape, (first,))
    if len(tensors) > 1 and is_whole:
        return Linear(re.sub(r"\.?\{expert\}", "", name), role, traced.shape, (first,))
    # A layout with `{expert}` marks the entry as a stack of experts, even if the source does not use that layout.
    block = re.split(r"\.experts\b", name)[0] if ".experts" in name else name.rpartition(".")[0]
    per_expert = Stored(f"{block}.experts.{{expert}}.{leaf}.weight", traced.shape[1:])
    return Linear(f"{block}.experts.{leaf}", role, traced.shape, (first, per_expert))


def _expert_names(pattern: str, count: int) -> list[str]:
    return [pattern.replace("{expert}", str(expert)) for expert in range(count)]


def _as_stored(view: View, stored: Shape, path: str) -> Stored:
    """Return the simplest `Stored` that reads exactly the view's elements, from a tensor of the shape `stored`.

    The view's strides show whether it takes rows or columns, and whether it skips some.
    """
    count, rows, columns = (1, *view.array.shape)[-3:]
    strides, stored_columns = (0, *view.array.strides)[-3:], stored[-1]
    matrix_size = prod(stored) // count
    if not view.shift and view.array.ndim <= 3 and len(stored) in (2, 3) and (count == 1 or strides[0] == matrix_size):
        first_row, first_column = divmod(view.offset, stored_columns)
        takes_whole_rows = (columns, strides[2], first_column) == (stored_columns, 1, 0)
        takes_whole_columns = first_row == 0 and columns * stored_columns == matrix_size
        for step in (1, 2, 3):
            has_row_step = rows == 1 or strides[1] == step * stored_columns
            if takes_whole_rows and has_row_step and (step == 1 or first_row < step):
                return Stored(view.tensor, stored, first_row, step=step)
            if strides[1:] != (step, stored_columns):  # The view is no transpose with this step.
                continue
            if (rows, step, first_column) == (stored_columns, 1, 0):  # The transpose of a range of the stored rows.
                return Stored(view.tensor, stored, first_row, transposed=True)
            if takes_whole_columns and (step == 1 or (rows * step == stored_columns and first_column < step)):
                return Stored(view.tensor, stored, first_column, transposed=True, step=step)
    cut = f"{with_wildcards(path)} out of {with_wildcards(view.tensor)}"
    raise Underivable(f"`sanitize` cuts {cut} in a way that hubquant cannot stream")


def _kept_entry(name: str, traced: Traced, shapes: Mapping[str, Shape], is_precise: bool) -> Kept:
    """Build the entry for a float parameter, which must be one whole source tensor, perhaps shifted or transposed."""
    view, stored = traced.views[0], shapes[traced.views[0].tensor]
    if len(traced.views) == 1 and prod(stored) == 1:
        return Kept(view.tensor, traced.shape, is_precise, view.shift, stored=(Stored(view.tensor, stored),))
    if len(traced.views) == 1 and view.offset == 0:
        for axes in permutations(range(len(stored))):
            transposed = shape_only_array(stored).transpose(axes)
            if transposed.shape == traced.shape and all(
                size == 1 or a == b
                for size, a, b in zip(transposed.shape, transposed.strides, view.array.strides, strict=True)
            ):
                return Kept(view.tensor, stored, is_precise, view.shift, () if axes == tuple(sorted(axes)) else axes)
    raise Underivable(
        f"`sanitize` rearranges {with_wildcards(view.tensor)} into {with_wildcards(name)}, which hubquant cannot stream"
    )
