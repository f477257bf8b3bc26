"""Checks a source's headers against its architecture's tables, so that every tensor is either used or dropped."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import index
from typing import Any

from hubquant.checkpoints.side_files import read_side_files
from hubquant.checkpoints.source import Source
from hubquant.errors import InputError, TableMismatchError, UnsupportedError, already_quantized
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding
from hubquant.model.configs import with_config_errors, with_is_causal
from hubquant.model.entries import TOWER_GLOBS, Checkpoint, Dropped, Entry, Kept, Linear, Part
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import Adapted, SourceTensor
from hubquant.model.weights import Weight
from hubquant.planning.weight_finder import MissingTensor, WeightFinder, missing_tensor_error
from hubquant.text import abbreviate, quoted_glob

_PARTS = tuple(part.value for part in Part)
BY_DROP = "left out by --drop"
_NEVER_USED = (
    *(
        Dropped(f"*.{name}_scale", "scales for FP8 activations, which the output does not use")
        for name in ("input", "activation", "k", "v")
    ),
    Dropped("*._extra_state", "the training state of Transformer Engine"),
)
# Dropping a part also drops the tensors that match these globs, even if the part's table does not list them.
_GLOBS_OF_PARTS = {Part.VISION: TOWER_GLOBS, Part.MTP: ("mtp.*", "*.mtp.*")}
_MOST_ENTRIES, _MOST_MATRICES = 50_000, 1_000_000  # Over ten times what the largest models have.
_OTHER_TASK = re.compile(r"For(SequenceClassification|TokenClassification|QuestionAnswering)|RewardModel")
_OTHER_HEADS = ("score.weight", "classifier.weight", "qa_outputs.weight")
_READABLE_METHODS = (None, "fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt", "quark")
_QUANTIZATION_STATE = re.compile(r"scale|zero|absmax|quant|code|pack|qweight|qdata|_data|SCB")


def take_inventory(
    source: Source, bindings: Mapping[str, Binding], format: str, drop: Sequence[str], dtype: str | None = None
) -> Inventory:
    """Find the architecture's weights in the source, and give a reason for dropping every other tensor.

    `bindings` are the bindings of the source's architecture, by format. `dtype` replaces the source's float type.
    A dropped part may be broken: its shards may be missing, and its config or its tensors may be wrong.
    """
    # Ask the architecture which tensors each part should have.
    binding, checkpoint, tensors = bindings[format], checkpoint_of(source, format), source.tensors
    config = with_config_errors(partial(with_is_causal, checkpoint.config, binding.architecture.reads_bidirectional))
    checkpoint = replace(checkpoint, config=config)
    dropped_parts = _dropped_parts(binding, format, drop)
    tables = {part: _table(binding.architecture, checkpoint, part, part in dropped_parts) for part in Part}
    entries = [entry for table in tables.values() for entry in table]
    finder = WeightFinder(binding, bindings.values(), checkpoint, tensors, entries, dtype)
    _check_source_layout(source, finder, format)

    # Decide which entries to convert.
    unwanted = _match_drop_globs(drop, checkpoint.tensors)
    wanted, claimed, drop_reasons = _choose_entries(tables, finder, dropped_parts, unwanted)
    drop_rules = _drop_rules(entries, dropped_parts)
    stray = checkpoint.tensors - claimed - drop_reasons.keys() - unwanted
    stray -= {name for rule in drop_rules for name in fnmatch.filter(stray, rule.pattern)}
    must_be_readable = claimed if Part.TEXT in drop else claimed | stray
    if unreadable := next((error for name, error in source.unreadable.items() if name in must_be_readable), None):
        raise unreadable

    weights = _find_weights(source, finder, wanted, stray)
    if all(weight.part in (Part.VISION, *binding.companion_parts) for weight in weights):
        raise InputError("--drop leaves nothing to convert: the source has no drafter that this format can hold alone.")

    # Account for every tensor that no weight reads.
    unread = checkpoint.tensors - {piece.tensor for weight in weights for piece in weight.pieces} - drop_reasons.keys()
    drop_reasons |= dict.fromkeys(unread & unwanted, BY_DROP)
    originals = {weight.id: weight.pieces[0].tensor for weight in weights}
    copies = {}
    for rule in drop_rules:
        for name in fnmatch.filter(unread - drop_reasons.keys(), rule.pattern):
            drop_reasons[name] = rule.reason
            if rule.copy_of in originals:
                copies[name] = originals[rule.copy_of]
                _check_copy(source, name, copies[name])
    if unknown := sorted((unread & tensors.keys()) - drop_reasons.keys()):
        raise _diagnose(source.config, tensors, stray, finder.modules()) or TableMismatchError(
            f"The {source.config['model_type']} architecture, as config.json sizes it, has no place for "
            f"{abbreviate(unknown)}. If the model works without, leave such tensors out: --drop "
            f"{quoted_glob(unknown[0])} (globs work too)."
        )
    for name, reason in drop_reasons.items():
        is_intended = reason in (BY_DROP, *dropped_parts.values()) or name in copies
        if isinstance(tensors.get(name), Adapted) and not is_intended:
            raise InputError(
                f"The adapter changes {name}, which this family leaves out ({reason}). If the model works without "
                f"that change, give --drop {quoted_glob(name)}."
            )
    return _build_inventory(source, finder, weights, drop_reasons, copies)


def _choose_entries(
    tables: Mapping[Part, Sequence[Entry]], finder: WeightFinder, dropped_parts: Mapping[Part, str], unwanted: Set[str]
) -> tuple[list[tuple[Linear | Kept, Part]], set[str], dict[str, str]]:
    """Return the entries to convert, the tensors that may hold them, and why each other listed tensor is dropped.

    `unwanted` are the tensors that the globs of --drop match. They may cover a whole part, but not some of a part.
    """
    wanted: list[tuple[Linear | Kept, Part]] = []
    claimed: set[str] = set()
    drop_reasons: dict[str, str] = {}
    for part, table in tables.items():
        listed = [entry for entry in table if not isinstance(entry, Dropped)]
        present = {name for entry in listed for name in finder.names(entry) if name in finder.checkpoint.tensors}
        if part in dropped_parts or (present and present <= unwanted):
            drop_reasons |= dict.fromkeys(present, dropped_parts.get(part, BY_DROP))
        elif needed := sorted(present & unwanted):
            raise InputError(
                f"--drop matches {abbreviate(needed)}, which the model cannot load without. Narrow the pattern."
            )
        elif present or part is Part.TEXT:
            wanted += [(entry, part) for entry in listed]
            claimed |= present
    return wanted, claimed, drop_reasons


def _build_inventory(
    source: Source,
    finder: WeightFinder,
    weights: list[Weight],
    drop_reasons: Mapping[str, str],
    copies: dict[str, str],
) -> Inventory:
    """Set apart the weights that go into a companion or into the header, and give the others the format's names."""
    binding, checkpoint, tensors = finder.binding, finder.checkpoint, source.tensors
    dropped = {
        reason: tuple(sorted(name for name in drop_reasons if drop_reasons[name] == reason))
        for reason in sorted(set(drop_reasons.values()))
    }
    by_part = {part: tuple(weight for weight in weights if weight.part is part) for part in binding.companion_parts}
    companions = {part: found for part, found in by_part.items() if found}
    as_keys = (weight for weight in weights if binding.header_key(weight.id))
    in_header = {weight.id: tuple(map(int, source.weight_rows(weight, 0, 1)[0])) for weight in as_keys}
    weights = [weight for weight in weights if weight.part not in companions and weight.id not in in_header]
    in_companions = {piece.tensor for found in companions.values() for weight in found for piece in weight.pieces}
    kept = replace(checkpoint, tensors=tensors.keys() - drop_reasons.keys() - in_companions)
    named = tuple(binding.named(weights, checkpoint, kept))
    side_files = partial(read_side_files, source.store, source.store.origin)
    is_converted = bool(finder.source_binding)
    return Inventory(binding, kept, tensors, named, dropped, copies, is_converted, side_files, companions, in_header)


