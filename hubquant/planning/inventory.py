"""Holds a source's headers against its architecture's table, so that every tensor gets exactly one fate."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import prod
from operator import index
from typing import TypeVar

from hubquant.errors import ConfigError, InputError
from hubquant.planning.diagnosis import nearest_name, real_cause
from hubquant.sources.names import aligned, is_wrapped, unwrapped
from hubquant.sources.source import Source
from hubquant.values.architecture import Architecture
from hubquant.values.dtypes import FLOATS
from hubquant.values.entries import Checkpoint, Dropped, Entry, Kept, Linear, Module, Part, Role, Shape, Stored
from hubquant.values.plan import Piece, Scaled, Scheme, SourceTensor, Stride, Weight
from hubquant.values.refusals import untied
from hubquant.values.text import matches, quoted_glob, some

T = TypeVar("T")
_PARTS = tuple(part.value for part in Part)
_BY_DROP = "left out by --drop"
_NEVER_USED = (
    *(
        Dropped(f"*.{name}_scale", "scales for FP8 activations, which the output does not use")
        for name in ("input", "activation", "k", "v")
    ),
    Dropped("*._extra_state", "the training state of Transformer Engine"),
)
# What a dropped part also takes with it, beside the tensors that its table lists.
_GLOBS_OF_PARTS = {Part.VISION: ("*vision*", "*visual.*", "*multi_modal_projector.*"), Part.MTP: ("mtp.*", "*.mtp.*")}
_DECODABLE = (*FLOATS, "FP8", "FP4")
_MOST_ENTRIES, _MOST_MATRICES = 50_000, 1_000_000  # Over ten times what the largest models have.


@dataclass(frozen=True)
class Inventory:
    """`checkpoint` lacks the dropped tensors. `dropped` and `copies` are as in `Plan`."""

    architecture: Architecture
    checkpoint: Checkpoint
    tensors: Mapping[str, SourceTensor]
    weights: tuple[Weight, ...]
    dropped: Mapping[str, tuple[str, ...]]
    copies: Mapping[str, str]
    from_mlx: bool


def with_expected_names(architecture: Architecture, source: Source, format: str, drop: Sequence[str]) -> Source:
    """The source, with the prefixes that wrappers and savers have added to its names, or left off, put right."""

    def renamed(rename: Callable[[str], str]) -> Source:
        """What --drop names as it is stored keeps that name, unless the glob matches the new name too."""
        return source.renamed(lambda name: name if _is_only_match(name, rename(name), drop) else rename(name))

    if is_wrapped(source.tensors):
        source = renamed(unwrapped)
    checkpoint = _checkpoint(source, format)
    first = from_config(lambda: next(iter(architecture.text(checkpoint)), None))
    if not isinstance(first, Linear) or first.role is not Role.EMBEDDING or first.stored:
        return source
    is_tied = any(config.get("tie_word_embeddings") for config in (checkpoint.config, checkpoint.text_config))
    in_mlx = from_config(lambda: f"{architecture.mlx_name(checkpoint, first.name)}.weight") in checkpoint.tensors
    rename = None if in_mlx else aligned(checkpoint.tensors, f"{first.name}.weight", is_tied)
    if not rename:
        return source
    # Servers choose their code by this key, and a base model's class has no head.
    if isinstance(classes := source.config.get("architectures"), list):
        classes = [re.sub("Model$", "ForCausalLM", str(name)) for name in classes]
        source = replace(source, config={**source.config, "architectures": classes})
    return renamed(rename)


def _is_only_match(name: str, other: str, globs: Sequence[str]) -> bool:
    return any(matches(name, glob) and not matches(other, glob) for glob in globs)


def take_inventory(architecture: Architecture, source: Source, format: str, drop: Sequence[str]) -> Inventory:
    """What is dropped need not be sound: its shards may be missing, and its config or its tensors broken."""
    checkpoint, tensors = _checkpoint(source, format), source.tensors
    left_out = [part for part in Part if part in drop or (part is Part.VISION and Part.TEXT in drop)]
    entries = {part: _table(architecture, checkpoint, part, part in left_out) for part in Part}
    finder = _Finder(architecture, checkpoint, tensors, [entry for table in entries.values() for entry in table])
    if finder.from_mlx and format != "mlx":
        raise InputError(f"The source is an MLX folder. For --format {format}, convert the release that it came from.")
    unwanted = _matching(drop, checkpoint.tensors)

    wanted: list[tuple[Linear | Kept, Part]] = []
    claimed: set[str] = set()  # The tensors that a wanted entry may be read from.
    fates: dict[str, str] = {}  # Why each dropped tensor is dropped.
    for part, table in entries.items():
        listed = [entry for entry in table if not isinstance(entry, Dropped)]
        present = {name for entry in listed for name in finder.names(entry) if name in checkpoint.tensors}
        if part in left_out or (present and present <= unwanted):
            fates |= dict.fromkeys(present, _BY_DROP)
        elif needed := sorted(present & unwanted):
            raise InputError(f"--drop matches {some(needed)}, which the model cannot load without. Narrow the pattern.")
        elif present or part is Part.TEXT:
            wanted += [(entry, part) for entry in listed]
            claimed |= present
    rules = [*(entry for table in entries.values() for entry in table if isinstance(entry, Dropped)), *_NEVER_USED]
    rules = [*rules, *(Dropped(glob, _BY_DROP) for part in left_out for glob in _GLOBS_OF_PARTS.get(part, ()))]
    stray = checkpoint.tensors - claimed - fates.keys() - unwanted
    stray -= {name for rule in rules for name in fnmatch.filter(stray, rule.pattern)}
    needed_names = claimed if Part.TEXT in drop else claimed | stray
    if fault := next((why for name, why in source.unreadable.items() if name in needed_names), None):
        raise fault

    def refusal(error: InputError) -> InputError:
        return real_cause(source.config, tensors, stray, finder.modules()) or error

    try:
        weights = [finder.find(entry, part) for entry, part in wanted]
    except _Missing as missing:
        raise refusal(_missing(missing.args, stray or tensors.keys())) from None
    except InputError as error:
        raise refusal(error) from None
    if all(weight.part is Part.VISION for weight in weights):
        raise InputError("--drop leaves nothing to convert: the source has no drafter that can be converted alone.")

    rest = checkpoint.tensors - {piece.tensor for weight in weights for piece in weight.pieces} - fates.keys()
    fates |= dict.fromkeys(rest & unwanted, _BY_DROP)
    originals = {weight.id: weight.pieces[0].tensor for weight in weights}
    copies = {}
    for rule in rules:
        for name in fnmatch.filter(rest - fates.keys(), rule.pattern):
            fates[name] = rule.reason
            if rule.copy_of in originals:
                copies[name] = _checked_copy(source, name, originals[rule.copy_of])
    if unknown := sorted((rest & tensors.keys()) - fates.keys()):
        raise refusal(
            InputError(
                f"The {source.config['model_type']} architecture, as config.json sizes it, has no place for "
                f"{some(unknown)}. If the model works without, leave such tensors out: --drop "
                f"{quoted_glob(unknown[0])} (globs work too)."
            )
        )
    dropped = {reason: tuple(sorted(n for n in fates if fates[n] == reason)) for reason in sorted(set(fates.values()))}
    checkpoint = replace(checkpoint, tensors=tensors.keys() - fates.keys())
    if format != "mlx":  # Only now, because a model without its tower may have other names.
        rename = partial(architecture.torch_name, checkpoint)
        weights = [replace(w, name=rename(w.name), each=w.each and rename(w.each)) for w in weights]
    elif architecture.mlx_vlm_head and any(weight.part is Part.VISION for weight in weights):
        roles = {weight.module.role: weight for weight in weights if weight.module}
        if Role.HEAD not in roles:
            weights.append(replace(roles[Role.EMBEDDING], name=architecture.mlx_vlm_head))
    return Inventory(architecture, checkpoint, tensors, tuple(weights), dropped, copies, finder.from_mlx)


def from_config(build: Callable[[], T]) -> T:
    """Run a plugin's code, which reads the config as if it were sound."""
    try:
        return build()
    except KeyError as error:
        raise ConfigError(f"config.json lacks the key {error}. Restore it from the model's repo.") from error
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise ConfigError(f"config.json has a value of the wrong kind ({error}). Restore it from its repo.") from error


