"""compressed-tensors, the format of vLLM and SGLang. A family has it only if its plugin gives a binding for it."""

from hubquant.formats.base import Format
from hubquant.formats.compressed_tensors.format import CompressedTensors
from hubquant.hooks import hookimpl


@hookimpl
def hubquant_formats() -> list[Format]:
    return [CompressedTensors()]
