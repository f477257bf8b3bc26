"""The disk that conversions need while they work, and how the rest of the disk is used."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hubquant.checkpoints.spool import most_spooled_bytes
from hubquant.errors import NoRoomError
from hubquant.model.entries import Role
from hubquant.output.staging import leftover_bytes
from hubquant.pipeline.writing.resources import SPARE_SHARE, Resources, free_bytes
from hubquant.pipeline.writing.steps import Steps
from hubquant.text import format_size, parse_size

if TYPE_CHECKING:
    from hubquant.pipeline.planned import PlannedConversion

# How many finished shards may wait for their upload. More gain nothing, and delay the end when the time is up.
_MAX_WAITING_SHARDS = 3


@dataclass(frozen=True)
class DiskNeeds:
    """The bytes that some conversions of one source need, besides their finished outputs.

    `open_shards` is what their shards take at once if each is uploaded and deleted as soon as possible. `scratch` is
    for hidden states and waiting codes. `spool` is for a layer of the source, if the source is streamed.
    """

    open_shards: int
    scratch: int
    spool: int

    @staticmethod
    def of(plans: Sequence["PlannedConversion"]) -> "DiskNeeds":
        open_shards = scratch = spool = 0
        for group in group_by_reading(plans):
            if not any(planned.runs_model for planned in group):
                open_shards += sum(map(largest_shard, group))
                continue
            for planned in group:
                steps, main = Steps.of(planned.main_weights, planned.method.calibrated), planned.plan.artifacts[0]
                open_shards += max(largest_shard(planned), steps.most_open_bytes(main.shards, bool(planned.evaluation)))
                scratch += sum(needs.disk for needs in planned.model_needs())
                scratch += _waiting_code_bytes(planned, steps) if planned.method.chooses_codes else 0
                if needs_spool(group):
                    spool = max(spool, most_spooled_bytes(planned.source, steps.source_rows(planned.main_weights)))
        return DiskNeeds(open_shards, scratch, spool)

    @property
    def when_relayed(self) -> int:
        """The least disk for a push that keeps no local copy."""
        return self.open_shards + self.scratch + self.spool


@dataclass(frozen=True)
class DiskBudget:
    """How a run uses the disk that it has."""

    room: int  # The bytes of shards that may be on the disk at once.
    waiting_room: int = 0  # The part of `room` in which whole shards may wait for their upload.
    spools_ahead: bool = False  # Whether there is room for a second layer of a streamed source.
    spools_peaks: bool = False  # Whether a streamed layer waits on the disk, so that its peaks cost no download.


def budget_disk(
    plans: Sequence["PlannedConversion"], folders: Sequence[Path], resources: Resources, is_relayed: bool
) -> DiskBudget:
    """Refuse plans that do not fit the disk. Give any spare disk to the spool first, and then to waiting shards.

    All `folders` are on one disk. The list is empty if other machines make the shards.
    """
    needs = DiskNeeds.of(plans)
    needs = needs if resources.stream else replace(needs, spool=0)
    spare, spool = _spare_disk(plans, needs, folders, resources.max_disk, is_relayed), needs.spool
    for_peaks = peak_spool_bytes(plans) if resources.stream else 0
    if spools_peaks := 0 < for_peaks <= spool + spare:  # Otherwise the source is downloaded twice.
        spare -= max(for_peaks - spool, 0)
        spool = max(for_peaks, spool)
    if spools_ahead := spare >= spool:
        spare -= spool
    if any(planned.method.chooses_codes for planned in plans):
        spare //= 3  # A waiting shard's codes wait too.
    one_shard_each = sum(map(largest_shard, plans))
    if is_relayed:
        waiting_room = min(spare, _MAX_WAITING_SHARDS * one_shard_each)
    else:
        waiting_room = sum(planned.report.disk_bytes for planned in plans)
    return DiskBudget(one_shard_each + waiting_room, waiting_room, spools_ahead, spools_peaks)


def group_by_reading(plans: Sequence["PlannedConversion"]) -> list[list["PlannedConversion"]]:
    """Group the plans that share one reading of the source. A long calibration goes alone, after all others."""
    alone = [planned for planned in plans if planned.method.chooses_codes and planned.has_asked_for_calibration]
    together = [planned for planned in plans if not any(planned is other for other in alone)]
    return [group for group in (together, *([planned] for planned in alone)) if group]


def needs_spool(group: Sequence["PlannedConversion"]) -> bool:
    """Whether these plans, which run the model, read each layer of the source more than once."""
    first = group[0]
    return len(group) > 1 or not first.method.chooses_codes or first.collects_importances or bool(first.evaluation)


def peak_spool_bytes(plans: Sequence["PlannedConversion"]) -> int:
    """Return the disk for a layer of a streamed source, if a plan reads it once for its peaks and once to round it."""
    sizes = [0]
    for planned in plans:
        if weights := [placed.weight for placed in planned.plan.contents if placed.peak_of]:
            weights = planned.main_weights if planned.runs_model else weights
            steps = Steps.of(planned.main_weights, planned.method.calibrated)
            sizes.append(most_spooled_bytes(planned.source, steps.source_rows(weights)))
    return max(sizes)


def largest_shard(planned: "PlannedConversion") -> int:
    """Return the size of the plan's largest weight file."""
    return max(shard.nbytes for shard in planned.plan.shards)