def _checkpoint(source: Source, format: str) -> Checkpoint:
    return Checkpoint(
        source.config, source.tensors.keys() | source.unreadable.keys(), source.store.files.keys(), format
    )


def _table(architecture: Architecture, checkpoint: Checkpoint, part: Part, is_dropped: bool) -> list[Entry]:
    try:
        return from_config(lambda: _listed(getattr(architecture, part)(checkpoint)))
    except InputError:
        if is_dropped and part in _GLOBS_OF_PARTS:
            return []
        raise


def _checked_copy(source: Source, copy: str, original: str) -> str:
    if copy in source.unreadable:
        raise source.unreadable[copy]
    if source.tensors[copy].shape != source.tensors[original].shape:
        raise untied(copy, original)
    return original


def _listed(table: Iterable[Entry]) -> list[Entry]:
    """A config may ask for a billion layers or experts, or for 4.5 of them."""
    entries = list(islice(table, _MOST_ENTRIES))
    shapes = [tuple(map(index, entry.shape)) for entry in entries if isinstance(entry, Linear)]
    if len(entries) == _MOST_ENTRIES or sum(abs(shape[0]) for shape in shapes if len(shape) > 2) > _MOST_MATRICES:
        raise InputError("config.json asks for more layers or experts than any model has. Restore it from its repo.")
    return entries


