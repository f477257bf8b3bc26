"""The plan and the planner, which lays weights out in shards and so fixes the output's size to the byte."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

from hubquant.checkpoints.container import Container, PlacedWeight, Shard
from hubquant.checkpoints.scrubbing import scrubbed_config
from hubquant.errors import CannotRunError, InputError
from hubquant.formats.format import Format, OutputNaming
from hubquant.formats.runtimes import hardware_notes
from hubquant.formats.splitting import largest_split
from hubquant.model.binding import Binding, Difference
from hubquant.model.configs import stale_list_notes, with_config_errors
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight, fused_matrix
from hubquant.planning.choices import Choices
from hubquant.planning.schemes import Note, choose_schemes
from hubquant.quants.scheme import Packing, RequestedSchemes, Scheme, Schemes
from hubquant.text import abbreviate, format_size

_UNNAMED = OutputNaming("model", "")


@dataclass(frozen=True)
class Layout:
    """The file format and the shard size with which a plan's weights are put into files.

    `companions` are the files that all presets share, which no scheme changes. `dropped` has the tensors that the
    companions leave out, and `notes` say why.
    """

    container: Container
    shard_size: int
    companions: Mapping[Part, Shard] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Artifact:
    """One loadable folder. `folder` is relative to the output folder, and is empty for the main model.

    `obstacles` maps each runtime that knows the family to the reason why the runtime cannot load this artifact. The
    reason is empty if the runtime can load it. `untested` names the runtimes that hubquant's tests do not run.
    `splits` has the most GPUs over which each server that can load the artifact can split it.
    """

    folder: str
    config: Mapping[str, Any]
    shards: tuple[Shard, ...]
    obstacles: Mapping[str, str]
    untested: tuple[str, ...]
    splits: Mapping[str, int]

    @property
    def contents(self) -> Iterator[PlacedWeight]:
        return (placed for shard in self.shards for placed in shard.contents)

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)


@dataclass(frozen=True)
class Plan:
    """Where every byte of the output comes from, and where it goes.

    `dropped` lists the source's dropped tensors by reason. `copies` maps a dropped tensor to the tensor that it must
    equal. `differences` are the `notes` that say that a runtime would compute something else than the source does.
    """

    format: str
    schemes: Schemes
    artifacts: tuple[Artifact, ...]
    dropped: Mapping[str, tuple[str, ...]]
    copies: Mapping[str, str]
    notes: tuple[str, ...]
    layout: Layout
    differences: tuple[str, ...]

    @property
    def contents(self) -> Iterator[PlacedWeight]:
        """The weights of the artifacts, without the companions'."""
        return (placed for artifact in self.artifacts for placed in artifact.contents)

    @property
    def shards(self) -> list[Shard]:
        """Every weight file that the conversion writes."""
        return [*(shard for artifact in self.artifacts for shard in artifact.shards), *self.layout.companions.values()]

    @property
    def source_tensors(self) -> set[str]:
        """The names of all tensors that the conversion reads."""
        weights = (placed.weight for shard in self.shards for placed in shard.contents)
        return {piece.tensor for weight in weights for piece in weight.pieces} | self.copies.keys()


def make_plan(
    inventory: Inventory, format: Format, choices: Choices, requested: RequestedSchemes, naming: OutputNaming = _UNNAMED
) -> Plan:
    """Choose the schemes of an inventory's modules, and lay the weights out in the format's files.

    `requested` has the schemes that a recipe or a plugin's preset asks for.
    """
    container = with_config_errors(partial(format.container_for, inventory, naming))
    layout = _with_companions(Layout(container, choices.shard_size or format.shard_size), inventory, format, naming)
    schemes, notes = resolve_choices(inventory, format, choices, requested, layout)
    return lay_out_plan(inventory, format, schemes, notes, layout)


def resolve_choices(
    inventory: Inventory, format: Format, choices: Choices, requested: RequestedSchemes, layout: Layout
) -> tuple[Schemes, list[Note]]:
    """Return the schemes and the plan's notes. If `choices` has a size, use the largest bpw that fits the size."""
    notes = []
    if choices.size:
        choices = replace(choices, bpw=_largest_bpw(inventory, format, choices, requested, layout, choices.size))
        if choices.bpw == format.supported_bits[-1] and not choices.goal:
            notes.append(f"{choices.size_flag} is more than the widest plan needs, so that plan is used.")
    schemes, changes = choose_schemes(inventory, format, choices, requested)
    about_model = with_config_errors(partial(_model_notes, inventory, format, schemes))
    return schemes, [*map(Note, (*about_model, *layout.container.notes, *layout.notes, *notes)), *changes]


