"""The GPTQ and AutoRound formats. They share their tensors, but for `g_idx`, and differ in their configs."""

from hubquant.formats.base import Format
from hubquant.formats.gptq.format import AutoRoundFormat, GptqFormat
from hubquant.hooks import hookimpl
from hubquant.model.adapter import TransformersBinding
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding


@hookimpl
def hubquant_formats() -> list[Format]:
    return [GptqFormat(), AutoRoundFormat()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    known = (each for each in (GptqFormat, AutoRoundFormat) if each.runtimes[0].name in architecture.runtimes)
    return [TransformersBinding(architecture, each.name, architecture.runtimes) for each in known]
