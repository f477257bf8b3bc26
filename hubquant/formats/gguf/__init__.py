"""GGUF, for llama.cpp and what is built on it."""

from hubquant.formats.base import Format
from hubquant.formats.gguf.format import Gguf
from hubquant.hooks import hookimpl


@hookimpl
def hubquant_formats() -> list[Format]:
    return [Gguf()]
