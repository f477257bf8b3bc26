"""Summarizes a plan in figures, a table of roles and a bit map, for the terminal and the card."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from hubquant.checkpoints.container import PlacedWeight
from hubquant.model.entries import Part, Role
from hubquant.model.tensors import Tensor
from hubquant.planning.planner import Artifact, Plan
from hubquant.quants.scheme import FLOAT, Packing
from hubquant.records.results import ArtifactReport, RoleReport


def packings(plan: Plan) -> dict[str, Packing]:
    """Return the packing of each quantized module, by label."""
    return {placed.weight.label: placed.scheme.packing for placed in plan.contents if placed.scheme}


def summarize(artifact: Artifact) -> ArtifactReport:
    """Compute an artifact's report: its runtimes, its sizes and its bits per weight."""
    contents = [
        _restack_experts(list(parts)) for _, parts in groupby(artifact.contents, key=lambda placed: placed.weight.id)
    ]
    model = [placed for placed in contents if placed.weight.part is contents[0].weight.part]  # No vision tower.
    packed = [(placed.weight.module, placed.codec.bpw) for placed in model if placed.codec and placed.weight.module]
    # The drafter has no counted module, so its bpw is the mean over all its packed modules.
    counted = [(module, bits) for module, bits in packed if module.counted] or packed
    size = sum(module.size for module, _ in counted)
    in_layers = [placed for placed in model if placed.weight.layer is not None]
    in_float = sum(placed.weight.size for placed in in_layers if not placed.scheme)
    loaders = [name for name, reason in artifact.obstacles.items() if not reason]
    shards = {shard.file: shard.nbytes for shard in artifact.shards}
    return ArtifactReport(
        folder=artifact.folder,
        runtimes=loaders,
        untested_runtimes=[name for name in loaders if name in artifact.untested],
        unfit_runtimes={name: reason for name, reason in artifact.obstacles.items() if reason},
        vision=any(placed.weight.part is Part.VISION for placed in contents),
        bpw=sum(module.size * bits for module, bits in counted) / size if size else float(FLOAT),
        disk_bpw=_disk_bpw(model),
        weight_bytes=sum(shards.values()),
        shards=shards,
        roles=_roles(contents),
        bit_map=_bit_map(model),
        bits_by_layer=_bits_by_layer(model),
        float_share=round(in_float / max(1, sum(placed.weight.size for placed in in_layers)), 4),
        largest_splits=dict(artifact.splits),
    )


def _restack_experts(contents: Sequence[PlacedWeight]) -> PlacedWeight:
    """Join the experts that a format stores one by one into a single stack."""
    first, count = contents[0], len(contents)
    if count == 1:
        return first
    name = first.weight.name.replace(".experts.0.", ".experts.")
    tensors = tuple(Tensor(tensor.name, tensor.dtype, (count, *tensor.shape)) for tensor in first.tensors)
    return PlacedWeight(replace(first.weight, name=name, shape=(count, *first.weight.shape)), first.codec, tensors)


def _roles(contents: Sequence[PlacedWeight]) -> list[RoleReport]:
    """Return a row for each role of the main part, a row for its other tensors, and a row for each further part."""
    by_role = defaultdict(list)
    main_part = contents[0].weight.part
    for placed in sorted(
        contents, key=lambda placed: (placed.weight.part is not main_part, placed.weight.module is None)
    ):
        part, module = placed.weight.part, placed.weight.module
        if part is not main_part:
            by_role[part.value].append(placed)
        else:
            by_role[module.role.value if module else "other"].append(placed)
    return [
        RoleReport(
            role,
            dict(sorted(Counter(map(_describe_scheme, members)).items())),
            sum(placed.weight.size for placed in members),
            sum(placed.nbytes for placed in members),
        )
        for role, members in by_role.items()
    ]


def _describe_scheme(placed: PlacedWeight) -> str:
    if not placed.scheme:
        return placed.weight.dtype.lower()
    name = placed.scheme.mode or f"{placed.scheme.bits}-bit/{placed.scheme.group_size}"
    return f"{name} (lossless)" if placed.repacked else name


def _bits_by_layer(contents: Sequence[PlacedWeight]) -> list[float]:
    """Return the bits per weight that each layer takes on disk."""
    layers = defaultdict(list)
    for placed in contents:
        if placed.weight.module and placed.weight.module.layer is not None:
            layers[placed.weight.module.layer].append(placed)
    return [round(_disk_bpw(members), 3) for members in layers.values()]


def _disk_bpw(contents: Sequence[PlacedWeight]) -> float:
    """Return the bits per weight that these weights take with their scales and biases."""
    return 8 * sum(placed.nbytes for placed in contents) / sum(placed.weight.size for placed in contents)


def _bit_map(contents: Sequence[PlacedWeight]) -> list[str]:
    """Draw a row for each kind of module and a column for each layer. A cell has the bits, or `f` for float."""
    cells: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    unlayered = {}
    for placed in contents:
        if module := placed.weight.module:
            cell = str(placed.scheme.bits) if placed.scheme else "f"
            prefix, separator, kind = placed.weight.label.partition(f".{module.layer}.")
            if separator and module.layer is not None:
                # A table may have hundreds of shards. They share a row, which shows `~` if their bits differ.
                kind = re.sub(r"\d+$", "*", kind) if module.role is Role.TABLE else kind
                row = cells[f"{prefix}.*"][f"  .{kind}"]
                row[module.layer] = cell if row.get(module.layer, cell) == cell else "~"
            else:
                unlayered[placed.weight.label] = cell
    rows = []
    for prefix, kinds in cells.items():
        depth = max(layer for layers in kinds.values() for layer in layers) + 1
        rows.append((prefix, "".join(f"{layer:<10}" for layer in range(0, depth, 10)).rstrip()))
        rows += [
            (kind, "".join(by_layer.get(layer, "·") for layer in range(depth))) for kind, by_layer in kinds.items()
        ]
    rows += unlayered.items()
    name_width = max((len(name) for name, _ in rows), default=0)
    return [f"{name:<{name_width}}  {text}" for name, text in rows]
