"""A plan's figures, table and bit map, for the terminal and the card alike."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from hubquant.values.choices import FLOAT
from hubquant.values.entries import Part
from hubquant.values.plan import Artifact, Job, Plan, Tensor
from hubquant.values.reports import ArtifactReport, Packing, RoleReport


def packings(plan: Plan) -> dict[str, Packing]:
    return {job.weight.label: job.scheme.packing for job in plan.jobs if job.scheme}


def summarize(artifact: Artifact) -> ArtifactReport:
    jobs = [_merged(list(parts)) for _, parts in groupby(artifact.jobs, key=lambda job: job.weight.id)]
    model = [job for job in jobs if job.weight.part is jobs[0].weight.part]
    packed = [(job.weight.module, job.scheme.bits) for job in model if job.scheme and job.weight.module]
    # The drafter has no counted module, and its mean is over all that is packed.
    counted = [(module, bits) for module, bits in packed if module.counted] or packed
    size = sum(module.size for module, _ in counted)
    loaders = [name for name, reason in artifact.obstacles.items() if not reason]
    shards = {shard.file: shard.nbytes for shard in artifact.shards}
    return ArtifactReport(
        folder=artifact.folder,
        runtimes=loaders,
        untested_runtimes=[name for name in loaders if name in artifact.untested],
        unfit_runtimes={name: reason for name, reason in artifact.obstacles.items() if reason},
        vision=any(job.weight.part is Part.VISION for job in jobs),
        bpw=sum(module.size * bits for module, bits in counted) / size if size else float(FLOAT),
        disk_bpw=8 * sum(job.nbytes for job in model) / sum(job.weight.size for job in model),
        weight_bytes=sum(shards.values()),
        shards=shards,
        roles=_roles(jobs),
        bit_map=_bit_map(model),
        bits_by_layer=_bits_by_layer(model),
    )


def _merged(jobs: Sequence[Job]) -> Job:
    """A stack of experts as one job again, where the format has split it."""
    first, count = jobs[0], len(jobs)
    if count == 1:
        return first
    name = first.weight.name.replace(".experts.0.", ".experts.")
    tensors = tuple(Tensor(tensor.name, tensor.dtype, (count, *tensor.shape)) for tensor in first.tensors)
    return Job(replace(first.weight, name=name, shape=(count, *first.weight.shape)), first.scheme, tensors)


def _roles(jobs: Sequence[Job]) -> list[RoleReport]:
    by_role = defaultdict(list)
    lead = jobs[0].weight.part
    for job in sorted(jobs, key=lambda job: (job.weight.part is not lead, job.weight.module is None)):
        part, module = job.weight.part, job.weight.module
        by_role[part.value if part is not lead else module.role.value if module else "other"].append(job)
    return [
        RoleReport(
            role,
            dict(sorted(Counter(map(_describe, members)).items())),
            sum(job.weight.size for job in members),
            sum(job.nbytes for job in members),
        )
        for role, members in by_role.items()
    ]


def _describe(job: Job) -> str:
    if not job.scheme:
        return job.weight.dtype.lower()
    if job.scheme.mode.startswith("mx"):
        return f"{job.scheme.mode} (lossless)" if job.repacked else job.scheme.mode
    return f"{job.scheme.bits}-bit/{job.scheme.group_size}"


def _bits_by_layer(jobs: Sequence[Job]) -> list[float]:
    """On disk."""
    layers = defaultdict(list)
    for job in jobs:
        if job.weight.module and job.weight.module.layer is not None:
            layers[job.weight.module.layer].append(job)
    return [round(8 * sum(j.nbytes for j in each) / sum(j.weight.size for j in each), 3) for each in layers.values()]


def _bit_map(jobs: Sequence[Job]) -> list[str]:
    """A row for each kind of module and a column for each layer. A cell is a width, or `f` for float."""
    cells: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    unlayered = {}
    for job in jobs:
        if module := job.weight.module:
            cell = str(job.scheme.bits) if job.scheme else "f"
            prefix, found, kind = job.weight.label.partition(f".{module.layer}.")
            if found and module.layer is not None:
                cells[f"{prefix}.*"][f"  .{kind}"][module.layer] = cell
            else:
                unlayered[job.weight.label] = cell
    rows = []
    for prefix, kinds in cells.items():
        depth = max(layer for layers in kinds.values() for layer in layers) + 1
        rows.append((prefix, "".join(f"{layer:<10}" for layer in range(0, depth, 10)).rstrip()))
        rows += [(kind, "".join(by_layer.get(n, "·") for n in range(depth))) for kind, by_layer in kinds.items()]
    rows += unlayered.items()
    width = max((len(name) for name, _ in rows), default=0)
    return [f"{name:<{width}}  {text}" for name, text in rows]
