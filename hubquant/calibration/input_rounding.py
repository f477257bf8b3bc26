"""Rounds the inputs of a running model's modules as a server does, so that an evaluation shows the whole loss."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from hubquant.calibration.layer import Layer
from hubquant.model.weights import Weight
from hubquant.quants.scheme import InputRounding
from hubquant.quants.small_floats import LARGEST_FP4, LARGEST_FP8

InputsReader = Callable[[Weight], InputRounding | None]  # Says how a runtime rounds the inputs of a weight, if it does.
_HALF_INT8_RANGE = 127.5


def round_inputs(inputs: torch.Tensor, rounding: InputRounding) -> torch.Tensor:
    """Return the values that the module's kernel multiplies by. Each group is scaled by its own largest magnitude."""
    groups = inputs.unflatten(-1, (-1, rounding.group_size or inputs.shape[-1]))
    peaks, tiny = groups.abs().amax(-1, keepdim=True), torch.finfo(inputs.dtype).tiny
    if rounding.type == "int":
        scales = (peaks / _HALF_INT8_RANGE).clamp_(min=tiny)
        numbers = (groups / scales).round_().clamp_(-128, 127)
    elif rounding.bits == 8:
        scales = (peaks / LARGEST_FP8).clamp_(min=tiny)
        numbers = _to_fp8(groups / scales)
    else:
        scales = (_to_fp8(peaks / LARGEST_FP4 * rounding.global_scale) / rounding.global_scale).clamp_(min=tiny)
        numbers = _round_mantissa((groups / scales).clamp_(-LARGEST_FP4, LARGEST_FP4), bits=1, least_normal=1)
    return torch.flatten(numbers.mul_(scales), -2)


def _to_fp8(values: torch.Tensor) -> torch.Tensor:
    """Round to E4M3 by arithmetic, because not every device has that dtype."""
    return _round_mantissa(values.clamp_(-LARGEST_FP8, LARGEST_FP8), bits=3, least_normal=2**-6)


def _round_mantissa(values: torch.Tensor, bits: int, least_normal: float) -> torch.Tensor:
    """Round float32 values to a float with this many bits of mantissa. Ties go to the even number."""
    powers_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    steps = powers_of_two.clamp_(min=least_normal).mul_(2.0**-bits)
    return values.div_(steps).round_().mul_(steps)


@contextmanager
def rounding_inputs_of(
    module: nn.Module, rounding: InputRounding, on_call: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Round a module's inputs within the context, and call `on_call` each time."""

    def hook(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not arguments:
            return arguments
        on_call()
        return round_inputs(arguments[0], rounding), *arguments[1:]

    with module.register_forward_pre_hook(hook):
        yield


@contextmanager
def rounding_layer(layer: Layer, roundings: Mapping[str, InputRounding], missed: set[str]) -> Iterator[None]:
    """Round these weights' inputs within the context. `missed` gets the ids whose modules the layer never calls."""
    missed |= roundings.keys()
    with ExitStack() as hooks:
        for id in roundings.keys() & layer.linears.keys():
            hooks.enter_context(rounding_inputs_of(layer.linears[id], roundings[id], partial(missed.discard, id)))
        stacks = layer.experts.projections if layer.experts else []
        for weight, stack in zip(layer.stacks, stacks, strict=True):
            if weight.id in roundings:
                stack.round_inputs = partial(round_inputs, rounding=roundings[weight.id])
                hooks.callback(setattr, stack, "round_inputs", None)
                missed.discard(weight.id)
        yield
