"""The plugin API. A plugin imports this module and other plugins, and nothing else of hubquant."""

import pluggy

from hubquant.errors import InputError
from hubquant.progress import Progress
from hubquant.values.architecture import Architecture
from hubquant.values.bit_rule import raise_until
from hubquant.values.entries import Checkpoint, Dropped, Entry, Kept, Linear, Module, Part, Role, Stored
from hubquant.values.preset import Preset
from hubquant.values.reports import Conversion, PlanReport

__all__ = [
    "API_VERSION",
    "Architecture",
    "Checkpoint",
    "Conversion",
    "Dropped",
    "Entry",
    "InputError",
    "Kept",
    "Linear",
    "Module",
    "Part",
    "PlanReport",
    "Preset",
    "Progress",
    "Role",
    "Stored",
    "hookimpl",
    "raise_until",
]

API_VERSION = 1  # A plugin names the version that it was written for in its own HUBQUANT_API. Without one, that is 1.
hookimpl = pluggy.HookimplMarker("hubquant")