def _spare_disk(
    plans: Sequence["PlannedConversion"],
    needs: DiskNeeds,
    folders: Sequence[Path],
    max_disk: str | int | None,
    is_relayed: bool,
) -> int:
    """Return the bytes that may be used beyond the `needs`. Refuse plans that do not fit the disk."""
    free = free_bytes(folders[0]) + sum(map(leftover_bytes, set(folders))) if folders else sys.maxsize
    needed = (
        needs.when_relayed if is_relayed else sum(plan.output_bytes for plan in plans) + needs.scratch + needs.spool
    )
    if not is_relayed:
        remedy = f"With --push --max-disk SIZE, {format_size(plans[0].report.min_disk_bytes)} is enough."
    elif needs.scratch:
        remedy = "Running the model keeps hidden states and a layer there too: lower --samples or --shard-size."
    else:
        remedy = "That is the largest shard; --shard-size makes it smaller, unless it is one tensor."
    limit = free if max_disk is None else parse_size(max_disk, "--max-disk")
    if max_disk is not None and needed > limit:
        raise NoRoomError(
            f"--max-disk {max_disk} is too little: this needs {format_size(needed)} ({needed} bytes). {remedy}", needed
        )
    if needed > free:
        raise NoRoomError(
            f"The disk of {folders[0]} has {format_size(free)} free, and the conversion needs {format_size(needed)} "
            f"there. Free some space, or choose another disk. {remedy}",
            needed,
        )
    return max(min(limit, int(free * (1 - SPARE_SHARE))) - needed, 0)


def _waiting_code_bytes(planned: "PlannedConversion", steps: Steps) -> int:
    """Return the most bytes of codes on the disk at once. A step's codes stay until all their shards are finished."""
    bytes_by_step, last_step_needed = Counter[int](), Counter[int]()
    for shard in planned.plan.artifacts[0].shards:
        bytes_in_shard = Counter[int]()
        for placed in shard.contents:
            if placed.codec and placed.weight.role is not Role.TABLE and (step := steps.of_weight[placed.weight.id]):
                bytes_in_shard[step] += placed.nbytes
        bytes_by_step += bytes_in_shard
        last_step_needed |= Counter(dict.fromkeys(bytes_in_shard, steps.last_for(shard, bool(planned.evaluation))))
    waiting = (
        sum(size for step, size in bytes_by_step.items() if step <= now <= last_step_needed[step])
        for now in bytes_by_step
    )
    peak = max(waiting, default=0)
    return peak + peak // 8  # GGUF's codes come with a copy of their super-blocks' scales.
