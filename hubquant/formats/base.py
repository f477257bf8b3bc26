"""What the host asks of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hubquant.values.architecture import Architecture
from hubquant.values.entries import Checkpoint, Part
from hubquant.values.plan import Job, Scheme, Tensor, Weight
from hubquant_kernels import Backend

RowReader = Callable[[Tensor, int, int], np.ndarray]


class Format(ABC):
    name: str
    widths: tuple[int, ...]
    group_size: int
    microscaling: bool  # Whether it can hold MXFP4 and MXFP8.
    header_metadata: Mapping[str, str]

    @abstractmethod
    def folder(self, part: Part) -> str:
        """The artifact that holds a part."""

    @abstractmethod
    def tensors(self, weight: Weight, scheme: Scheme) -> tuple[Tensor, ...]:
        """The tensors that hold a packed module."""

    @abstractmethod
    def pack(self, backend: Backend, rows: np.ndarray, job: Job) -> tuple[np.ndarray, ...]:
        """What a block of a module's rows adds to each of its tensors."""

    @abstractmethod
    def unpack(self, read: RowReader, job: Job, start: int, stop: int) -> np.ndarray:
        """The values that a loader gets for these rows of a packed module."""

    @abstractmethod
    def config(self, architecture: Architecture, checkpoint: Checkpoint, jobs: Sequence[Job]) -> dict[str, Any]:
        """The config.json of the artifact that holds `jobs`."""

    @abstractmethod
    def notes(self, architecture: Architecture, checkpoint: Checkpoint) -> list[str]:
        """What users of this model should know of the format's loaders."""

    @abstractmethod
    def runtimes(self, architecture: Architecture, jobs: Sequence[Job]) -> tuple[str, ...]:
        """What can load the artifact that holds `jobs`, with the best choice first."""

    @abstractmethod
    def declared(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Scheme | None]:
        """How a loader would read each module that the config or the tensors say is packed.

        It is None where the two disagree.
        """

    def job(self, weight: Weight, scheme: Scheme | None) -> Job:
        if scheme:
            return Job(weight, scheme, self.tensors(weight, scheme))
        name = f"{weight.name}.weight" if weight.module else weight.name
        return Job(weight, None, (Tensor(name, weight.dtype, weight.shape),))
