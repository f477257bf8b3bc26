"""The interface of a weight file format (safetensors or GGUF), and the shards into which it lays out a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hubquant.model.tensors import Tensor
from hubquant.model.weights import Piece, Weight
from hubquant.quants.codec import Codec
from hubquant.quants.scheme import Scheme
from hubquant.records.chat import ChatRecord


@dataclass(frozen=True)
class PlacedWeight:
    """A weight with its codec and the output tensors that store it. A weight that stays in floats has no codec.

    Some codecs scale by a peak, the largest magnitude in a matrix. `peak_of` lists that matrix's source rows.
    """

    weight: Weight
    codec: Codec | None
    tensors: tuple[Tensor, ...]
    peak_of: tuple[Piece, ...] = ()

    @property
    def scheme(self) -> Scheme | None:
        return self.codec.scheme if self.codec else None

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def repacked(self) -> bool:
        """Whether the output keeps the source's quantized codes, so that nothing is rounded again."""
        return bool(
            self.codec and self.weight.source_quantization and self.codec.holds(self.weight.source_quantization)
        )


@dataclass(frozen=True)
class Shard:
    """The layout of one output file. `gaps` lists the offset and length of each run of padding between tensors."""

    file: str
    header: bytes
    contents: tuple[PlacedWeight, ...]
    gaps: tuple[tuple[int, int], ...] = ()

    @cached_property
    def nbytes(self) -> int:
        return len(self.header) + sum(placed.nbytes for placed in self.contents) + sum(size for _, size in self.gaps)


class Container(ABC):
    """A weight file format. It assigns tensors to files and offsets, and reads its own headers back."""

    holds_config = False  # Whether the headers hold the config and the tokenizer, which then need no separate files.
    notes: tuple[str, ...] = ()  # Notes for the user on source settings that the headers cannot express.
    record_chat: Callable[[], ChatRecord] | None = None  # Describes the chat template, if the headers hold one.

    @property
    def shared_bytes(self) -> int:
        """An upper bound on the header bytes that belong to no weight."""
        return 0

    @abstractmethod
    def lay_out(self, contents: Sequence[PlacedWeight], limit: int) -> tuple[Shard, ...]:
        """Split the weights into shards of at most `limit` bytes, and give every tensor its file and offset."""

    @abstractmethod
    def header_bound(self, weight: Weight) -> int:
        """Return an upper bound on the bytes that a weight adds to the headers, in any scheme."""

    def index_files(self, shards: Sequence[Shard]) -> dict[str, bytes]:
        """Return the index files, by name, that tell a loader which shard holds each tensor."""
        return {}

    @abstractmethod
    def read_header(self, file: str, size: int, read: Callable[[int, int], bytes]) -> list[Tensor]:
        """Return the tensors in a file of `size` bytes. `read(offset, length)` returns bytes of the file."""

    def renewed_header(self, file: str, size: int, header: bytes) -> bytes:
        """Return the header of a model's first file with this container's config, and with the same tensors.

        `header` is all that comes before the first tensor in that file of `size` bytes.
        """
        return header

    def metadata_faults(self, file: str, header: bytes) -> list[str]:
        """Describe what is wrong with a header that `read_header` accepts, apart from its list of tensors."""
        return []

    def index_faults(self, read: Callable[[str], bytes], tensors: Mapping[str, Tensor]) -> list[str]:
        """Describe each disagreement between the index files and the tensors. `read(name)` returns a file."""
        return []