def lay_out_plan(inventory: Inventory, format: Format, schemes: Schemes, notes: Iterable[Note], layout: Layout) -> Plan:
    """Build the plan for given schemes: each artifact's shards, its config, and the runtimes that can load it."""
    binding, texts = inventory.binding, [note.text for note in notes]
    unfit = with_config_errors(partial(inventory.architecture.unfit_runtimes, inventory.checkpoint))
    if unfit and all(runtime.name in unfit for runtime in format.runtimes_for(binding)):
        causes = (f"{runtime.name} cannot, because {unfit[runtime.name]}." for runtime in format.runtimes_for(binding))
        texts.append(Difference(f"No runtime runs this model as transformers does. {' '.join(causes)}"))
    artifacts = []
    for folder, weights in _by_folder(inventory, format).items():
        runtimes = format.runtimes_for(binding, folder)
        obstacles = {}
        for runtime in runtimes:
            reasons = format.obstacles(runtime, binding, weights, schemes)
            obstacles[runtime.name] = unfit.get(runtime.name) or "; ".join(reasons)
            if runtime.name not in unfit and reasons and all(isinstance(reason, Difference) for reason in reasons):
                texts.append(Difference(f"{runtime.name} would load this output, but {obstacles[runtime.name]}."))
        splits = {}
        for runtime in (runtime for runtime in runtimes if not obstacles[runtime.name]):
            texts += with_config_errors(partial(hardware_notes, runtime, inventory.checkpoint, weights, schemes))
            if runtime.splits:
                splits[runtime.name] = largest_split(inventory.checkpoint, weights, schemes)
        config = scrubbed_config(with_config_errors(partial(format.config, inventory, weights, schemes)))
        shards = _lay_out_shards(format, binding, weights, schemes, layout)
        untested = tuple(runtime.name for runtime in runtimes if not runtime.is_tested)
        artifacts.append(Artifact(folder, config, shards, obstacles, untested, splits))
    return Plan(
        format.name,
        schemes,
        tuple(artifacts),
        {**inventory.dropped, **({"no runtime of this format can run it": layout.dropped} if layout.dropped else {})},
        inventory.copies,
        notes=tuple(map(str, texts)),
        layout=layout,
        differences=tuple(str(text) for text in texts if isinstance(text, Difference)),
    )


def with_recorded_groups(inventory: Inventory, format: Format, plan: Plan, recorded: Mapping[str, Packing]) -> Plan:
    """Return the plan with a copy's `recorded` schemes, if the copy is from a release with larger default groups.

    That keeps the copy current after an upgrade. The default groups have only changed in the formats for servers.
    """
    ids = {placed.weight.label: placed.weight.id for placed in plan.contents if placed.scheme}
    if not plan.artifacts[0].splits or ids.keys() != recorded.keys():
        return plan
    schemes = {id: Scheme(**recorded[label]) for label, id in ids.items()}
    if all(scheme.group_size <= plan.schemes[id].group_size for id, scheme in schemes.items()):
        return plan
    laid_out = lay_out_plan(inventory, format, schemes, (), plan.layout)
    return replace(laid_out, notes=tuple(dict.fromkeys(plan.notes + laid_out.notes)), differences=plan.differences)


def data_bytes(format: Format, modules: Sequence[Weight], scheme: Scheme | None) -> int:
    """Return the bytes that a weight takes in a scheme, without headers. `modules` is the result of `Format.split`."""
    return len(modules) * format.place(modules[0], scheme).nbytes


def _with_companions(layout: Layout, inventory: Inventory, format: Format, naming: OutputNaming) -> Layout:
    """Add the inventory's companions to the layout. A part that the format's runtimes cannot run is left out."""
    shards, dropped, notes = {}, list[str](), list[str]()
    for part, weights in inventory.companions.items():
        try:
            companion = with_config_errors(partial(format.companion, inventory, part, naming))
        except CannotRunError as error:
            dropped += (piece.tensor for weight in weights for piece in weight.pieces)
            notes.append(str(error))
        else:
            shards[part] = companion.shard
            dropped += companion.dropped
            notes += companion.notes
    return replace(layout, companions=shards, dropped=tuple(sorted(set(dropped))), notes=tuple(notes))


def _model_notes(inventory: Inventory, format: Format, schemes: Schemes) -> list[str]:
    """Return the notes on the model's config, on what the format does with it, and on integers rounded twice."""
    # transformers' config is checked for every format, because it includes the architecture's corrections.
    return [
        *stale_list_notes(inventory.in_transformers.config(inventory.checkpoint)),
        *format.notes(inventory, schemes),
        *_second_rounding_notes(inventory, format, schemes),
    ]


