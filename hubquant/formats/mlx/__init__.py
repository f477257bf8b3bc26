"""The format of mlx-lm and mlx-vlm."""

from hubquant.formats.base import Format
from hubquant.formats.mlx.format import Mlx
from hubquant.hooks import hookimpl
from hubquant.model.adapter import MlxBinding
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding


@hookimpl
def hubquant_formats() -> list[Format]:
    return [Mlx()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    is_known = any(runtime.name in architecture.runtimes for runtime in Mlx.runtimes)
    return [MlxBinding(architecture, Mlx.name, architecture.runtimes)] if is_known else []
