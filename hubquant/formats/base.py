"""What the host asks of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hubquant.errors import InputError
from hubquant.formats.configs import stale_list_notes, with_fitted_lists
from hubquant.formats.runtimes import RUNTIMES, Runtime, formats_for, must_stay_float
from hubquant.values.architecture import Architecture
from hubquant.values.config import without_code
from hubquant.values.dtypes import CONFIG_NAMES
from hubquant.values.entries import Checkpoint, Part
from hubquant.values.plan import Job, Scheme, Schemes, Tensor, Weight
from hubquant_kernels import Backend, Packed

Arrays = tuple[np.ndarray, ...]
RowReader = Callable[[Tensor, Sequence[int]], np.ndarray]
_SOURCE_ONLY_KEYS = ("quantization", "quantization_config", "_name_or_path")


class Format(ABC):
    name: str
    widths: tuple[int, ...]
    group_size: int
    header_metadata: Mapping[str, str]
    microscaling = False  # It can hold MXFP4 and MXFP8.
    served = False  # Servers load it. Presets then keep to their ways: fused modules share a scheme, the head is float.
    transposed = False  # A module is stored by column, so it can be written only once all of it is packed.
    symmetric = False  # Its grid has no bias of its own.
    settings_file: str | None = None  # Gets a copy of the config's `quantization_config`.

    def folder(self, part: Part) -> str:
        """The artifact that holds a part."""
        return ""

    def runtimes(self, architecture: Architecture, folder: str = "") -> list[Runtime]:
        """Those that know the family, with the main loader first."""
        return [runtime for runtime in RUNTIMES[self.name] if runtime.name in architecture.runtimes]

    def check_family(self, architecture: Architecture, model_type: str) -> None:
        if self.name not in (others := formats_for(architecture)):
            raise InputError(
                f"{RUNTIMES[self.name][0].name} cannot load {model_type} from hubquant's {self.name} format. "
                f"Use --format {' or '.join(others) or 'mlx'}."
            )

    def must_stay_float(self, architecture: Architecture, weight: Weight) -> str | None:
        """Why this format cannot hold the module packed, if it cannot."""
        return must_stay_float(self.runtimes(architecture)[0], architecture, weight)

    def notes(self, architecture: Architecture, checkpoint: Checkpoint) -> list[str]:
        """What users of this model should know of the format's loaders."""
        # This config, for every format, because it has what the architecture has mended and is never refused.
        return list(stale_list_notes(architecture.torch_config(checkpoint)))

    def split(self, weight: Weight) -> Sequence[Weight]:
        """The weight as the format's modules."""
        return (weight,)

    def job(self, weight: Weight, scheme: Scheme | None) -> Job:
        if scheme:
            return Job(weight, scheme, self.tensors(weight, scheme))
        name = f"{weight.name}.weight" if weight.module else weight.name
        return Job(weight, None, (Tensor(name, weight.dtype, weight.shape),))

    def blank(self, job: Job) -> Arrays:
        """A transposed module's tensors, whole. The first of them wait for the columns that `arrange` gives."""
        raise NotImplementedError

    @abstractmethod
    def tensors(self, weight: Weight, scheme: Scheme) -> tuple[Tensor, ...]:
        """The tensors that hold a packed module."""

    @abstractmethod
    def pack(self, backend: Backend, rows: np.ndarray, job: Job) -> Packed:
        """Rounds a block of a module's rows plainly."""

    @abstractmethod
    def arrange(self, packed: Packed) -> Arrays:
        """A block of rounded rows, in the order of its bytes in the file."""

    @abstractmethod
    def unpack(self, read: RowReader, job: Job, rows: Sequence[int]) -> np.ndarray:
        """The values that a loader gets for these rows of a packed module."""

    @abstractmethod
    def rounding_bound(self, low: np.ndarray, high: np.ndarray, scheme: Scheme) -> np.ndarray:
        """How far rounding can move a weight, in groups with these extremes."""

    @abstractmethod
    def config(
        self, architecture: Architecture, checkpoint: Checkpoint, weights: Sequence[Weight], schemes: Schemes
    ) -> dict[str, Any]:
        """The config.json of the artifact that holds `weights`."""

    @abstractmethod
    def declared(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Scheme | None]:
        """How a loader would read each module that the config or the tensors say is packed.

        It is None where the two disagree.
        """


def cleaned_config(config: Mapping[str, Any], weights: Sequence[Weight]) -> dict[str, Any]:
    """Without what was true of the source alone."""
    dtype = next(weight.dtype for weight in weights if weight.module)
    cleaned = {key: value for key, value in without_code(config).items() if key not in _SOURCE_ONLY_KEYS}
    cleaned |= {key: CONFIG_NAMES[dtype] for key in ("dtype", "torch_dtype") if key in cleaned}
    nested = [key for key, value in cleaned.items() if key.endswith("_config") and isinstance(value, Mapping)]
    return with_fitted_lists(cleaned) | {key: cleaned_config(cleaned[key], weights) for key in nested}