def _matching(drop: Sequence[str], tensors: Set[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in (pattern for pattern in drop if pattern not in _PARTS):
        if not (names := fnmatch.filter(tensors, pattern)):
            raise InputError(
                f"--drop {pattern!r} matches no tensor. Give vision, mtp, text or a glob over tensor names."
            )
        matched.update(names)
    return matched


class _Missing(Exception):
    """Its arguments are the names under which a tensor was looked for."""


class _Finder:
    """Finds entries in a source that has either the release's layout or MLX's."""

    def __init__(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        tensors: Mapping[str, SourceTensor],
        entries: Sequence[Entry],
    ) -> None:
        self.entries, self.tensors, self.to_mlx = entries, tensors, checkpoint.format == "mlx"
        self.mlx_name = partial(architecture.mlx_name, checkpoint)
        # Names decide this once for the whole source. Shapes then only confirm it, so no norm is shifted on a guess.
        self.from_mlx = any(
            self.mlx_name(entry.name) != entry.name and f"{self.mlx_name(entry.name)}.weight" in tensors
            for entry in entries
            if isinstance(entry, Linear)
        )
        sizes: Counter[str] = Counter()
        for entry in entries:
            ordinary = isinstance(entry, Linear) or (isinstance(entry, Kept) and not entry.precise)
            if ordinary and (name := next(filter(tensors.__contains__, self.names(entry)), None)):
                sizes[tensors[name].dtype] += prod(tensors[name].shape)
        # One dtype for all: a single wider norm or scale would turn MLX's activations into float32.
        self.dtype = max(FLOATS, key=lambda dtype: sizes[dtype])

    def names(self, entry: Entry) -> Iterator[str]:
        """Every tensor that might hold the entry."""
        if not isinstance(entry, Dropped):
            for stored in self._ways(entry):
                yield from _expanded(stored, entry.shape)

    def modules(self) -> set[str]:
        """What the source may call each linear module."""
        linears = (entry for entry in self.entries if isinstance(entry, Linear))
        return {name.removesuffix(".weight") for entry in linears for name in self.names(entry)}

    def find(self, entry: Linear | Kept, part: Part) -> Weight:
        ways = self._ways(entry)
        stored = next((way for way in ways if any(n in self.tensors for n in _expanded(way, entry.shape))), None)
        if not stored:
            raise _Missing(*(way.name.replace("{expert}", "0") for way in ways))
        precise = isinstance(entry, Kept) and entry.precise
        found = [self._tensor(name, stored.shape, precise) for name in _expanded(stored, entry.shape)]
        name = self.mlx_name(entry.name) if self.to_mlx else entry.name
        stride = Stride(stored.first_row, stored.step) if stored.step > 1 else Stride()
        if isinstance(entry, Kept):
            tensor = found[0]
            dtype = tensor.dtype if entry.precise and not isinstance(tensor, Scaled) else self.dtype
            whole, shape = (Piece(tensor.name, 0, tensor.rows),), _mlx_shape(entry) if self.from_mlx else entry.shape
            weight = Weight(entry.name, name, part, shape, dtype, whole, column_stride=stride)
            if self.to_mlx and not self.from_mlx:
                return replace(weight, shape=_mlx_shape(entry), shift=entry.mlx_shift, axes=entry.mlx_axes)
            return weight

        share = found[0].rows * len(found) // prod(entry.shape[:-2])
        rows = entry.shape[-1] if stored.transposed else entry.shape[-2] * stored.step
        pieces = tuple(
            Piece(tensor.name, start, start + rows)
            for tensor in found
            for start in range(stored.first_row - stride.first, tensor.rows, share)
        )
        layer = next((int(word) for word in entry.name.split(".") if word.isdigit()), None)
        module = Module(entry.name, entry.role, part, layer, prod(entry.shape))
        axes = (1, 0) if stored.transposed else ()
        widths = {tensor.bits if isinstance(tensor, Scaled) and tensor.repackable else 0 for tensor in found}
        native = Scheme.microscaled(min(widths)) if widths in ({4}, {8}) and not axes else None
        each = next((way.name.removesuffix(".weight") for way in entry.stored if "{expert}" in way.name), "")
        weight = Weight(entry.name, name, part, entry.shape, self.dtype, pieces, module, 0.0, axes, native, each)
        return replace(weight, column_stride=stride) if stored.transposed else replace(weight, row_stride=stride)

    def _ways(self, entry: Linear | Kept) -> tuple[Stored, ...]:
        suffix = ".weight" if isinstance(entry, Linear) else ""
        if self.from_mlx:
            return (Stored(self.mlx_name(entry.name) + suffix, _mlx_shape(entry)),)
        return entry.stored or (Stored(entry.name + suffix, entry.shape),)

    def _tensor(self, name: str, shape: Shape, may_be_integers: bool) -> SourceTensor:
        if not (tensor := self.tensors.get(name)):
            raise _Missing(name)
        if tensor.dtype not in (*_DECODABLE, *(("I32", "I64") if may_be_integers else ())):
            raise _undecodable(tensor)
        if tensor.shape != shape or not all(shape):
            raise InputError(
                f"{name} in {tensor.file} has the shape {list(tensor.shape)}, and config.json implies {list(shape)}. "
                "Check that both are of one model."
            )
        return tensor


def _expanded(stored: Stored, shape: Shape) -> Iterable[str]:
    before, each, after = stored.name.partition("{expert}")
    return (f"{before}{expert}{after}" for expert in range(shape[0])) if each else (stored.name,)


def _mlx_shape(entry: Linear | Kept) -> Shape:
    axes = entry.mlx_axes if isinstance(entry, Kept) else ()
    return tuple(entry.shape[axis] for axis in axes) or entry.shape


def _missing(spellings: Sequence[str], stored: Collection[str]) -> InputError:
    return InputError(
        f"The tensor {' or '.join(spellings)} is missing. The nearest stored name is "
        f"{nearest_name(spellings[0], stored) or 'none'}. Check that config.json and all shards are of one model."
    )


def _undecodable(tensor: SourceTensor) -> InputError:
    stored = f"{tensor.name} in {tensor.file} is stored as {tensor.dtype}"
    if tensor.dtype in ("F8_E4M3", "I8") or tensor.name.endswith("_blocks"):
        return InputError(f"{stored}, and its scale is missing. Download the model again.")
    return InputError(f"{stored}, a storage that hubquant does not know. Use the model's bf16, FP8 or MXFP4 release.")
