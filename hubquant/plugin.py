"""The plugin API. A plugin imports this module and other plugins, and nothing else of hubquant."""

from typing import TYPE_CHECKING

from hubquant.calibration.method import Method
from hubquant.errors import InputError
from hubquant.hooks import hookimpl
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding, Difference, GgufBinding, OllamaSupport, TransformersBinding
from hubquant.model.bit_rule import raise_until
from hubquant.model.configs import scaled_context
from hubquant.model.entries import Checkpoint, Dropped, Entry, Kept, Linear, Module, Part, Role, Stored
from hubquant.model.projector import Projector, ProjectorTensor
from hubquant.model.weights import Arrangement
from hubquant.planning.choices import Preset
from hubquant.progress import Progress
from hubquant.records.results import Conversion, MirrorReport, PlanReport

if TYPE_CHECKING:  # These are for annotations only, because they import torch.
    from hubquant.calibration.grids import Grid as Grid
    from hubquant.calibration.grids import Rounded as Rounded
    from hubquant.calibration.moments import Moments as Moments

__all__ = [
    "API_VERSION",
    "Architecture",
    "Arrangement",
    "Binding",
    "Checkpoint",
    "Conversion",
    "Difference",
    "Dropped",
    "Entry",
    "GgufBinding",
    "InputError",
    "Kept",
    "Linear",
    "Method",
    "MirrorReport",
    "Module",
    "OllamaSupport",
    "Part",
    "PlanReport",
    "Preset",
    "Progress",
    "Projector",
    "ProjectorTensor",
    "Role",
    "Stored",
    "TransformersBinding",
    "hookimpl",
    "raise_until",
    "scaled_context",
]

API_VERSION = 1  # A plugin states the version that it was written for as HUBQUANT_API, which defaults to 1.
