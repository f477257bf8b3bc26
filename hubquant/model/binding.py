"""Bindings, which say how one format names, transforms and configures one family of models."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from hubquant.errors import TableMismatchError
from hubquant.model.architecture import Architecture
from hubquant.model.configs import bidirectional_setting
from hubquant.model.entries import Checkpoint, Kept, Part, Role
from hubquant.model.projector import Projector
from hubquant.model.weights import Arrangement, Weight

_IN_LAYER = re.compile(r"\.layers\.(\d+)\.(.+)")
_BLOCK = re.compile(r"blk\.\d+\.")
_SUFFIX = re.compile(r"\.(weight|bias)$")


class Difference(str):
    """A note that the format's runtimes compute something other than what the source computes.

    A conversion with such a note is refused unless `--accept-differences` is given. The note should name the runtime
    and the setting. If the runtime has the same fault with the family's official release, use a plain string, which
    only warns.
    """


@dataclass(frozen=True)
class OllamaSupport:
    """What Ollama makes of a GGUF file. The card gives a command for Ollama only if `obstacle` is empty.

    `keys` are added to the family's keys, for Ollama's own engine. `obstacle` and `caveat` are clauses about Ollama
    0.24. `needs_later_version` says that Ollama 0.30, which runs llama.cpp's server, no longer has the obstacle.
    """

    keys: Mapping[str, Any] = field(default_factory=dict)
    obstacle: str = "this architecture was never run in it"
    needs_later_version: bool = False
    caveat: str = ""


@dataclass(frozen=True)
class Binding:
    """One family in one format: the format's names for the tensors, and the runtimes that load them.

    The base class changes nothing. `runtimes` maps each runtime that knows the family to globs for the modules that the
    runtime needs in float. `more_fused` extends the architecture's `fused`.
    """

    architecture: Architecture
    format: str
    runtimes: Mapping[str, tuple[str, ...]]
    more_fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    # What messages call a float source in this layout, such as "an MLX folder". Empty if the layout cannot be read.
    source_layout = ""
    parts = tuple(Part)  # The parts that the format can store. The others are dropped.

    @property
    def companion_parts(self) -> tuple[Part, ...]:
        """The parts that are not in `parts`, and that each get a companion: a file that all presets share."""
        return ()

    @property
    def evidence(self) -> str:
        """What a derived family was derived from, and what was checked. Empty for a family that has a plugin."""
        return ""

    @property
    def fused(self) -> Mapping[str, tuple[str, ...]]:
        """The matrices that servers fuse, each with the sibling projections that it is made of."""
        return {**self.architecture.fused, **self.more_fused}

    def name(self, checkpoint: Checkpoint, name: str) -> str:
        """Return the format's name for an entry, or for one of its experts."""
        return name

    def header_key(self, name: str) -> str | None:
        """Return the key under which a GGUF header holds this entry, which is a vector of integers, or else None."""
        return None

    def transform(self, entry: Kept) -> tuple[float, tuple[int, ...]]:
        """Return the value that the format adds to a float tensor, and its order of axes (empty if unchanged)."""
        return 0.0, ()

    def config(self, checkpoint: Checkpoint, part: Part = Part.TEXT) -> dict[str, Any]:
        """Return the config of the artifact that begins with `part`, without quantization settings."""
        return dict(checkpoint.config)

    def notes(self, checkpoint: Checkpoint) -> Iterable[str]:
        """Return warnings about what the runtimes compute differently. A `Difference` stops the conversion."""
        return ()

    def named(self, weights: Sequence[Weight], whole: Checkpoint, kept: Checkpoint) -> list[Weight]:
        """Give the weights the format's names. `whole` is the source, and `kept` lacks the dropped tensors."""
        rename = partial(self.name, kept)  # A model without its vision tower may have other names.
        return [
            replace(weight, name=rename(weight.id), expert_name=weight.expert_name and rename(weight.expert_name))
            for weight in weights
        ]


class MlxBinding(Binding):
    """The binding for MLX, which takes its names and configs from the architecture's `mlx_*` members."""

    source_layout = "an MLX folder"

    def name(self, checkpoint: Checkpoint, name: str) -> str:
        return self.architecture.mlx_name(checkpoint, name)

    def transform(self, entry: Kept) -> tuple[float, tuple[int, ...]]:
        return entry.mlx_shift, entry.mlx_axes

    def config(self, checkpoint: Checkpoint, part: Part = Part.TEXT) -> dict[str, Any]:
        if part is Part.MTP:
            return self.architecture.mlx_drafter_config(checkpoint)
        return self.architecture.mlx_config(checkpoint)

    def notes(self, checkpoint: Checkpoint) -> Iterable[str]:
        if setting := bidirectional_setting(checkpoint.config):
            yield Difference(f"config.json sets {setting}, and MLX attends only to earlier tokens.")
        yield from self.architecture.mlx_notes(checkpoint)

    @property
    def head_copy(self) -> str:
        """The name under which mlx-vlm needs a second copy of a tied embedding. Empty if it needs none."""
        return self.architecture.mlx_vlm_head

    def named(self, weights: Sequence[Weight], whole: Checkpoint, kept: Checkpoint) -> list[Weight]:
        named = [replace(weight, name=self.name(whole, weight.id)) for weight in weights]
        roles = {weight.module.role: weight for weight in named if weight.module}
        if self.head_copy and Role.HEAD not in roles and any(weight.part is Part.VISION for weight in weights):
            named.append(replace(roles[Role.EMBEDDING], name=self.head_copy))
        return named


