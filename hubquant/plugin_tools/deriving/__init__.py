"""The fallback for a family that has no plugin: derives its table of tensors from the installed libraries.

1. lookup.py returns a cached result if there is one. Otherwise it runs worker.py in a child process.
2. describing.py lists the source's tensors in a `Description`. It reads a model class through from_mlx.py,
   from_mlx_vlm.py or from_transformers.py.
3. shrunken_check.py tests the description: it converts a small random copy of the source, and compares logits.
   length_limits.py and images.py give it further prompts to compare.

Every command imports this module and description.py, so neither may import a slow library.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hubquant.hooks import hookimpl
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding
from hubquant.plugin_tools.deriving.description import DerivedArchitecture, DerivedBinding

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
    if not isinstance(architecture, DerivedArchitecture):
        return []
    description = architecture.description
    runtimes = dict.fromkeys((description.runtime, *description.other_runtimes), ())
    return [DerivedBinding(architecture, description.format, runtimes, description=description)]