def checkpoint_of(source: Source, format: str) -> Checkpoint:
    """Return the view of a source that an architecture gets: its config and its names."""
    return Checkpoint(
        source.config, source.tensors.keys() | source.unreadable.keys(), source.store.files.keys(), format
    )


def _dropped_parts(binding: Binding, format: str, drop: Sequence[str]) -> dict[Part, str]:
    """Return the parts that the format or --drop leaves out, each with the reason."""
    stored = (*binding.parts, *binding.companion_parts)
    unfit = {part: f"the {format} format has no place for it in this family" for part in Part if part not in stored}
    return unfit | {part: BY_DROP for part in Part if part in drop or (part is Part.VISION and Part.TEXT in drop)}


def _table(architecture: Architecture, checkpoint: Checkpoint, part: Part, is_dropped: bool) -> list[Entry]:
    """Return the architecture's entries for one part. A dropped part's config errors are ignored, except the text's."""
    try:
        return with_config_errors(lambda: _collect_entries(getattr(architecture, part)(checkpoint)))
    except InputError:
        if is_dropped and part in _GLOBS_OF_PARTS:
            return []
        raise


def _collect_entries(table: Iterable[Entry]) -> list[Entry]:
    """Collect a table's entries. Refuse a config that asks for a billion layers or experts, or for 4.5 of them."""
    entries = list(islice(table, _MOST_ENTRIES))
    shapes = [tuple(map(index, entry.shape)) for entry in entries if isinstance(entry, Linear)]
    if len(entries) == _MOST_ENTRIES or sum(abs(shape[0]) for shape in shapes if len(shape) > 2) > _MOST_MATRICES:
        raise InputError("config.json asks for more layers or experts than any model has. Restore it from its repo.")
    return entries