def _second_rounding_notes(inventory: Inventory, format: Format, schemes: Schemes) -> list[str]:
    """Return a note on the modules that are integers in the source and that are rounded again."""
    rounded = [
        weight.label
        for weight in inventory.weights
        if weight.id in schemes
        and inventory.tensors[weight.pieces[0].tensor].dtype.startswith("INT")
        and schemes[weight.id].bits < 8
        and not format.place(format.split(weight)[0], schemes[weight.id]).repacked
    ]
    if not rounded:
        return []
    return [
        "These modules are integers in the source, and lose more for being rounded again, to other bits, to larger "
        f"groups or to scales of another dtype: {abbreviate(rounded, 2)}."
    ]


def _by_folder(inventory: Inventory, format: Format) -> dict[str, list[Weight]]:
    """Group the weights by artifact. The main artifact comes first."""
    weights = defaultdict(list)
    for weight in inventory.weights:
        weights[format.folder(weight.part)].append(weight)
    return weights


def _lay_out_shards(
    format: Format, binding: Binding, weights: Sequence[Weight], schemes: Schemes, layout: Layout
) -> tuple[Shard, ...]:
    """Place one artifact's weights in shards."""
    contents = [format.place(module, schemes.get(weight.id)) for weight in weights for module in format.split(weight)]
    # A server keeps one global scale for the matrices that it fuses, so that scale comes from their joint maximum.
    fused: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, placed in enumerate(contents):
        if placed.codec and placed.codec.needs_peak:
            fused[fused_matrix(placed.weight, binding.fused)].append(index)
    for indices in fused.values():
        pieces = tuple(piece for index in indices for piece in contents[index].weight.pieces)
        for index in indices:
            contents[index] = replace(contents[index], peak_of=pieces)
    return layout.container.lay_out(contents, layout.shard_size)


def _largest_bpw(
    inventory: Inventory, format: Format, choices: Choices, requested: RequestedSchemes, layout: Layout, ceiling: int
) -> float:
    """Return the largest bpw at which the main artifact takes at most `ceiling` bytes."""
    weights = next(iter(_by_folder(inventory, format).values()))
    modules = [format.split(weight) for weight in weights]
    container = layout.container
    header_bound = container.shared_bytes + sum(len(split) * container.header_bound(split[-1]) for split in modules)

    def schemes_at(bpw: float) -> Schemes:
        return choose_schemes(inventory, format, replace(choices, bpw=bpw), requested)[0]

    @cache
    def weight_bytes(index: int, scheme: Scheme | None) -> int:
        return data_bytes(format, modules[index], scheme)

    @cache
    def file_bytes(*schemes: tuple[str, Scheme]) -> int:
        return sum(shard.nbytes for shard in _lay_out_shards(format, inventory.binding, weights, dict(schemes), layout))

    def fits(bpw: float) -> bool:
        """Check the size. Laying out shards is slow, so skip it unless the headers could tip the result."""
        schemes = schemes_at(bpw)
        without_headers = sum(weight_bytes(index, schemes.get(weight.id)) for index, weight in enumerate(weights))
        return without_headers + header_bound <= ceiling or (
            without_headers <= ceiling and file_bytes(*schemes.items()) <= ceiling
        )

    bits = sorted({format.least_bpw, *format.supported_bits})
    if fits(bits[-1]):
        return bits[-1]
    # Bisect between neighbouring bit widths, from the top. Size rises with bpw within such an interval, but a mix
    # just below 4 bits, for example, can be larger than 4 bits throughout.
    for low, high in reversed(list(pairwise(map(float, bits)))):
        if fits(low):
            for _ in range(20):
                middle = (low + high) / 2
                low, high = (middle, high) if fits(middle) else (low, middle)
            return low
    smallest, largest = (file_bytes(*schemes_at(bpw).items()) for bpw in (bits[0], bits[-1]))
    if smallest == largest:
        raise InputError(f"{choices.size_flag} cannot be reached: the recipe and --set fix {format_size(largest)}.")
    has_larger_groups = (choices.group_size or format.group_size) < max(format.group_sizes, default=0)
    hint = " Larger groups (--group-size 128) make it smaller." if has_larger_groups else ""
    hint += f" {choices.goal} leaves {format_size(ceiling)} for the weights." if choices.goal else ""
    raise InputError(
        f"{choices.size_flag} cannot be reached. This model takes from {format_size(smallest)} ({smallest} bytes) "
        f"to {format_size(largest)}.{hint}"
    )
