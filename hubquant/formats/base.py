"""What the host asks of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hubquant.codecs.base import Codec
from hubquant.codecs.scheme import Scheme, Schemes, fitting_group
from hubquant.containers.base import Container, PlacedWeight
from hubquant.formats.runtimes import Runtime
from hubquant.methods.base import Method
from hubquant.model.binding import Binding
from hubquant.model.entries import Module, Part
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import Storage, Tensor
from hubquant.model.weights import Weight
from hubquant.recipes.dialect import Dialect
from hubquant_cards import FormatWording
from hubquant_kernels import Packed

Write = tuple[Tensor, int, np.ndarray]  # A tensor, the first row that is written, and the rows.
Assembler = Callable[[PlacedWeight, int, Packed], list[Write]]
RowReader = Callable[[Tensor, Sequence[int]], np.ndarray]


class Format(ABC):
    name: str
    container: Container
    widths: tuple[int, ...]  # Of its integer grid.
    group_size: int
    runtimes: tuple[Runtime, ...]  # The main loader comes first.
    wording: FormatWording
    presets: Mapping[str, Scheme | None] = {}  # Its other schemes, by name. None keeps the source's own values.
    dialects: tuple[Dialect, ...] = ()
    settings_file: str | None = None  # Gets a copy of the config's `quantization_config`.

    # Choosing schemes.

    def runtimes_for(self, binding: Binding, folder: str = "") -> list[Runtime]:
        return [runtime for runtime in self.runtimes if runtime.name in binding.runtimes]

    def must_stay_float(self, binding: Binding, weight: Weight) -> str | None:
        """Why this format cannot hold the module packed, if it cannot."""
        return self.runtimes_for(binding)[0].must_stay_float(binding, weight)

    def default_group(self, packable: Sequence[Weight]) -> int:
        return self.group_size

    def units(self, inventory: Inventory, packable: Sequence[Weight]) -> dict[Module, list[Weight]]:
        """The sets of modules to which a preset gives one scheme each. A bit rule sees each set as one module."""
        return {weight.module: [weight] for weight in packable if weight.module}

    def free_scheme(self, weight: Weight) -> Scheme | None:
        """The scheme that keeps the source's codes, if a preset should take it where it costs no more bits."""
        storage = weight.storage
        if not storage or not storage.integer_scales or not (group := fitting_group(storage.tile[1])):
            return None
        scheme = Scheme(storage.bits, group)
        return scheme if self.codec(scheme, weight.dtype, storage).holds(storage) else None

    def substitutes(self, inventory: Inventory, schemes: Schemes) -> Iterator[tuple[Weight, Scheme, str]]:
        """Each module whose scheme the loaders cannot take, with the one that it gets and the reason."""
        return iter(())

    def obstacles(self, runtime: Runtime, binding: Binding, weights: Sequence[Weight], schemes: Schemes) -> list[str]:
        """Each reason why the runtime cannot load these weights in these schemes."""
        return list(runtime.obstacles(binding, weights, schemes))

    def rounds_activations(self, scheme: Scheme) -> bool:
        """Whether runtimes also round the inputs of a module in this scheme, which evaluation does not."""
        return False

    def notes(self, inventory: Inventory, schemes: Schemes) -> list[str]:
        """What users of this model should know of the format's loaders."""
        return list(inventory.binding.notes(inventory.checkpoint))

    # Laying out and writing.

    def folder(self, part: Part) -> str:
        """The artifact that holds a part."""
        return ""

    def split(self, weight: Weight) -> Sequence[Weight]:
        """The weight as the format's modules, which are all of one shape."""
        return (weight,)

    def place(self, weight: Weight, scheme: Scheme | None) -> PlacedWeight:
        """One of the modules that `split` gives, with its tensors."""
        if not scheme:
            name = f"{weight.name}.weight" if weight.module else weight.name
            return PlacedWeight(weight, None, (Tensor(name, weight.dtype, weight.shape),))
        codec = self.codec(scheme, weight.dtype, weight.storage)
        return PlacedWeight(weight, codec, self.tensors(weight, codec))

    @abstractmethod
    def codec(self, scheme: Scheme, dtype: str, storage: Storage | None = None) -> Codec:
        """The codec of one of its `presets`, or of a scheme without a mode, for a weight of this dtype and storage."""

    @abstractmethod
    def tensors(self, weight: Weight, codec: Codec) -> tuple[Tensor, ...]:
        """The tensors that hold a packed module."""

    @abstractmethod
    def assembler(self) -> Assembler:
        """Returns a thread-safe function that turns blocks of packed rows into writes, for one shard."""

    def buffered_bytes(self, placed: PlacedWeight) -> int:
        """What the assembler holds of a module until it can be written."""
        return 0

    @abstractmethod
    def read_rows(self, read: RowReader, placed: PlacedWeight, rows: Sequence[int]) -> Packed:
        """Reads rows of a packed module back, as they were given to the assembler."""

    # The config.

    @abstractmethod
    def config(self, inventory: Inventory, weights: Sequence[Weight], schemes: Schemes) -> dict[str, Any]:
        """The config.json of the artifact that holds `weights`."""

    def with_method(self, config: Mapping[str, Any], method: Method) -> Mapping[str, Any]:
        """The config with the method that chose the codes, if the format records that."""
        return config

    @abstractmethod
    def declared(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Scheme | None]:
        """How a loader would read each module that the config or the tensors say is packed. None if they disagree."""

    @property
    def offer(self) -> str:
        return f"The {self.name} format has widths of {', '.join(map(str, self.widths))} bits."