def _check_source_layout(source: Source, finder: WeightFinder, format: str) -> None:
    """Refuse a source that has one format's layout, unless that format is the output's and there is no adapter."""
    if not finder.source_binding:
        return
    layout = finder.source_binding.source_layout
    if finder.source_binding is not finder.binding:
        raise InputError(
            f"The source is {layout}. For --format {format}, convert the release that it came from. If an adapter was "
            "fused into the source, give it as --adapter."
        )
    if source.store.origin.adapter:
        raise InputError(
            f"The base is {layout}. Give the release that it came from as SOURCE, and the adapter as --adapter."
        )


def _match_drop_globs(drop: Sequence[str], tensors: Set[str]) -> set[str]:
    """Return the tensors that the globs of --drop match. Refuse a glob that matches none."""
    matched: set[str] = set()
    for pattern in (pattern for pattern in drop if pattern not in _PARTS):
        if not (names := fnmatch.filter(tensors, pattern)):
            raise InputError(
                f"--drop {pattern!r} matches no tensor. Give vision, mtp, text or a glob over tensor names."
            )
        matched.update(names)
    return matched


def _drop_rules(entries: Sequence[Entry], dropped_parts: Mapping[Part, str]) -> list[Dropped]:
    """Return the globs of the tensors that may be left unread. The first glob that matches gives the reason."""
    rules = [*(entry for entry in entries if isinstance(entry, Dropped)), *_NEVER_USED]
    for part, reason in dropped_parts.items():
        rules += [Dropped(glob, reason) for glob in _GLOBS_OF_PARTS.get(part, ())]
    return rules


def _find_weights(
    source: Source, finder: WeightFinder, wanted: Sequence[tuple[Linear | Kept, Part]], stray: Set[str]
) -> list[Weight]:
    """Find a weight for each wanted entry. The `stray` tensors, which no entry claims, help to explain a failure."""
    try:
        return [finder.find(entry, part) for entry, part in wanted]
    except MissingTensor as missing:
        cause = _diagnose(source.config, source.tensors, stray, finder.modules())
        raise cause or missing_tensor_error(missing.args, stray or source.tensors.keys()) from None
    except InputError as error:
        raise _diagnose(source.config, source.tensors, stray, finder.modules()) or error from None


def _check_copy(source: Source, copy: str, original: str) -> None:
    """Check the header of a tensor that must equal another. Their values are compared during the conversion."""
    if copy in source.unreadable:
        raise source.unreadable[copy]
    if source.tensors[copy].shape != source.tensors[original].shape:
        raise untied_head_error(copy, original)


def untied_head_error(copy: str, original: str) -> InputError:
    """Build the error for a head that config.json ties to the embedding although the two differ."""
    return InputError(
        f"config.json ties {copy} to {original}, but they differ. Set tie_word_embeddings to false there, "
        f"or --drop {quoted_glob(copy)} to use the embedding."
    )


def _diagnose(
    config: Mapping[str, Any], tensors: Mapping[str, SourceTensor], unknown: Set[str], modules: Set[str]
) -> InputError | None:
    """Return a better error if the tensors do not fit because the source is a classifier, an adapter or quantized.

    `unknown` are the tensors that no entry claims. `modules` are the source's names for the linear modules.
    """
    task = _OTHER_TASK.search(str(config.get("architectures")))
    if head := next((name for name in _OTHER_HEADS if name in unknown), task and task[0]):
        return UnsupportedError(
            f"The source is a classifier or a reward model ({head}), and not a model that generates text. Convert the "
            "language model that it was trained from."
        )
    if adapter := next((name for name in sorted(unknown) if re.search(r"\.lora_(embedding_)?[AB]\b", name)), None):
        return UnsupportedError(
            f"The source holds a LoRA adapter that was never merged ({adapter}). Merge it with peft's "
            "merge_and_unload(), save the model, and convert that. Or save the adapter alone, and give it as --adapter."
        )
    for name in sorted(unknown & tensors.keys()):
        prefixes = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        module = next((prefix for prefix in prefixes if prefix in modules), None)
        if name.endswith(("weight_scale", "weight_scale_inv")) and f"{module}.weight" in tensors:
            continue  # The finder's error already names the dtype that it cannot decode.
        if module and (tensors[name].dtype[0] in "IU" or _QUANTIZATION_STATE.search(name.removeprefix(module))):
            return already_quantized(config, name)
    settings = config.get("quantization_config")
    if isinstance(settings, dict) and settings.get("quant_method") not in _READABLE_METHODS:
        return already_quantized(config, "its quantization_config")
    return None
