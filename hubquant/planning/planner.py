"""Lays schemes out as artifacts and shards, which fixes the output's size to the byte."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from hubquant.errors import InputError
from hubquant.formats import Format
from hubquant.formats.runtimes import obstacles
from hubquant.planning.inventory import Inventory, from_config
from hubquant.planning.schemes import Wishes, choose_schemes
from hubquant.values.choices import Choices
from hubquant.values.files import SINGLE_SHARD
from hubquant.values.plan import Artifact, Job, Plan, Scheme, Schemes, Shard, Weight
from hubquant.values.safetensors import lay_out
from hubquant.values.text import format_size


def make_plan(inventory: Inventory, format: Format, choices: Choices, recipe: Wishes) -> Plan:
    architecture, checkpoint = inventory.architecture, inventory.checkpoint
    notes = from_config(partial(format.notes, architecture, checkpoint))
    if choices.size:
        choices = replace(choices, bpw=_largest_bpw(inventory, format, choices, recipe, choices.size))
        if choices.bpw == format.widths[-1]:
            notes.append(f"--size {choices.label} is more than the widest plan needs, so that plan is used.")
    schemes, changes = choose_schemes(inventory, format, choices, recipe)

    artifacts = []
    for folder, weights in _by_folder(inventory, format).items():
        runtimes = format.runtimes(architecture, folder)
        artifacts.append(
            Artifact(
                folder,
                from_config(partial(format.config, architecture, checkpoint, weights, schemes)),
                _shards(format, weights, schemes, choices.shard_size),
                {each.name: "; ".join(obstacles(each, architecture, weights, schemes)) for each in runtimes},
                tuple(each.name for each in runtimes if not each.tested),
            )
        )
    return Plan(format.name, schemes, tuple(artifacts), inventory.dropped, inventory.copies, (*notes, *changes))


def _by_folder(inventory: Inventory, format: Format) -> dict[str, list[Weight]]:
    weights = defaultdict(list)
    for weight in inventory.weights:
        weights[format.folder(weight.part)].append(weight)
    return weights


def _shards(format: Format, weights: Sequence[Weight], schemes: Schemes, limit: int) -> tuple[Shard, ...]:
    """A module's tensors share a shard, so one that is larger than the limit gets a shard of its own."""
    batches: list[list[Job]] = [[]]
    used = 0
    for job in (format.job(module, schemes.get(weight.id)) for weight in weights for module in format.split(weight)):
        size = job.nbytes + sum(len(tensor.name) + 128 for tensor in job.tensors)  # With room in the header.
        if batches[-1] and used + size > limit:
            batches.append([])
            used = 0
        batches[-1].append(job)
        used += size
    shards = []
    for number, batch in enumerate(batches, 1):
        file = f"model-{number:05}-of-{len(batches):05}.safetensors" if len(batches) > 1 else SINGLE_SHARD
        header, placed = lay_out(file, (t for job in batch for t in job.tensors), dict(format.header_metadata))
        moved = (Job(job.weight, job.scheme, tuple(placed[t.name] for t in job.tensors)) for job in batch)
        shards.append(Shard(file, header, tuple(moved)))
    return tuple(shards)


def _largest_bpw(inventory: Inventory, format: Format, choices: Choices, recipe: Wishes, ceiling: int) -> float:
    weights = next(iter(_by_folder(inventory, format).values()))
    known: dict[tuple[Scheme, ...], int] = {}

    def size(bpw: float) -> int:
        schemes, _ = choose_schemes(inventory, format, replace(choices, bpw=bpw), recipe)
        if (key := tuple(schemes.values())) not in known:
            known[key] = sum(shard.nbytes for shard in _shards(format, weights, schemes, choices.shard_size))
        return known[key]

    widths = format.widths
    if size(widths[-1]) <= ceiling:
        return widths[-1]
    # Size rises with bpw between two widths, but a mix just below a width can be larger than that width alone.
    for low, high in reversed(list(pairwise(map(float, widths)))):
        if size(low) <= ceiling:
            for _ in range(20):
                middle = (low + high) / 2
                low, high = (middle, high) if size(middle) <= ceiling else (low, middle)
            return low
    smallest, largest = size(widths[0]), size(widths[-1])
    if smallest == largest:
        raise InputError(f"--size {choices.label} cannot be reached: the recipe and --set fix {format_size(largest)}.")
    has_room = (choices.group_size or format.group_size) < 128
    raise InputError(
        f"--size {choices.label} cannot be reached. This model takes from {format_size(smallest)} ({smallest} bytes) "
        f"to {format_size(largest)}.{' Larger groups (--group-size 128) make it smaller.' * has_room}"
    )
