"""Traces what an MLX model's `sanitize` does to a source's tensors, from its graph of operations. No weight is read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from hubquant.model.entries import Shape

FROM_NO_TENSOR = "creates values"  # The `fault` of an array that comes from no source tensor.
_IDENTITIES = ("AsType", "Copy", "StopGradient")
_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten")
_ORIGIN = np.zeros(1, np.int8)  # All views point into this one byte, so a view's address gives its offset.


@dataclass(frozen=True)
class View:
    """Some elements of a source tensor, with `shift` added. `array` gives their shape and strides, and has no data."""

    tensor: str
    array: np.ndarray
    shift: float = 0.0

    @property
    def offset(self) -> int:
        """The index of the view's first element in the flattened source tensor."""
        return int(self.array.ctypes.data - _ORIGIN.ctypes.data)


@dataclass(frozen=True)
class Traced:
    """An array in the graph of `sanitize`, as `views` of source tensors that are joined along the first axis.

    If views cannot express the array, `fault` says what `sanitize` does, such as "applies Multiply". `constant` is the
    value of a constant scalar.
    """

    shape: Shape = ()
    views: tuple[View, ...] = ()
    is_float32: bool = False
    fault: str = ""
    constant: float | None = None


def trace(sanitize: Callable[[dict[str, Any]], dict[str, Any]], shapes: Mapping[str, Shape]) -> dict[str, Traced]:
    """Call `sanitize` on lazy bfloat16 tensors of these shapes, and return how each output is made, by its name."""
    names: list[str] = []
    nodes: dict[str, Traced] = {}
    outputs: list[Any] = []

    def run(*arrays: Any) -> list[Any]:
        result = sanitize(dict(zip(shapes, arrays, strict=True)))
        names.extend(result)
        return list(result.values())

    def record(event: Mapping[str, Any]) -> None:
        if event["type"] == "inputs":
            for (node, shape, _), name in zip(event["inputs"], shapes, strict=True):
                nodes[node] = Traced(shape, (View(name, shape_only_array(shape)),))
        elif event["type"] == "outputs":
            outputs.extend(event["outputs"])
        elif event["type"] == "constants":
            for node, value in event["constants"]:
                nodes[node] = Traced(fault=FROM_NO_TENSOR, constant=float(value.item()) if value.size == 1 else None)
        elif event["type"] == "primitive":
            nodes.update(_trace_operation(event, [nodes[node] for node, *_ in event["inputs"]]))

    # `contiguous` and `eval` only manage memory, and a graph cannot hold them.
    with (
        mock.patch.object(mx, "contiguous", lambda array, *_, **__: array),
        mock.patch.object(mx, "eval", lambda *_: None),
    ):
        mx.export_function(record, run, *(mx.zeros(shape, mx.bfloat16) for shape in shapes.values()))
    return {
        name: replace(nodes[node], is_float32=dtype == mx.float32)
        for name, (node, _, dtype) in zip(names, outputs, strict=True)
    }


def shape_only_array(shape: Shape) -> np.ndarray:
    """Return an array of this shape without memory, so that numpy works out the strides of views. Never read it."""
    return np.lib.stride_tricks.as_strided(_ORIGIN, shape, [prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _trace_operation(event: Mapping[str, Any], inputs: Sequence[Traced]) -> Iterator[tuple[str, Traced]]:
    """Yield each output node of one operation in the graph, with how the node is made."""
    operation, first = event["name"], inputs[0] if inputs else Traced(fault=FROM_NO_TENSOR)
    for number, (node, shape, _) in enumerate(event["outputs"]):
        if first.fault == FROM_NO_TENSOR and any(traced.views for traced in inputs) and operation != "Add":
            yield node, Traced(fault=f"applies {operation}")
            continue
        if operation in _IDENTITIES or (first.fault and operation != "Add"):
            yield node, first if operation in (*_IDENTITIES, "Broadcast") else Traced(fault=first.fault)
            continue
        try:
            yield node, Traced(shape, tuple(_output_views(operation, event["arguments"], inputs, shape, number)))
        except ValueError:
            yield node, Traced(fault=f"applies {operation}")


def _output_views(
    operation: str, arguments: Sequence[Any], inputs: Sequence[Traced], shape: Shape, output: int
) -> list[View]:
    """Return the views that make up one output of an operation. Raise ValueError if views cannot express it."""
    first = inputs[0]
    if operation == "Add":
        constant, other = sorted(inputs, key=lambda traced: traced.constant is None)
        if constant.constant is None or other.fault:
            raise ValueError
        return [replace(view, shift=view.shift + constant.constant) for view in other.views]
    if operation == "Concatenate" and arguments[0] == 0 and not any(traced.fault for traced in inputs):
        return [view for traced in inputs for view in traced.views]
    is_stack = len(first.views) > 1
    if is_stack and shape[0] != first.shape[0]:
        raise ValueError

    def apply(array: np.ndarray) -> np.ndarray:
        if operation in _RESHAPES:
            return array.reshape((len(array), *shape[1:]) if is_stack else shape, copy=False)
        if operation == "Transpose" and not (is_stack and arguments[0][0]):
            return array.transpose(arguments[0])
        if operation == "Slice":
            return array[tuple(map(slice, *arguments))]
        if operation == "Split":
            return np.split(array, list(arguments[0]), arguments[1])[output]
        raise ValueError

    return [replace(view, array=apply(view.array)) for view in first.views]
