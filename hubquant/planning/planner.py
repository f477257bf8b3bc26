"""Lays schemes out as artifacts and shards, which fixes the output's size to the byte."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from hubquant.errors import InputError
from hubquant.formats import Format
from hubquant.planning.inventory import Inventory, from_config
from hubquant.planning.schemes import Schemes, choose_schemes, group_notes
from hubquant.values.choices import Choices
from hubquant.values.files import SINGLE_SHARD
from hubquant.values.plan import Artifact, Job, Plan, Shard
from hubquant.values.safetensors import lay_out
from hubquant.values.text import format_size


def make_plan(inventory: Inventory, format: Format, choices: Choices) -> Plan:
    notes = from_config(partial(format.notes, inventory.architecture, inventory.checkpoint))
    if choices.size:
        choices = replace(choices, bpw=_largest_bpw(inventory, format, choices, choices.size))
        if choices.bpw == format.widths[-1]:
            notes.append(f"--size {choices.label} is more than the widest plan needs, so that plan is used.")
    schemes = choose_schemes(inventory, format, choices)
    notes += group_notes(inventory, schemes, choices.group_size or format.group_size)
    artifacts = tuple(
        Artifact(
            folder,
            from_config(partial(format.config, inventory.architecture, inventory.checkpoint, jobs)),
            _shards(format, jobs, choices.shard_size),
            format.runtimes(inventory.architecture, jobs),
        )
        for folder, jobs in _jobs_by_folder(inventory, format, schemes).items()
    )
    return Plan(format.name, artifacts, inventory.dropped, inventory.copies, tuple(notes))


def _jobs_by_folder(inventory: Inventory, format: Format, schemes: Schemes) -> dict[str, list[Job]]:
    jobs = defaultdict(list)
    for weight in inventory.weights:
        jobs[format.folder(weight.part)].append(format.job(weight, schemes.get(weight.id)))
    return jobs


def _shards(format: Format, jobs: Sequence[Job], limit: int) -> tuple[Shard, ...]:
    """A module's tensors share a shard, so one that is larger than the limit gets a shard of its own."""
    batches: list[list[Job]] = [[]]
    used = 0
    for job in jobs:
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


def _largest_bpw(inventory: Inventory, format: Format, choices: Choices, ceiling: int) -> float:
    def size(bpw: float) -> int:
        schemes = choose_schemes(inventory, format, replace(choices, bpw=bpw))
        jobs = next(iter(_jobs_by_folder(inventory, format, schemes).values()))
        return sum(shard.nbytes for shard in _shards(format, jobs, choices.shard_size))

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
    hint = (
        " Larger groups (--group-size 128) make it smaller." if (choices.group_size or format.group_size) < 128 else ""
    )
    raise InputError(
        f"--size {choices.label} cannot be reached. This model takes from {format_size(smallest)} "
        f"({smallest} bytes) to {format_size(largest)}.{hint}"
    )
