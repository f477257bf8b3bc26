"""The fallback for a family that has no plugin: derives its table of tensors from the installed libraries.

1. lookup.py returns a cached result if there is one. Otherwise it runs proof.py in a child process.
2. from_mlx.py, from_mlx_vlm.py or from_transformers.py reads a model class, and lists its tensors in a `Description`.
3. proof.py tests the description: it converts a small random copy of the source, and compares logits.
   limits.py and images.py give it further texts to compare, and generating.py runs them in MLX.

Every command imports this module and description.py, so neither may import a slow library.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hubquant.hooks import hookimpl
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding
from hubquant.plugin_tools.deriving.description import Derived, DerivedBinding

if TYPE_CHECKING:
    from hubquant.hooks import Derive


@hookimpl
def hubquant_fallback(config: Mapping[str, Any]) -> "Derive":
    """Return the function that derives an architecture, or refuse a family that cannot be derived."""
    from hubquant.plugin_tools.deriving.lookup import check_known, derive

    check_known(config)
    return derive


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    """Return the one binding of a derived architecture, for the format that it was derived for."""
    if not isinstance(architecture, Derived):
        return []
    description = architecture.description
    runtimes = dict.fromkeys((description.runtime, *description.other_runtimes), ())
    return [DerivedBinding(architecture, description.format, runtimes, description=description)]
