"""The plugin API. A plugin imports this module and other plugins, and nothing else of hubquant."""

import pluggy

from hubquant.errors import InputError
from hubquant.values.architecture import Architecture
from hubquant.values.bit_rule import raise_until
from hubquant.values.entries import Checkpoint, Dropped, Entry, Kept, Linear, Module, Part, Role, Stored

__all__ = [
    "API_VERSION",
    "Architecture",
    "Checkpoint",
    "Dropped",
    "Entry",
    "InputError",
    "Kept",
    "Linear",
    "Module",
    "Part",
    "Role",
    "Stored",
    "hookimpl",
    "raise_until",
]

API_VERSION = 1
hookimpl = pluggy.HookimplMarker("hubquant")
