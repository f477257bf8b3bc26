"""Lays schemes out as artifacts and shards, which fixes the output's size to the byte."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

from hubquant.errors import InputError
from hubquant.formats import Format
from hubquant.formats.caveats import caveats
from hubquant.formats.runtimes import obstacles
from hubquant.planning.inventory import Inventory, from_config
from hubquant.planning.schemes import Note, Wishes, choose_schemes
from hubquant.values.choices import Choices
from hubquant.values.files import SINGLE_SHARD
from hubquant.values.plan import Artifact, Job, Plan, Scheme, Schemes, Shard, Weight
from hubquant.values.safetensors import MAX_HEADER_BYTES, lay_out
from hubquant.values.text import format_size

_HEADER_BYTES_ON_THE_HUB = 25_000_000  # Its client reads no larger header.
_MOST_TENSORS = 4  # That any format stores a module in.


def make_plan(inventory: Inventory, format: Format, choices: Choices, recipe: Wishes) -> Plan:
    return plan_of(inventory, format, *choose(inventory, format, choices, recipe), choices.shard_size)


def choose(inventory: Inventory, format: Format, choices: Choices, recipe: Wishes) -> tuple[Schemes, list[Note]]:
    """The schemes and all notes, also where `choices` has a size."""
    notes = from_config(partial(format.notes, inventory.architecture, inventory.checkpoint))
    if choices.size:
        choices = replace(choices, bpw=_largest_bpw(inventory, format, choices, recipe, choices.size))
        if choices.bpw == format.widths[-1]:
            notes.append(f"--size {choices.label} is more than the widest plan needs, so that plan is used.")
    schemes, changes = choose_schemes(inventory, format, choices, recipe)
    return schemes, [*map(Note, notes), *changes]


def plan_of(inventory: Inventory, format: Format, schemes: Schemes, notes: Iterable[Note], shard_size: int) -> Plan:
    architecture, checkpoint = inventory.architecture, inventory.checkpoint
    artifacts, texts = [], [note.text for note in notes]
    for folder, weights in _by_folder(inventory, format).items():
        runtimes = format.runtimes(architecture, folder)
        reasons = {each.name: "; ".join(obstacles(each, architecture, weights, schemes)) for each in runtimes}
        for runtime in (each for each in runtimes if not reasons[each.name]):
            texts += from_config(partial(caveats, runtime, checkpoint, weights, schemes))
        artifacts.append(
            Artifact(
                folder,
                from_config(partial(format.config, architecture, checkpoint, weights, schemes)),
                _shards(format, weights, schemes, shard_size),
                reasons,
                tuple(each.name for each in runtimes if not each.tested),
            )
        )
    return Plan(format.name, schemes, tuple(artifacts), inventory.dropped, inventory.copies, tuple(texts))


def data_bytes(format: Format, modules: Sequence[Weight], scheme: Scheme | None) -> int:
    """What a weight takes in a scheme, without the header. `modules` are the equal ones that it is split into."""
    return len(modules) * format.job(modules[0], scheme).nbytes


def _by_folder(inventory: Inventory, format: Format) -> dict[str, list[Weight]]:
    weights = defaultdict(list)
    for weight in inventory.weights:
        weights[format.folder(weight.part)].append(weight)
    return weights


def _shards(format: Format, weights: Sequence[Weight], schemes: Schemes, limit: int) -> tuple[Shard, ...]:
    shards = _laid_out(format, weights, schemes, limit, sys.maxsize)
    if any(len(shard.header) > MAX_HEADER_BYTES for shard in shards):
        return _laid_out(format, weights, schemes, limit, _HEADER_BYTES_ON_THE_HUB)
    return shards


def _laid_out(
    format: Format, weights: Sequence[Weight], schemes: Schemes, limit: int, header_limit: int
) -> tuple[Shard, ...]:
    """A module's tensors share a shard, so one that is larger than the limit gets a shard of its own."""
    batches: list[list[Job]] = [[]]
    used = header_used = 0
    for job in (format.job(module, schemes.get(weight.id)) for weight in weights for module in format.split(weight)):
        in_header = sum(len(tensor.name) + 128 for tensor in job.tensors)
        if batches[-1] and (used + job.nbytes + in_header > limit or header_used + in_header > header_limit):
            batches.append([])
            used = header_used = 0
        batches[-1].append(job)
        used += job.nbytes + in_header
        header_used += in_header
    shards = []
    for number, batch in enumerate(batches, 1):
        file = f"model-{number:05}-of-{len(batches):05}.safetensors" if len(batches) > 1 else SINGLE_SHARD
        header, placed = lay_out(file, (t for job in batch for t in job.tensors), dict(format.header_metadata))
        moved = (Job(job.weight, job.scheme, tuple(placed[t.name] for t in job.tensors)) for job in batch)
        shards.append(Shard(file, header, tuple(moved)))
    return tuple(shards)


def _largest_bpw(inventory: Inventory, format: Format, choices: Choices, recipe: Wishes, ceiling: int) -> float:
    weights = next(iter(_by_folder(inventory, format).values()))
    modules = [format.split(weight) for weight in weights]
    # No header is larger: besides its name, a tensor takes under 100 bytes, and so does the start of a shard.
    header = sum(len(each) * _MOST_TENSORS * (len(each[-1].name) + 256) for each in modules)

    def schemes_at(bpw: float) -> Schemes:
        return choose_schemes(inventory, format, replace(choices, bpw=bpw), recipe)[0]

    @cache
    def data(index: int, scheme: Scheme | None) -> int:
        return data_bytes(format, modules[index], scheme)

    @cache
    def size(*schemes: tuple[str, Scheme]) -> int:
        return sum(shard.nbytes for shard in _shards(format, weights, dict(schemes), choices.shard_size))

    def fits(bpw: float) -> bool:
        """Laying shards out is slow, so it is done only where their headers decide."""
        schemes = schemes_at(bpw)
        least = sum(data(index, schemes.get(weight.id)) for index, weight in enumerate(weights))
        return least + header <= ceiling or (least <= ceiling and size(*schemes.items()) <= ceiling)

    widths = format.widths
    if fits(widths[-1]):
        return widths[-1]
    # Size rises with bpw between two widths, but a mix just below a width can be larger than that width alone.
    for low, high in reversed(list(pairwise(map(float, widths)))):
        if fits(low):
            for _ in range(20):
                middle = (low + high) / 2
                low, high = (middle, high) if fits(middle) else (low, middle)
            return low
    smallest, largest = (size(*schemes_at(bpw).items()) for bpw in (widths[0], widths[-1]))
    if smallest == largest:
        raise InputError(f"--size {choices.label} cannot be reached: the recipe and --set fix {format_size(largest)}.")
    has_room = (choices.group_size or format.group_size) < 128
    raise InputError(
        f"--size {choices.label} cannot be reached. This model takes from {format_size(smallest)} ({smallest} bytes) "
        f"to {format_size(largest)}.{' Larger groups (--group-size 128) make it smaller.' * has_room}"
    )
