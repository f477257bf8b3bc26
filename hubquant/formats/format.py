"""`Format`, the interface of an output format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hubquant.calibration.method import Method
from hubquant.checkpoints.container import Container, PlacedWeight, Shard
from hubquant.checkpoints.source import Source
from hubquant.formats import arranging
from hubquant.formats.arranging import RowReader, Write
from hubquant.formats.recipes.dialect import Dialect
from hubquant.formats.runtimes import Runtime
from hubquant.model.binding import Binding
from hubquant.model.entries import Module, Part
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import SourceQuantization, Tensor
from hubquant.model.weights import Weight
from hubquant.quants.codec import Codec
from hubquant.quants.scheme import GROUP_SIZES, RequestedSchemes, Scheme, Schemes, fitting_group
from hubquant.records.files import is_read_by_runtimes
from hubquant.records.manifest import CardChoices
from hubquant.records.results import Origin
from hubquant_cards import FormatWording
from hubquant_kernels import Packed

Assembler = Callable[[PlacedWeight, int, Packed], list[Write]]  # Takes a module, a first row, and packed rows.


class SchemeChange(NamedTuple):
    """Why a module does not get the scheme that was asked for, and how many more bits each weight then takes."""

    reason: str
    about_groups: bool = False  # True if the change is about the group size, which --measure chooses anew.
    added_bits: float = 0.0


class OutputNaming(NamedTuple):
    """The parts of an output's name: the model, the preset's label, and the preset if it is one of the format's.

    A format whose header names the licence and the base model takes them from `source` and `card`.
    """

    model: str
    label: str
    preset: str = ""
    source: Origin | None = None
    card: CardChoices = CardChoices()


class Additions(NamedTuple):
    """Weights that a format stores beyond the architecture's, such as a reranker's scoring head, and notes on them."""

    weights: tuple[Weight, ...] = ()
    notes: tuple[str, ...] = ()


class Companion(NamedTuple):
    """A weight file that holds a part of the model, such as its vision tower, for all presets of a folder or repo.

    Its name and bytes must not depend on the preset. `dropped` are the tensors of that part which the file lacks.
    """

    shard: Shard
    notes: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


class Format(ABC):
    """An output format: the schemes that it can hold, its tensors and config, and the runtimes that load it."""

    name: str
    container: Container
    supported_bits: tuple[int, ...]  # The numbers of bits that the format's integer grid can have.
    group_size: int  # The default group size.
    runtimes: tuple[Runtime, ...]  # The main loader comes first.
    wording: FormatWording
    # The presets that are not integer grids. None keeps the source's values.
    presets: Mapping[str, Scheme | None] = {}
    dialects: tuple[Dialect, ...] = ()  # The kinds of recipe that belong to this format.
    settings_file: str | None = None  # A file that gets a copy of the config's `quantization_config`.
    default_preset = "4bit"
    shard_size = 5 << 30
    group_sizes: tuple[int, ...] = GROUP_SIZES  # The values that --group-size may have.
    types: Mapping[str, Scheme] = {}  # The schemes that --set can name.
    # The types that are smaller than the least of `supported_bits`, by their bits per weight.
    small_types: Mapping[float, Scheme] = {}
    preset_dtypes: Mapping[str, str] = {}  # The dtype of each preset that leaves all weights float.
    ships_imatrix = False  # Whether a calibrated output includes llama.cpp's importance matrix.
    shared_name = ""  # If all sizes share one folder and repo, this is its name, such as "{model}-GGUF".

    # Choosing schemes.

    @property
    def least_bpw(self) -> float:
        """The smallest bpw that a preset may have, to one decimal."""
        return math.ceil(10 * min(self.small_types, default=self.supported_bits[0])) / 10

    def runtimes_for(self, binding: Binding, folder: str = "") -> list[Runtime]:
        """Return the runtimes that load this family's output, or the artifact in its subfolder `folder`."""
        return [runtime for runtime in self.runtimes if runtime.name in binding.runtimes]

    def must_stay_float(self, binding: Binding, weight: Weight) -> str | None:
        """Return why this format cannot hold the module packed, or None if it can."""
        return self.runtimes_for(binding)[0].must_stay_float(binding, weight)

    def default_group(self, inventory: Inventory, packable: Sequence[Weight], bits: float | None) -> int:
        """Return the group size for these modules if the user names none. `bits` is the preset's mean, if any."""
        return self.group_size

    def fused_groups(self, inventory: Inventory, packable: Sequence[Weight]) -> dict[Module, list[Weight]]:
        """Return the groups of modules that must share a scheme. Each key is the group as one module, for bit rules."""
        return {weight.module: [weight] for weight in packable if weight.module}

    def mix(self, preset: str, inventory: Inventory, packable: Sequence[Weight]) -> RequestedSchemes | None:
        """Return each module's scheme if the preset is a mix of schemes, and otherwise None."""
        return None

    def nearest(self, weight: Weight, asked: Scheme) -> tuple[Scheme | None, SchemeChange | None]:
        """Return the nearest scheme to `asked` that the module can have, and the reason if it differs."""
        group_size = fitting_group(weight.columns, asked.group_size if asked.group_size > 0 else self.group_size)
        if group_size is None:
            return None, SchemeChange(f"No group size divides {weight.columns} columns, so these modules stay float")
        if asked in self.presets.values():
            return asked, None
        if asked.mode or asked.bits not in self.supported_bits:
            bits = min(bits for bits in self.supported_bits if bits >= asked.bits)
            change = f"The {self.name} format has no {asked.mode or f'{asked.bits}-bit'} codes"
            return Scheme(bits, group_size), SchemeChange(f"{change}, so these modules get {bits} bits")
        if group_size != asked.group_size:
            change = f"Groups of {asked.group_size} do not divide {weight.columns} columns"
            return Scheme(asked.bits, group_size), SchemeChange(
                f"{change}, so these modules get groups of {group_size}", about_groups=True
            )
        return asked, None

    def candidates(self, weight: Weight) -> list[Scheme]:
        """Return the schemes among which --measure chooses for this module."""
        group_sizes = [size for size in GROUP_SIZES if weight.columns % size == 0]
        return [Scheme(bits, size) for bits in self.supported_bits for size in group_sizes]

    def lossless_scheme(self, weight: Weight) -> Scheme | None:
        """Return the scheme that keeps a quantized source's codes, if any. A preset uses it unless it is larger."""
        quantization = weight.source_quantization
        if not (quantization and quantization.integer_scales and (group_size := fitting_group(quantization.tile[1]))):
            return None
        scheme = Scheme(quantization.bits, group_size)
        return scheme if self.codec(scheme, weight.dtype, quantization).holds(quantization) else None

    def substitutes(self, inventory: Inventory, schemes: Schemes) -> Iterator[tuple[Weight, Scheme, str]]:
        """Yield each module whose scheme the loaders cannot take, with the scheme that it gets and the reason."""
        return iter(())

    def obstacles(self, runtime: Runtime, binding: Binding, weights: Sequence[Weight], schemes: Schemes) -> list[str]:
        """Return each reason why the runtime cannot load these weights in these schemes.

        A reason is a `Difference` if it would not stop the runtime, which would then compute wrong results.
        """
        return list(runtime.obstacles(binding, weights, schemes))

    def notes(self, inventory: Inventory, schemes: Schemes) -> list[str]:
        """Return what users of this output should know about the format's loaders."""
        return list(inventory.binding.notes(inventory.checkpoint))

    # Laying out and writing.

    def additions(self, inventory: Inventory, source: Source) -> Additions:
        """Return what the format adds to the inventory of this source."""
        return Additions()

    def container_for(self, inventory: Inventory, naming: OutputNaming) -> Container:
        """Return the container for this model, with the metadata that its files hold beside the weights."""
        return self.container

    def companion(self, inventory: Inventory, part: Part, naming: OutputNaming) -> Companion:
        """Lay out one of the inventory's `companions`. A `CannotRunError` leaves it out, and becomes a note."""
        raise NotImplementedError

    def folder(self, part: Part) -> str:
        """Return the subfolder of the output that holds a part of the model. It is empty for the main artifact."""
        return ""

    def copies(self, side_file: str) -> bool:
        """Return whether the output gets a copy of this file of the source."""
        return not (self.container.holds_config and is_read_by_runtimes(side_file))

    def split(self, weight: Weight) -> Sequence[Weight]:
        """Split a weight into the modules that the format stores, which all have one shape."""
        return (weight,)

    def place(self, weight: Weight, scheme: Scheme | None) -> PlacedWeight:
        """Return the codec and the tensors of one of the modules that `split` gives."""
        if not scheme:
            name = f"{weight.name}.weight" if weight.module else weight.name
            return PlacedWeight(weight, None, (Tensor(name, weight.dtype, weight.shape),))
        codec = self.codec(scheme, weight.dtype, weight.source_quantization)
        return PlacedWeight(weight, codec, self.tensors(weight, codec))

    @abstractmethod
    def codec(self, scheme: Scheme, dtype: str, quantization: SourceQuantization | None = None) -> Codec:
        """Return the codec of a scheme that `nearest` accepts, for a weight of this dtype and source quantization."""

    @abstractmethod
    def tensors(self, weight: Weight, codec: Codec) -> tuple[Tensor, ...]:
        """Return the tensors that hold a packed module."""

    @abstractmethod
    def assembler(self) -> Assembler:
        """Return a thread-safe function that turns blocks of packed rows into writes, for one shard."""

    def float_writes(self, placed: PlacedWeight, start: int, rows: np.ndarray) -> list[Write]:
        """Return the writes that store a float module's rows from `start` on."""
        return arranging.row_writes(placed, start, arranging.in_file_order(placed.weight, rows))

    def read_floats(self, read: RowReader, placed: PlacedWeight, rows: Sequence[int]) -> np.ndarray:
        """Read rows of a float module back, as they were given to `float_writes`."""
        return arranging.in_source_order(placed.weight, arranging.read_stored(read, placed, rows))

    def buffered_bytes(self, placed: PlacedWeight) -> int:
        """Return how many bytes of a module the assembler holds before it can write them."""
        return 0

    @abstractmethod
    def read_rows(self, read: RowReader, placed: PlacedWeight, rows: Sequence[int]) -> Packed:
        """Read rows of a packed module back, as they were given to the assembler. The codec decodes them."""

    # Writing and checking config.json. A format whose container holds the config needs none of these.

    def config(self, inventory: Inventory, weights: Sequence[Weight], schemes: Schemes) -> dict[str, Any]:
        """Return the config of the artifact that holds `weights`."""
        return {}

    def with_method(self, config: Mapping[str, Any], method: Method) -> Mapping[str, Any]:
        """Add the method that chose the codes to the config, if the format records it."""
        return config

    def declared(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Scheme | None]:
        """Return the scheme that a loader would assume for each module that the config or the tensors show packed.

        The scheme is None where the config and the tensors disagree.
        """
        raise NotImplementedError

    @property
    def offer(self) -> str:
        """A sentence for error messages that lists the supported bits."""
        return f"The {self.name} format has the bit widths {', '.join(map(str, self.supported_bits))}."