class TransformersBinding(Binding):
    """The binding for transformers, which takes its names and config from the architecture's `torch_*` members."""

    def name(self, checkpoint: Checkpoint, name: str) -> str:
        return self.architecture.torch_name(checkpoint, name)

    def config(self, checkpoint: Checkpoint, part: Part = Part.TEXT) -> dict[str, Any]:
        return self.architecture.torch_config(checkpoint)


@dataclass(frozen=True)
class GgufBinding(Binding):
    """The binding for GGUF, which holds llama.cpp's names for a family and its tensors.

    `config` returns the family's GGUF keys without their prefix. `layer_names` maps what follows `layers.N.` in an
    entry's name to llama.cpp's name. `outer_names` does so for the last word of every other entry's name. A name
    without `.weight` covers both the weight and its bias.
    """

    format: str = "gguf"
    runtimes: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: {"llama.cpp": ()})

    parts = (Part.TEXT,)
    layer_names: ClassVar[Mapping[str, str]] = {}
    outer_names: ClassVar[Mapping[str, str]] = {}
    # The drafter's entries that no ordinary layer has, by the end of their names. If empty, the drafter is left out.
    drafter_names: ClassVar[Mapping[str, str]] = {}
    drafter_build: ClassVar[str] = ""  # The first build of llama.cpp that runs the drafter, if it is known.
    needs_recent_build: ClassVar[bool] = False  # Whether the family is newer than the llama.cpp of hubquant's tests.
    # The prompt of the family's rerankers, with {query} and {document}. Empty if llama.cpp cannot rank with the family.
    rerank_prompt: ClassVar[str] = ""
    visible_tokens: ClassVar[tuple[str, ...]] = ()  # Special tokens that llama.cpp must print, to parse its answers.
    has_stripping_tokens: ClassVar[bool] = False  # Whether the family's tokenizers mark tokens as lstrip or rstrip.
    needs_merges: ClassVar[bool] = False  # Whether a SentencePiece tokenizer's merges are written beside its scores.

    def family(self, checkpoint: Checkpoint) -> str:
        """Return llama.cpp's name for the architecture."""
        raise NotImplementedError

    def in_ollama(self, checkpoint: Checkpoint, pre_tokenizer: str) -> OllamaSupport:
        """Return what Ollama makes of the file. `pre_tokenizer` is empty if the tokenizer joins no characters."""
        return OllamaSupport()

    def constants(self, checkpoint: Checkpoint) -> Mapping[str, Sequence[float]]:
        """Return the RoPE tensors that are computed from the config. Their names begin with `rope_`."""
        return {}

    def arrangements(self, checkpoint: Checkpoint) -> Mapping[str, Arrangement]:
        """Return the arrangement of each tensor that GGUF stores differently from the source.

        A key is what follows `blk.N.` in llama.cpp's name. A key without `.weight` covers the weight and its bias.
        """
        return {}

    def projector(self, checkpoint: Checkpoint, processor: Mapping[str, Any]) -> Projector | None:
        """Describe the vision tower for the `mmproj` file. `processor` has the settings of the image processor.

        The tower is left out if this returns None, or raises an `InputError` that says what llama.cpp cannot run.
        """
        return None

    @property
    def companion_parts(self) -> tuple[Part, ...]:
        has_projector = type(self).projector is not GgufBinding.projector
        is_described = {Part.VISION: has_projector, Part.MTP: bool(self.drafter_names)}
        return tuple(part for part in is_described if is_described[part])

    def name(self, checkpoint: Checkpoint, name: str) -> str:
        stem = _SUFFIX.sub("", name)
        if match := _IN_LAYER.search(stem):
            block, table, key = f"blk.{match[1]}.", "layer_names", match[2]
        else:
            block, table, key = "", "outer_names", stem.rpartition(".")[2]
        if not (gguf_name := getattr(self, table).get(key)):
            raise TableMismatchError(
                f"llama.cpp has no place for {name} in this family. Use another --format.",
                f'{type(self).__name__} has no name for {name}. Add "{key}" to its `{table}`.',
            )
        return f"{block}{gguf_name}{name.removeprefix(stem)}"

    def _name_in_drafter(self, checkpoint: Checkpoint, name: str) -> str:
        """Return llama.cpp's name for an entry of the drafter, which is the block after the model's last."""
        stem, block = _SUFFIX.sub("", name), f"blk.{self.config(checkpoint, Part.TEXT)['block_count']}."
        for ending, gguf_name in self.drafter_names.items():
            if f".{stem}".endswith(f".{ending}"):
                return block + gguf_name + name.removeprefix(stem)
        return _BLOCK.sub(block, self.name(checkpoint, name))

    def named(self, weights: Sequence[Weight], whole: Checkpoint, kept: Checkpoint) -> list[Weight]:
        arrangements, named = self.arrangements(kept), []
        for weight in weights:
            name = (self._name_in_drafter if weight.part is Part.MTP else self.name)(kept, weight.id)
            name_in_block = _BLOCK.sub("", name)
            arrangement = arrangements.get(name_in_block) or arrangements.get(_SUFFIX.sub("", name_in_block))
            if arrangement and len(weight.shape) == 1:  # A vector is one row.
                arrangement = replace(arrangement, rows=(), columns=arrangement.rows)
            # llama.cpp's operations on vectors, routers and convolutions take only float32.
            dtype = weight.dtype if weight.module and weight.role not in (Role.ROUTER, Role.GATE) else "F32"
            named.append(replace(weight, name=name, dtype=dtype, arrangement=arrangement))
        return named
