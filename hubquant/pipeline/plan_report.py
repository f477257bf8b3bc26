"""Builds a plan's report: the output's name and sizes, and notes on the source's files."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hubquant.checkpoints import read_ahead
from hubquant.checkpoints.side_files import left_out_files, side_file_names
from hubquant.checkpoints.source_card import read_origin
from hubquant.model.binding import GgufBinding
from hubquant.model.configs import with_config_errors
from hubquant.model.entries import Part
from hubquant.pipeline.downloading import files_holding, files_to_download
from hubquant.pipeline.writing.resources import (
    Resources,
    large_blocks_memory,
    memory_needed,
    pick_threads,
    plan_memory,
)
from hubquant.planning.inference_memory import projector_bytes, run_memory
from hubquant.planning.summary import packings, summarize
from hubquant.records.files import ADAPTER_CONFIG, SETTINGS_FILES
from hubquant.records.results import CompanionReport, PlanReport
from hubquant.text import abbreviate, matches

if TYPE_CHECKING:
    from hubquant.pipeline.planned import PlannedConversion

# Room for an artifact's config, index, card and manifest, which grow with its tensors.
_SMALL_FILE_BYTES, _SMALL_FILE_BYTES_PER_TENSOR = 1 << 20, 400
# A source file that matches `_LOADABLE` and is not copied gets a warning, unless it is in `_NEVER_COPIED`.
_LOADABLE = ("*config.json", "token*.py")
_NEVER_COPIED = (ADAPTER_CONFIG, *SETTINGS_FILES)


def describe_plan(planned: "PlannedConversion") -> PlanReport:
    """Return the report of a plan, with the memory and disk that it needs without calibration."""
    source, plan, format = planned.source, planned.plan, planned.format
    store, origin = source.store, read_origin(source.store)
    if not origin.repo:
        origin = replace(origin, fingerprint=source.fingerprint())
    side_files = side_file_names(store, origin)
    copied = [file for file in side_files if format.copies(file)]
    code_files = [file for file in copied if file.endswith(".py")]
    left_out = left_out_files(store, {*side_files, *files_holding(source, source.tensors)})
    if origin.adapter:
        left_out.remove(ADAPTER_CONFIG)

    artifacts = [summarize(artifact) for artifact in plan.artifacts]
    companions = {str(part): CompanionReport(each.file, each.nbytes) for part, each in plan.layout.companions.items()}
    if Part.MTP in companions and isinstance(binding := planned.inventory.binding, GgufBinding):
        companions[Part.MTP] = replace(companions[Part.MTP], build=binding.drafter_build)
    if Part.VISION in companions:
        artifacts[0] = replace(artifacts[0], vision=True)
    bpw, weight_bytes = artifacts[0].bpw, sum(shard.nbytes for shard in plan.shards)
    label = _label(planned, bpw)
    small_file_bytes = len(artifacts) * (_SMALL_FILE_BYTES + sum(store.files[file] for file in copied))
    small_file_bytes += _SMALL_FILE_BYTES_PER_TENSOR * sum(
        len(placed.tensors) for shard in plan.shards for placed in shard.contents
    )
    download_bytes = sum(store.files[file] for file in files_to_download(source, plan.source_tensors, origin))
    fixed_memory = plan_memory(plan, format, len(source.tensors))
    # The source may be streamed, or else be read in large blocks.
    fixed_memory += max(min(read_ahead.MEMORY, download_bytes), large_blocks_memory(Resources("cpu"), fixed_memory))
    memory = partial(
        run_memory, planned.inventory, artifacts[0].weight_bytes + projector_bytes(companions), planned.context
    )
    return PlanReport(
        name=format.shared_name.format(model=planned.model_name) or f"{planned.model_name}-{label}-{plan.format}",
        source=origin,
        model_type=source.config["model_type"],
        format=plan.format,
        method=planned.method.name,
        source_bytes=sum(tensor.nbytes for tensor in source.tensors.values()),
        bpw=bpw,
        disk_bpw=artifacts[0].disk_bpw,
        weight_bytes=weight_bytes,
        artifacts=artifacts,
        modules=packings(plan),
        dropped={reason: list(names) for reason, names in plan.dropped.items()},
        notes=list(_notes_on_files(planned, side_files, code_files, left_out)),
        memory_bytes=memory_needed("cpu", pick_threads("cpu", None, None, fixed_memory), fixed_memory),
        disk_bytes=weight_bytes + small_file_bytes,
        download_bytes=download_bytes,
        min_disk_bytes=max(shard.nbytes for shard in plan.shards),
        left_out=left_out,
        trust_remote_code=bool(code_files),
        run_memory=None if plan.artifacts[0].folder else with_config_errors(memory),  # A drafter cannot run alone.
        label=label,
        companions=companions,
        variant=label if format.shared_name else "",
    )


def _label(planned: "PlannedConversion", bpw: float) -> str:
    """Return the word for the size in the output's name: the user's, preset's or recipe's label, or the mean bits."""
    first_module = next(weight.id for weight in planned.inventory.weights if weight.module)
    label = planned.recipe.label if planned.recipe and first_module in planned.requested else planned.choices.label
    mean = f"{bpw:g}bit" if bpw.is_integer() else f"{round(bpw, 2):g}bpw"
    return planned.own_label or planned.variant or label or mean


def _notes_on_files(
    planned: "PlannedConversion", side_files: Collection[str], code_files: Sequence[str], left_out: Sequence[str]
) -> Iterator[str]:
    """Yield warnings about the files that the output lacks, and about code that it copies."""
    if not planned.plan.artifacts[0].folder and not has_tokenizer(side_files):
        yield "The source has no tokenizer files, so the output cannot generate text until you add them."
    if code_files:
        yield (
            f"The tokenizer or processor is the source's own code ({abbreviate(code_files)}), which was copied and "
            "never run. Loading it needs trust_remote_code, so read it first."
        )
    # Notes go on the card. So they name only what a loader may want, and not the rest of a training folder.
    configs = [
        file for file in left_out if "/" not in file and matches(file, *_LOADABLE) and not matches(file, *_NEVER_COPIED)
    ]
    if configs and not planned.format.container.holds_config:
        yield f"These files of the source are not copied, although a loader may want them: {abbreviate(configs)}."
    steps = [match[1] for file in left_out if (match := re.fullmatch(r"(\d+_\w+)/pytorch_model\.bin", file))]
    if pickled := [step for step in steps if f"{step}/model.safetensors" not in side_files]:
        yield f"These steps of the embedding are pickled, so the output lacks their weights: {abbreviate(pickled)}."


def has_tokenizer(side_files: Collection[str]) -> bool:
    """Return whether any of these names is that of a tokenizer's file."""
    return any("token" in file or file.startswith(("vocab", "tekken")) for file in side_files)
